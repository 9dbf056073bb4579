"""The first batch of a shuffled map-style dataset of ten million items, against NumPy's permutation."""

import json
import statistics
import sys
import time

import harness
import numpy as np

import shardpipes as sp

COUNT = 10_000_000


class Numbers:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return range(COUNT)[index]


def whole(buffer_size=None):
    return next(iter(sp.from_iterable(Numbers()).detshuffle(buffer_size).sharding_filter().batch(256)))


def through_a_buffer():
    return whole(COUNT // 2)


def numpy():
    return np.random.default_rng(0).permutation(COUNT)[:256].tolist()


def megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1000 for line in status if line.startswith(field))


def measure(side):
    """Seconds, and the megabytes by which the process grows at its peak."""
    before, started = megabytes("VmRSS"), time.perf_counter()
    batch = side()
    seconds = time.perf_counter() - started
    assert len(set(batch)) == 256
    assert max(batch) - min(batch) > COUNT // 3
    return seconds, megabytes("VmHWM") - before


def main():
    if "--side" in sys.argv:
        return print(json.dumps(measure(globals()[sys.argv[-1]])))
    harness.describe_machine("numpy")
    met = []
    for ours in "whole", "through_a_buffer":
        rounds = [[harness.run_side(__file__, side) for side in (ours, "numpy")] for _ in range(3)]
        seconds, memory = map(statistics.median, zip(*(found for found, _ in rounds), strict=True))
        ratio = statistics.median(found[0] / theirs[0] for found, theirs in rounds)
        print(f"Shuffled {ours.replace('_', ' ')}: {seconds:.2f} s")
        met += [harness.within("Over NumPy's time", ratio, 2), harness.within("MB", memory, 300)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
