"""A callback that lets Lightning's `Trainer` resume a loader of unknown length exactly."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING

from shardpipes._loader.trainers.lightning_resume import ResumeHooks
from shardpipes._loader.trainers.versions import require_version

__all__ = ["ExactResume"]

if TYPE_CHECKING:
    import lightning.pytorch as _lightning
    from lightning.pytorch import Callback
else:  # Lightning has two packages, and the Trainer of each refuses the callbacks of the other
    _legacy = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    _legacy = _legacy or importlib.util.find_spec("lightning") is None
    _lightning = importlib.import_module("pytorch_lightning" if _legacy else "lightning.pytorch")
    Callback = _lightning.Callback


class ExactResume(ResumeHooks, Callback):
    """The callback that makes checkpoints exact for training loaders that have no length.

    Such a loader adds it to the `Trainer` by itself, so you need not.
    """

    def __init__(self) -> None:
        require_version(_lightning, "2.4", needed_by=type(self).__name__)
