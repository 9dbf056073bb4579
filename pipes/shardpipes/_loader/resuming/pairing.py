"""Finding each stage of a saved fingerprint in today's, where a `mux` may have other inputs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from shardpipes._model.shard_table import match
from shardpipes._plan.fingerprint import INPUTS
from shardpipes._plan.nodes import PlanNode
from shardpipes._sources.list_shards import ListShards
from shardpipes._sources.mix import Mix

SHARD_SOURCES = ListShards.name, Mix.name


class Entry(NamedTuple):
    name: str
    parameters: dict[str, Any]
    subject: Any
    """Today's entries have their node here, and the saved ones their tables of shards, if any."""


class OtherInputs(NamedTuple):
    """The inputs that a stage had, if they were not today's in today's order."""

    names: list[str]
    places: list[int | None]
    description: list[str]
    surplus: Counter[str]
    """How many more entries of each name they had than today's."""


Pair = tuple[Entry, Entry, OtherInputs | None]


def paired(before: list[Entry], after: list[Entry]) -> list[Pair] | None:
    """Pair the entries from the sources on, or return `None` if the stages differ. It uses up both lists."""
    pairs: list[Pair] = []
    while before and after:
        then, now, inner, other = before.pop(), after.pop(), list[Pair](), None
        if then.name != now.name and not {then.name, now.name} <= set(SHARD_SOURCES):
            return None
        if INPUTS in then.parameters and INPUTS in now.parameters:
            old, new = _take_inputs(before, then), _take_inputs(after, now)
            if (heirs := _heirs(old, new)) != dict(zip(old, new, strict=False)) or len(old) != len(new):
                other = _other_inputs(old, new, heirs)
            for name in filter(heirs.__contains__, old):
                if (of_input := paired(old[name], new[heirs[name]])) is None:
                    return None
                inner += of_input
        pairs += [(then, now, other), *reversed(inner)]
    return None if before or after else pairs[::-1]


def with_earlier_inputs(node: PlanNode) -> PlanNode:
    """Put the inputs in their saved order. Any other stands in for one that is gone, and is never read."""
    if (places := node.stage.successors) is None:
        return node
    return replace(node, inputs=tuple(node.inputs[place or 0].transform(replace) for place in places))


def _take_inputs(entries: list[Entry], stage: Entry) -> dict[str, list[Entry]]:
    inputs = {}
    for name, count in reversed(stage.parameters[INPUTS]):
        inputs[name], entries[len(entries) - count :] = entries[len(entries) - count :], []
    return dict(reversed(inputs.items()))


def _heirs(old: dict[str, list[Entry]], new: dict[str, list[Entry]]) -> dict[str, str]:
    """Return today's name for each input that remains. One with the same data may have been renamed."""
    heirs: dict[str, str] = {}
    for has_same_name, needs_same_data in (True, True), (False, True), (True, False):
        for then, now in product(old, new):
            is_candidate = (then == now) == has_same_name and then not in heirs and now not in heirs.values()
            if is_candidate and (not needs_same_data or _has_same_data(old[then][0], new[now][0])):
                heirs[then] = now
    return heirs


def _has_same_data(then: Entry, now: Entry) -> bool:
    """Whether two sources are alike, or have any shard in common."""
    matches = (match(table, one) for table in then.subject or () for one in now.subject.stage.datasets)
    return then[:2] == now[:2] or any(found.found and not found.has_moved for found in matches)


def _other_inputs(
    old: dict[str, list[Entry]], new: dict[str, list[Entry]], heirs: dict[str, str]
) -> OtherInputs:
    description = [f"the source {name!r} was removed" for name in old if name not in heirs]
    description += [f"the source {name!r} was added" for name in new if name not in heirs.values()]
    surplus = Counter(entry.name for entries in old.values() for entry in entries)
    surplus.subtract(entry.name for entries in new.values() for entry in entries)
    places = [list(new).index(heirs[name]) if name in heirs else None for name in old]
    return OtherInputs(list(old), places, description or ["its sources are in another order"], surplus)
