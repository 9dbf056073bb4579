"""A chat template, and the form in which it takes messages, which a few short conversations show."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import shardpipes as sp
from shardgraphs._chat.marks import MarkedText, Marker, end_of_agreement, with_generation_marks
from shardgraphs._chat.messages import REASONING_FIELDS, Call, ImagePlace, Message

Turn = dict[str, Any]
"""A message as a template takes it."""

_QUESTION, _ANSWER = Message("user", ["question"]), Message("assistant", ["answer"])
_CALL = Message("assistant", [""], calls=[Call("look_up", {"word": "tern"}, {"id": "123456789"})])
_RESULT = Message("tool", ["bird"], others={"name": "look_up", "tool_call_id": "123456789"})
_TOOL = {
    "name": "look_up",
    "description": "Look it up.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "What."}}},
}


class Template:
    """Writes conversations as text.

    Attributes:
        fields: The names that the template looks up in anything.
        prompt: The generation prompt, after a question and with the graph's own variables.
        has_prompt: Whether the template writes that itself. Otherwise it is what begins every answer.
        after_question: All that follows the text of a question up to the end of that prompt.
        turn_ends: The special token that ends a plain answer, if there is one.
        writes_arguments: Whether a short conversation has shown that it writes the arguments of a call.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str,
        variables: Mapping[str, Any],
        date: datetime.date,
        image_token: str | None,
    ) -> None:
        _compiled(source)  # so that an error in its syntax is raised now
        self.eos_token, self._image_token, self._source = tokenizer.eos_token, image_token, source
        # A run must give the same tokens on the day when it resumes, so the template's clock stands still.
        clock = {"strftime_now": date.strftime}
        self._variables = {
            "tools": None,
            "documents": None,
            **tokenizer.special_tokens_map,
            **clock,
            **variables,
        }
        self._marked_source = with_generation_marks(self._source)
        self.marks_generation = self._marked_source != self._source
        self.fields = frozenset(re.findall(r"""(?:[\w\]]\.|['"](?=\w+['"]))(\w+)""", source))
        self.reads_documents = "documents" in source
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted(filter(str.strip, special), key=len, reverse=True)
        self.special_token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        self._last_answer_end = self._last_call_end = ""
        self._takes_image_parts = self._takes_json_text = self._wraps_tools = False
        self._takes_parts, self._tried_variables = False, dict[str, Any]()
        for variables in ({}, {"tools": [{"type": "function", "function": _TOOL}]}, {}):
            self._tried_variables = variables
            if self._choose("_takes_parts", lambda: self._writes_all([_QUESTION, _ANSWER])):
                break
        self._choose("_wraps_tools", self._writes_tools)
        self.writes_arguments = self._choose("_takes_json_text", self._writes_calls)
        self._takes_image_parts = image_token is not None
        self._takes_image_parts = _holds(self._writes_images_in_place)
        self.prompt, self.after_question, self.has_prompt = "", "", True
        self.turn_ends: tuple[str, ...] = ()
        if not self.marks_generation and _holds(self._leaves_last_answer_open):
            self._choose_last_ends()
        with suppress(Exception):  # it needs more than so plain a conversation, and the data will show what
            self._find_prompt_and_end()

    def turns(self, messages: list[Message], marker: Marker | None = None) -> list[Turn]:
        """Return the messages in the template's form, with marks if there is a marker."""
        return [self._turn(message, number, marker) for number, message in enumerate(messages)]

    def text(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        return self._render(self._source, turns, variables, with_prompt=False)

    def marked(
        self, turns: list[Turn], variables: Mapping[str, Any], with_prompt: bool = False
    ) -> MarkedText:
        return MarkedText(self._render(self._marked_source, turns, variables, with_prompt))

    def _render(self, source: str, turns: list[Turn], variables: Mapping[str, Any], with_prompt: bool) -> str:
        variables = {**self._variables, **variables}
        if self._wraps_tools and variables.get("tools"):
            variables["tools"] = [
                {"type": "function", "function": tool} if "name" in tool else tool
                for tool in variables["tools"]
            ]
        text = str(_compiled(source).render(variables, messages=turns, add_generation_prompt=with_prompt))
        if with_prompt or turns[-1]["role"] != "assistant":
            return text
        return text + (self._last_call_end if "tool_calls" in turns[-1] else self._last_answer_end)

    def _turn(self, message: Message, number: int, marker: Marker | None) -> Turn:
        turn = {**message.others, "role": message.role, "content": self._content(message, number, marker)}
        if thought := message.reasoning:
            thought = marker.whole(thought, number, "reasoning") if marker else thought
            turn |= dict.fromkeys(REASONING_FIELDS, thought)
        if message.calls:
            turn["tool_calls"] = [self._call(call, number, marker) for call in message.calls]
        return turn

    def _content(self, message: Message, number: int, marker: Marker | None) -> str | list[dict[str, str]]:
        parts = message.parts
        has_images = len(parts) != 1 or not isinstance(parts[0], str)
        if has_images and not (parts and self._takes_image_parts):
            token = self._image_token
            parts = ["".join(one if isinstance(one, str) else f"{token}{one.separator}" for one in parts)]
        if marker:
            parts = [
                marker.content(one, number, message.role) if isinstance(one, str) else one for one in parts
            ]
        if len(parts) == 1 and isinstance(parts[0], str) and not self._takes_parts:
            return parts[0]
        return [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in parts]

    def _call(self, call: Call, number: int, marker: Marker | None) -> dict[str, Any]:
        name, arguments = call.name, call.arguments
        if self._takes_json_text:
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except json.JSONDecodeError as error:
                raise ValueError(f"the arguments of its call of {name!r} are not JSON: {error}") from None
        if marker:
            name = marker.whole(name, number, "tool call")
            arguments = (
                marker.whole(arguments, number, "tool call") if isinstance(arguments, str) else arguments
            )
        return {**call.ids, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _choose(self, setting: str, works: Callable[[], bool]) -> bool:
        """Turn a setting on if the template works only with it. Return whether it works either way."""
        for value in (False, True):
            setattr(self, setting, value)
            if _holds(works):
                return True
        setattr(self, setting, False)
        return False

    def _tried(self, messages: list[Message], with_prompt: bool = False, **variables: Any) -> MarkedText:
        return self.marked(self.turns(messages, Marker()), self._tried_variables | variables, with_prompt)

    def _writes_all(self, messages: list[Message]) -> bool:
        written = self._tried(messages)
        return all(map(written.has, range(len(messages))))

    def _writes_tools(self) -> bool:
        return "look_up" in self._tried([_QUESTION, _ANSWER], tools=[_TOOL]).text

    def _writes_calls(self) -> bool:
        text = self._tried([_QUESTION, _CALL], tools=[_TOOL]).text
        return "tern" in text and "'tern'}" not in text  # that would be Python's way to write an object

    def _writes_images_in_place(self) -> bool:
        """LLaVA's template moves a message's images to its start, and others take no image at all."""
        written = self._tried([Message("user", ["before", ImagePlace(), "after"]), _ANSWER])
        between = written.text[written.positions[1] : written.positions[2]]
        return self._image_token is not None and self._image_token in between

    def _leaves_last_answer_open(self) -> bool:
        return self.special_token.search(self._tried([_QUESTION, _ANSWER]).after(3)) is None

    def _choose_last_ends(self) -> None:
        """GLM's template ends an answer only by opening the next turn, so the last one needs that token."""
        answer_end = self._token_between(_ANSWER, _QUESTION) or self.eos_token
        if not answer_end:
            raise sp.GraphError(
                "The chat template ends an answer with no special token, and the tokenizer has no eos_token, "
                "so a model could not learn to stop. Set one, or pass a chat_template that ends its answers."
            )
        self._last_answer_end, self._last_call_end = (
            answer_end,
            self._token_between(_CALL, _RESULT) or answer_end,
        )

    def _token_between(self, answer: Message, following: Message) -> str | None:
        with suppress(Exception):  # it takes no such messages
            last, earlier = (self._tried([_QUESTION, answer, *more]) for more in ([], [following]))
            end = end_of_agreement(earlier.text, earlier.positions[3], last.after(3))
            found = self.special_token.match(earlier.text[end:].lstrip())
            return found[0] if found else None
        return None

    def _find_prompt_and_end(self) -> None:
        asked, prompted = (self._tried([_QUESTION], with_prompt) for with_prompt in (False, True))
        last, earlier = self._tried([_QUESTION, _ANSWER]), self._tried([_QUESTION, _ANSWER] * 2)
        text, (question_end, start, end) = earlier.text, (earlier.positions[mark] for mark in (1, 2, 3))
        self.prompt = prompted.text[end_of_agreement(prompted.text, 0, asked.text) :]
        self.after_question = prompted.after(1)
        header = text[end_of_agreement(text, question_end, asked.after(1)) : start]
        if not self.prompt and header.strip():
            self.prompt, self.has_prompt = header, False
        # An answer may end in several tokens. One that is followed by a word opens the next turn.
        token, own_end = self.special_token.pattern, end_of_agreement(text, end, last.after(3))
        found = re.compile(rf"({token})(?:({token})(?!\w))*").search(last.after(3))
        ends = [
            one for one in self.special_token.finditer(text, end, own_end) if found and one[0] in found[0]
        ]
        following = re.match(rf"\s*({token})", text[end:])
        self.turn_ends = (ends[-1][0],) if ends else (following[1],) if following else ()


def _holds(check: Callable[[], bool]) -> bool:
    """A template may raise any error for what it does not take."""
    try:
        return check()
    except Exception:
        return False


@lru_cache
def _compiled(source: str) -> Any:
    """This is the sandboxed template of `apply_chat_template`, which would first copy all messages twice."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for a ChainMap
    return template
