"""The stage that groups members into samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from shardpipes._errors import GraphError, SampleError
from shardpipes._formats.tar.member_names import KEY_RULES, KeyRule, first_dot
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Kind, Stage
from shardpipes._model.item import Deferred, Form, Item, Move, Origin, State, Stream, detached, load
from shardpipes._model.references import labels
from shardpipes._model.state_notes import IDENTITY
from shardpipes._plan.plan import Node
from shardpipes._stages.read.load_tar import LoadTar
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.replay_check import ReplayCheck, item_identity


@builtin
def group_by_key(
    pipe: Pipe, key: Literal["first_dot", "last_dot"] | Callable[[str], tuple[str, str] | None] = "first_dot"
) -> Pipe:
    """Samples: dicts of `__key__`, `__url__`, and each member's bytes under its lower-case extension.

    `key` says where in a file's base name the key ends, or is a function from a member's name to
    `(key, field)`, or to `None` for a member to leave out.
    """
    name = _Group.name
    if not callable(key) and key not in KEY_RULES:
        raise GraphError(f'key must be "first_dot", "last_dot" or a function, not {key!r}.', stage=name)
    if pipe._info.kind is not Kind.MEMBERS:
        advice = " Put .load_tar() before it." if pipe._info.kind is not Kind.SAMPLES else ""
        raise GraphError(f"it works on tar members, but gets {pipe._info.kind.value}.{advice}", stage=name)
    between = pipe
    while not isinstance(between._stage, LoadTar):
        if between._stage.name not in ("filter", "map", "map_dict") or key != "first_dot":
            raise GraphError(
                f"{between._label} between load_tar and group_by_key would tear samples apart. Move it after "
                "group_by_key.",
                stage=name,
            )
        between = between._inputs[0]
    stage = _Group(key if callable(key) else KEY_RULES[key], follows_load_tar=between is pipe)
    return pipe._then(stage, kind=Kind.SAMPLES)


@dataclass
class _Group(Stage):
    rule: KeyRule
    follows_load_tar: bool
    name = "group_by_key"
    defers = True
    moves = True  # those from load_tar, its only input that gives tickets

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if not isinstance(loader := node.input.stage, LoadTar):
            return _group_neighbours(node.input.run(context, state))
        if self.rule in KEY_RULES.values():
            return loader.samples(node.input, context, state, self.rule)
        samples = partial(loader.samples, node.input, replace(context, tickets=False), rule=self.rule)
        return _with_checked_keys(samples, state, ReplayCheck(node.label, node.salt, context, IDENTITY))

    def length(self, node: Node, context: Context) -> int | None:
        loader = node.input.stage
        return (
            loader.count(node.input, context)
            if isinstance(loader, LoadTar) and self.rule is first_dot
            else None
        )

    def signature(self) -> dict[str, Any]:
        return {
            "key": next((name for name, rule in KEY_RULES.items() if rule is self.rule), "function"),
            "input": "load_tar" if self.follows_load_tar else "a map or filter of members",
        }


def _with_checked_keys(samples: Callable[[State], Stream], state: State, check: ReplayCheck) -> Stream:
    """A position counts samples, and a user's key function decides what a sample is.

    So the note has the state ahead of the last sample, which a resume reads again to compare its key.
    """
    before = state if check.saved is None else check.saved[0]
    stream = samples(before)
    if check.saved is not None:
        again = next(stream, None)
        if again is None or item_identity(again[0]) != check.saved[1]:
            raise check.failure()
        before = again[1]
    for item, after in stream:
        yield item, check.record(after, (before, item_identity(item)))
        before = after


def _group_neighbours(members: Stream) -> Stream:
    """For members that other stages have filtered or changed on their way here."""
    fields: dict[str, Item] = {}
    uid, origin, before = 0, None, None
    for member, after in members:
        url, name, *source = member[1]
        key, field = first_dot(name) or (name, "")
        if fields and ((url, key, *source) != origin or field.lower() in fields):
            yield (uid, origin, _Grouped, fields), before
            fields = {}
        fields[field.lower()] = member
        uid, origin, before = member[0], (url, key, *source), after
    if fields:
        yield (uid, origin, _Grouped, fields), before


class _Grouped(Deferred):
    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> dict[str, Any]:
        sample = labels(origin)
        for field, item in data.items():
            member = load(item)
            if not isinstance(member, dict) or member.get("name") != item[1][1] or "data" not in member:
                raise SampleError(
                    'a stage ahead of it may change a member\'s "data" alone. To change keys, use its `key`.',
                    stage=_Group.name,
                    url=origin[0],
                    key=origin[1],
                )
            sample[field] = member["data"]
        return sample

    @classmethod
    def detached(cls, data: Any, move: Move) -> tuple[Form, Any]:
        return cls, {field: detached(item, move) for field, item in data.items()}
