"""A worker: runs programs on the items that it is sent, and keeps no state."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial

from shardpipes._core import memory
from shardpipes._core.item import Item
from shardpipes._core.program import Program
from shardpipes._services.outcomes import work
from shardpipes._services.processes.arena import Arena
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.parcels import Packed, Parcelled, pack
from shardpipes._services.processes.watch import Watch


def serve(number: int, programs: list[Program], planner: Channel, watch: Watch, arena: Arena) -> None:
    def watched(packed: Packed) -> Iterator[Item]:
        watch.begin(number, 0)
        for position, item in enumerate(Parcelled.load(None, packed)):
            watch.begin(number, position)
            yield item

    memory.allocator.set(arena.allocate)
    while True:
        released, index, key, packed = planner.receive()
        arena.release(released)
        if index is not None:
            answer = work(
                f"worker {number}", programs[index], key, watched(packed), partial(pack, arena=arena)
            )
            _flush_output()
            planner.send(answer)


def _flush_output() -> None:
    """Workers end by a signal, which would lose what a user's function has printed."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
