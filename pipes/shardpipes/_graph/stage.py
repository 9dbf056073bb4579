"""A stage: the immutable description of one step of a graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardpipes._graph.pipe import Pipe
    from shardpipes._model.item import Move, State, Stream
    from shardpipes._plan.plan import Node
    from shardpipes._stages.runtime.context import Context


class Kind(enum.Enum):
    """What a stream holds, as far as the graph can tell. The values read well in messages."""

    SHARDS = "shard names"
    MEMBERS = "tar members"
    SAMPLES = "samples"
    BATCHES = "batches"
    UNKNOWN = "items"


@dataclass(frozen=True)
class StreamInfo:
    """What is known of a stream before it runs. Stages check their input's when they are built."""

    kind: Kind = Kind.UNKNOWN
    endless: bool = False
    split: bool = False
    shuffled: bool = False
    decoded: bool = False
    counted: bool = True
    """Every listed shard has a known number of samples."""
    remote: bool = False
    mixed: bool = False
    """The shards of a mixture, each once."""
    resampled: bool = False
    batched: bool = False
    """Each item is a batch, as a list or collated."""
    new_compactor: Callable[[], Move] | None = None
    """Set for a stream that was read from shards. Its result moves samples out of sparse spool segments."""

    @property
    def differs_by_rank(self) -> bool:
        return self.split or self.resampled


class Stage:
    name: str

    seeded = False
    """Seeds the global generators, which the caller must therefore save."""
    merges = False
    """Its items do not each stem from one input item."""
    iterates = False
    """Runs a user's iterator, wherever the planning is."""
    inspects = False
    """Its items depend on the values of its input's."""
    is_graph = False
    """Stands in for a whole graph that runs elsewhere."""
    measures = False
    """The graph that it stands in for has its own stages' times taken."""
    moves = False
    """It hands on its input's items without a look at any."""
    stateless = False
    """Its state is its input's."""
    defers: bool | None = None
    """Whether its items still need work to become values. `None`: as its inputs'."""
    selects_by_function = False
    """A user's function, or the data's values, decide which items it gives."""
    reports = False
    """It may skip items, and says so."""
    can_run_twice = True
    """A second stream of it may be read while the first is still open."""
    stands_for: Pipe | None = None
    """The graph that it runs elsewhere, if that is a pipe."""

    def run(self, node: Node, context: Context, state: State) -> Stream:
        """The items after `state`."""
        raise NotImplementedError

    def length(self, node: Node, context: Context) -> int | None:
        """How many items; `None` for unknown."""
        return node.input.length(context)

    def length_varies_by_lap(self, node: Node, context: Context) -> bool:
        """Whether two laps of a `cycle` downstream may differ in length."""
        return self.is_graph or any(source.length_varies_by_lap(context) for source in node.inputs)

    def depends_on_functions(self, node: Node) -> bool:
        """Whether its items can change in a way that its position would not show."""
        return self.selects_by_function or any(source.depends_on_functions for source in node.inputs)

    def contents(self) -> dict[str, Any]:
        """More of a source's signature, which ranks that share no data need not agree on."""
        return {}

    def listed_after(self, inputs: int) -> list[int]:
        """A fingerprint lists the stage once after each of these numbers of its inputs."""
        return [inputs]

    def signature(self) -> dict[str, Any] | None:
        """The JSON-safe parameters that a state depends on; `None` if the stage does not matter to it."""
        return {}


def total(lengths: Iterable[int | None]) -> int | None:
    """The sum, if all are known."""
    known = 0
    for length in lengths:
        if length is None:
            return None
        known += length
    return known
