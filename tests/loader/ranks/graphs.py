"""Graphs that the tests and their jobs share. A batch is a list of `[number, augmentation]`."""

import random

import shardpipes as sp
from support import number


def augmented(sample):
    return [number(sample), random.randrange(10**6)]


def fussy(sample):
    if number(sample) % 9 == 4:
        raise ValueError("bad sample")
    return sample


def shuffled(shards, interleave=2):
    return shards.detshuffle().sharding_filter().load_tar(interleave=interleave).group_by_key().detshuffle(4)


def build(kind, folder):
    plain = sp.list_shards(folder, index=kind in ("counted", "by sample"))
    if kind == "mixture":
        samples = shuffled(
            sp.mix([{"shard_path": folder, "choose": 20}, {"shard_path": f"{folder}/003.tar", "repeat": 1.5}])
        )
    elif kind == "resample":
        samples = plain.resample().load_tar(interleave=2).group_by_key().detshuffle(4).with_epoch(15)
    elif kind == "by sample":
        samples = plain.detshuffle().load_tar().group_by_key().detshuffle(9).sharding_filter()
    elif kind == "one shard":
        samples = shuffled(sp.list_shards(f"{folder}/003.tar"))
    elif kind == "skip":
        samples = shuffled(plain).map(fussy, on_error=sp.Skip(share=1))
    else:
        samples = shuffled(plain)
    return samples.map(augmented).batch(2)


def numbers(batches):
    return sorted(item[0] for batch in batches for item in batch)
