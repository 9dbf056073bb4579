"""Finds out how many ranks of the job run on this machine. Every launcher has its own way to say so."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

import torch.distributed as dist

# Each pair names the variables for a process's rank on its machine, and for the number of ranks there.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),  # MVAPICH
)

_trainer_ranks = 0


class LocalRanks(NamedTuple):
    """This process's rank among the ranks of its machine, and the number of those ranks."""

    rank: int
    size: int
    may_be_bound: bool
    """Whether the launcher is one that often binds each rank to some of the machine's CPUs."""


def local_ranks() -> LocalRanks:
    """Read the launcher's environment variables.

    Launchers can be nested, as when srun starts one torchrun on each node. The innermost one counts.
    """
    rank, size = _mpi_tasks() or _slurm_tasks() or (0, 1)
    declared = _number("LOCAL_WORLD_SIZE")  # torchrun sets it, and so may a script that srun has started
    if size > 1 and declared in (0, size):
        return LocalRanks(rank, size, may_be_bound=True)
    size = declared or _trainer_ranks or _ranks_on_loopback() or 1
    return LocalRanks(_number("LOCAL_RANK"), size, may_be_bound=False)


def set_ranks_per_machine(ranks_per_machine: int) -> None:
    """Record the number of ranks on this machine, which Lightning's launchers put in no variable."""
    global _trainer_ranks
    _trainer_ranks = ranks_per_machine


def slurm_cpus() -> int:
    """Return how many CPUs Slurm has given to all the ranks of this machine together, or 0 outside Slurm."""
    return _number("SLURM_CPUS_ON_NODE")


def _mpi_tasks() -> tuple[int, int] | None:
    """Return the local rank and the number of local ranks, if an MPI launcher started this process."""
    for rank, size in _MPI_VARIABLES:
        if _number(size):
            return _number(rank), _number(size)
    return None


def _slurm_tasks() -> tuple[int, int] | None:
    """Return the local rank and the number of local ranks, if srun started this process.

    Only srun sets `SLURM_STEP_TASKS_PER_NODE`. The variables without `STEP` in their names also reach a batch
    script, which is a single process.
    """
    # "2(x3),1" means two tasks on each of the first three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID")
    return (_number("SLURM_LOCALID"), tasks[node]) if node < len(tasks) else None


def _ranks_on_loopback() -> int:
    """Return the world size if the ranks meet at a loopback address, and otherwise 0.

    Such ranks are all on this machine, whatever has started them.
    """
    address = os.environ.get("MASTER_ADDR", "")
    if address not in ("localhost", "::1") and not address.startswith("127."):
        return 0
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else _number("WORLD_SIZE")


def _number(variable: str) -> int:
    return int(os.environ.get(variable) or 0)
