"""Functions and torch datapipes that spawned workers and other interpreters can import."""

import os
import random

from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper


class Parse(IterDataPipe):
    """Stands for a user's own class, which only a copy in each worker can run in parallel."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        for n in self.source:
            yield n, random.random(), os.getpid()

    def __len__(self):
        return len(self.source)


class SplitsByWorker(IterableDataset):
    def __init__(self, count):
        self.numbers = range(count)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.numbers if info is None else self.numbers[info.id :: info.num_workers])


class Once(IterDataPipe):
    """It must not be copied into workers."""

    def __init__(self, source):
        self.source = source

    def is_replicable(self):
        return False

    def __iter__(self):
        yield from self.source


class Sums(Once):
    """Replaces the number that starts each item with the sum so far."""

    def __iter__(self):
        total = 0
        for n, *rest in self.source:
            total += n
            yield total, *rest


def ordinary(count=23):
    return Parse(IterableWrapper(range(count)).shuffle().sharding_filter()).shuffle(buffer_size=3)


def without_pids(items):
    return [item[:2] for item in items]


def numbers(items):
    return [item[0] for item in items]
