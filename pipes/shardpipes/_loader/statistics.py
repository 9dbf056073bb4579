"""The statistics of a pass, and the bottleneck that they point to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from shardpipes._loader.devices.prefetch import DevicePrefetcher
from shardpipes._model.item import State
from shardpipes._model.state_notes import SOURCES, notes_in
from shardpipes._runtime.context import Run
from shardpipes._runtime.meter import DISPATCHING, READING, Meter, Readings, Row
from shardpipes._runtime.node import total

_SMALL_WAIT_SHARE = 0.1
"""A consumer that waits for less than this share of the time is itself the bottleneck."""
_SLOW_READ_SECONDS = 100e-6
"""A sample that is read in less time than this is taken to have come from memory."""

_STORE = "(store)"
"""The label of the time spent waiting for shards."""

# Advice for the three ways in which a store can be the bottleneck.
_FOR_REMOTE = "Raise load_tar's interleave to download more shards at once, or keep them with its cache_dir."
_FOR_OPENING = (
    "Shards open fastest with an index (`shardpipes index`), and few large ones faster than many small."
)
_FOR_READS = "Use more workers, whose reads overlap, or a faster disk."

_FOR_CROPS = (
    'A GPU can also decode JPEGs: pass device="cuda" to it, or decode_device="cuda" to a named graph.'
)
_FOR_DECODING = {
    "decode_random_crop": _FOR_CROPS,
    "decode_center_crop": _FOR_CROPS,
    "decode": 'If it decodes JPEGs that you crop, decode_random_crop is faster, and can use device="cuda".',
}
_FOR_DEVICE = "Use larger batches or smaller images, or decode without a device if there are cores to spare."
_FOR_COPIES = "Send fewer bytes, for example uint8 images that you normalise on the GPU."


@dataclass
class PassStatistics:
    """The counts and times of one pass, in seconds, from which `loader.stats()` is made."""

    run: Run = field(default_factory=lambda: Run(meter=Meter()))
    items: int = 0
    padding: int = 0
    waited: float = 0
    """How long the consumer has waited for items in all."""
    first_wait: float = 0
    started: float = field(default_factory=perf_counter)
    last_item_at: float = 0
    prefetcher: DevicePrefetcher | None = None
    stream_state: State = None
    """The state after the last item that was given."""

    def count(self, is_padding: bool, requested_at: float) -> None:
        """Count an item that is given now, and for which the consumer asked at `requested_at`."""
        self.last_item_at = now = perf_counter()
        self.waited += now - requested_at
        self.first_wait = self.first_wait or self.waited
        self.items += 1
        self.padding += is_padding

    def summary(self) -> dict[str, Any]:
        readings = (self.run.meter or Meter()).readings()
        traffic, skipped = readings.traffic, self.run.skipped
        seconds = max(self.last_item_at - self.started, 0)
        bottleneck, advice = self._bottleneck(readings, seconds)
        return dict(  # noqa: C408
            items=self.items,
            padding=self.padding,
            seconds=seconds,
            wait_seconds=self.waited,
            first_wait_seconds=self.first_wait,
            workers=readings.workers,
            stages=[*_stages(readings, skipped), *self._device_stages()],
            skipped=dict(skipped),
            sources=_sources(self.stream_state),
            bytes_read=traffic.read,
            bytes_downloaded=traffic.downloaded,
            retries=traffic.retries,
            store_wait_seconds=traffic.waited,
            fallbacks=[*sorted(traffic.fallbacks), *self._device_fallbacks()],
            bottleneck=bottleneck,
            advice=advice,
        )

    def _device_stages(self) -> Iterator[dict[str, object]]:
        if (prefetcher := self.prefetcher) is not None:
            items = prefetcher.decoder.images or self.items
            row = Row(prefetcher.label, items, prefetcher.seconds, parallel=False)
            yield _stage(row, "trainer", 0)

    def _device_fallbacks(self) -> Iterator[str]:
        if self.prefetcher is not None and (decoder := self.prefetcher.decoder).left_to_cpu:
            yield (
                f"{decoder.left_to_cpu:,} of {decoder.images:,} images were decoded without the device, "
                "which takes only baseline JPEGs in grey or YCbCr."
            )

    def _bottleneck(self, readings: Readings, seconds: float) -> tuple[str | None, str]:
        """Return the name of what limits the speed, or `None` if it is too early to tell, and advice."""
        if self.items < 2 or not readings.rows:
            return None, "Too little has been read to tell what limits the speed."
        share = (self.waited - self.first_wait) / max(seconds - self.first_wait, 1e-9)
        if share < _SMALL_WAIT_SHARE and seconds - self.waited > _SMALL_WAIT_SHARE * self.first_wait:
            return "consumer", (
                f"The consumer is the bottleneck: after the first item it waited {share:.0%} of the time. "
                "A faster loader would gain nothing."
            )
        if self.prefetcher is not None and self.prefetcher.waited > (self.waited - self.first_wait) / 2:
            label, advice = (
                self.prefetcher.label,
                _FOR_DEVICE if self.prefetcher.device_stages else _FOR_COPIES,
            )
            return label, f"{label} is the bottleneck: it takes most of the consumer's wait. {advice}"
        workers, traffic = readings.workers, readings.traffic
        rows = [*readings.rows, Row(_STORE, 0, traffic.waited, parallel=False)]
        if workers:  # the planner and the workers run side by side, so the busier side limits the speed
            in_planner = [row for row in rows if not row.parallel]
            in_workers = [row for row in rows if row.parallel]
            rows = in_workers if _seconds(in_workers) / workers > _seconds(in_planner) else in_planner
        worst = max(rows, key=lambda row: row.seconds)
        whose = "the" if not workers else "the workers'" if worst.parallel else "the planner's"
        part = f"{worst.seconds / max(_seconds(rows), 1e-9):.0%} of {whose} time"
        is_slow_read = worst.label == READING and worst.seconds > _SLOW_READ_SECONDS * worst.items
        if worst.label == _STORE or (is_slow_read and traffic.read):
            advice = _FOR_REMOTE if traffic.downloaded else _FOR_READS if worst.parallel else _FOR_OPENING
            return "store", f"The store is the bottleneck: getting bytes from it takes {part}. {advice}"
        advice = _advice(worst, workers)
        on_device = {stage.name for stage in self.prefetcher.device_stages} if self.prefetcher else set()
        if worst.label in _FOR_DECODING and worst.label not in on_device:
            advice += f" {_FOR_DECODING[worst.label]}"
        return worst.label, f"{worst.label} is the bottleneck: it takes {part}. {advice}"


def _sources(state: State) -> dict[str, dict[str, int | None]]:
    """Return what each input of the last weighted `mux` has given. A state may hold earlier counts too."""
    notes = list(notes_in(state, SOURCES))
    own = (pair for pair in notes if pair[0].split()[:2] == notes[0][0].split()[:2])
    latest_of_lane = dict(sorted(own, key=lambda pair: sum(items for _, items, *_ in pair[1])))
    sources = {}
    for of_lanes in zip(*latest_of_lane.values(), strict=True):
        names, items, tokens, repeats = zip(*of_lanes, strict=True)
        sources[names[0]] = {
            "items": sum(items),
            "tokens": total(tokens),
            "repeats": sum(repeats) // len(repeats),
        }
    return sources


def _seconds(rows: list[Row]) -> float:
    return sum(row.seconds for row in rows)


def _advice(worst: Row, workers: int) -> str:
    """Return what to do about the row that takes the most time."""
    if worst.label == DISPATCHING:
        return "The items are too cheap for workers. Make larger batches, as early as can be, or use none."
    if worst.label == READING:
        return (
            "That is getting each item, from its shard or an earlier stage. Shuffle ahead of decode and map."
        )
    if worst.label.startswith("load_"):
        return _FOR_OPENING
    if not worst.parallel:
        return "It runs in one place, so more workers will not help. Move its work into a map or a filter."
    if not workers:
        return "Give the loader workers, with reading_service=sp.MultiProcessingReadingService(n)."
    return f"Make it cheaper, or raise the number of workers from {workers} if there are cores to spare."


def _stages(readings: Readings, skipped: Counter[str]) -> list[dict[str, object]]:
    unreported = Counter(skipped)  # stages with the same label share a count, which the first one shows
    return [
        _stage(
            row,
            "caller" if not readings.workers else "workers" if row.parallel else "planner",
            unreported.pop(row.label, 0) + unreported.pop(row.label.partition(", ")[0], 0),
        )
        for row in readings.rows
    ]


def _stage(row: Row, runs_in: str, skipped: int) -> dict[str, object]:
    return {
        "stage": row.label,
        "runs_in": runs_in,
        "items": row.items,
        "seconds": row.seconds,
        "items_per_second": row.items / row.seconds if row.seconds and row.items else None,
        "skipped": skipped,
    }
