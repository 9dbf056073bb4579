"""What a loader learns from the strategy of the Lightning `Trainer` or `Fabric` that it is given to.

Lightning tells only a `DistributedSampler` how the ranks are laid out, and gives none to an iterable dataset.
So the loader finds the strategy on the call stack.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from shardpipes._exec.launchers import set_ranks_per_machine
from shardpipes._exec.services.distributed import set_ranks_per_model
from shardpipes._loader.loader import Loader
from shardpipes._loader.trainers.callers import (
    TRAINER_RUN,
    callers,
    find_caller,
    lightning_strategy,
    ranks_per_model,
)

_EVALUATION_LOOPS = "lightning.pytorch.loops.evaluation_loop:", "lightning.pytorch.loops.prediction_loop:"
_SHARDED_MODELS = {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
"""Under these strategies a forward pass waits for the other ranks."""
_UNEVEN_EVALUATION = (
    "This rank has run out of batches before the others. Under {} it must go on, and its padding would be "
    "counted twice. Build the loader with mark_padding=True, and leave the marked batches out of your "
    "results."
)


def follow_lightning_strategy(loader: Loader) -> None:
    """If Lightning is calling, split among its data-parallel ranks, and share cores among its local ones.

    Its `Trainer` also shows whether the loop is one for training.
    """
    if not (dist.is_available() and dist.is_initialized()) or (strategy := lightning_strategy()) is None:
        return
    session = loader.session
    set_ranks_per_machine(getattr(strategy, "num_processes", 1))
    set_ranks_per_model(session.service, ranks_per_model(strategy))
    if find_caller(TRAINER_RUN) is not None:
        session.trainer_evaluates = any(name.startswith(_EVALUATION_LOOPS) for name, _ in callers())
        is_sharded = any(kind.__name__ in _SHARDED_MODELS for kind in type(strategy).__mro__)
        is_stuck = is_sharded and session.leaves_out_padding
        loader.why_no_padding = _UNEVEN_EVALUATION.format(type(strategy).__name__) if is_stuck else None
        session.trainer_evaluates &= not is_stuck


class FabricHook:
    """A descriptor for a loader's `worker_init_fn`, which follows Fabric's strategy when it is read.

    Fabric always reads that attribute in `setup_dataloaders`. That is the only time when Fabric is on the
    call stack, since later the user's own loop iterates the loader.
    """

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        follow_lightning_strategy(loader._loader)
        return vars(loader)["worker_init_fn"]

    def __set__(self, loader: Any, function: Any) -> None:
        vars(loader)["worker_init_fn"] = function
