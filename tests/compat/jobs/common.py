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


def workers_for(checkpoint):
    return 2 if checkpoint is None else next(RESUMED_WORKERS)


def row(batch):
    return [[int(n), float(x)] for n, x in zip(batch["number"], batch["x"], strict=True)]


def report(results):
    (OUT / f"{RANK}.json").write_text(json.dumps(results))
