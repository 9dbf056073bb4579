"""What the trainers' jobs share. Each rank writes what reached its model."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch

import shardpipes as sp

DATA, OUT = Path(sys.argv[1]), Path(sys.argv[2])
RANK = int(os.environ["RANK"])

RESUMED_WORKERS = itertools.cycle([2, 0, 0])
"""Starting workers costs more than a short run does, so only every third resumed run has any."""


def example(sample):
    """The feature is drawn, so that augmentation is compared too."""
    return {"number": int(sample["cls"]), "x": torch.rand(1), "name": sample["__key__"]}


def graph(counted, train=True):
    shards = sp.list_shards(DATA, index=counted)
    pipe = (shards.detshuffle() if train else shards).sharding_filter().load_tar(interleave=2).group_by_key()
    return (pipe.detshuffle(5) if train else pipe).map(example).batch(3).collate()


def loader(counted, train=True, uneven="pad", workers=2, **options):
    service = sp.SequentialReadingService(
        sp.DistributedReadingService(uneven=uneven, timeout=120), sp.MultiProcessingReadingService(workers)
    )
    return sp.DataLoader2(graph(counted, train), reading_service=service, seed=5, **options)


def changed_graph():
    """Beside `graph(True)`, it has a larger batch, another buffer, and no shard 4."""
    shards = sp.list_shards(f"{DATA}/00{{0..3}}.tar", index=True).detshuffle().sharding_filter()
    pipe = shards.load_tar(interleave=2).group_by_key().detshuffle(3).map(example)
    return pipe.batch(4).collate()


def long_run_graph(row_length, excluded=()):
    """Short epochs that carry on, of packed rows, with exclusions. Sample n has three tokens of n + 1."""
    samples = (
        sp.list_shards(DATA, index=True)
        .detshuffle()
        .sharding_filter()
        .load_tar()
        .group_by_key()
        .detshuffle(3)
    )
    rows = samples.exclude(excluded).map(lambda sample: [int(sample["cls"]) + 1] * 3)
    rows = rows.pack(row_length, method="concat").with_epoch(3, carry=True)
    return rows.map(lambda one: {"number": one["input_ids"], "x": torch.zeros(row_length, 1)})


class RunningCount:
    """A stage with a state of its own, which lasts from epoch to epoch."""

    count = 0

    def __call__(self, samples):
        for _ in samples:
            self.count += 1
            yield {"number": self.count, "x": torch.zeros(1)}

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


def long_runs(train):
    """Return the steps of two jobs before and after a resume in their second epoch.

    `train(name, pipe, resume)` gives the steps of three epochs, and saves a checkpoint after the fourth step.
    """

    def counting():
        samples = sp.list_shards(DATA, index=True).sharding_filter().load_tar().group_by_key().header(6)
        return samples.compose(RunningCount()).batch(2).collate().with_length(3)

    def rows(*arguments):
        return long_run_graph(*arguments).batch(1).collate(lambda batch: batch[0])

    return {
        "packed": [train("packed", rows(2), False), train("packed", rows(4, ["00001", "00020"]), True)],
        "own state": [train("own", counting(), False), train("own", counting(), True)],
    }


def workers_for(checkpoint):
    return 2 if checkpoint is None else next(RESUMED_WORKERS)


def row(batch):
    return [[int(n), float(x)] for n, x in zip(batch["number"], batch["x"], strict=True)]


def report(results):
    (OUT / f"{RANK}.json").write_text(json.dumps(results))
