"""Expands the patterns that users type into single names: variables, `::` lists and braces."""

from __future__ import annotations

import math
import os
import re

from braceexpand import braceexpand

from shardpipes._errors import ShardError, shown

MOST_SHARDS = 10_000_000

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MAX_NESTING = 10


def parts(text: str) -> list[str]:
    """Fill in the variables of `text`, and split it into the patterns that `::` joins."""
    return _split(with_variables(text))


def with_variables(typed: str) -> str:
    """Replace each `${NAME}` with the environment variable `WDS_NAME`, as webdataset does.

    The value of a variable may hold more variables.
    """

    def value(variable: re.Match[str]) -> str:
        name, text = variable[1], variable.string
        if re.search(r"(^|::)pipe:", text[: variable.start()]):  # the shell fills in unprefixed variables
            return variable[0] if name in os.environ else os.environ.get(f"WDS_{name}", variable[0])
        if os.path.lexists(text[: variable.end()] + text[variable.end() :].partition("/")[0]):
            return variable[0]  # a file or folder really has this name
        if f"WDS_{name}" not in os.environ:
            hint = f" {name} is set, but the name needs that prefix." if name in os.environ else ""
            raise ShardError(
                f"{variable[0]} in {shown(typed)!r} stands for the environment variable WDS_{name}, which is "
                f"not set.{hint}"
            )
        return os.environ[f"WDS_{name}"]

    text = typed
    for _ in range(_MAX_NESTING + 1):
        text, before = _VARIABLE.sub(value, text), text
        if text == before:
            return text
    raise ShardError(f"the variables in {shown(typed)!r} refer to each other without end.")


def _split(text: str) -> list[str]:
    """Split `text` at each `::` that separates two patterns.

    webdataset joins lists with `::`, but fsspec also chains protocols with it, and a command may contain it.
    """
    if text.startswith("pipe:"):
        return re.split(r"::(?=pipe:)", text)
    found: list[str] = []
    chain = ""
    pieces = re.split(r"::(?![\da-fA-F:]*\])", text)  # but not within an IPv6 address
    for number, piece in enumerate(pieces):
        if piece.startswith("pipe:"):
            return found + _split("::".join(pieces[number:]))
        if number + 1 < len(pieces) and _is_protocol(piece):
            chain += f"{piece}::"
        else:
            if chain and "://" not in piece:
                piece = f"file://{os.path.abspath(piece)}"
            found.append(chain + piece)
            chain = ""
    return found


def expand(pattern: str) -> list[str]:
    """Expand the braces in a pattern, unless a local file has exactly that name."""
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    if _count_names(pattern) > MOST_SHARDS:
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


def _count_names(pattern: str) -> int:
    """Count the names that a pattern expands to, without building them.

    From the inside out, each pair of braces is replaced by its count, between two NUL characters.
    """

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
