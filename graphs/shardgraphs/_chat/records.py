"""Reading a row, in any of the usual layouts, as one conversation or as a chosen and a rejected one."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardgraphs._chat.messages import REASONING_FIELDS, Message, MessageReader, json_objects

_SOUND_AND_VIDEO = frozenset(
    "audio audios video videos speech wav flac mp3 ogg opus m4a aac mp4 webm mkv mov avi".split()  # noqa: SIM905
)
"""The names of fields, and the extensions of a tar's members, that hold what these graphs do not load."""
_MESSAGES_IN_JSON = re.compile(
    r'\[\s*\{(?=.*"(role|from)"\s*:)(?=.*"(content|value)"\s*:).*\]\s*$', re.DOTALL
)
_SWITCHES = None, "", "on", "off", True, False
"""Values of a row's field for reasoning that only say whether there is any."""
_QUESTIONS = "prompt", "instruction"
_ANSWERS = "completion", "output", "response"

Record = Mapping[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]
    """What else the chat template is given, such as `tools`."""


@dataclass
class RecordReader:
    message: MessageReader
    fields: list[str]
    """The names or paths under which a row may have its list of messages."""
    encoding: str | None

    def record(self, sample: Record) -> Record:
        """Return the fields of a row, or those of the member `json` of a tar's sample."""
        record: Any = sample
        if isinstance(member := sample.get("json"), bytes):
            record = json.loads(member if self.encoding is None else member.decode(self.encoding))
        elif isinstance(member, dict | list) and not any(field in sample for field in self.fields):
            record = member  # the source has decoded it
        record = {self.fields[0]: record} if isinstance(record, list) else record
        if not isinstance(record, Mapping):
            raise TypeError(f"its member json must hold an object or a list of messages, not {record!r:.60}")
        if sample.get("__url__", "").endswith(".parquet"):
            record = _without_nulls(dict(record))
        ignored = self.message.ignored
        for name, value in {**sample, **record}.items():
            if (
                name.rpartition(".")[2].lower() in _SOUND_AND_VIDEO
                and name not in ignored
                and _has_value(value)
            ):
                raise ValueError(
                    f"its field {name!r} is audio or video, which this graph does not load. To train on the "
                    f"text alone, pass ignore_fields=[{name!r}]"
                )
        return {name: value for name, value in record.items() if value is not None and name not in ignored}

    def conversation(self, record: Record) -> Conversation:
        if marks := [
            name
            for name in ("label", "kto_tag", "weight")
            if record.get(name) is False or (name == "weight" and record.get(name) == 0)
        ]:
            raise ValueError(
                f"its field {marks[0]!r} marks the answer as a bad one. Filter such rows out, or pass "
                f"ignore_fields={marks}"
            )
        question, answer = _first_of(record, _QUESTIONS), _first_of(record, _ANSWERS)
        if (turns := self._turns(record)) is not None:
            messages = self._messages(turns)
        elif question is not None and answer is not None:
            messages = self._prompt(record, question)
        else:
            raise ValueError(
                f"it has no messages under {' or '.join(self.fields)}. Its fields are {list(record)}. A row "
                'may also have "prompt" and "completion", or "instruction" and "output". '
                + (
                    'Pairs are for the graph "preferences"'
                    if "chosen" in record
                    else "Map other rows to those"
                )
            )
        if answer is not None and (turns is None or messages[-1].role != "assistant"):
            messages += self._completion(record[answer], _reasoning_of(record))
        _check_reasoning_is_in(messages, record)
        return self._with_context(messages, record)

    def pair(self, record: Record) -> list[Conversation]:
        """Return the chosen conversation and the rejected one. Only their completions are learnt."""
        names = "chosen", "rejected"
        if "preferred_output" in record and isinstance(record.get("input"), Mapping):  # OpenAI's layout
            names, record = ("preferred_output", "non_preferred_output"), {**record, **record["input"]}
        if not all(name in record for name in names):
            raise ValueError(f'it needs the fields "chosen" and "rejected". Its fields are {list(record)}')
        chosen, rejected = sides = [self._completion(record[name], {}) for name in names]
        if chosen[0].role != "assistant":  # each side is a whole conversation
            shared = 0
            while shared < min(map(len, sides)) - 1 and chosen[shared] == rejected[shared]:
                shared += 1
            prompt, sides = chosen[:shared], [side[shared:] for side in sides]
            self._check_prompt_is_in(prompt, record)
        elif (turns := self._turns(record)) is not None:
            prompt = self._messages(turns)
            if prompt[-1].role == "assistant" and "prompt" in record:  # the list is the chosen conversation
                prompt = self._prompt(record, "prompt")
        elif (question := _first_of(record, (*_QUESTIONS, "question", "input"))) is not None:
            prompt = self._prompt(record, question)
        else:
            raise ValueError(f'it has no "prompt" for its answers. Its fields are {list(record)}')
        if prompt and prompt[-1].role == "assistant" and chosen[0].role == "assistant":
            raise ValueError("its prompt ends in an answer, and so leaves nothing to be answered")
        if any(side[0].role != "assistant" for side in sides):
            raise ValueError("the chosen and the rejected conversation must be the same up to an answer")
        _check_reasoning_is_in([*prompt, *sides[0], *sides[1]], record)
        return [self._with_context(_unlearnt(prompt) + side, record) for side in sides]

    def _check_prompt_is_in(self, shared: list[Message], record: Record) -> None:
        stated = self._prompt(record, "prompt") if record.get("prompt") else []
        texts, wanted = (
            [part.strip() for one in messages for part in one.parts if isinstance(part, str)]
            for messages in (shared, stated)
        )
        if not all(any(one in text for text in texts) for one in wanted):
            raise ValueError(
                'its "prompt" is not what its chosen and rejected conversations begin with. To go by those, '
                "pass ignore_fields=['prompt']"
            )

    def _turns(self, record: Record) -> Any:
        return next(filter(None, (_at_path(record, field) for field in self.fields)), None)

    def _messages(self, turns: Any) -> list[Message]:
        turns = json.loads(turns) if isinstance(turns, str) and turns[:1] == "[" else turns
        if not isinstance(turns, list) or not turns:
            raise TypeError(f"a conversation must be a list of messages, not {turns!r:.60}")
        return list(map(self.message, turns))

    def _prompt(self, record: Record, question: str) -> list[Message]:
        """Return the messages ahead of a completion. Alpaca's rows add an input, and earlier rounds."""
        if _is_messages(record[question]):
            return _unlearnt(self._messages(record[question]))
        names = [name for name in dict.fromkeys([question, "input", "context"]) if record.get(name, "") != ""]
        if wrong := [name for name in names if not isinstance(record[name], str | int | float)]:
            raise TypeError(f"its field {wrong[0]!r} must be text, not {record[wrong[0]]!r:.60}")
        rounds = record.get("history") or []
        if not isinstance(rounds, list) or not all(isinstance(one, list) and len(one) == 2 for one in rounds):
            raise TypeError(f'its field "history" must be pairs of a question and an answer: {rounds!r:.60}')
        texts = [*(text for one in rounds for text in one), "\n".join(str(record[name]) for name in names)]
        return [
            self.message({"role": "assistant" if number % 2 else "user", "content": text})
            for number, text in enumerate(texts)
        ]

    def _completion(self, answer: Any, reasoning: Record) -> list[Message]:
        if _is_messages(answer) or isinstance(answer, Mapping):
            return self._messages([answer] if isinstance(answer, Mapping) else answer)
        return [self.message({"role": "assistant", "content": answer, **reasoning})]

    def _with_context(self, messages: list[Message], record: Record) -> Conversation:
        """Add the row's system prompt, and its variables for the template."""
        if name := next(filter(record.get, ("system", "system_prompt")), None):
            system = self.message({"role": "system", "content": record[name]})
            if messages[0].role != "system":
                messages = [system, *messages]
            elif messages[0].parts != system.parts:
                raise ValueError(
                    f"its field {name!r} is not its first message, which is a system prompt too. To use the "
                    f"message, pass ignore_fields=[{name!r}]"
                )
        variables = {"enable_thinking": record["enable_thinking"]} if "enable_thinking" in record else {}
        for given in json_objects(record.get("chat_template_kwargs"), "chat_template_kwargs"):
            variables |= given
        for name, variable in (("functions", "tools"), ("tools", "tools"), ("documents", "documents")):
            if objects := json_objects(record.get(name), name):
                variables[variable] = objects
        return Conversation(_with_results_in_order(messages), variables)


