"""A callback that lets Lightning's `Trainer` resume a loader of unknown length exactly."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from shardpipes._compat.dataloader import DataLoader2
from shardpipes._compat.trainers.versions import require_version

__all__ = ["ExactResume"]

if TYPE_CHECKING:
    import lightning.pytorch as _lightning
    from lightning.pytorch import Callback
else:  # Lightning has two packages, and the Trainer of each refuses the callbacks of the other
    _legacy = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    _legacy = _legacy or importlib.util.find_spec("lightning") is None
    _lightning = importlib.import_module("pytorch_lightning" if _legacy else "lightning.pytorch")
    Callback = _lightning.Callback


class ExactResume(Callback):
    """A callback that makes checkpoints exact for training loaders that have no length.

    Lightning reads such a loader one batch ahead, and takes the first batch before it says which epoch it
    wants. For a loader that has a length, this callback does nothing.
    """

    _prepared_loaders: list[DataLoader2]

    def __init__(self) -> None:
        require_version(_lightning, "2.4", needed_by=type(self).__name__)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        batches = loop.epoch_loop.batch_progress
        # Lightning 2.4 has no restart stages. It stays in the saved epoch, and finds nothing left of it.
        at_batch_end = getattr(loop.epoch_loop, "restarted_on_train_batch_end", False)
        if _reads_ahead(loop) and batches.is_last_batch and at_batch_end:
            # Lightning has moved on to the next epoch, but would take that for finished too.
            batches.increment_completed()
            batches.reset_on_run()
            loop.epoch_loop.reset_restart_stage()
        self._prepared_loaders = []
        self.on_train_epoch_start(trainer, pl_module)  # Lightning does not call this for a resumed epoch

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        loaders = [loader for loader in loop._combined_loader.flattened if isinstance(loader, DataLoader2)]
        if _reads_ahead(loop) and loaders != self._prepared_loaders:  # they may have been rebuilt
            self._prepared_loaders = loaders
            for loader in loaders:
                loader._loader.trainer_reads_ahead = True
                loader._handle.set_epoch(loop.epoch_progress.current.processed)
            iter(loop._data_fetcher)  # start again, since the first batch was taken before the epoch was set


def _reads_ahead(loop: Any) -> bool:
    """Return whether Lightning's fit loop prefetches batches, which it does only without a length."""
    return loop._data_fetcher.length is None and getattr(loop._data_fetcher, "prefetch_batches", 0) > 0
