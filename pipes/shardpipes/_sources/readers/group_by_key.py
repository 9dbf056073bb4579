"""The stage that groups members into samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from shardpipes._errors import GraphError, SampleError
from shardpipes._formats.tar.member_names import KEY_RULES, KeyRule, first_dot
from shardpipes._formats.tar.tar_format import TarFormat
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of, inputs_of, label_of, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import Behaviour, Drops, Effect, Stage
from shardpipes._model.blocks import one_by_one
from shardpipes._model.digests import item_identity
from shardpipes._model.item import Deferred, Form, Item, Move, Origin, State, Stream, detached, load
from shardpipes._model.references import labels
from shardpipes._model.state_notes import IDENTITY
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._sources.readers.load_tar import LoadTar
from shardpipes._sources.readers.read_shards import ReadShards

Key: TypeAlias = Literal["first_dot", "last_dot"] | Callable[[str], tuple[str, str] | None]


def key_rule(stage: str, key: Key) -> KeyRule:
    if not callable(key) and key not in KEY_RULES:
        raise GraphError(f'key must be "first_dot", "last_dot" or a function, not {key!r}.', stage=stage)
    return key if callable(key) else KEY_RULES[key]


@builtin
def group_by_key(pipe: Pipe, key: Key = "first_dot") -> Pipe:
    """Group members into dicts of `__key__`, `__url__`, and each member's bytes under its extension.

    Extensions are put in lower case. `key` says where in a file's base name the key ends. It may also be a
    function from a member's name to `(key, field)`, or to `None` for a member to leave out.
    """
    name, rule = _Group.name, key_rule(_Group.name, key)
    if info_of(pipe).kind is not Kind.MEMBERS:
        advice = " Put .load_tar() before it." if info_of(pipe).kind is not Kind.SAMPLES else ""
        raise GraphError(f"it works on tar members, but gets {info_of(pipe).kind.value}.{advice}", stage=name)
    between = pipe
    while not isinstance(stage_of(between), LoadTar):
        if not _is_a_map_or_filter(stage_of(between)) or key != "first_dot":
            raise GraphError(
                f"{label_of(between)} between load_tar and group_by_key would tear samples apart. Move "
                "it after group_by_key.",
                stage=name,
            )
        between = inputs_of(between)[0]
    skips = Drops.BAD_ITEMS in stage_of(between).behaviour.drops
    samples = TarFormat(rule=rule, skips_bad_samples=skips)
    return add_stage(pipe, _Group(samples, between is pipe), kind=Kind.SAMPLES, shard_format=samples)


def _is_a_map_or_filter(stage: Stage) -> bool:
    return isinstance(stage, ItemStage) and bool(stage.functions) and not stage.fans_out


@dataclass
class _Group(Operator):
    """It runs by itself only if a map or a filter stands between `load_tar` and it."""

    shard_format: TarFormat
    follows_load_tar: bool
    name = "group_by_key"
    behaviour = Behaviour(Effect.WRAPS, Drops.BY_POSITION)

    def fused_with(self, earlier: Stage) -> Stage | None:
        if not isinstance(earlier, LoadTar):
            return None
        reader = ReadShards if self.shard_format.rule in KEY_RULES.values() else _ReadWithUsersKeys
        return earlier.as_kind(reader, self.shard_format)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        return _group_neighbours(node.input.run(context, state))

    def signature(self) -> dict[str, Any]:
        return {
            "key": next(
                (name for name, rule in KEY_RULES.items() if rule is self.shard_format.rule), "function"
            ),
            "input": "load_tar" if self.follows_load_tar else "a map or filter of members",
        }


class _ReadWithUsersKeys(ReadShards):
    """A position counts samples, and a user's key function decides what a sample is.

    So a note has the state ahead of the last sample, which a resume reads again to compare its key.
    """

    gives_blocks = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.behaviour = Behaviour(Effect.READS, self.behaviour.drops | Drops.BY_FUNCTION)

    def run(self, node: Node, context: Context, state: State) -> Stream:
        group = node.fused[-1]
        check = ReplayCheck(group.label, group.salt, context, IDENTITY)
        before = state if check.saved is None else check.saved[0]
        stream = one_by_one(self.blocks(node, context, before))
        if check.saved is not None:
            again = next(stream, None)
            if again is None or item_identity(again[0]) != check.saved[1]:
                raise check.failure()
            before = again[1]
        for item, after in stream:
            yield item, check.record(after, (before, item_identity(item)))
            before = after


def _group_neighbours(members: Stream) -> Stream:
    """Group adjacent members that have the same key, after other stages have filtered or changed them."""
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
    """The form of such a sample, whose data has the item of each member under the name of its field."""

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
