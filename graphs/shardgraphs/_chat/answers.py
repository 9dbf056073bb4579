"""Finding what the model must generate in a conversation's text, and checking that nothing is missing."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from shardgraphs._chat.marks import MarkedText, Marker, Piece, Span, end_of_agreement
from shardgraphs._chat.records import Conversation
from shardgraphs._chat.template import Template


class _Stretch(NamedTuple):
    """The text from one mark of a message to another, with no mark of any other message in between."""

    message: int
    start: int
    end: int
    last_mark: int


class Transcript:
    """A conversation as its template writes it.

    An answer is learnt from the end of its generation prompt through the end of its turn. Both are found by
    writing the conversation up to that point. What one answer shows is used for the like ones after it, so
    that the work grows with the number of turns and not with its square.
    """

    def __init__(self, template: Template, conversation: Conversation, image_token: str | None) -> None:
        self._template, (self._messages, self._variables) = template, conversation
        marker = Marker(image_token)
        self.text = template.text(template.turns(self._messages), self._variables)
        self._turns = template.turns(self._messages, marker)
        self._marked = template.marked(self._turns, self._variables)
        if self._marked.text != self.text:
            at = end_of_agreement(self.text, 0, self._marked.text)
            raise ValueError(
                "the chat template rewrites the text of a message, so its answers cannot be told apart, near "
                f"{self.text[max(at - 30, 0) : at + 30]!r}"
            )
        self._check_nothing_is_left_out(marker.pieces)
        self.quotes = self._marked.quotes
        """Where an answer has the image token as text."""
        self._stretches = self._stretches_of(marker.pieces)
        self._turn_ends = set(template.turn_ends)
        self._prompts: dict[str, set[str]] = defaultdict(set)
        """For each role, the texts that have led from the end of such a message to the start of an answer."""
        self._starts: dict[tuple[str, str], int] = {}
        """Where an answer has started in the text between it and a message of this role."""

    def learnt(self) -> list[Span]:
        """Return the spans of the text that have a loss."""
        answers = [number for number, message in enumerate(self._messages) if message.role == "assistant"]
        places = defaultdict(list)
        for place, stretch in enumerate(self._stretches):
            places[stretch.message].append(place)

        def spans(are_learnt: bool) -> list[Span]:
            chosen = (number for number in answers if self._messages[number].is_learnt == are_learnt)
            return [span for number in chosen for span in self._spans(number, places[number])]

        if not self._template.marks_generation:
            return spans(True)
        unlearnt = spans(False)
        return [
            (start, end)
            for start, end in self._marked.generated
            if not any(first < end and start < last for first, last in unlearnt)
        ]

    def results(self) -> list[Span]:
        """Return the spans of the tools' results, which some templates write within an answer."""
        return [
            (stretch.start, stretch.end)
            for stretch in self._stretches[1:-1]
            if self._messages[stretch.message].role == "tool"
        ]

    def _stretches_of(self, pieces: list[Piece]) -> list[_Stretch]:
        """Return the stretches in the order of the text, between two empty ones for its start and end."""
        positions, stretches = self._marked.positions, [_Stretch(-1, 0, 0, -1)]
        for message, group in groupby(positions, lambda mark: pieces[mark // 2].message):
            marks = list(group)
            stretches.append(_Stretch(message, positions[marks[0]], positions[marks[-1]], marks[-1]))
        return [*stretches, _Stretch(len(self._messages), len(self.text), len(self.text), -1)]

    def _check_nothing_is_left_out(self, pieces: list[Piece]) -> None:
        messages, is_commentary = self._messages, False
        last = max((number for number, one in enumerate(messages) if one.role == "assistant"), default=-1)
        for index, (number, kind) in enumerate(pieces):
            message = messages[number]
            if self._marked.has(index) or (kind == "reasoning" and (number < last or not message.is_learnt)):
                continue
            if kind == "text" and message.calls and number < last:
                # gpt-oss takes the text beside a call as reasoning, and writes it only in the latest turn.
                is_commentary = is_commentary or bool((then := self._until(number + 1)) and then.has(index))
                if is_commentary:
                    continue
            raise ValueError(
                f"the chat template leaves out the {kind} of message {number}, of the role {message.role!r}. "
                "Pass a chat_template that writes it, or change the data"
            )
        has_calls = any(message.calls for message in messages)
        if has_calls and not self._template.writes_arguments and self._is_the_same_without_arguments():
            raise ValueError(
                "the chat template leaves out the arguments of its tool calls. Pass a chat_template that "
                "writes them"
            )
        tools = [tool.get("function", tool).get("name", "") for tool in self._variables.get("tools") or ()]
        missing = ["tools"] * (not all(name in self.text for name in tools))
        missing += ["documents"] * ("documents" in self._variables and not self._template.reads_documents)
        if missing:
            raise ValueError(
                f"the chat template leaves out the row's {missing[0]}. Pass a chat_template that writes "
                f"them, or ignore_fields=[{missing[0]!r}]"
            )

    def _is_the_same_without_arguments(self) -> bool:
        emptied = [
            replace(message, calls=[call._replace(arguments={}) for call in message.calls])
            for message in self._messages
        ]
        turns = self._template.turns(emptied)
        has_arguments = turns != self._template.turns(self._messages)
        return has_arguments and self._template.text(turns, self._variables) == self.text

    def _until(self, count: int, with_prompt: bool = False) -> MarkedText | None:
        """Write the first messages alone, unless the template refuses a conversation that ends there."""
        if count in (0, len(self._turns)):
            return self._marked if count else None
        try:
            return self._template.marked(self._turns[:count], self._variables, with_prompt)
        except Exception:
            return None

    def _ending(self, earlier: MarkedText) -> tuple[int, str]:
        """Return where the last mark of a shorter text is in the whole one, and what follows it there.

        Ahead of that mark the two may differ, since templates write the latest turn in another way.
        """
        mark = next((mark for mark in reversed(earlier.positions) if mark in self._marked.positions), -1)
        return self._marked.positions.get(mark, 0), earlier.text[earlier.positions.get(mark, 0) :]

    def _spans(self, number: int, places: list[int]) -> list[Span]:
        if not places:
            return self._spans_of_empty_answer(number)
        starts = [self._start(places[0]), *(self._stretches[place].start for place in places[1:])]
        return list(zip(starts, map(self._end, places), strict=True))

    def _spans_of_empty_answer(self, number: int) -> list[Span]:
        prompted, answered = self._until(number, with_prompt=True), self._until(number + 1)
        if prompted is None or answered is None:
            return []
        start, end = (end_of_agreement(self.text, *self._ending(one)) for one in (prompted, answered))
        if not self._template.has_prompt:
            start = end_of_agreement(self.text, start, self._template.prompt)
        return [(start, self._through_end_token(start, max(start, end)))]

    def _start(self, place: int) -> int:
        before, own = self._stretches[place - 1 : place + 1]
        gap = self.text[before.end : own.start]
        if not self._template.has_prompt and self._template.prompt in gap:
            return self._after_usual_prompt(before.end, own.start)
        role = self._messages[before.message].role if 0 <= before.message == own.message - 1 else None
        cue = self._template.after_question
        is_as_tried = role == "user" and self._variables.keys() <= {"tools"}
        if is_as_tried and cue.strip() and 0 <= gap.find(cue) == len(gap) - len(cue):
            return own.start
        if role is not None:
            if (role, gap) in self._starts:
                return before.end + self._starts[role, gap]
            if known := [len(prompt) for prompt in self._prompts[role] if gap.startswith(prompt)]:
                return before.end + max(known)
        if (prompted := self._until(own.message, with_prompt=True)) is None:
            return self._after_usual_prompt(before.end, own.start)
        anchor, prompt = self._ending(prompted)
        start = min(end_of_agreement(self.text, anchor, prompt), own.start)
        if start < max(before.end, anchor + len(prompt) - len(self._template.prompt)):
            start = self._after_usual_prompt(before.end, own.start)  # the texts part ahead of the prompt
        if role is not None and anchor == before.end:
            self._starts[role, gap] = start - anchor
            self._prompts[role] |= {prompt} if prompt.strip() else set()
        return start

    def _after_usual_prompt(self, start: int, end: int) -> int:
        """Look for the generation prompt by its start, since an earlier answer may have only some of it."""
        prompt = self._template.prompt
        opening = re.match(r"\s*.[^<\n]*", prompt)
        found = self.text.rfind(opening[0], start, end) if opening else -1
        return end if found < 0 else min(end_of_agreement(self.text, found, prompt), end)

    def _end(self, place: int) -> int:
        own, after = self._stretches[place : place + 2]
        if after.message == own.message + 1:
            found = ((self.text.find(token, own.end, after.start), token) for token in self._turn_ends)
            if ends := [at + len(token) for at, token in found if at >= 0]:
                return min(ends)
        answered, special = self._until(own.message + 1), self._template.special_token
        if answered is None or own.last_mark not in answered.positions:
            ends = [token.end() for token in special.finditer(self.text, own.end, after.start)]
            return self._through_end_token(own.end, max(ends, default=after.start))
        closing = answered.after(own.last_mark)
        end = self._through_end_token(
            own.end, min(end_of_agreement(self.text, own.end, closing), after.start)
        )
        self._turn_ends |= {
            token[0] for token in special.finditer(self.text, own.end, end) if token.end() == end
        }
        return end

    def _through_end_token(self, start: int, end: int) -> int:
        """Move the end of a turn to the token at which a model stops, which may be just ahead or behind."""
        template, end = self._template, start + len(self.text[start:end].rstrip())
        tokens = list(template.special_token.finditer(self.text, start, end))
        for token in tokens:
            if token[0] in (*template.turn_ends, template.eos_token):
                return token.end()
        if tokens and tokens[-1].end() == end:
            return end
        following = template.special_token.search(self.text, end)
        return following.end() if following and not self.text[end : following.start()].strip() else end
