"""From a member's name to its sample's key and its field."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

KeyRule: TypeAlias = Callable[[str], "tuple[str, str] | None"]

_JUNK = re.compile(r"^__[^/]*__(/|$)|(^|/)(\._[^/]*$|\.DS_Store$|Thumbs\.db$|__MACOSX/)")


def first_dot(name: str) -> tuple[str, str] | None:
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    return (name[:dot], name[dot + 1 :]) if dot > base else None


def last_dot(name: str) -> tuple[str, str] | None:
    dot = name.rfind(".")
    return (name[:dot], name[dot + 1 :]) if dot > name.rfind("/") + 1 else None


KEY_RULES: dict[str, KeyRule] = {"first_dot": first_dot, "last_dot": last_dot}


def strip_dot_slash(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


def is_junk(name: str) -> bool:
    """What operating systems leave in folders, and webdataset's own `__meta__` entries."""
    return may_contain_junk(name) and _JUNK.search(name) is not None


def may_contain_junk(names: str) -> bool:
    return "__" in names or "._" in names or ".DS_" in names or "Thumbs" in names


class Grouping(NamedTuple):
    """How members become samples. The fields are those of `TarFormat`."""

    rule: KeyRule = first_dot
    whole_names: bool = False
    with_checksums: bool = False
    skips_bad_samples: bool = False
