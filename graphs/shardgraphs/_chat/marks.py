"""Marks that show where a chat template has put each piece of a conversation.

A template says nothing of where its text comes from. So a conversation is written a second time, with a
numbered mark at both ends of each piece. That text must be the real one once its marks are taken out.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["text", "reasoning", "tool call"]
Span = tuple[int, int]

TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
# A mark has no letter, space or quote, so it comes whole through filters such as upper, trim and tojson.
_MARK = re.compile(r"~\^~(\d+|[()!])~\^~")
_GENERATION_BEGINS, _GENERATION_ENDS, _QUOTE = (f"~^~{sign}~^~" for sign in "()!")
_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(generation|endgeneration)\s*([-+]?)%\}")
_END_OF_REASONING = re.compile(r"<(?:/think|/seed:think|channel\|)>|\[/THINK\]")
# Templates trim a text, and look for tags and switches at its ends, so the marks go within those.
_OPENING = re.compile(r"(?:\s|<[^<>\s]*>|/(?:no_?)?think)*")
_CLOSING_REVERSED = re.compile(r"(?:\s|>[^<>\s]*<|kniht(?:_?on)?/)*")


class Piece(NamedTuple):
    """The piece number `n` lies between the marks `2 * n` and `2 * n + 1`."""

    message: int
    kind: Kind


@dataclass
class Marker:
    """Puts marks into the texts of one conversation, and lists the pieces that they enclose."""

    quoted: str | None = None
    """The token for an image, which is only text where an answer has it."""
    pieces: list[Piece] = field(default_factory=list)

    def content(self, text: str, message: int, role: str) -> str:
        if role == "tool":
            return self.whole(text, message, "text")
        if role != "assistant":
            return self._within_tags(text, message, "text") or text
        *_, split = 0, *(found.end() for found in _END_OF_REASONING.finditer(text))
        if split and text[:split].lstrip().find("<think>") > 0:  # the answer only speaks of these tags
            split = 0
        thought, answer = text[:split], text[split:]
        thought = thought and (self._within_tags(thought, message, "reasoning") or thought)
        answer = self._within_tags(answer, message, "text") or self._enclosed(answer, message, "text")
        return self._with_quotes(thought + answer)

    def whole(self, text: str, message: int, kind: Kind) -> str:
        marked = self._enclosed(text, message, kind)
        return marked if kind == "text" else self._with_quotes(marked)

    def _with_quotes(self, text: str) -> str:
        return text.replace(self.quoted, _QUOTE + self.quoted) if self.quoted else text

    def _within_tags(self, text: str, message: int, kind: Kind) -> str | None:
        start = _length_of(_OPENING, text)
        end = len(text.rstrip())
        if text.endswith((">", "think"), 0, end):
            end = len(text) - _length_of(_CLOSING_REVERSED, text[::-1])
        return self._between(text, start, end, Piece(message, kind)) if start < end else None

    def _enclosed(self, text: str, message: int, kind: Kind) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        return self._between(text, start, end, Piece(message, kind)) if start < end else text

    def _between(self, text: str, start: int, end: int, piece: Piece) -> str:
        mark = 2 * len(self.pieces)
        self.pieces.append(piece)
        return f"{text[:start]}~^~{mark}~^~{text[start:end]}~^~{mark + 1}~^~{text[end:]}"


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0


def with_generation_marks(source: str) -> str:
    """Make a template write a mark at both ends of each `{% generation %}` block, and nothing else anew."""

    def marked(tag: re.Match[str]) -> str:
        left, name, right = tag.groups()
        if name == "generation":
            return f"{{%{left} generation %}}{{% if true %}}{_GENERATION_BEGINS}{{% endif {right}%}}"
        return f"{{%{left} if true %}}{_GENERATION_ENDS}{{% endif %}}{{% endgeneration {right}%}}"

    return _GENERATION_TAG.sub(marked, source)


class MarkedText:
    """A text without its marks, and where they were."""

    def __init__(self, marked: str) -> None:
        parts = _MARK.split(marked)
        self.text = "".join(parts[::2])
        self.positions: dict[int, int] = {}
        """Where each numbered mark first appears, in the order of the text."""
        self.generated: list[Span] = []
        self.quotes: list[int] = []
        position, beginnings = 0, []
        for before, mark in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            if mark == "(":
                beginnings.append(position)
            elif mark == ")":
                self.generated.append((beginnings.pop() if beginnings else position, position))
            elif mark == "!":
                self.quotes.append(position)
            else:
                self.positions.setdefault(int(mark), position)

    def after(self, mark: int) -> str:
        return self.text[self.positions[mark] :]

    def has(self, piece: int) -> bool:
        return 2 * piece in self.positions and 2 * piece + 1 in self.positions


def end_of_agreement(text: str, start: int, other: str) -> int:
    """Return how far the text goes on from `start` as `other` does. A tag agrees whole or not at all."""
    if text.startswith(other, start):
        return start + len(other)
    pairs = zip(text[start : start + len(other)], other, strict=False)
    end = start + next((at for at, (one, another) in enumerate(pairs) if one != another), len(text) - start)
    tags = TAG.finditer(text, start, end + 100)
    return next((tag.start() for tag in tags if tag.start() < end < tag.end()), end)
