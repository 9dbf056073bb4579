"""The planner's samples for each second of its CPU time, which caps a rank on any number of cores."""

import gc
import os
import statistics
import sys
import time

import harness
import jpeg
import peers
import psutil
import records

import shardpipes as sp
from shardpipes._exec.serialisation import dump
from shardpipes._plan.nodes import Site
from shardpipes._plan.place import Target
from shardpipes._plan.planner import make_plan
from shardpipes._stages.runtime.build import build
from shardpipes._stages.runtime.context import Context, Run
from shardpipes._stages.runtime.meter import Meter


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
    gc.freeze()  # as the planner's process does
    gc.set_threshold(50_000)
    met = []
    for name, (*case, target) in cases.items():
        for measure, rounds in ((alone, 9), (beside_a_worker, 3)):
            rates = [measure(*case) for _ in range(rounds)]
            line = f"{name}, {measure.__name__}: {statistics.median(rates):,.0f}/s"
            line += f" ({min(rates):,.0f} to {max(rates):,.0f})"
            if measure is alone:
                met.append(statistics.median(rates) >= target)
                line += f", target {target:,} {'met' if met[-1] else 'MISSED'}"
            print(line, flush=True)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
