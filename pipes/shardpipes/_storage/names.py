"""From a member's name to its sample's key and its field."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeAlias

KeyRule: TypeAlias = Callable[[str], "tuple[str, str] | None"]

_LITTER = re.compile(r"^__[^/]*__(/|$)|(^|/)(\._[^/]*$|\.DS_Store$|Thumbs\.db$|__MACOSX/)")


def first_dot(name: str) -> tuple[str, str] | None:
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    return (name[:dot], name[dot + 1 :]) if dot > base else None


def last_dot(name: str) -> tuple[str, str] | None:
    dot = name.rfind(".")
    return (name[:dot], name[dot + 1 :]) if dot > name.rfind("/") + 1 else None


KEY_RULES: dict[str, KeyRule] = {"first_dot": first_dot, "last_dot": last_dot}


def tidy(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


def is_litter(name: str) -> bool:
    """What operating systems leave in folders, and webdataset's own `__meta__` entries."""
    suspect = "__" in name or "._" in name or ".DS_" in name or "Thumbs" in name
    return suspect and _LITTER.search(name) is not None
