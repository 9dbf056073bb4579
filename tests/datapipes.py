"""Functions and torch datapipes that spawned workers and other interpreters can import."""

import os
import random

from torch.utils.data import IterDataPipe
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


def ordinary(count=23):
    return Parse(IterableWrapper(range(count)).shuffle().sharding_filter()).shuffle(buffer_size=3)


def without_pids(items):
    return [item[:2] for item in items]


def numbers(items):
    return [item[0] for item in items]
