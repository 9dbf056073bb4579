"""Works out which cores a job may use, and which of them its workers get."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeAlias

import threadpoolctl
import torch

from shardpipes._errors import GraphError
from shardpipes._exec.launchers import local_ranks, slurm_cpus
from shardpipes._graph.checks import whole_number

Affinity: TypeAlias = 'Literal["inherit", "spread"] | Iterable[int] | None'

_CGROUPS = Path("/sys/fs/cgroup")
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def launch_cpus() -> set[int]:
    """Return this thread's CPUs or, if OpenMP has pinned the thread, the CPUs that it had before."""
    current, places = _current_cpus(), _openmp_places()
    # OpenMP divides the CPUs that the job started with into "places", and binds the main thread to the first.
    return set().union(*places) if places and current == places[0] else current


def usable_cores() -> int:
    """Return how many cores this process can keep busy, given its affinity and its cgroup's quota."""
    return max(1, min(len(launch_cpus()), _cpu_quota()))


def cores_of_this_rank() -> int:
    """Return this rank's share of the cores that the job may use on this machine."""
    own, ranks = len(launch_cpus()), local_ranks()
    # srun and mpirun may have bound the rank to its share already, which must not be divided again.
    shared = (slurm_cpus() or len(_bindable_cpus())) if ranks.may_be_bound else own
    return max(1, min(own, min(shared, _cpu_quota()) // ranks.size))


class WorkerCount:
    """The descriptor for a service's `num_workers`, which turns `"auto"` into a number when it is read.

    The number cannot be worked out when the service is built, because under Lightning's launcher a script
    builds its loaders before the other ranks exist.
    """

    def __get__(self, service: object, owner: type | None = None) -> int:
        if service is None:
            return self  # type: ignore[return-value]
        count = vars(service)["num_workers"]
        return cores_of_this_rank() if count == "auto" else int(count)

    def __set__(self, service: object, count: int | str) -> None:
        if not (isinstance(count, str) and count == "auto"):
            count = whole_number(type(service).__name__, "num_workers", count)
        vars(service)["num_workers"] = count


def chosen_cpus(stage: str, affinity: Affinity) -> set[int]:
    """Check the `affinity` option, and return the CPUs that the planner and the workers may use."""
    cpus = launch_cpus()
    if affinity is None or affinity == "spread":
        return cpus
    if affinity == "inherit":
        return _current_cpus()
    chosen = set(affinity) if isinstance(affinity, Iterable) else set()
    if not chosen or not chosen <= cpus:
        choices = f'None, "inherit", "spread" or some of {sorted(cpus)}'
        raise GraphError(f"affinity must be {choices}, not {affinity!r}.", stage=stage)
    return chosen


def one_cpu_per_worker(cpus: set[int], workers: int) -> list[set[int]]:
    """Give each worker one CPU, starting after the CPUs that this machine's lower ranks take."""
    ordered, first = sorted(cpus), local_ranks().rank * workers
    return [{ordered[(first + number) % len(ordered)]} for number in range(workers)]


def set_affinity(cpus: set[int]) -> None:
    """Move the calling thread to these CPUs. Threads and processes that it starts inherit them."""
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # the job may have lost these CPUs since they were chosen
            os.sched_setaffinity(0, cpus)


def use_batch_scheduling() -> None:
    """Keep this process from preempting the trainer when the trainer wakes it.

    Under Linux's `SCHED_BATCH` policy, the process still gets its full share of CPU time.
    """
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def limit_library_threads() -> None:
    """Limit torch and the other native libraries of this process to one thread each."""
    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, "1"))  # for libraries that load later
    threadpoolctl.threadpool_limits(1)
    torch.set_num_threads(1)


def _current_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _bindable_cpus() -> set[int]:
    """Return all the CPUs that this process could be bound to.

    A temporary thread asks for every CPU, and the kernel leaves out those beyond the container's cpuset.
    """
    all_cpus = set(range(os.cpu_count() or 1))
    with ThreadPoolExecutor(1, initializer=set_affinity, initargs=(all_cpus,)) as thread:
        return thread.submit(_current_cpus).result()


def _openmp_places() -> list[set[int]]:
    """Return the sets of CPUs to which OpenMP binds its threads, or an empty list if binding is off."""
    try:
        openmp, places = ctypes.CDLL(None), []  # torch has made OpenMP's symbols global
        for place in range(openmp.omp_get_num_places() if openmp.omp_get_proc_bind() else 0):
            cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    except (AttributeError, OSError, TypeError):
        return []
    return places


def _cpu_quota() -> int:
    """Return the tightest CPU limit of this process's cgroup and its ancestors, rounded up to whole cores."""
    limits = [os.cpu_count() or 1]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                for folder in (_CGROUPS / controllers / group for group in (own, *own.parents)):
                    files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                    with contextlib.suppress(OSError, ValueError):  # cgroup v2 writes no limit as "max"
                        text = " ".join((folder / file).read_text() for file in files)
                        quota, period = map(int, text.split())
                        if quota > 0:  # cgroup v1 writes no limit as -1
                            limits.append(math.ceil(quota / period))
    return min(limits)
