"""Splitting the name of a tar member into the key of its sample and the name of its field."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

KeyRule: TypeAlias = Callable[[str], "tuple[str, str] | None"]
"""Splits a member's name into `(key, field)`, or returns `None` if the member belongs to no sample."""

_JUNK = re.compile(r"^__[^/]*__(/|$)|(^|/)(\._[^/]*$|\.DS_Store$|Thumbs\.db$|__MACOSX/)")


def first_dot(name: str) -> tuple[str, str] | None:
    """Split at the first dot of the base name, so `d/a.seg.png` gives `("d/a", "seg.png")`."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    return (name[:dot], name[dot + 1 :]) if dot > base else None


def last_dot(name: str) -> tuple[str, str] | None:
    """Split at the last dot of the base name, so `d/a.seg.png` gives `("d/a.seg", "png")`."""
    dot = name.rfind(".")
    return (name[:dot], name[dot + 1 :]) if dot > name.rfind("/") + 1 else None


KEY_RULES: dict[str, KeyRule] = {"first_dot": first_dot, "last_dot": last_dot}


def strip_dot_slash(name: str) -> str:
    while name.startswith("./"):
        name = name[2:]
    return name


def is_junk(name: str) -> bool:
    """Whether this is a file that operating systems leave in folders, or a webdataset `__meta__` entry."""
    return may_contain_junk(name) and _JUNK.search(name) is not None


def may_contain_junk(names: str) -> bool:
    """A quick test that rules out junk in one name, or in many names that are joined together."""
    return "__" in names or "._" in names or ".DS_" in names or "Thumbs" in names


class Grouping(NamedTuple):
    """The options of `TarFormat` that say how members are grouped into samples."""

    rule: KeyRule = first_dot
    whole_names: bool = False
    with_checksums: bool = False
    skips_bad_samples: bool = False
