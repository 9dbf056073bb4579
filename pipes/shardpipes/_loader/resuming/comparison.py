"""Comparing the graph of a state with today's, and rebuilding the former from the latter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardpipes._errors import StateError, shown
from shardpipes._formats.registry import format_of
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Effect
from shardpipes._io.urls import common_folder
from shardpipes._loader.resuming.pairing import SHARD_SOURCES, Entry, OtherInputs, paired, with_earlier_inputs
from shardpipes._loader.resuming.shards import compare_shards
from shardpipes._loader.state import SavedState
from shardpipes._model.keyed_random import digest
from shardpipes._model.shard_table import Dataset, ShardTable, match, plain_names
from shardpipes._plan.fingerprint import (
    between_epochs,
    changed_keys,
    describe,
    recorded_nodes,
    stage_names,
    without_keys,
)
from shardpipes._plan.nodes import PlanNode, nodes_of
from shardpipes._plan.split import choose_splits
from shardpipes._sources.list_shards import ListShards
from shardpipes._sources.mix import Mix
from shardpipes._sources.shard_source import ShardSource


@dataclass
class Comparison:
    """How the graph that a state was saved with differs from a pipe."""

    saved: SavedState
    pipe: Pipe
    is_thorough: bool = True
    """Whether to compare the sources of a mixture by their names and folders too."""
    changes: list[str] = field(default_factory=list)
    """Each difference, in words."""
    obstacles: list[str] = field(default_factory=list)
    """The reasons, if any, why the saved epoch cannot go on with these changes."""
    advice: str = ""
    """A sentence for the error, if the cause may be that a folder means something else now."""
    changed_nodes: dict[PlanNode, dict[str, Any]] = field(default_factory=dict)
    """The nodes of today's graph that have changed, each with the fields that it had."""

    def __post_init__(self) -> None:
        self._surplus: Counter[PlanNode] = Counter()
        self._root = choose_splits(nodes_of(self.pipe))
        nodes, stages = zip(*recorded_nodes(self._root, alone=True), strict=True)
        is_in_epoch = self.saved.position.under_way
        before, after = self.saved.graph, list(stages) if is_in_epoch else between_epochs(list(stages))
        if self.saved.position.keeps_files_whole or not is_in_epoch:
            before, after = without_keys(before, "sections"), without_keys(after, "sections")
        tables = iter(self.saved.shard_tables() or ())
        earlier = [
            Entry(name, own, next(tables, None) if name in SHARD_SOURCES else None) for name, own in before
        ]
        pairs = paired(
            earlier, [Entry(name, own, node) for (name, own), node in zip(after, nodes, strict=True)]
        )
        if pairs is None:
            self.changes.append(f"its stages were {stage_names(before)}, and are now {stage_names(after)}")
            self.obstacles += ["stages may not be added, removed or moved within an epoch."] * is_in_epoch
            return
        for then, now, inputs in pairs:
            node, entries = now.subject, (list(then[:2]), list(now[:2]))
            if isinstance(node.stage, ShardSource):
                self._compare_source(node, *entries, then.subject)
            else:
                self._compare_options(node, *entries, inputs)
        self.changes = list(dict.fromkeys(self.changes))  # the sources of a mux have the same stages

    def saved_graph(self) -> PlanNode:
        """Return the graph as it was saved, with today's functions."""
        graph = self._root.decide(self.changed_nodes).transform(with_earlier_inputs)
        return graph.transform(_described_anew)

    def _compare_options(
        self, node: PlanNode, then: list[Any], now: list[Any], inputs: OtherInputs | None
    ) -> None:
        stage: Any = node.stage
        changed = changed_keys(then, now)
        if inputs is None and not changed:
            return
        if inputs is None:
            self.changes += [describe(now, key, earlier) for key, earlier in changed.items()]
        else:
            self.changes += inputs.description
            stage = replace(
                stage, input_names=inputs.names, successors=inputs.places, inputs_today=len(node.inputs)
            )
            self._keep_later_salts(node, inputs)
        if not (fixed := [key for key in changed if not stage.may_change(key, changed[key])]):
            earlier = replace(stage, **{stage.changeable[key]: value for key, value in changed.items()})
            self.changed_nodes.setdefault(node, {})["stage"] = earlier
        elif self.saved.position.under_way:
            self.obstacles.append(f"{stage.name}'s {fixed[0]} may not change within an epoch.")

    def _keep_later_salts(self, mux: PlanNode, inputs: OtherInputs) -> None:
        """A stage's salt goes by the number of its namesakes upstream, which other inputs may change."""
        upstream = {one.stage.name for source in mux.inputs for one in source.walk()} | inputs.surplus.keys()
        for node in self._root.walk():
            name = node.stage.name
            if name not in upstream or mux not in node.walk():
                continue
            if node.stage.is_a_shuffle:
                self._surplus[node] += inputs.surplus[name]
                count = sum(one.stage.name == name for one in node.walk()) + self._surplus[node]
                self.changed_nodes.setdefault(node, {})["salt"] = digest(name, count)
            elif self.saved.position.under_way and (
                node.drops or (node.stage.signature() is not None and not node.batch)
            ):
                self.obstacles.append(
                    f"sources may not be added or removed within an epoch, where {name} is both in a source "
                    "and after it. Give a source the weight 0 instead."
                )

    def _compare_source(
        self, node: PlanNode, then: list[Any], now: list[Any], tables: list[ShardTable] | None
    ) -> None:
        position = self.saved.position
        changes = [describe(now, key, earlier) for key, earlier in changed_keys(then, now).items()][:1]
        if then[0] != now[0]:
            changes = [f"its shards came from {then[0]}, and now come from {now[0]}"]
        was_split = position.under_way and (position.world_size > 1 or position.resizes)
        if was_split and position.counted and not info_of(self.pipe).counted and not node.info.counted:
            changes = changes or ["its shards were split by the counts of an index, which is now missing"]
        if (
            self.is_thorough
            and not changes
            and position.under_way
            and _has_other_sources(tables, node.stage.datasets)
        ):
            changes = ["its mixture has other sources"]
        if changes and position.is_from_an_earlier_format and then[0] == now[0]:
            self.advice = _advice_on_folders(node.stage.datasets)
        self.changes += changes
        if changes and then[1].get("carry"):
            self.obstacles.append(
                "a mixture with carry=True may not change, since its place in each source follows from "
                "its amounts."
            )
        elif changes and position.under_way:
            try:
                self._rebuild_source(node, then[0], tables, carries=bool(now[1].get("carry")))
            except StateError as obstacle:
                self.obstacles.append(obstacle.args[0])

    def _rebuild_source(
        self, node: PlanNode, name: str, tables: list[ShardTable] | None, *, carries: bool
    ) -> None:
        if carries:
            raise StateError("mix's carry may not change within an epoch.")
        if tables is None:
            raise StateError(self.saved.why_no_tables())
        datasets, succession, description = compare_shards(tables, node.stage.datasets)
        if description and ("shard names" in self.changes[-1] or name == Mix.name):
            self.changes.pop()  # it says the same in digests
        self.changes += description
        stage = ListShards(datasets[0].shards) if name == ListShards.name else Mix(datasets, takes_up=False)
        stage.succession = succession
        info = replace(
            node.info, counted=all(s.samples is not None for s in stage.shards), mixed=name == Mix.name
        )
        self.changed_nodes[node] = {"stage": stage, "info": info, "salt": digest(name, 1), "label": name}


