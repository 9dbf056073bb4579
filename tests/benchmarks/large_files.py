"""Files of rows at ten times the size: the memory of an epoch, and a resume at 90% beside a fresh start."""

import json
import statistics
import sys
import threading
from itertools import islice

import harness
import psutil
import rows
from harness import within
from resume import first_batch

import shardpipes as sp

FILES, ROUNDS = 4, 5
SIZES = {"1x": 25_000, "10x": 250_000}
"""The rows in each file. Even the smaller files together fill the default shuffle buffer several times."""


def training(kind, size):
    """The order of the named graphs' defaults. The size "many" has the 16 small files of `rows.py`."""
    folder = rows.data(kind) if size == "many" else rows.data(kind, FILES, SIZES[size])
    shards = sp.list_shards(folder, index=True)
    return sp.graph("samples", shards, columns="text").to_tuple("text").batch(rows.BATCH).collate()


def loader(pipe):
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2))


def peak_memory(kind, size):
    """The most megabytes that the loader's processes hold together, where shared pages count once."""
    pipe, peak, done = training(kind, size), 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.1):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))

    with loader(pipe) as running:
        next(batches := iter(running))
        (watcher := threading.Thread(target=watch)).start()
        assert 1 + sum(1 for _ in batches) == len(pipe)
        done.set()
        watcher.join()
    return peak / 1e6


def resume_against_start(kind, size):
    pipe = training(kind, size)
    with loader(pipe) as running:
        running.skip(len(pipe) * 9 // 10 - 1)
        next(batches := iter(running))
        state, [expected] = running.state_dict(), islice(batches, 1)
    pairs = [(first_batch(pipe), first_batch(pipe, state)) for _ in range(ROUNDS)]
    assert all(resumed[1] == expected for _, resumed in pairs)
    fresh, resumed = (statistics.median(seconds for seconds, _ in side) for side in zip(*pairs, strict=True))
    print(f"{kind}, {size}: the first batch takes {fresh:.2f} s, and {resumed:.2f} s after a resume")
    return statistics.median(resumed[0] / fresh[0] for fresh, resumed in pairs)


def main():
    if sys.argv[1:2] == ["--side"]:
        return print(json.dumps(peak_memory(*sys.argv[2:])))
    met = []
    for kind in "jsonl", "parquet":
        for size in SIZES:
            training(kind, size)  # this writes and indexes the files
        small, large = (harness.run_side(__file__, kind, size) for size in SIZES)
        print(f"{kind}: {small:,.0f} MB at the peak, and {large:,.0f} MB at ten times the size")
        met.append(within(f"{kind}, memory at ten times the size", large / small, 1.15))
        for size in "10x", "many":
            met.append(
                within(f"{kind}, {size}, a resume against a fresh start", resume_against_start(kind, size), 2)
            )
    harness.describe_machine("torch", "pyarrow")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
