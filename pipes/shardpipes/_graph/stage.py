"""A stage: the immutable description of one step of a graph, as far as the planner needs to know it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from shardpipes._io.urls import Shard
from shardpipes._model.exclusions import MOST_KEYS_SAVED, Exclusions
from shardpipes._model.keys import Files, KeySet
from shardpipes._model.shard_table import Dataset

if TYPE_CHECKING:
    from shardpipes._graph.pipe import Pipe


class Effect(enum.Enum):
    """What a stage does to its items. The planner relies on it, so a wrong one can give a wrong length."""

    LISTS = enum.auto()
    """It has no input, and gives the entries of a list, as `list_shards` does."""
    NONE = enum.auto()
    """It leaves both the items and the state of its input as they are, as `with_length` does."""
    PASSES = enum.auto()
    """It gives each item at most once, perhaps in another order, as a shuffle does. It loads none."""
    RENUMBERS = enum.auto()
    """It gives items new identities without loading them, and may repeat them, as `cycle` does."""
    READS = enum.auto()
    """It turns the names of shards into references to their samples, as `load_tar` does."""
    WRAPS = enum.auto()
    """It gives items that a worker has yet to load, and that stand for those of its input, as `join` does."""
    MERGES = enum.auto()
    """It puts several items into one without reading their values, as `batch` and `zip` do."""
    REGROUPS = enum.auto()
    """It puts several items into one, and goes by their values to choose which, as `pack` does."""
    COMPUTES = enum.auto()
    """It loads its input and gives new values, as `map` does. It may give several for one item."""
    ITERATES = enum.auto()
    """It runs code of the user's that sees the items in turn and may remember them, as `compose` does."""
    DELEGATES = enum.auto()
    """It stands in for a whole pipe that a reading service runs on its workers."""
    OPAQUE = enum.auto()
    """It runs a graph of torch datapipes, into which the planner cannot see."""


class Drops(enum.Flag):
    """Which of its input's items a stage may leave out. Combine several with `|`."""

    NOTHING = 0
    BY_POSITION = enum.auto()
    """Their place in the stream decides, so the stage's state says which they are."""
    BY_RANK = enum.auto()
    """It leaves out the items that belong to other ranks."""
    BY_FUNCTION = enum.auto()
    """A user's function decides. That function may have changed on resume, which later stages must check."""
    BAD_ITEMS = enum.auto()
    """It skips the items on which it fails, and reports each one."""


class Behaviour(NamedTuple):
    """All that the planner knows about a stage."""

    effect: Effect
    drops: Drops = Drops.NOTHING
    seeds_globals: bool = False
    """The global random generators are seeded ahead of each call of its user's code."""
    can_run_twice: bool = True
    """A second stream of it may be read while the first is still open."""