def _advice_on_folders(datasets: Sequence[Dataset]) -> str:
    names = [plain_names(dataset.shards) for dataset in datasets]
    globs = [
        shown(f"{common_folder(own)}*{format_of(min(own, key=lambda name: name.count('/'))).extension}*")
        for own in names
    ]
    return (
        " The release that saved it listed only the files of one format at the top of a folder. If the run "
        "was given a folder, resume it with a glob for those files, such as "
        f"{' and '.join(map(repr, globs[:3]))}."
    )


def _has_other_sources(tables: list[ShardTable] | None, datasets: Sequence[Dataset]) -> bool:
    """A fingerprint misses a source whose shards look like those it replaces, and a new order of names."""
    order = sorted(dataset.name for dataset in datasets)
    return any(
        table.name_order != order.index(one.name)
        or (table.name_digest != digest(one.name) and not match(table, one).found)
        for table, one in zip(tables or (), datasets, strict=False)
    )


def _described_anew(node: PlanNode) -> PlanNode:
    """Bring a node's description of its stream into line with its sources, which may have been replaced."""
    if not node.inputs:
        return node
    mixed = len(node.inputs) == 1 and node.input.info.mixed and node.effect is not Effect.RENUMBERS
    counted = all(source.info.counted for source in node.inputs)
    return replace(node, info=replace(node.info, mixed=mixed, counted=counted))
