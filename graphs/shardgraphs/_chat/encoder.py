"""Turning a sample into the tokens and labels of its conversations."""

from __future__ import annotations

import datetime
import importlib
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

import shardpipes as sp
from shardgraphs._chat.answers import Transcript
from shardgraphs._chat.images import images_in, with_marks_as_places, with_places
from shardgraphs._chat.marks import Span
from shardgraphs._chat.messages import ImagePlace, MessageReader
from shardgraphs._chat.records import Conversation, RecordReader
from shardgraphs._chat.template_choice import chosen_templates
from shardgraphs._chat.tokenized import SpanTokenizer
from shardgraphs._chat.tokens import Tokens
from shardgraphs._chat.vision import vision_of


class Encoder:
    """Its arguments are the options of the graph `conversations`."""

    def __init__(
        self,
        processor: Any,
        *,
        messages_field: str,
        ignore_fields: Iterable[str] | str,
        encoding: str | None,
        chat_template: str | None,
        chat_template_kwargs: Mapping[str, Any] | None,
        date: datetime.date | str,
        image_folder: str | os.PathLike[str] | None,
        image_token: str | None,
        image_tokens: int | None,
        transform: Any,
        exif_rotate: bool,
    ) -> None:
        if isinstance(processor, str | os.PathLike):
            processor = importlib.import_module("transformers").AutoProcessor.from_pretrained(processor)
        self.tokenizer = getattr(processor, "tokenizer", processor)
        if not getattr(self.tokenizer, "is_fast", False):
            raise sp.GraphError(
                f"tokenizer must be a fast tokenizer or a processor of transformers: {processor!r:.40}"
            )
        self._tokenize = SpanTokenizer(self.tokenizer)
        self.vision = vision_of(processor, image_token, image_tokens, transform, exif_rotate)
        self._image_token = self.vision.token if self.vision else None
        self._folder = None if image_folder is None else os.fspath(image_folder)
        self._plain, self._for_tools = chosen_templates(
            processor, chat_template, chat_template_kwargs, date, self._image_token
        )
        ignored = frozenset(ignore_fields.split(";") if isinstance(ignore_fields, str) else ignore_fields)
        fields = self._plain.fields | self._for_tools.fields
        self._reader = RecordReader(MessageReader(ignored, fields), messages_field.split(";"), encoding)

    def conversation(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a sample's one conversation under "tokens", and its images still encoded."""
        record = self._reader.record(sample)
        return self._encoded(sample, record, [self._reader.conversation(record)])

    def pair(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return the same for a chosen and a rejected conversation, which have the same images."""
        record = self._reader.record(sample)
        return self._encoded(sample, record, self._reader.pair(record))

    def _encoded(
        self, sample: Mapping[str, Any], record: Mapping[str, Any], conversations: list[Conversation]
    ) -> dict[str, Any]:
        if self.vision is not None:
            conversations = [
                one._replace(messages=with_marks_as_places(one.messages)) for one in conversations
            ]
        messages, ignored = conversations[0].messages, self._reader.message.ignored
        members = (
            {name: value for name, value in sample.items() if name not in ignored} if ignored else sample
        )
        images = images_in(members, record, messages, self._folder)
        if self.vision is None and (
            images or any(isinstance(part, ImagePlace) for message in messages for part in message.parts)
        ):
            raise ValueError("the sample has images. Give a processor, or image_tokens and transform")
        expansions = self.vision.expansions(images) if self.vision else []
        return {name: sample[name] for name in ("__key__", "__url__") if name in sample} | {
            "tokens": [self._tokens(conversation, expansions) for conversation in conversations],
            "images": msgpack.packb(list(zip(images, expansions, strict=True))),
        }

    def _tokens(self, conversation: Conversation, expansions: list[str]) -> Tokens:
        messages, variables = conversation
        if not any(message.is_learnt for message in messages):
            raise ValueError("the conversation has no answer of the assistant to learn from")
        if self._image_token is not None:
            conversation = Conversation(with_places(messages, len(expansions), self._image_token), variables)
        template = self._for_tools if "tools" in variables else self._plain
        transcript = Transcript(template, conversation, self._image_token)
        text = _ExpandedText(transcript, self._image_token, expansions)
        learnt, quotes = transcript.learnt(), [(quote, quote + 1) for quote in transcript.quotes]
        spans = [*learnt, *quotes, *text.places, *transcript.results()]
        ids, spans = self._tokenize(text.text, text.moved(spans))
        if quotes and self.vision is not None:
            places = [first for first, _ in spans[len(learnt) :][: len(quotes)]]
            ids, spans = _spelled_out(ids, spans, places, self.vision.spelled_out)
        has_loss, unlearnt = np.zeros(len(ids), bool), spans[len(learnt) + len(quotes) :]
        for first, stop in spans[: len(learnt)]:
            has_loss[first:stop] = True
        # A model would predict the first token from the conversation ahead of this one in its row.
        for first, stop in [(0, 1), *unlearnt]:
            has_loss[first:stop] = False
        if not has_loss.any():
            raise ValueError("the chat template gives no token of the conversation's answers a loss")
        return Tokens(ids.astype(np.int32).tobytes(), has_loss.tobytes(), unlearnt[: len(text.places)])


def _spelled_out(
    ids: NDArray[np.int64], spans: list[Span], places: list[int], spelling: list[int]
) -> tuple[NDArray[np.int64], list[Span]]:
    """Put several tokens in place of the one at each of these places, and move the spans to match."""
    copies = np.ones_like(ids)
    copies[places] = len(spelling)
    moved, ids = np.r_[0, copies.cumsum()].tolist(), ids.repeat(copies)
    for place in places:
        ids[moved[place] : moved[place + 1]] = spelling
    return ids, [(moved[first], moved[stop]) for first, stop in spans]


class _ExpandedText:
    """The text of a conversation with the expansion of each image in place of its token."""

    def __init__(self, transcript: Transcript, token: str | None, expansions: list[str]) -> None:
        text, found = transcript.text, re.finditer(re.escape(token), transcript.text) if token else ()
        self.places = [one.span() for one in found if one.start() not in transcript.quotes]
        if len(self.places) != len(expansions):
            raise ValueError(
                f"it has {len(expansions)} image(s), and {len(self.places)} place(s) for one in its text"
            )
        self._ends, self._shifts, parts = [0], [0], []
        for (start, end), expansion in zip(self.places, expansions, strict=True):
            parts += [text[self._ends[-1] : start], expansion]
            self._ends.append(end)
            self._shifts.append(self._shifts[-1] + len(expansion) - (end - start))
        self.text = "".join([*parts, text[self._ends[-1] :]])

    def moved(self, spans: list[Span]) -> list[Span]:
        """Return where spans of the conversation's text are in this one."""
        return (
            [(self._position(start), self._position(end)) for start, end in spans] if self.places else spans
        )

    def _position(self, before: int) -> int:
        return before + self._shifts[bisect_right(self._ends, before) - 1]
