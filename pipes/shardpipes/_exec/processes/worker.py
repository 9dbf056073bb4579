"""A worker process, which runs programs on the items that it is sent and keeps no state."""

from __future__ import annotations

import pickle
import sys
from functools import partial

from shardpipes._exec.processes.arena import Arena
from shardpipes._exec.processes.channel import Channel
from shardpipes._exec.processes.job import Job, PassInfo
from shardpipes._exec.processes.shared_values import InSharedMemory, SerialisedValue, pack
from shardpipes._exec.processes.worker_activity import WorkerActivity
from shardpipes._exec.services.interface import WorkerInfo
from shardpipes._exec.services.seed_generator import SeedGenerator
from shardpipes._exec.task_results import run_items
from shardpipes._model import batch_memory
from shardpipes._model.blocks import Items
from shardpipes._plan.program import Program


def serve(
    number: int, job: Job, programs: list[Program], planner: Channel, activity: WorkerActivity, arena: Arena
) -> None:
    """Run the planner's tasks until the process is ended.

    Each message has the offsets of the blocks that may be reused, and a task, a pickled job or `None`.
    """
    info, last_pass = WorkerInfo(job.workers, number), None
    begin, pack_here = partial(activity.begin, number), partial(pack, arena=arena)

    def items_of(packed: SerialisedValue, current_pass: PassInfo) -> Items:
        """Call the user's hooks if they are due, and unpack a task's items."""
        nonlocal last_pass
        begin(0)
        if last_pass is None:
            job.hooks.start(job.pipe, info)
        if last_pass != current_pass:
            seeds = SeedGenerator(current_pass.seed).spawn(current_pass.rank).spawn(number)
            job.hooks.restart(job.pipe, info, seeds)
            last_pass = current_pass
        return InSharedMemory.load(None, packed)  # type: ignore[no-any-return]

    batch_memory.allocator.set(arena.allocate)
    while True:
        released, task = planner.receive()
        arena.release(released)
        if isinstance(task, bytes):
            try:
                planner.send(pickle.loads(task)())
            except Exception:  # the planner then does the job, and so raises the error in its place
                planner.send(None)
        elif task is not None:
            index, key, packed, current_pass = task
            InSharedMemory.copies = not programs[index].only_reads
            items = partial(items_of, packed, current_pass)
            result = run_items(f"worker {number}", programs[index], key, items, pack_here, begin)
            flush_output()
            planner.send(result)


def flush_output() -> None:
    """Flush the standard streams.

    A worker does this after each task, because it ends by a signal, which would lose what a user's function
    has printed.
    """
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
