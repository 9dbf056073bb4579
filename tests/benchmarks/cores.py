"""How the rate grows with the number of workers, beside the fastest peer, on a machine with many cores."""

import argparse
import contextlib
import os
import statistics
import time
from functools import partial
from itertools import chain, repeat

import harness
import jpeg
import peers
import psutil
import records
import rows

import shardpipes as sp

WARM_UP, SECONDS = 0.5, 1
"""The warm-up uses up the batches that a loader has prepared while the other one had its turn."""


def compressed_rows(workers):
    return peers.ours(rows.graph("jsonl", sp.list_shards(rows.data("jsonl.zst"))), workers)


WORKLOADS = {
    "jpeg": {"shardpipes": jpeg.shardpipes, "litdata": jpeg.litdata_tuned},
    "records": {
        "shardpipes": records.shardpipes,
        "unindexed": partial(records.shardpipes, index=False),
        "litdata": records.litdata,
    },
    "jsonl": {
        "shardpipes": partial(rows.shardpipes, "jsonl"),
        "zstd": compressed_rows,
        "datasets": partial(rows.datasets_in_batches, "jsonl"),
    },
    "parquet": {"shardpipes": partial(rows.shardpipes, "parquet"), "litdata": rows.litdata},
}


def rate(batches, seconds):
    started, total = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        total += len(next(batches)[0])
    return total / elapsed


def busy_seconds():
    """The time that all cores together have worked."""
    times = psutil.cpu_times()
    return times.user + times.system


def measure(sides, workers, rounds):
    """Print each side's median rate over epochs that follow one another, and the cores that it keeps busy."""
    with contextlib.ExitStack() as stack:
        streams, cores = {}, {name: [] for name in sides}
        for name, side in sides.items():
            loader = side(workers)
            if isinstance(loader, sp.DataLoader2):
                stack.enter_context(loader)
            next(streams.setdefault(name, chain.from_iterable(repeat(loader))))

        def one_turn(name):
            rate(streams[name], WARM_UP)
            before, started = busy_seconds(), time.perf_counter()
            found = rate(streams[name], SECONDS)
            cores[name].append((busy_seconds() - before) / (time.perf_counter() - started))
            return found

        rates = harness.in_rounds(list(sides), rounds, one_turn)
    for name, found in rates.items():
        what = f"{name}, {workers} workers, {statistics.median(cores[name]):.1f} cores"
        harness.at_least(what, found, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", nargs="+", type=int)
    parser.add_argument("--without", nargs="*", default=[], help="Leave out these sides.")
    options = parser.parse_args()
    harness.describe_machine("torch", "pyarrow", "datasets", "litdata")
    for workload in options.workloads:
        print(f"\n{workload}")
        sides = {name: side for name, side in WORKLOADS[workload].items() if name not in options.without}
        for workers in options.workers or [2**power for power in range(os.cpu_count().bit_length())]:
            measure(sides, workers, options.rounds)


if __name__ == "__main__":
    main()
