"""A loader's `dataset` and `sampler`, through which trainers reach it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes._compat.callers import find_caller
from shardpipes._compat.pipe_iterator import refuse_second_split
from shardpipes._compat.trainers.lightning_strategy import follow_lightning_strategy
from shardpipes._errors import GraphError
from shardpipes._graph.checks import whole_number
from shardpipes._graph.pipe import info_of
from shardpipes._loader.loader import Loader
from shardpipes._stages.runtime.lengths import known_length

FABRIC_ITER = "lightning.fabric.wrappers:_FabricDataLoader.__iter__"
LIGHTNING_RESTORER = "lightning.pytorch.loops.fit_loop:_FitLoop._load_combined_loader_states"
ACCELERATE_SKIPPER = "accelerate.data_loader:SkipDataLoader.__iter__"


class LoaderHandle(IterableDataset[Any]):
    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._restored_epochs = 0, 0
        """Lightning's number for the epoch of a loaded state, and the state's own."""

    def on_state_loaded(self) -> None:
        """Lightning counts an epoch in which `max_steps` stopped it as done, yet goes on with its rest."""
        self._restored_epochs = 0, 0
        if (frame := find_caller(LIGHTNING_RESTORER)) is not None:
            theirs = frame.f_locals["self"].epoch_progress.current.processed
            self._restored_epochs = theirs, self.loader.schedule.restored_epoch

    def set_epoch(self, epoch: int) -> None:
        if whole_number("set_epoch", "epoch", epoch) < self._restored_epochs[0]:
            self._restored_epochs = 0, 0
        # Fabric counts from 0 in every run, which would undo a loaded state. The loader counts by itself.
        if find_caller(FABRIC_ITER) is None:
            self.loader.schedule.set_epoch(epoch - self._restored_epochs[0] + self._restored_epochs[1])

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise GraphError(
                "A DataLoader2 cannot run in another loader's workers. Give it a reading service."
            )
        session = self.loader.session
        follow_lightning_strategy(session.service)
        refuse_second_split(ranks=info_of(session.pipe).split and session.ranks.world_size > 1)
        # Accelerate's skip_first_batches drops so many items. Those that a loaded state has skipped count.
        skipped = frame.f_locals["self"].skip_batches if (frame := find_caller(ACCELERATE_SKIPPER)) else 0
        return chain(repeat(None, min(skipped, self.loader.schedule.upcoming.step)), self.loader.new_pass())

    def __len__(self) -> int:
        follow_lightning_strategy(self.loader.session.service)
        return known_length(self.loader.session.pipe, self.loader.length())
