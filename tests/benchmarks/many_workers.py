"""What limits a node that has many cores: 64 workers whose work is a sleep, which takes none of the two.

Each batch of 64 references takes a worker a fixed time. As that time shrinks, the rate stops following the
workers' capacity, and the CPU time of the planner and of the trainer's process shows which of them is the
cap.
"""

import os
import time
from functools import partial

import harness
import peers
import psutil
import records

import shardpipes as sp

WORKERS, BATCH = 64, 64


def sleep(seconds, batch):
    time.sleep(seconds)
    return os.getpid(), len(batch)


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def measure(seconds):
    pipe = sp.graph("samples", records.data()).batch(BATCH).collate(partial(sleep, seconds))
    with peers.ours(pipe, WORKERS) as loader:
        workers = {pid for pid, _ in loader}
        supervisor = psutil.Process(min(workers)).parent()
        planner = max(
            supervisor.children(), key=lambda child: (child.create_time(), child.pid)
        )  # it is started last
        assert planner.pid not in workers
        processes = planner, psutil.Process()
        before, started = list(map(cpu_seconds, processes)), time.perf_counter()
        count = sum(size for _ in range(2) for _, size in loader)
        rate = count / (time.perf_counter() - started)
        return rate, *(
            count / (cpu_seconds(one) - start) for one, start in zip(processes, before, strict=True)
        )


def main():
    harness.describe_machine("torch")
    for seconds in (0.16, 0.08, 0.04, 0.02, 0.01):
        rate, planner, trainer = measure(seconds)
        print(f"Workers could give {WORKERS * BATCH / seconds:,.0f}/s, and the loader gives {rate:,.0f}/s.")
        print(f"  For each CPU second, the planner handles {planner:,.0f}, and the trainer {trainer:,.0f}.")


if __name__ == "__main__":
    main()