def _reasoning_of(record: Record) -> Record:
    return {name: record[name] for name in REASONING_FIELDS if record.get(name) not in _SWITCHES}


def _check_reasoning_is_in(messages: list[Message], record: Record) -> None:
    for name, thought in _reasoning_of(record).items():
        texts = (text for one in messages for text in (one.reasoning, *one.parts) if isinstance(text, str))
        if not any(str(thought).strip() in text for text in texts):
            raise ValueError(
                f"its field {name!r} belongs to none of its messages. Move it into an answer, or pass "
                f"ignore_fields=[{name!r}]"
            )


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates write no ids, so a model can pair results with calls only by their order."""
    for at, message in enumerate(messages):
        if len(message.calls) > 1:
            ids, following = (
                [call.ids.get("id") for call in message.calls],
                slice(at + 1, at + 1 + len(message.calls)),
            )
            results = {
                one.others.get("tool_call_id"): one for one in messages[following] if one.role == "tool"
            }
            if len(results) == len(ids) and results.keys() == set(ids):
                messages[following] = [results[one] for one in ids]
    return messages


def _is_messages(value: Any) -> bool:
    """Whether a prompt or an answer is a list of messages, which may be JSON text, and not itself a text."""
    return _MESSAGES_IN_JSON.match(value) is not None if isinstance(value, str) else isinstance(value, list)


def _unlearnt(messages: list[Message]) -> list[Message]:
    return [replace(message, is_learnt=False) for message in messages]


def _first_of(record: Record, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in record), None)


def _has_value(value: Any) -> bool:
    return bool(value) if isinstance(value, str | list | dict) else value is not None


def _at_path(record: Record, name: str) -> Any:
    """Return a field, or else the value at a path such as "json.meta.turns", or `None`."""
    value: Any = record
    for part in [name] if name in record else name.removeprefix("json.").split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _without_nulls(value: Any) -> Any:
    """In a Parquet file, each struct has every field that any other in its column has, filled with nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(part) for name, part in value.items() if part is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
