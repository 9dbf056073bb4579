"""A loader's `dataset` and `sampler`, through which trainers reach it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes._compat.callers import caller
from shardpipes._compat.pipe_iterator import refuse_second_split
from shardpipes._compat.trainers.lightning_strategy import follow_strategy
from shardpipes._errors import GraphError
from shardpipes._graph.checks import whole_number
from shardpipes._loader.loader import Loader

FABRIC = "lightning.fabric.wrappers:_FabricDataLoader.__iter__"
LIGHTNING_RESTORER = "lightning.pytorch.loops.fit_loop:_FitLoop._load_combined_loader_states"
SKIPPER = "accelerate.data_loader:SkipDataLoader.__iter__"


class Handle(IterableDataset[Any]):
    def __init__(self, engine: Loader) -> None:
        self.engine = engine
        self._restored_epochs = 0, 0
        """Lightning's number for the epoch of a loaded state, and the state's own."""

    def notice_loading(self) -> None:
        """Lightning counts an epoch in which `max_steps` stopped it as done, yet goes on with its rest."""
        self._restored_epochs = 0, 0
        if (frame := caller(LIGHTNING_RESTORER)) is not None:
            theirs = frame.f_locals["self"].epoch_progress.current.processed
            self._restored_epochs = theirs, self.engine.schedule.restored_epoch

    def set_epoch(self, epoch: int) -> None:
        if whole_number("set_epoch", "epoch", epoch) < self._restored_epochs[0]:
            self._restored_epochs = 0, 0
        # Fabric counts from 0 in every run, which would undo a loaded state. The loader counts by itself.
        if caller(FABRIC) is None:
            self.engine.schedule.set_epoch(epoch - self._restored_epochs[0] + self._restored_epochs[1])

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise GraphError(
                "A DataLoader2 cannot run in another loader's workers. Give it a reading service."
            )
        session = self.engine.session
        follow_strategy(session.service)
        refuse_second_split(ranks=session.pipe._info.split and session.ranks.world_size > 1)
        # Accelerate's skip_first_batches drops so many items. Those that a loaded state has skipped count.
        skipped = frame.f_locals["self"].skip_batches if (frame := caller(SKIPPER)) else 0
        return chain(repeat(None, min(skipped, self.engine.schedule.upcoming.step)), self.engine.new_pass())

    def __len__(self) -> int:
        follow_strategy(self.engine.session.service)
        return self.engine.session.pipe._known(self.engine.length())
