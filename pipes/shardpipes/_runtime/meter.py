"""Where the time of a pass goes. It is always measured, so it must cost next to nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from shardpipes._model.columns import Columns
from shardpipes._model.field_paths import outer_fields
from shardpipes._plan.nodes import PlanNode
from shardpipes._plan.program import Program
from shardpipes._traffic import Traffic

READING = "(reading samples)"
DISPATCHING = "(handing out tasks)"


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


@dataclass
class _Gauge:
    """It times a node's `next()`. That includes the node's inputs, but not the waits for storage."""

    items: int = 0
    seconds: float = 0

    def timed(self, stream: Iterator[Any], traffic: Traffic, *, in_blocks: bool) -> Iterator[Any]:
        while True:
            started = perf_counter() - traffic.waited
            pair = next(stream, None)
            self.seconds += perf_counter() - traffic.waited - started
            if pair is None:
                return
            self.items += len(pair[0]) if in_blocks else 1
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

    def gauged(self, node: PlanNode, stream: Iterator[Any], *, in_blocks: bool) -> Iterator[Any]:
        """The same stream, whose time is counted for this node."""
        return self._gauges.setdefault(node, _Gauge()).timed(stream, self.traffic, in_blocks=in_blocks)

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
