"""Time a sample, and peak memory, at ten times the samples: in more shards, and in larger ones."""

import statistics
import sys
import time
from functools import partial

import harness
import peers
import psutil
import records

SHAPES = {"base": (20, 2500), "shards": (200, 2500), "size": (20, 25_000)}


def data(shape):
    shards, per_shard = SHAPES[shape]
    return harness.dataset(
        f"records-{shape}", partial(records.write_shards, shards=shards, per_shard=per_shard)
    )


def peak(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) / 1000 for line in status if line.startswith("VmHWM"))


def measure(shape, index):
    """Microseconds a sample over 500,000, and the megabytes of the largest peak among planner and workers."""
    with peers.ours(records.graph(data(shape), index), 2) as loader:
        for _ in loader:
            pass
        started, count = time.perf_counter(), 0
        while count < 500_000:
            count += sum(len(labels) for _, labels in loader)
        return 1e6 * (time.perf_counter() - started) / count, max(map(peak, psutil.Process().children(True)))


def main():
    harness.describe_machine("torch")
    met = []
    for index, name in ((None, "indexed"), (False, "unindexed")):
        found = {shape: [] for shape in SHAPES}
        for number in range(3):
            for shape in SHAPES if number % 2 else reversed(SHAPES):
                found[shape].append(measure(shape, index))
        medians = {shape: [*map(statistics.median, zip(*runs, strict=True))] for shape, runs in found.items()}
        print(f"{name}: {medians['base'][0]:.1f} µs a sample, {medians['base'][1]:.0f} MB")
        for shape in ("shards", "size"):
            for at, what in enumerate(("time", "memory")):
                ratio = medians[shape][at] / medians["base"][at]
                met.append(harness.within(f"{name}, ten times the {shape}, {what}", ratio, 1.25))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
