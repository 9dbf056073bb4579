"""Making Lightning's checkpoints exact.

Lightning reads a training loader that has no length one batch ahead, and takes the first batch before it says
which epoch it wants. Only a callback can mend that in time, so a loader adds one to the `Trainer` that first
iterates it.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, NamedTuple

from shardpipes._loader.trainers.callers import find_caller
from shardpipes._loader.trainers.versions import require_version

LIGHTNING_SETUP = "lightning.pytorch.loops.fit_loop:_FitLoop.setup_data"


class ResumeHooks:
    """The methods of the callback. Lightning has two packages, each with a `Callback` of its own."""

    _prepared_loaders: list[Any]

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
        loaders = [loader for loader in loop._combined_loader.flattened if hasattr(loader, "_handle")]
        if _reads_ahead(loop) and loaders != getattr(self, "_prepared_loaders", []):  # they may be new
            self._prepared_loaders = loaders
            for loader in loaders:
                loader._loader.trainer_reads_ahead = True
                loader._handle.set_epoch(loop.epoch_progress.current.processed)
            iter(loop._data_fetcher)  # start again, since the first batch was taken before the epoch was set


def add_resume_hooks() -> None:
    """If Lightning is setting up its training loader and will read it ahead, give its `Trainer` the hooks."""
    if (frame := find_caller(LIGHTNING_SETUP)) is None or not _reads_ahead(loop := frame.f_locals["self"]):
        return
    if not any(isinstance(callback, ResumeHooks) for callback in loop.trainer.callbacks):
        package = importlib.import_module(type(loop).__module__.partition(".loops")[0])
        require_version(package, "2.4", needed_by="A loader with no length")
        loop.trainer.callbacks.append(type("ExactResume", (ResumeHooks, package.Callback), {})())


def state_that_lightning_drops(loader: object) -> Any:
    """Return the loader's state if Lightning is resuming between two epochs, where it loads none."""
    if (frame := find_caller(LIGHTNING_SETUP)) is None:
        return None
    loop = frame.f_locals["self"]
    stateful = [id(one) for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    states = dict(zip(stateful, loop._combined_loader_states_to_load, strict=False))
    if (state := states.get(id(loader))) is not None:  # loaders that are made anew later must not get it
        loop._combined_loader_states_to_load[stateful.index(id(loader))] = None
    return state


class Progress(NamedTuple):
    epoch: int
    refusal: str | None


def lightning_progress(iterator: Any) -> Progress | None:
    """Return where Lightning is, if it is setting up this iterator of a torch loader after some training."""
    if (frame := find_caller(LIGHTNING_SETUP)) is None or not (
        loop := frame.f_locals["self"]
    ).trainer.global_step:
        return None
    batches, refusal = loop.epoch_loop.batch_progress, None
    if loop.restarting and batches.current.ready and not batches.is_last_batch:
        with contextlib.suppress(TypeError):  # without a length, the saved state is one batch ahead
            if hasattr(iterator, "state_dict") and len(iterator._dataset):
                return None
        refusal = (
            "Lightning resumes in the middle of an epoch, where this loader would lose or repeat samples. "
            "Use sp.DataLoader2 from now on, and resume from a checkpoint at the end of an epoch."
        )
    return Progress(loop.epoch_progress.current.processed, refusal)


def _reads_ahead(loop: Any) -> bool:
    """Return whether Lightning's fit loop prefetches batches, which it does only without a length."""
    return loop._data_fetcher.length is None and getattr(loop._data_fetcher, "prefetch_batches", 0) > 0
