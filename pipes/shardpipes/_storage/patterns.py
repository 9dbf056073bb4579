"""From the text that users type to single names: joins and braces."""

from __future__ import annotations

import math
import os
import re

from braceexpand import braceexpand

from shardpipes._errors import ShardError, shown

MOST_SHARDS = 10_000_000


def parts(text: str) -> list[str]:
    """webdataset joins lists with `::`, and fsspec chains protocols with it. A command may hold it too."""
    if text.startswith("pipe:"):
        return re.split(r"::(?=pipe:)", text)
    found: list[str] = []
    chain = ""
    pieces = re.split(r"::(?![\da-fA-F:]*\])", text)  # but not within an IPv6 address
    for number, piece in enumerate(pieces):
        if piece.startswith("pipe:"):
            return found + parts("::".join(pieces[number:]))
        if number + 1 < len(pieces) and _is_protocol(piece):
            chain += f"{piece}::"
        else:
            found.append(
                chain + (f"file://{os.path.abspath(piece)}" if chain and "://" not in piece else piece)
            )
            chain = ""
    return found


def expand(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    if _count(pattern) > MOST_SHARDS:
        raise ShardError(f"{shown(pattern)!r} expands to more than {MOST_SHARDS:,} names.")
    try:
        # Without `escape`, the backslashes of a Windows path stay as typed.
        return list(braceexpand(pattern, escape=False))
    except ValueError:
        raise ShardError(f"the braces in {shown(pattern)!r} do not pair up.") from None


def _is_protocol(word: str) -> bool:
    if not word.isidentifier():
        return False
    import fsspec

    return word in fsspec.available_protocols()


def _count(pattern: str) -> int:
    """How many names, without making them. From the inside out, each pair of braces becomes its count."""

    def product(text: str) -> int:
        return math.prod(map(int, re.findall("\0(\\d+)\0", text)))

    def collapse(braces: re.Match[str]) -> str:
        if numbers := re.fullmatch(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?", braces[1]):
            return f"\0{abs(int(numbers[2]) - int(numbers[1])) // (int(numbers[3] or 1) or 1) + 1}\0"
        if letters := re.fullmatch(r"([A-Za-z])\.\.([A-Za-z])", braces[1]):
            return f"\0{abs(ord(letters[2]) - ord(letters[1])) + 1}\0"
        return f"\0{sum(map(product, braces[1].split(',')))}\0"

    changes = 1
    while changes:
        pattern, changes = re.subn(r"\{([^{}]*)\}", collapse, pattern)
    return product(pattern)
