"""What loading costs a trainer that is slower than its loader."""

import sys
import time

import harness
import jpeg
import numpy as np
from harness import within

import shardpipes as sp

STEP_SECONDS, WARM_UP, STEPS = 0.12, 10, 300

if __name__ == "__main__":
    harness.describe_machine("torch")
    pipe = sp.graph(
        "image_classification", harness.dataset("jpeg", jpeg.write_shards), shuffle_buffer=2000
    ).cycle()
    waits = []
    with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2)) as loader:
        batches = iter(loader)
        for step in range(WARM_UP + STEPS):
            if step == WARM_UP:
                waits, cpu, wall = [], time.process_time(), time.perf_counter()
            started = time.perf_counter()
            images, labels = next(batches)
            waits.append(1000 * (time.perf_counter() - started))
            assert images.shape == (64, 3, 224, 224)
            time.sleep(STEP_SECONDS)
        share = 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)
    met = [
        within("Median milliseconds in next()", np.median(waits), 1),
        within("99th percentile", np.percentile(waits, 99), 5),
        within("The trainer's CPU time, in percent of a core", share, 5),
    ]
    sys.exit(not all(met))
