"""The planner's samples for each second of its own CPU time, which caps a rank on any number of cores."""

import os
import statistics
import sys

import harness
import jpeg
import peers
import psutil
import records

import shardpipes as sp


def rate(folder, index, epochs):
    """All of the planner's work counts: walking, shuffling, batching, and talking to workers and trainer."""
    samples = sp.graph("samples", sp.list_shards(folder, index=index))
    pipe = samples.batch(256).collate(lambda batch: (os.getpid(), len(batch)))
    with peers.ours(pipe, 1) as loader:
        [worker] = {pid for pid, _ in loader}
        [planner] = [one for one in psutil.Process(worker).parent().children() if one.pid != worker]
        before = sum(planner.cpu_times()[:2])
        count = sum(size for _ in range(epochs) for _, size in loader)
        return count / (sum(planner.cpu_times()[:2]) - before)


def main():
    cases = {
        "records, indexed": (records.data(), None, 2, 300_000),
        "records, unindexed": (records.data(), False, 2, 100_000),
        "JPEGs from webdataset's writer, unindexed": (jpeg.data(), False, 10, 100_000),
    }
    harness.describe_machine("torch")
    met = []
    for name, (*case, target) in cases.items():
        rates = [rate(*case) for _ in range(5)]
        met.append(statistics.median(rates) >= target)
        print(
            f"{name}: {statistics.median(rates):,.0f}/s ({min(rates):,.0f} to {max(rates):,.0f}), "
            f"target {target:,} {'met' if met[-1] else 'MISSED'}"
        )
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
