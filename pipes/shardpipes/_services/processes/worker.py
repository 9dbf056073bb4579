"""A worker: runs programs on the items that it is sent, and keeps no state."""

from __future__ import annotations

import sys
import time
from typing import Any

from shardpipes._core import memory
from shardpipes._core.item import Item, locate
from shardpipes._core.program import Program
from shardpipes._errors import WorkerError
from shardpipes._services.processes.arena import Arena
from shardpipes._services.processes.channel import Channel
from shardpipes._services.processes.failures import capture
from shardpipes._services.processes.parcels import Parcelled, pack
from shardpipes._services.processes.watch import Watch


def serve(number: int, programs: list[Program], planner: Channel, watch: Watch, arena: Arena) -> None:
    name = f"worker {number}"
    memory.allocator.set(arena.allocate)
    while True:
        released, index, key, packed = planner.receive()
        arena.release(released)
        if index is None:
            continue
        started = time.perf_counter()
        outcomes = []
        try:
            watch.begin(number, 0)
            for position, item in enumerate(Parcelled.load(None, packed)):
                watch.begin(number, position)
                outcomes.append(_outcome(name, programs[index], key, item, arena))
                if outcomes[-1][2] is not None:
                    break
        except Exception as error:
            outcomes.append(([], [], capture(error, name)))
        _flush_output()
        planner.send((outcomes, time.perf_counter() - started))


def _outcome(name: str, program: Program, key: int, item: Item, arena: Arena) -> tuple[Any, Any, Any]:
    outputs, trials, error = program.run(key, item)
    sent: list[Any] = []
    try:
        for uid, _, _, value in outputs:
            sent.append((uid, None if program.selects else pack(value, arena)))
    except WorkerError as refusal:
        error = locate(refusal, program.label, item[1])
    tried = [(step, failure and capture(failure, name)) for step, failure in trials]
    return sent, tried, error and capture(error, name)


def _flush_output() -> None:
    """Workers end by a signal, which would lose what a user's function has printed."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except (AttributeError, OSError, ValueError):
            pass
