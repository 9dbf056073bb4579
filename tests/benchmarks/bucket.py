"""What `bucket` costs for each item when thousands of items wait for a budget of tokens."""

import statistics
import sys
import time
from collections import deque

import harness
import numpy as np

import shardpipes as sp

LENGTHS = np.random.default_rng(0).lognormal(4, 1, 40_000).astype(int).clip(1, 4096).tolist()


def microseconds_an_item(boundaries):
    pipe = sp.from_iterable(LENGTHS).bucket(float, max_tokens=16384, buffer_size=4096, boundaries=boundaries)
    started = time.process_time()
    deque(pipe, 0)
    return 1e6 * (time.process_time() - started) / len(LENGTHS)


def main():
    harness.describe_machine("torch")
    cases = {"sorted windows": None, "ten boundaries": [2**power for power in range(3, 13)]}
    met = [
        harness.within(
            f"{name}, µs an item", statistics.median(microseconds_an_item(boundaries) for _ in range(7)), 20
        )
        for name, boundaries in cases.items()
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
