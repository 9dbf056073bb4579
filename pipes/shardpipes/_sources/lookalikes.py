"""Finding the characters that web pages and word processors put in place of plain ones.

A reader cannot see the difference, so errors about a mixture's file name such characters.
"""

from __future__ import annotations

import re
import unicodedata

_COMMENT = re.compile(r"(^| )#.*")
_MOST_NAMED = 3


def find_lookalike(text: str) -> str | None:
    """Describe the first lookalike character in the text, or return `None` if it has none."""
    return next((_describe(char) for char in text if _is_lookalike(char)), None)


def lookalike_hint(yaml_text: str) -> str:
    """Return sentences to append to an error about a YAML file that has lookalikes outside its comments.

    The result is empty if the file has none.
    """
    first_lines: dict[str, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", yaml_text), 1):
        for char in filter(_is_lookalike, _COMMENT.sub("", line)):
            first_lines.setdefault(char, number)
    if not first_lines:
        return ""
    found = [f"{_describe(char)} in line {number}" for char, number in first_lines.items()][:_MOST_NAMED]
    return (
        f" The file has {' and '.join(found)}, as text that is pasted from a web page often does. YAML "
        "needs plain spaces, quotes, hyphens and colons, so type those again and delete what is invisible."
    )


def _is_lookalike(char: str) -> bool:
    if char.isascii():
        return False
    # These categories are spaces, invisible formatting, dashes, and opening and closing quotes.
    if unicodedata.category(char) in ("Zs", "Zl", "Zp", "Cf", "Pd", "Pi", "Pf") or char in "−„‚•′″´":
        return True
    plain = unicodedata.normalize("NFKC", char)  # this turns a full-width colon or an ellipsis into ASCII
    return plain.isascii()


def _describe(char: str) -> str:
    return f"the character U+{ord(char):04X} ({unicodedata.name(char, 'unnamed').lower()})"
