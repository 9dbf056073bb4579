"""Where the time of a pass goes. It is always measured, so it must cost next to nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, compress, islice, repeat
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

from shardpipes._graph.stage import Effect
from shardpipes._model.columns import Columns
from shardpipes._model.field_paths import outer_fields
from shardpipes._model.item import Stream
from shardpipes._plan.nodes import PlanNode
from shardpipes._plan.program import Program
from shardpipes._traffic import Traffic

READING = "(reading samples)"
DISPATCHING = "(handing out tasks)"

_TIMED_RUN = 64
_WORTH_TIMING = 50e-6
"""Quicker items are timed only in samples, so that the clock costs no larger a share than at this speed."""


class Row(NamedTuple):
    """One line of the statistics."""

    label: str
    items: int
    seconds: float
    parallel: bool
    """Whether it is work that a service's workers share."""


class Readings(NamedTuple):
    """What a meter has measured so far, in a form that can be sent to the trainer."""

    rows: list[Row]
    traffic: Traffic
    workers: int


class Clock:
    """The numbers of calls and seconds of a program: first for loading its input, then for each step."""

    def __init__(self, program: Program) -> None:
        self.calls = [0] * (len(program.steps) + 1)
        self.seconds = [0.0] * len(self.calls)
        self.each = None if program.each is None else Clock(program.each)
        self.unseen_fields = {
            (index, names) for index, step in enumerate(program.steps) for names in step.stage.named_fields
        }
        """The fields that steps name and that no sample has had yet, each with the index of its step."""
        self.example_fields: set[str] = set()
        """The fields of a sample that lacked one of those."""

    def look_for_fields(self, index: int, samples: Iterable[Any]) -> None:
        """Take note of the samples that a step is about to get."""
        wanted = [names for step, names in self.unseen_fields if step == index]
        if isinstance(samples, Columns):  # they all have the same fields
            samples = [] if samples.are_tuples else [samples.fields]
        for sample in samples if wanted else ():
            if isinstance(sample, Mapping):
                found = [names for names in wanted if any(_is_in(sample, name) for name in names)]
                self.unseen_fields.difference_update((index, names) for names in found)
                if not (wanted := [names for names in wanted if names not in found]):
                    return
                self.example_fields = self.example_fields or {
                    str(name) for name in sample if not str(name).startswith("__")
                }

    def add(self, other: Clock) -> None:
        self.unseen_fields &= other.unseen_fields
        self.example_fields = self.example_fields or other.example_fields
        for index, calls in enumerate(other.calls):
            self.calls[index] += calls
            self.seconds[index] += other.seconds[index]
        if self.each is not None and other.each is not None:
            self.each.add(other.each)

    def rows(self, program: Program) -> list[Row]:
        labels = [READING, *(step.label for step in program.steps)]
        rows = [
            Row(*row, not program.only_joins) for row in zip(labels, self.calls, self.seconds, strict=True)
        ]
        return rows if self.each is None or program.each is None else self.each.rows(program.each) + rows[1:]


class _Gauge:
    """It times a node's `next()`. That includes the node's inputs, but not the waits for storage."""

    def __init__(self, exact: bool, traffic: Traffic) -> None:
        self._exact = exact
        self._traffic = traffic
        self._timed = self._untimed = 0
        self._seconds = 0.0
        self._start = 0, 0.0
        """The items and seconds of the first run, which has the start-up and so says little of the rest."""
        self._ticks = repeat(True, 0)

    @property
    def items(self) -> int:
        return self._timed + self._untimed - length_hint(self._ticks)

    @property
    def seconds(self) -> float:
        return self._seconds + (self.items - self._timed) * self._each

    @property
    def _each(self) -> float:
        return (self._seconds - self._start[1]) / max(self._timed - self._start[0], 1)

    def runs(self, stream: Stream) -> Iterator[Stream]:
        """Give the stream in runs that are timed, and between them runs that pass through C code alone."""
        while True:
            before = self._timed
            yield self._time(stream)
            if self._timed - before < _TIMED_RUN:
                return
            if not self._start[0]:
                self._start = self._timed, self._seconds
            elif not self._exact and self._each < _WORTH_TIMING:
                count = int(_TIMED_RUN * _WORTH_TIMING / max(self._each, 1e-6))
                self._untimed += count - length_hint(self._ticks)
                self._ticks = ticks = repeat(True, count)
                yield compress(islice(stream, count), ticks)
                if length_hint(ticks):
                    return

    def _time(self, stream: Stream) -> Stream:
        traffic = self._traffic
        for _ in range(_TIMED_RUN):
            started = perf_counter() - traffic.waited
            pair = next(stream, None)
            self._seconds += perf_counter() - traffic.waited - started
            if pair is None:
                return
            self._timed += 1
            yield pair
            del pair  # its bytes may leave the spool


@dataclass
class Meter:
    """It collects the timings of all the nodes and programs of one pass."""

    traffic: Traffic = field(default_factory=Traffic)
    workers: int = 0
    idle: dict[Program, float] = field(default_factory=dict)
    """For each program, the seconds that were spent waiting for the workers."""
    elsewhere: Readings | None = None
    """The latest readings from a planner process."""
    _clocks: dict[Program, Clock] = field(default_factory=dict)
    _gauges: dict[PlanNode, _Gauge] = field(default_factory=dict)

    def clock(self, program: Program) -> Clock:
        return self._clocks.get(program) or self._clocks.setdefault(program, Clock(program))

    def gauged(self, node: PlanNode, stream: Stream) -> Stream:
        """The same stream, whose time is counted for this node."""
        if node not in self._gauges:
            # Users' code and waits for workers come in bursts, which a sample would miss.
            exact = any(
                part.effect in (Effect.COMPUTES, Effect.ITERATES, Effect.OPAQUE) for part in node.walk()
            )
            self._gauges[node] = _Gauge(exact, self.traffic)
        return chain.from_iterable(self._gauges[node].runs(stream))

    def readings(self) -> Readings:
        earlier, traffic = self.elsewhere or Readings([], Traffic(), 0), Traffic()
        rows, dispatching = list(earlier.rows), 0.0
        for node in _sources_first(self._gauges):
            gauge, program = self._gauges[node], node.program
            own = max(gauge.seconds - self._within(node), 0)
            if program is None:
                rows.append(Row(node.title, gauge.items, own, False))
            else:
                rows += self.clock(program).rows(program)
                dispatching += 0 if program.only_joins else max(own - self.idle.get(program, 0), 0)
        if self.workers and self.idle:
            rows.append(Row(DISPATCHING, 0, dispatching, False))
        traffic.add(earlier.traffic)
        traffic.add(self.traffic)
        return Readings(rows, traffic, self.workers or earlier.workers)

    def _within(self, node: PlanNode) -> float:
        """The seconds that a node has spent in its inputs."""
        gauges = [(source, self._gauges.get(source)) for source in node.inputs]
        return sum(self._within(source) if gauge is None else gauge.seconds for source, gauge in gauges)


def _sources_first(nodes: dict[PlanNode, _Gauge]) -> list[PlanNode]:
    """The nodes in the order in which data meets them."""
    return list({part: None for node in nodes for part in node.walk() if part in nodes})


def _is_in(sample: Mapping[str, Any], name: str) -> bool:
    return name in sample or any(field in sample for field in outer_fields(name))
