"""Iterating a pipe with no `DataLoader2`, alone or as one of the copies in another loader's workers."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch.utils.data import get_worker_info

from shardpipes._compat.torch_passes import calling_passes
from shardpipes._errors import GraphError, StateError
from shardpipes._exec.read import read
from shardpipes._graph.pipe import Pipe, info_of, pipes_in, shared_epoch_of, stage_of
from shardpipes._loader.devices.decode import DeviceDecoder
from shardpipes._loader.trainers.callers import (
    is_split_by_a_caller,
    lightning_strategy,
    ranks_per_model,
    refuse_wrong_caller,
)
from shardpipes._loader.users_objects import ObjectsInPass
from shardpipes._migrations.states import upgraded
from shardpipes._model.item import Origin, State
from shardpipes._plan.fingerprint import difference, fingerprint, has_sections, without_keys
from shardpipes._plan.validate import refuse_unsplit
from shardpipes._runtime.context import Context

FORMAT = "shardpipes-iterator"
VERSION = 3
"""The versions are those of a loader's state."""


class PipeIterator(Iterator[Any]):
    """The iterator of a bare pipe, with a state for torchdata's `StatefulDataLoader`.

    The state is that of one worker of one rank. The copies in a rank's workers take turns at the items of one
    stream, so that the order and the counts are those of the rank. Where each copy would then download all of
    the rank's shards, the copies split the shards instead.

    `turn` is the number of this copy and the number of copies. In torch's workers, torch's own numbers take
    precedence.
    """

    def __init__(self, pipe: Pipe, context: Context, turn: tuple[int, int] = (0, 1)) -> None:
        worker = get_worker_info()
        self._pipe = pipe
        self._context = context
        self._turn = (worker.id, worker.num_workers) if worker else turn
        self._passes = calling_passes()
        self._is_a_look = False
        self._state: State = None
        self._pairs: Iterator[tuple[Any, State]] | None = None

    def __next__(self) -> Any:
        if self._pairs is None:
            self._pairs = self._read()
        if (pair := next(self._pairs, None)) is None:
            self._context.run.finish()
            raise StopIteration
        value, self._state = pair
        return DeviceDecoder()(value) if info_of(self._pipe).device_stages else value

    def use_up_nothing(self) -> None:
        """Make the next pass over the user's objects start where this one does."""
        self._is_a_look = True

    @property
    def origin(self) -> Origin:
        """Where the latest item came from."""
        return self._context.run.latest_origin

    def state_dict(self) -> dict[str, Any]:
        context = self._context
        return {
            "format": FORMAT,
            "version": VERSION,
            "seed": context.seed,
            "epoch": context.epoch,
            "counted": context.counted,
            "earlier format": context.is_from_an_earlier_format,
            "reader": self._reader_name,
            "graph": self._graph,
            "stream": json.dumps(self._state),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        is_ours = isinstance(state, Mapping) and state.get("format") == FORMAT
        if not is_ours or state.get("version") not in range(1, VERSION + 1):
            raise StateError(f"This is not a pipe iterator's state in format version 1 to {VERSION}.")
        then, now = json.loads(state["graph"]), json.loads(self._graph)
        is_whole = not has_sections(then)  # such an epoch ends with whole files
        if changed := difference(then, without_keys(now, "sections") if is_whole else now):
            raise StateError(f"The state is from another graph or other data: {changed}.")
        if state["reader"] != self._reader_name:
            raise StateError(
                f"The state is that of {state['reader']}, and this is {self._reader_name}. Load each rank's "
                "own, or use sp.DataLoader2, whose state fits any rank and any number of workers."
            )
        seed, epoch, counted = state["seed"], state["epoch"], state["counted"]
        self._state, self._pairs = json.loads(state["stream"]), None
        if is_earlier := state["version"] < VERSION:
            self._state = upgraded(self._state, self._pipe)
        context = replace(self._context, is_from_an_earlier_format=is_earlier or state["earlier format"])
        self._context = replace(context, seed=seed, epoch=epoch, counted=counted, keeps_files_whole=is_whole)
        vars(self)["_graph"] = json.dumps(without_keys(now, "sections")) if is_whole else self._graph
        if self._passes is not None:
            self._passes.note_loaded(epoch)

    @cached_property
    def _graph(self) -> str:
        return json.dumps(fingerprint(self._pipe, alone=True))

    @property
    def _reader_name(self) -> str:
        worker, num_workers = self._turn
        return f"worker {worker} of {num_workers} on rank {self._context.rank} of {self._context.world_size}"

    def _read(self) -> Iterator[tuple[Any, State]]:
        pipe, context, info = self._pipe, self._context, info_of(self._pipe)
        worker, num_workers = self._turn
        refuse_wrong_caller(pipe, context.world_size, num_workers)
        is_for_a_loader = self._passes is not None and not self._passes.is_split_by_a_caller
        if (
            is_for_a_loader
            and context.world_size > 1
            and not (context.is_from_an_earlier_format or is_split_by_a_caller())
        ):
            refuse_unsplit(pipe)
        _, all_ranks = shared_epoch_of(pipe).place
        is_split_among_all = info.differs_by_rank and context.world_size == all_ranks > 1
        if is_split_among_all and ranks_per_model(lightning_strategy()) > 1:
            raise GraphError(
                "Ranks that share a model need the same batches, and a bare pipe gives each rank its own. "
                "Give Lightning sp.DataLoader2(pipe), which splits among the data-parallel ranks alone."
            )
        if num_workers == 1:
            return self._pairs_in(context)
        counts_by_rank = any(stage_of(part).counts_a_ranks_items for part in pipes_in(pipe))
        if info.split and info.remote and not context.counted and not counts_by_rank:
            # Each worker acts as a rank of its own, so that it downloads only its share of the shards.
            rank, world_size = context.rank * num_workers + worker, context.world_size * num_workers
            return self._pairs_in(replace(context, rank=rank, world_size=world_size))
        return self._pairs_in(replace(context, turn=self._turn))

    def _pairs_in(self, context: Context) -> Iterator[tuple[Any, State]]:
        if not (objects := ObjectsInPass(self._pipe, self._state)):
            return read(self._pipe, context, self._state)
        return _leaving(
            objects, self._pipe, objects.in_context(context), self._state, is_a_look=self._is_a_look
        )


def _leaving(
    objects: ObjectsInPass, pipe: Pipe, context: Context, state: State, *, is_a_look: bool
) -> Iterator[tuple[Any, State]]:
    """Read a pipe, and leave the user's objects at its last item. A look at one item uses up nothing."""
    count = 0
    try:
        with closing(read(pipe, context, state)) as pairs:
            for count, pair in enumerate(objects.following(pairs, context), 1):  # noqa: B007
                yield pair
    finally:
        if not sys.is_finalizing():
            was_a_look = is_a_look or (count < 2 and not objects.has_ended)
            objects.leave(objects.noted(None), runs_here=True, was_a_look=was_a_look)
