"""What a loader learns from the strategy of the Lightning `Trainer` or `Fabric` that it is given to.

Lightning tells only a `DistributedSampler` how the ranks are laid out, and gives none to an iterable dataset.
So the loader finds the strategy on the call stack.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from shardpipes._compat.callers import lightning_strategy, ranks_per_model
from shardpipes._exec.launchers import set_ranks_per_machine
from shardpipes._exec.services.distributed import set_ranks_per_model
from shardpipes._exec.services.interface import ReadingServiceInterface


def follow_lightning_strategy(service: ReadingServiceInterface) -> None:
    """If Lightning is calling, split among its data-parallel ranks, and share cores among its local ones."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    if (strategy := lightning_strategy()) is not None:
        set_ranks_per_machine(getattr(strategy, "num_processes", 1))
        set_ranks_per_model(service, ranks_per_model(strategy))


class FabricHook:
    """A descriptor for a loader's `worker_init_fn`, which follows Fabric's strategy when it is read.

    Fabric always reads that attribute in `setup_dataloaders`. That is the only time when Fabric is on the
    call stack, since later the user's own loop iterates the loader.
    """

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        follow_lightning_strategy(loader.reading_service)
        return vars(loader)["worker_init_fn"]

    def __set__(self, loader: Any, function: Any) -> None:
        vars(loader)["worker_init_fn"] = function
