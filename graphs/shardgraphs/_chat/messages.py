"""Reading one message, in OpenAI's or ShareGPT's style, so that no field is passed over in silence."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

IMAGE_MARK = "<image>"
"""Where an image stands in the text of a message, as in LLaVA's data."""
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_ROLES = {
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "bard", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **{role: role for role in ("system", "developer")},
}
_LOSS_FIELDS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training"], 1),
    "masked": 0,
}
"""The fields that say whether an answer has a loss, each with the value that says that it has."""
_METADATA = frozenset(
    ["name", "id", "tool_call_id", "index", "metadata", "timestamp", "annotations", "cache_control", "detail"]
)
"""Fields of messages and parts that hold nothing for a model to read, unless its template says so."""
_CALL_FIELDS = "tool_calls", "function_call"
_IMAGE_FIELDS = "image", "image_url", "url", "path"
_EMPTY: tuple[Any, ...] = None, "", [], {}


class ImagePlace(NamedTuple):
    """Where an image stands in a message."""

    source: Any = None
    """The image or its name, if the message has it."""
    separator: str = "\n"
    """What follows the image's token if that is written into the text."""


class Call(NamedTuple):
    name: str
    arguments: Any
    """An object, or the text that the data has in its place."""
    ids: dict[str, Any]


@dataclass
class Message:
    role: str
    parts: list[str | ImagePlace]
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    is_learnt: bool = False
    others: dict[str, Any] = field(default_factory=dict)
    """The remaining fields, which go to the template as they are."""


