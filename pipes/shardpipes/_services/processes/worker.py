"""A worker: runs programs on the items that it is sent, and keeps no state."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

from shardpipes._core import memory
from shardpipes._core.item import Item
from shardpipes._core.program import Program
from shardpipes._services.interface import WorkerInfo
from shardpipes._services.outcomes import work
from shardpipes._services.processes.arena import Arena
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.job import Job, PassName
from shardpipes._services.processes.parcels import Packed, Parcelled, pack
from shardpipes._services.processes.watch import Watch
from shardpipes._services.seeds import SeedGenerator


def serve(
    number: int, job: Job, programs: list[Program], planner: Channel, watch: Watch, arena: Arena
) -> None:
    info, latest = WorkerInfo(job.workers, number), None

    def watched(packed: Packed, current: PassName) -> Iterator[Item]:
        nonlocal latest
        watch.begin(number, 0)
        if latest is None:
            job.hooks.start(job.pipe, info)
        if latest != current:
            job.hooks.restart(job.pipe, info, SeedGenerator(current.seed).spawn(current.rank).spawn(number))
            latest = current
        for position, item in enumerate(Parcelled.load(None, packed)):
            watch.begin(number, position)
            yield item

    memory.allocator.set(arena.allocate)
    while True:
        released, task = planner.receive()
        arena.release(released)
        if task is not None:
            index, key, packed, current = task
            Parcelled.copies = not programs[index].only_reads
            items = watched(packed, current)
            answer = work(f"worker {number}", programs[index], key, items, partial(pack, arena=arena))
            _flush_output()
            planner.send(answer)


def _flush_output() -> None:
    """Workers end by a signal, which would lose what a user's function has printed."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
