"""The planner's samples for each second of its CPU time, which caps a rank on any number of cores."""

import gc
import os
import sys
import time

import harness
import jpeg
import peers
import psutil
import records
import remote
import store

import shardpipes as sp
from shardpipes._build.tree import build
from shardpipes._exec.serialisation import dump
from shardpipes._plan.nodes import Site
from shardpipes._plan.place import Target
from shardpipes._plan.planner import make_plan
from shardpipes._runtime.context import Context, Run
from shardpipes._runtime.meter import Meter


def alone(folder, index, epochs):
    """It walks, shuffles, batches, keeps its statistics, and pickles each batch as a task, for nobody."""
    pipe = sp.graph("samples", sp.list_shards(folder, index=index)).batch(256)
    root = build(make_plan(pipe, Target(ordering=Site.PLANNER)).root)
    count, started = 0, time.process_time()
    for epoch in range(epochs):
        run = Run(meter=Meter())
        for batch, _ in root.run(Context(epoch=epoch, counted=root.info.counted, run=run)):
            dump([batch])
            count += len(batch[3])
    return count / (time.process_time() - started)


def beside_a_worker(folder, index, epochs):
    """The real process, which also talks to a worker and the trainer, and shares two cores with them."""
    *_, planner = rates_of_processes(sp.graph("samples", sp.list_shards(folder, index=index)), epochs)
    return planner


def rates_of_processes(samples, epochs):
    """Samples for each CPU second of the worker, of any downloader and of the planner, in that order."""
    pipe = samples.batch(256).collate(lambda batch: (os.getpid(), len(batch)))
    with peers.ours(pipe, 1) as loader:
        [worker] = {pid for pid, _ in loader}
        children = sorted(psutil.Process(worker).parent().children(), key=lambda c: (c.create_time(), c.pid))
        before = [sum(child.cpu_times()[:2]) for child in children]
        count = sum(size for _ in range(epochs) for _, size in loader)
        return [count / (sum(c.cpu_times()[:2]) - start) for c, start in zip(children, before, strict=True)]


def from_s3():
    """The samples of 110 KB from the benchmark `remote`, which are read in the same way as there."""
    with store.minio({"main": remote.DATASETS["main"]}):
        for name, index in ("S3, indexed", True), ("S3, unindexed", False):
            rounds = [rates_of_processes(remote.samples("main", index), 2) for _ in range(3)]
            _, downloader, planner = zip(*rounds, strict=True)
            yield harness.at_least(f"{name}, the planner", planner, 25_000)
            harness.at_least(f"{name}, the downloader", downloader, None)


def main():
    cases = {
        "records, indexed": (records.data(), None, 2, 4_000_000),
        "records, unindexed": (records.data(), False, 2, 100_000),
        "JPEGs from webdataset's writer, unindexed": (jpeg.data(), False, 10, 100_000),
    }
    harness.describe_machine("torch")
    gc.freeze()  # as the planner's process does
    gc.set_threshold(50_000)
    met = []
    for name, (*case, target) in cases.items():
        for measure, rounds in ((alone, 9), (beside_a_worker, 3)):
            rates = [measure(*case) for _ in range(rounds)]
            met.append(
                harness.at_least(f"{name}, {measure.__name__}", rates, target if measure is alone else None)
            )
    sys.exit(not all([*met, *from_s3()]))


if __name__ == "__main__":
    main()