@dataclass
class MessageReader:
    ignored: Collection[str]
    """The fields that the user has said to leave out."""
    template_fields: Collection[str]
    """A field that is unknown here is accepted if the chat template reads it."""

    def __call__(self, turn: Any) -> Message:
        turn = json.loads(turn) if isinstance(turn, str) and turn[:1] == "{" else turn
        if not isinstance(turn, Mapping):
            raise TypeError(f"a conversation must be a list of messages, and {turn!r:.60} is no message")
        fields = self._fields(turn)
        written_role = fields.pop("from" if "from" in fields else "role", None)
        content = fields.pop("value" if "value" in fields else "content", None)
        if written_role is None:
            raise ValueError(f'a message needs "role" and "content", or "from" and "value", not {list(turn)}')
        if (role := _ROLES.get(str(written_role).lower())) is None:
            raise ValueError(
                f"nothing says whether to learn from the role {written_role!r}. The roles are {list(_ROLES)}"
            )
        message = Message(role, [], is_learnt=role == "assistant")
        if written_role == "function_call":
            fields["tool_calls"], content = content, ""
        if fields:
            content = self._read_beside_content(message, fields, content)
        if content is None and not (message.calls or message.reasoning or any(map(turn.get, self.ignored))):
            raise ValueError(f'a message of the role {role!r} has no "content". Its fields are {list(turn)}')
        self._read_content(message, "" if content is None else content)
        message.others = self._known(fields, "a message")
        return message

    def _fields(self, value: Mapping[str, Any]) -> dict[str, Any]:
        return {name: part for name, part in value.items() if part is not None and name not in self.ignored}

    def _known(self, fields: dict[str, Any], holder: str) -> dict[str, Any]:
        unknown = [
            name
            for name, value in fields.items()
            if name not in _METADATA and name not in self.template_fields and value not in _EMPTY
        ]
        if unknown:
            raise ValueError(
                f"{holder} has the fields {unknown}, which neither this graph nor the chat template reads. "
                f"Rename them, or pass ignore_fields={unknown} if the model does not need them"
            )
        return fields

    def _read_beside_content(self, message: Message, fields: dict[str, Any], content: Any) -> Any:
        """Move what is understood from `fields` into the message. Return the content, with any refusal."""
        marks = {name: fields.pop(name) for name in _LOSS_FIELDS if name in fields}
        if message.role != "assistant":
            if misplaced := [name for name in (*_CALL_FIELDS, *REASONING_FIELDS) if fields.get(name)]:
                raise ValueError(f"only an answer may have {misplaced[0]!r}, not the role {message.role!r}")
            return content
        for name, value in marks.items():
            if value not in (0, 1):
                raise ValueError(f"an answer's {name!r} must be 0, 1, false or true, not {value!r:.40}")
            message.is_learnt &= value == _LOSS_FIELDS[name]
        thoughts = [thought for name in REASONING_FIELDS if (thought := fields.pop(name, ""))]
        if any(not isinstance(thought, str) or thought != thoughts[0] for thought in thoughts):
            raise ValueError(f"an answer's reasoning must be one text, under any of {list(REASONING_FIELDS)}")
        message.reasoning = thoughts[0] if thoughts else ""
        for name in _CALL_FIELDS:
            message.calls += map(self._call, json_objects(fields.pop(name, None), name))
        refusal = fields.pop("refusal", None)
        if content and refusal and refusal != content:
            raise ValueError('an answer has both "content" and "refusal"')
        return refusal or content

    def _call(self, call: Mapping[str, Any]) -> Call:
        fields = self._fields(call)
        fields.pop("type", None)
        fields |= self._fields(fields.pop("function")) if isinstance(call.get("function"), Mapping) else {}
        if not isinstance(name := fields.pop("name", None), str) or not name:
            raise ValueError(f'a tool call needs a "name", and has {call!r:.80}')
        arguments = fields.pop("parameters" if "parameters" in fields else "arguments", "")
        return Call(name, {} if arguments == "" else arguments, self._known(fields, "a tool call"))

    def _read_content(self, message: Message, content: Any) -> None:
        if isinstance(content, str):
            message.parts = [content]
        elif isinstance(content, list) and content and all(map(_is_part, content)):
            for part in content:
                self._read_part(message, self._fields(part))
        elif content == [] and message.role != "tool":
            message.parts = [""]
        elif message.role == "tool" or type(content) in (int, float):
            message.parts = [json.dumps(content, ensure_ascii=False)]
        else:
            raise ValueError(
                f'the "content" of a message must be text, or a list of parts that each have a "type", not '
                f"{content!r:.60}"
            )

    def _read_part(self, message: Message, fields: dict[str, Any]) -> None:
        kind, is_answer = fields.pop("type"), message.role == "assistant"
        if kind in ("image", "image_url", "input_image") and not is_answer:
            sources = [fields.pop(name) for name in _IMAGE_FIELDS if name in fields]
            message.parts.append(ImagePlace(next(iter(sources), None)))
        elif kind in ("text", "input_text", "output_text", "refusal"):
            text = _text_of(kind, fields)
            if message.parts and isinstance(message.parts[-1], str):
                message.parts[-1] += text
            else:
                message.parts.append(text)
        elif kind in REASONING_FIELDS and is_answer and not message.parts:
            message.reasoning += _text_of(kind, fields)
        else:
            raise ValueError(
                f"a message of the role {message.role!r} has a part of the type {kind!r}, which is not read. "
                "Parts may be text, images in a prompt, and reasoning at the start of an answer"
            )
        if unread := [
            name for name, value in fields.items() if name not in _METADATA and value not in _EMPTY
        ]:
            raise ValueError(
                f"a part of the type {kind!r} has the fields {unread}, which are not read. Pass "
                f"ignore_fields={unread} if the model does not need them"
            )


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("type"), str)


def _text_of(kind: str, fields: dict[str, Any]) -> str:
    name = next((name for name in ("text", "value", "content", kind) if name in fields), "text")
    if not isinstance(text := fields.pop(name, None), str):
        raise ValueError(f'a part of the type {kind!r} needs a "text". Its other fields are {list(fields)}')
    return text


def json_objects(value: Any, name: str) -> list[Mapping[str, Any]]:
    """Return a field that holds one object or a list of them. The list, or each object, may be JSON text."""
    if not value:
        return []
    try:
        value = json.loads(value) if isinstance(value, str) else value
        values = value if isinstance(value, list) else [value] if value else []
        objects = [json.loads(one) if isinstance(one, str) else one for one in values]
    except json.JSONDecodeError as error:
        raise ValueError(f"{name!r} holds text that is not JSON ({error}): {error.doc!r:.60}") from None
    if not all(isinstance(one, Mapping) for one in objects):
        raise ValueError(f"{name!r} must hold objects, not {value!r:.60}")
    return objects
