"""The fingerprint of a graph: all that a saved position depends on, and a resume therefore compares."""

from __future__ import annotations

from collections import Counter
from typing import Any

from shardpipes._graph.pipe import Pipe
from shardpipes._graph.stage import Effect
from shardpipes._plan.nodes import PlanNode, nodes_of
from shardpipes._plan.split import choose_splits, splits_ahead_of

INPUTS = "sources"
"""The parameter with the name of each input and its number of entries. It is never a change by itself."""

_ANY_READER = "*"
_UNLESS_RECORDED: dict[tuple[str, str], Any] = {
    (_ANY_READER, "sections"): "",
    ("resample", "seed"): 0,
    ("with_epoch", "carry"): False,
    ("mix", "carry"): False,
    ("bucket", "max_total"): None,
    ("mux", "weights"): None,
    ("mux", "tokens"): False,
    ("mux", "schedule"): [],
    ("split_by_key", "by"): "__key__",
    ("sharding_filter", "lanes"): None,
}
"""Options that an earlier release did not have, with the values that its states imply."""

_MATTER_WITHIN_AN_EPOCH = (
    "digest of the items",
    "numbers of samples",
    "partner ",
    "split of the shards",
    "input",
    "field",
)
"""The starts of the parameters that may change between epochs, as they could in the first release."""


def fingerprint(pipe: Pipe, *, alone: bool = False) -> list[list[Any]]:
    """The stages that a position depends on, with their parameters.

    Ranks may each have a list of their own as a source, so a source's contents are recorded only if it is
    split among the ranks, or if this process reads `alone`.
    """
    return [entry for _, entry in recorded_nodes(choose_splits(nodes_of(pipe)), alone=alone)]


def recorded_nodes(root: PlanNode, *, alone: bool) -> list[tuple[PlanNode, list[Any]]]:
    """The entries of a graph's fingerprint, each with its node."""
    entries = []
    waiting = [(root, alone, False)]
    while waiting:  # from the output to the sources, and from right to left
        node, is_shared, is_entry = waiting.pop()
        stage = node.stage
        if stage.stands_for is not None:
            entries += recorded_nodes(choose_splits(nodes_of(stage.stands_for)), alone=is_shared)[::-1]
        elif not is_entry:
            places = Counter(stage.listed_after(len(node.inputs)))
            inputs_are_shared = is_shared or node.split is not None
            waiting += [(node, is_shared, True)] * places[0]
            for number, source in enumerate(node.inputs, 1):
                waiting += [(source, inputs_are_shared, False)] + [(node, is_shared, True)] * places[number]
        elif (signature := stage.signature()) is not None:
            parameters = {**signature, **_decisions(node), **(stage.contents() if is_shared else {})}
            entries.append((node, [stage.name, parameters]))
    return entries[::-1]


def _decisions(node: PlanNode) -> dict[str, Any]:
    """What a resume must know about the node's place in the graph."""
    if names := node.stage.input_names:
        counts = (len(recorded_nodes(source, alone=False)) for source in node.inputs)
        return {INPUTS: [list(pair) for pair in zip(names, counts, strict=True)]}
    methods = [split.split.value for split in splits_ahead_of(node) if split.split]
    return {"split of the shards": ", ".join(methods)} if node.effect is Effect.READS else {}


def between_epochs(stages: list[list[Any]]) -> list[list[Any]]:
    """The part of a fingerprint that a state with no position in an epoch is compared by."""
    return [
        [
            name,
            {key: value for key, value in parameters.items() if not key.startswith(_MATTER_WITHIN_AN_EPOCH)},
        ]
        for name, parameters in stages
    ]


def has_sections(stages: list[list[Any]]) -> bool:
    return any("sections" in parameters for _, parameters in stages)


def without_keys(stages: list[list[Any]], *keys: str) -> list[list[Any]]:
    return [[name, {key: value for key, value in own.items() if key not in keys}] for name, own in stages]


def difference(saved: list[list[Any]], current: list[list[Any]]) -> str | None:
    """The first change, in words."""
    if stage_names(saved) != stage_names(current):
        return f"its stages were {stage_names(saved)}, and are now {stage_names(current)}"
    for then, now in zip(saved, current, strict=True):
        for key, earlier in changed_keys(then, now).items():
            return describe(now, key, earlier)
    return None


def stage_names(stages: list[list[Any]]) -> str:
    return " > ".join(name for name, _ in stages)


def changed_keys(then: list[Any], now: list[Any]) -> dict[str, Any]:
    """The parameters of a stage that have changed, with their earlier values.

    A parameter that either side has not recorded is no change.
    """
    (name, before), (_, after) = then, now
    implied = {key: value for (stage, key), value in _UNLESS_RECORDED.items() if stage in (name, _ANY_READER)}
    after = {key: value for key, value in implied.items() if key in before} | after
    earlier = {key: before.get(key, implied.get(key, value)) for key, value in after.items()}
    return {key: value for key, value in earlier.items() if value != after[key] and key != INPUTS}


def describe(now: list[Any], key: str, earlier: Any) -> str:
    if key == "sections":
        return f"{now[0]} cuts its large files into other sections"
    if key == "schedule":
        return f"{now[0]}'s schedule has changed"
    option = "n" if (now[0], key) == ("with_epoch", "stop") else key
    return f"{now[0]}'s {option} changed from {earlier!r} to {now[1].get(key)!r}"
