"""A pipe as a torch datapipe."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES, ShardingFilterIterDataPipe

from shardpipes._build.lengths import known_length, length_of
from shardpipes._compat.bare_pipe import bare_context
from shardpipes._compat.pipe_iterator import PipeIterator
from shardpipes._graph.pipe import Pipe
from shardpipes._runtime.context import Context, Run

_NO_GROUP: Any = 0


def exported(pipe: Pipe) -> IterDataPipe[Any]:
    """Return the pipe as a torch datapipe that ends in a real sharding filter.

    That filter lets every item through, but records how it was told to split, and the pipe then splits itself
    that way. Because the filter is there, torch refuses a second one, and torchdata gives all copies of the
    source the same seed.
    """
    source = ExportedPipe(pipe)
    point = ShardingFilterIterDataPipe(source, sharding_group_filter=_NO_GROUP)
    source.splits = point.groups
    return point


class ExportedPipe(IterDataPipe[Any]):
    """The source of an exported datapipe, which iterates the pipe with the seed and share it is given."""

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self.context: Context | None = None
        """Our own loader sets this, so that a third party's service in between cannot change the stream."""
        self.splits: dict[int, tuple[int, int]] = {}
        """For each sharding group, the number of shares and the index of this copy's share."""
        self._seed = 0

    def set_seed(self, seed: int) -> ExportedPipe:
        self._seed = seed % 2**64
        return self

    def __iter__(self) -> Iterator[Any]:
        num_workers, worker = self.splits.get(SHARDING_PRIORITIES.MULTIPROCESSING, (1, 0))
        yield from PipeIterator(self.pipe, self._context(), turn=(worker, num_workers))

    def __len__(self) -> int:
        return known_length(self.pipe, length_of(self.pipe, self._context()))

    def _context(self) -> Context:
        if self.context is not None:
            return replace(self.context, run=Run())
        context = replace(bare_context(self.pipe), seed=self._seed)
        # In its workers, torch's loader merges ranks and workers in the default group.
        default = None if get_worker_info() else self.splits.get(SHARDING_PRIORITIES.DEFAULT)
        shares = self.splits.get(SHARDING_PRIORITIES.DISTRIBUTED, default)
        world_size, rank = shares or (context.world_size, context.rank)
        return replace(context, rank=rank, world_size=world_size)
