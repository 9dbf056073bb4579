"""Turning a conversation into tokens and labels with a tokenizer's chat template."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
"""The label of a token on which there is no loss."""
IMAGE_MARK = "<image>"
"""Where an image stands in the text of a message, as in LLaVA's data."""
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bard", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation"], "tool"),
    **{role: role for role in ("system", "developer", "function", "ipython")},
}
_STAND_IN = "\ue000answer\ue001"

Message = dict[str, Any]


def messages_of(turns: Any) -> list[Message]:
    """Return turns of either style as messages whose content is text, with a mark for each image."""
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise TypeError(f"a conversation must be a list of messages, not {turns!r:.60}")
    messages = []
    for turn in turns:
        message = {name: value for name, value in turn.items() if value is not None}
        role, content = (
            message.pop("from", message.get("role")),
            message.pop("value", message.get("content", "")),
        )
        if role is None:
            raise ValueError(f'a message needs "role" and "content", or "from" and "value", not {list(turn)}')
        if str(role).lower() not in _ROLES:
            raise ValueError(
                f"nothing says whether to learn from the role {role!r}. The roles are {list(_ROLES)}"
            )
        text = content if isinstance(content, str) else "".join(map(_text_of_part, content))
        messages.append(message | {"role": _ROLES[role.lower()], "content": text})
    return messages


def without_nulls(value: Any) -> Any:
    """In a Parquet file, each struct has every field that any other in its column has, filled with nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(part) for name, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _text_of_part(part: Mapping[str, Any]) -> str:
    if part["type"] not in ("text", "image"):
        raise ValueError(
            f'the parts of a message must be of the type "text" or "image", not {part["type"]!r}'
        )
    return f"{IMAGE_MARK}\n" if part["type"] == "image" else str(part["text"])


@dataclass
class Chat:
    tokenizer: Any
    template: str | None
    """The chat template, if it is not the tokenizer's own."""
    wants_parts: bool
    """Whether the template takes a message's content as a list of parts, as those of processors do."""

    def __post_init__(self) -> None:
        self._special = {
            number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }

    def encode(
        self, messages: list[Message], tools: Any = None
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the tokens, and labels that ignore all but the answers and the token that ends each."""
        answers = [
            at
            for at, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not answers:
            raise ValueError("the conversation has no answer of the assistant to learn from")
        text = self._render(messages, tools)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, (starts, ends) = (
            np.array(encoded["input_ids"], np.int64),
            np.array(encoded["offset_mapping"]).T,
        )
        labels = np.full_like(tokens, IGNORED)
        for at in answers:
            start, end = self._span(text, messages, at, tools)
            first, stop = ends.searchsorted(start, "right"), starts.searchsorted(end)
            following = stop
            while following < len(tokens) and not text[starts[following] : ends[following]].strip():
                following += 1
            if following < len(tokens) and tokens[following] in self._special:
                stop = following + 1
            labels[first:stop] = tokens[first:stop]
        return tokens, labels

    def ends_answers(self) -> bool:
        """Whether the template puts a special token after an answer, from which a model learns to stop."""
        try:
            _, labels = self.encode([{"role": "user", "content": "?"}, {"role": "assistant", "content": "a"}])
        except Exception:
            return True  # it needs more than so plain a conversation, and only the data can show the answer
        return not self._special.isdisjoint(labels.tolist())

    def _span(self, text: str, messages: list[Message], at: int, tools: Any) -> tuple[int, int]:
        """Find an answer in the text, as the part that changes when another answer takes its place.

        Few templates mark their answers, and many trim them or write earlier turns in another way.
        """
        others = [*messages[:at], {"role": "assistant", "content": _STAND_IN}, *messages[at + 1 :]]
        head, found, tail = self._render(others, tools).partition(_STAND_IN)
        if not found:
            raise ValueError(f"the chat template leaves out the answer in message {at}")
        start, after = _shared_length(head, text), _shared_length(tail[::-1], text[::-1])
        if start < len(head):  # the template has filled in a part, such as an empty thought, of the stand-in
            prompt = self._render(messages[:at], tools, add_generation_prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, max(len(text) - after, start)

    def _render(self, messages: list[Message], tools: Any, **options: Any) -> str:
        if self.wants_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        return str(
            self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self.template, tokenize=False, **options
            )
        )


def _shared_length(part: str, text: str) -> int:
    """Return the number of characters with which both begin."""
    return len(part) if text.startswith(part) else sum(takewhile(bool, map(eq, part, text)))
