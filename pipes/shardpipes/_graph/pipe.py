"""The pipe, which is a stage with its inputs, and the functions by which the other layers look into one.

They are functions because every public attribute of a pipe is the name of a stage, and users add their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch.utils.data import IterableDataset

from shardpipes._errors import suggestion
from shardpipes._graph.methods import PipeMethods
from shardpipes._graph.shared_epoch import SharedEpoch
from shardpipes._graph.stage import Stage, exclusions_in, objects_in
from shardpipes._io.urls import Shard
from shardpipes._model.exclusions import Exclusions
from shardpipes._model.keyed_random import digest
from shardpipes._model.stream_info import StreamInfo
from shardpipes._model.traversal import inputs_first

P = TypeVar("P", bound="Pipe")

IN_PLACE_OF = {
    "batched": ".batch(n).collate()",
    "unbatched": ".unbatch()",
    "select": ".filter(fn)",
    "repeat": ".cycle(n)",
    "load_from_tar": ".load_tar()",
    "webdataset": ".group_by_key()",
}
"""What to write in place of the stages that other libraries have."""


class Recipe(NamedTuple):
    """The call of a built-in stage that made a pipe."""

    name: str
    source: Pipe
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: Callable[..., Any] | None = None
    """The function that was called, if that is not the method of `Pipe` with this name."""

    @property
    def call(self) -> Callable[..., Pipe]:
        """The function to call with a source and arguments, to add the stage again."""
        return self.method or getattr(Pipe, self.name)


class Pipe(PipeMethods, IterableDataset[Any]):
    """A graph of stages. Get one from `list_shards`, `from_iterable` or `graph`; each stage gives a new one.

    Iterating a bare pipe runs it in the calling thread with seed 0, and stays on its epoch.

    >>> sp.from_iterable(range(5)).map(lambda x: x * x).batch(2).peek(2)
    [[0, 1], [4, 9]]
    """

    def __init__(
        self, stage: Stage, inputs: tuple[Pipe, ...], info: StreamInfo, label: str | None = None
    ) -> None:
        self._stage = stage
        self._inputs = inputs
        self._info = info
        self._label = label or stage.name
        self._epoch: SharedEpoch = SharedEpoch(inputs[0]._epoch.epoch if inputs else 0)
        self._recipe: Recipe | None = None
        self._stage_counts: Counter[str] = Counter()
        """How many stages of each name the graph has."""
        for source in inputs if stage.stands_for is None else [stage.stands_for]:
            self._stage_counts.update(source._stage_counts)
        self._stage_counts[stage.name] += len(stage.listed_after(len(inputs)))
        # Only namesakes upstream count: adding any other stage leaves this one's draws as they were.
        self._salt: int = digest(stage.name, self._stage_counts[stage.name])

    def __bool__(self) -> bool:
        return True

    def __copy__(self) -> Pipe:
        return copy_as(type(self), self)

    def __deepcopy__(self, memo: object) -> Pipe:
        return self.__copy__()  # all else is immutable

    if not TYPE_CHECKING:  # a type checker would take this to mean that every name exists

        def __getattr__(self, name):
            hint = suggestion(name, [known for known in vars(Pipe) if known[0] != "_"])
            hint = f" In its place use {IN_PLACE_OF[name]}." if name in IN_PLACE_OF else hint
            raise AttributeError(f"A pipe has no stage or attribute {name!r}.{hint}")


def add_stage(pipe: Pipe, stage: Stage, label: str | None = None, **changes: Any) -> Pipe:
    """A new pipe that ends in this stage. `changes` are the fields of `StreamInfo` that the stage changes."""
    changes |= {"is_for_evaluation": False} if changes.get("shuffled") else {}
    return type(pipe)(stage, (pipe,), replace(pipe._info, **changes), label)


def for_evaluation(pipe: Pipe) -> Pipe:
    """The same graph, marked as one whose samples must each count once."""
    twin = copy_as(type(pipe), pipe)
    twin._info = replace(pipe._info, is_for_evaluation=True)
    return twin


def copy_as(kind: type[P], pipe: Pipe) -> P:
    """The same graph as an object of this class, whose methods are the stages that can be added to it."""
    twin = object.__new__(kind)
    vars(twin).update(vars(pipe), _epoch=pipe._epoch.detached())
    return twin


def as_class(kind: type[P], pipe: Pipe) -> P:
    return pipe if type(pipe) is kind else copy_as(kind, pipe)


def stage_of(pipe: Pipe) -> Stage:
    return pipe._stage


def inputs_of(pipe: Pipe) -> tuple[Pipe, ...]:
    return pipe._inputs


def info_of(pipe: Pipe) -> StreamInfo:
    return pipe._info


def label_of(pipe: Pipe) -> str:
    """How messages name the pipe's last stage, as in "map(resize)"."""
    return pipe._label


def salt_of(pipe: Pipe) -> int:
    """A number that gives the pipe's last stage other random draws than the rest of the graph has."""
    return pipe._salt


def recipe_of(pipe: Pipe) -> Recipe | None:
    return pipe._recipe


def set_recipe(pipe: Pipe, recipe: Recipe) -> None:
    pipe._recipe = recipe


def shared_epoch_of(pipe: Pipe) -> SharedEpoch:
    return pipe._epoch


def pipes_in(pipe: Pipe) -> Iterator[Pipe]:
    """Every pipe in the graph that ends in this one, each after its inputs."""
    return inputs_first(pipe, inputs_of)


def shards_of(pipe: Pipe) -> list[Shard]:
    """The shards that the graph's sources list."""
    return [shard for part in pipes_in(pipe) for shard in part._stage.shards]


def stages_in(pipe: Pipe) -> Iterator[Stage]:
    """Every stage of the graph, also within the parts that a reading service runs."""
    for part in pipes_in(pipe):
        yield from () if part._stage.stands_for is None else stages_in(part._stage.stands_for)
        yield part._stage


def objects_of(pipe: Pipe) -> list[Any]:
    return objects_in(stages_in(pipe))


def carries(pipe: Pipe) -> bool:
    """Whether each epoch goes on from the position at which the one before it has stopped."""
    return any(part._stage.carries for part in pipes_in(pipe))


def exclusions_of(pipe: Pipe) -> Exclusions:
    return exclusions_in(part._stage for part in pipes_in(pipe))


def loader_options_of(pipe: Pipe) -> dict[str, Any]:
    return {name: value for part in pipes_in(pipe) for name, value in part._stage.loader_options.items()}