class Stage:
    """A stage that runs by itself subclasses `Operator`, which adds the methods for that."""

    name: str
    """States and seeds depend on this name, so it must never change."""
    shards: Sequence[Shard] = ()
    """The shards that it lists, if it is a source of shards."""
    damaged_shards: Sequence[Shard] = ()
    """Those that were found damaged when they were counted, if it chooses samples by those counts."""
    datasets: Sequence[Dataset] = ()
    """The same shards, by the dataset that each belongs to."""
    changeable: ClassVar[Mapping[str, str]] = {}
    """The keys of its signature that may change within an epoch, each with the name of its field."""
    input_names: Sequence[str] = ()
    """The names of its inputs, if inputs may be added and removed within an epoch."""
    successors: Sequence[int | None] | None = None
    """If it is such a stage of a saved graph, the place that each of its inputs has today, or `None`."""
    cuts_epochs: bool = False
    """Whether it makes epochs of an endless stream."""
    carries: bool = False
    """Whether each epoch goes on where the one before it has stopped."""
    row_length: int = 0
    """The length of its items if they are packed rows, whose tokens a later stage can count."""
    joins_inputs: Callable[[Any], Any] | None = None
    """For `pack`, the function with which the workers ahead of it put many documents into one array."""
    drops_placeholders: bool = False
    """Whether it wants to see the placeholders of excluded samples, and drops them itself."""
    keeps_placeholders: bool = False
    """Whether it hands those placeholders on in their places, although it loads its other items."""
    users_object: Any = None
    """The `UsersObject` that it runs in every pass, if it has one."""
    seed_of_draws: int | None = None
    """The seed that the user has given it, if it draws items with replacement."""
    only_filters: bool = False
    """Whether it is a function of one item that only says which items to keep."""
    reorders: bool = False
    """Whether it gives its items in a new order in every epoch."""
    keeps_first_epoch: bool = False
    """Whether it gives in every epoch what its input gave in the first."""
    divides_by_position: bool = False
    """Whether it keeps one of several parts of its input, which must never share an item."""
    streamed_inputs: int | None = None
    """How many of its inputs it takes items from, if the later ones are tables to look in."""
    counts_a_ranks_items: bool = False
    """Whether it would give other items if each worker of another loader acted as a rank."""
    follows_a_schedule: bool = False
    """Whether what it does depends on how many items it has given in the run."""
    limits_items: bool = False
    """Whether one of its options says how many items it gives."""
    keeps_first_items: bool = False
    """Whether all that it does is to end its input after so many items. Its state is an `ItemsSeen`."""
    counts_laps: bool = False
    """Whether its state has the number of the lap that it is in."""
    makes_several_passes: bool = False
    """Whether it reads an input again, or reads its inputs one after another."""
    reads_parts_of_shards: bool = True
    """For a reader, whether ranks may share a shard, because each of its items stands by itself."""
    sections: str = ""
    """For a reader, how it wants large files to be cut, as the text that states record."""
    section_offsets: Any = None
    """By URL, the indexes with which it finds those sections."""
    loader_options: Mapping[str, Any] = MappingProxyType({})
    """What it asks of the loader that reads the graph: `pin_memory`, or the ranks' `uneven` and `timeout`."""
    stands_for: Pipe | None = None
    """The pipe that it stands in for, if its effect is `DELEGATES`."""

    behaviour: Behaviour

    @property
    def files(self) -> Sequence[Shard]:
        """The files whose names it gives, if it is a source that a reader follows."""
        return self.shards

    @cached_property
    def least_items(self) -> int:
        """How many samples a source has at least, where a shard with no count has one. 0 means unknown."""
        return sum(1 if shard.samples is None else shard.samples for shard in self.shards)

    def signature(self) -> dict[str, Any] | None:
        """The JSON-safe parameters that a saved state depends on, or `None` to stay out of the state."""
        return {}

    def may_change(self, key: str, earlier: Any) -> bool:
        """Whether the stage can be rebuilt with an earlier value for this key of its signature."""
        return key in self.changeable

    def contents(self) -> dict[str, Any]:
        """More of a source's signature, on which ranks need to agree only if they share its items."""
        return {}

    def listed_after(self, inputs: int) -> list[int]:
        """A fingerprint lists the stage once after each of these numbers of its inputs."""
        return [inputs]

    def fused_with(self, earlier: Stage) -> Stage | None:
        """A single stage that does the work of the `earlier` one and of this one, if there is any."""
        return None

    @property
    def is_a_shuffle(self) -> bool:
        return self.reorders and self.behaviour.effect is Effect.PASSES


@dataclass
class BatchStage(Stage):
    """A stage that makes lists of `size` items. The planner may move it ahead of the work on those items."""

    size: int
    drop_last: bool
    behaviour = Behaviour(Effect.MERGES)
    changeable: ClassVar = {"n": "size", "drop_last": "drop_last"}


@dataclass(eq=False)
class ExcludeStage(Stage):
    """A stage that drops the samples with some keys. The planner decides where that happens."""

    keys: frozenset[str]
    digest: int
    """A number that stands for the keys, and is 0 if there are none."""
    read: Files
    """The files whose samples reach it."""
    key_set: KeySet
    objections: Mapping[str, str]
    """For each key that cannot name one of those samples, the reason."""
    name = "exclude"
    behaviour = Behaviour(Effect.PASSES)

    def key_set_of(self, stand_in: frozenset[str] | None) -> KeySet:
        return self.key_set if stand_in is None else self.read.key_set(stand_in)

    def signature(self) -> None:
        return None


def objects_in(stages: Iterable[Stage]) -> list[Any]:
    """Return each of the user's objects that has a state, once, in the order in which states list them."""
    objects = (stage.users_object for stage in stages)
    return list(dict.fromkeys(one for one in objects if one is not None and one.has_state))


def exclusions_in(stages: Iterable[Stage]) -> Exclusions:
    excludes = [stage for stage in stages if isinstance(stage, ExcludeStage)]
    are_few = sum(len(stage.keys) for stage in excludes) <= MOST_KEYS_SAVED
    keys = tuple(sorted({key for stage in excludes for key in stage.keys})) if are_few else None
    return Exclusions(sum(stage.digest for stage in excludes), keys)


class ReplicateStage(Stage):
    """A stage that says that its input is not to be split among the ranks."""

    name = "replicate"
    behaviour = Behaviour(Effect.NONE)

    def signature(self) -> None:
        return None


class LookUpStage(Stage):
    """A stage that turns indexes into a dataset's items. The planner moves it as late as it can."""

    behaviour = Behaviour(Effect.ITERATES, seeds_globals=True)


@dataclass(eq=False)
class SplitStage(Stage):
    """A stage that divides a stream among the ranks. The planner chooses how."""

    input_is_a_list: bool
    """Its input has a known end, so it can be listed whole and then cut into stretches."""
    lanes: int | None = None
    changeable: ClassVar = {"lanes": "lanes"}
    behaviour = Behaviour(Effect.PASSES, Drops.BY_RANK)
