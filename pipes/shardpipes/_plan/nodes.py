"""The nodes of a plan. Each is a stage, with everything that the passes have decided about it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from shardpipes._graph.pipe import Pipe, info_of, inputs_of, label_of, salt_of, stage_of
from shardpipes._graph.stage import BatchStage, Behaviour, Drops, Effect, ExcludeStage, SplitStage, Stage
from shardpipes._io.urls import Shard
from shardpipes._model.stream_info import StreamInfo
from shardpipes._model.traversal import fold, inputs_first
from shardpipes._plan.program import Program

_GIVE_REFERENCES = (Effect.READS, Effect.WRAPS, Effect.MERGES, Effect.REGROUPS)
_HAND_ON_REFERENCES = (Effect.NONE, Effect.PASSES, Effect.RENUMBERS)


class Site(enum.Enum):
    """Where a node runs."""

    TRAINER = "trainer"
    PLANNER = "planner"
    WORKER = "workers"


class SplitMethod(enum.Enum):
    """How a stream is divided among the ranks. States record these values."""

    CUT_SHARDS = "in equal stretches"
    DEAL_ITEMS = "in turn"


class DownloadMode(enum.Enum):
    """When the bytes of indexed remote samples are downloaded for a program. The values are for `explain`."""

    AHEAD = "ahead of this step, and only for the samples that reach it"
    ON_DEMAND = "only once the filter asks for the bytes of a field"
    BY_WORKERS = "by the workers themselves"


class Upstream(NamedTuple):
    """What holds for a node or for any node ahead of it."""

    is_endless: bool = False
    has_mixture: bool = False
    has_program: bool = False
    has_object: bool = False
    """It runs an object of the user's that has a state."""
    has_users_iterator: bool = False
    has_laps: bool = False
    runs_only_once: bool = False
    """No second stream of it may be read while the first is still open."""
    drops_placeholders: bool = False
    changes_shards: bool = False
    """It does more to a list of shards than to reorder, repeat or split it."""
    splits: tuple[SplitStage, ...] = ()
    excludes: tuple[ExcludeStage, ...] = ()
    holders: tuple[tuple[str, int], ...] = ()
    """The label and the salt of each user's stage that may hold a sample from before it was excluded."""
    damaged_shards: tuple[Shard, ...] = ()
    least_items: tuple[int, ...] = ()
    """For each source, how many samples it has at least, as far as it knows."""


@dataclass
class FusedStages(Stage):
    """The stage that stands for a program."""

    program: Program
    name = "program"

    def __post_init__(self) -> None:
        self.behaviour = Behaviour(Effect.COMPUTES, self.program.drops)


@dataclass(frozen=True, eq=False)
class PlanNode:
    """One step of a plan. The fields from `split` to `upstream` are the decisions of the passes."""

    stage: Stage
    inputs: tuple[Self, ...]
    info: StreamInfo
    """It describes the node's output, except that a program has the description of its input."""
    salt: int = 0
    label: str = ""
    """How messages name the node. It is empty for the nodes that the planner adds by itself."""

    split: SplitMethod | None = None
    fused: tuple[PlanNode, ...] = ()
    """The two nodes that were merged into this one, if it is a reader."""
    site: Site = Site.TRAINER
    download: DownloadMode | None = None
    needs_origins: bool = False
    """It delegates a graph and more stages follow, so its workers must say where each item came from."""
    gets_placeholders: bool = False
    """Its input has a placeholder for each excluded sample. See `exclusions.py`."""
    notes_exclusions: bool = False
    """Whether excluding a sample shifts its items, so a resume must read under the keys that it had."""
    repeats_an_epoch: bool = False
    """It is a source of a graph for evaluation, and so chooses the same samples in every epoch."""
    earlier_twins: int = 0
    """How many earlier branches of the graph would make the same random draws as this node."""
    fast_paths: Mapping[str, str | None] = field(default_factory=dict)
    """By name, each fast path that could apply here, with the reason why it does not, or else `None`."""
    row_length: int = 0
    """The length of its shortest rows if all of its items are packed rows, and otherwise 0."""
    upstream: Upstream = Upstream()  # noqa: RUF009 (it is a tuple)

    gives_references: bool = field(init=False)
    """Whether its items have yet to be loaded to become values."""
    depends_on_functions: bool = field(init=False)
    """Whether a change to a user's function can change its items in a way that its state would not show."""

    def __post_init__(self) -> None:
        effect, drops = self.stage.behaviour[:2]
        hands_on = self.program.only_filters if self.program else effect in _HAND_ON_REFERENCES
        references = effect in _GIVE_REFERENCES or (hands_on and any(n.gives_references for n in self.inputs))
        selected = drops & (Drops.BY_FUNCTION | Drops.BAD_ITEMS) or any(
            n.depends_on_functions for n in self.inputs
        )
        object.__setattr__(self, "gives_references", references)
        # The state of a reader has a digest of its shards, so it does show every change.
        object.__setattr__(self, "depends_on_functions", bool(selected) and effect is not Effect.READS)

    @property
    def input(self) -> Self:
        return self.inputs[0]

    @property
    def effect(self) -> Effect:
        return self.stage.behaviour.effect

    @property
    def drops(self) -> Drops:
        return self.stage.behaviour.drops

    @property
    def program(self) -> Program | None:
        return self.stage.program if isinstance(self.stage, FusedStages) else None

    @property
    def batch(self) -> BatchStage | None:
        return self.stage if isinstance(self.stage, BatchStage) else None

    @property
    def has_state(self) -> bool:
        """Whether its state is anything but that of its input."""
        if self.program is not None:
            return self.program.fans_out
        return not (self.effect is Effect.NONE or isinstance(self.stage, BatchStage | ExcludeStage))

    @property
    def title(self) -> str:
        """The labels of all the stages that it runs."""
        return ", ".join(part.label for part in self.fused) or self.label

    @property
    def is_whole_graph(self) -> bool:
        """Whether it stands for a graph that runs elsewhere, or that the planner cannot see into."""
        return self.effect in (Effect.DELEGATES, Effect.OPAQUE)

    def uses(self, fast_path: str) -> bool:
        """Whether the planner has chosen this fast path for the node."""
        return self.fast_paths.get(fast_path, "not considered") is None

    def walk(self) -> Iterator[Self]:
        """This node and all that feed it, each after its inputs."""
        return inputs_first(self, lambda node: node.inputs)

    def transform(self, change: Callable[[Self], Self]) -> Self:
        """A new tree, in which each node is replaced by `change(node)` after its inputs have been."""
        return fold(self, lambda node: node.inputs, lambda node, new: change(replace(node, inputs=new)))

    def decide(self, decisions: Mapping[Self, Mapping[str, Any]]) -> Self:
        """A new tree, in which these nodes have these values in their fields."""
        return fold(
            self, lambda n: n.inputs, lambda n, new: replace(n, **{"inputs": new, **decisions.get(n, {})})
        )


def nodes_of(pipe: Pipe) -> PlanNode:
    """The graph as the user wrote it, with nothing decided yet. A pipe that is used twice gets two nodes."""

    def node(part: Pipe, inputs: tuple[PlanNode, ...]) -> PlanNode:
        return PlanNode(stage_of(part), inputs, info_of(part), salt_of(part), label_of(part))

    return fold(pipe, inputs_of, node)
