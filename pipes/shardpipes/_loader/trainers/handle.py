"""The object that is both the `dataset` and the `sampler` of a `DataLoader2`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from shardpipes._build.lengths import known_length
from shardpipes._errors import GraphError
from shardpipes._graph.checks import whole_number
from shardpipes._loader.loader import Loader
from shardpipes._loader.trainers.callers import batches_to_skip, find_caller, refuse_wrong_caller
from shardpipes._loader.trainers.lightning_strategy import follow_lightning_strategy

FABRIC_ITER = "lightning.fabric.wrappers:_FabricDataLoader.__iter__"
LIGHTNING_RESTORER = "lightning.pytorch.loops.fit_loop:_FitLoop._load_combined_loader_states"


class LoaderHandle(IterableDataset[Any]):
    """Lets a trainer reach the same loader when it rebuilds a `DataLoader` or sets a sampler's epoch."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._resumed_epoch = 0
        """Lightning's number for the epoch that a loaded state continues."""
        self._epoch_offset = 0
        """What to add to Lightning's epoch numbers to get the loader's."""

    def on_state_loaded(self) -> None:
        """If Lightning has loaded the state, note how its epoch numbers differ from the loader's.

        Lightning counts an epoch in which `max_steps` stopped it as done, yet continues with the rest of that
        epoch.
        """
        self._resumed_epoch = self._epoch_offset = 0
        if (frame := find_caller(LIGHTNING_RESTORER)) is not None:
            self._resumed_epoch = frame.f_locals["self"].epoch_progress.current.processed
            self._epoch_offset = self.loader.schedule.restored_epoch - self._resumed_epoch
            self._align_batch_count(frame.f_locals["self"].epoch_loop.batch_progress.current)

    def _align_batch_count(self, counts: Any) -> None:
        """Make Lightning's count of this epoch's batches reach the loader's length when the data ends.

        Lightning ends the epoch at that length, and after a change it has counted batches of another size.
        """
        if (left := self.loader.steps_left()) is not None and (length := self.loader.length()) is not None:
            shift = length - left - counts.ready
            for name in ("ready", "started", "processed", "completed"):
                setattr(counts, name, getattr(counts, name) + shift)

    def set_epoch(self, epoch: int) -> None:
        if whole_number("set_epoch", "epoch", epoch) < self._resumed_epoch:
            self._resumed_epoch = self._epoch_offset = 0
        # Fabric counts from 0 in every run, which would undo a loaded state. The loader counts by itself.
        if find_caller(FABRIC_ITER) is None:
            self.loader.schedule.set_epoch(epoch + self._epoch_offset)

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise GraphError(
                "A DataLoader2 cannot run in another loader's workers. Give it a reading service."
            )
        session = self.loader.session
        follow_lightning_strategy(self.loader)
        refuse_wrong_caller(session.pipe, session.ranks.world_size)
        # Accelerate's skip_first_batches drops items. A loaded state has already passed over some of them, so
        # those are replaced by placeholders.
        placeholders = repeat(None, min(batches_to_skip(), self.loader.schedule.upcoming.step))
        return chain(placeholders, self.loader.new_pass())

    def __len__(self) -> int:
        follow_lightning_strategy(self.loader)
        return known_length(self.loader.session.pipe, self.loader.length())
