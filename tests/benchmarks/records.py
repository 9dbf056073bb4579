"""Small records, 256 float16 values and a label, in shuffled batches of 256."""

import sys
from functools import partial
from operator import itemgetter

import harness
import numpy as np
import peers
import torch

import shardpipes as sp

SHARDS, PER_SHARD, BATCH = 32 * harness.SCALE, 5000, 256
FEW = 4
"""webdataset and Energon read so many shards, since an epoch of all would take them minutes."""


def write_shards(folder, shards=SHARDS, per_shard=PER_SHARD):
    vectors = np.random.default_rng(0).normal(size=(1000, 256)).astype(np.float16)
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=per_shard) as writer:
        for number in range(shards * per_shard):
            writer.write({"__key__": f"{number:09d}", "npy": vectors[number % 1000], "cls": number % 1000})


def data():
    return harness.dataset("records", write_shards)


def graph(folder, index=None, on_error="raise", **filter_options):
    shards = sp.list_shards(folder, index=index).detshuffle().sharding_filter()
    samples = shards.load_tar().group_by_key().detshuffle(peers.BUFFER)
    decoded = samples.decode(on_error=on_error)
    if filter_options:
        decoded = decoded.filter(lambda sample: sample["cls"] % 10, **filter_options)
    return decoded.to_tuple("npy", "cls").batch(BATCH).collate()


def shardpipes(workers, **options):
    return peers.ours(graph(data(), **options), workers)


def webdataset(workers):
    samples = peers.webdataset_samples(peers.shards(data())[:FEW], workers)
    return peers.torch_loader(samples.decode().to_tuple("npy", "cls").batched(BATCH), None, workers)


def record(sample):
    """It takes the array's type and shape for granted, which no loader can."""
    return np.frombuffer(sample["npy"], np.float16, 256, 128).copy(), int(sample["cls"])


def litdata(workers):
    return peers.litdata_loader(data(), record, BATCH, workers)


def energon(workers):
    return peers.energon_loader("records", peers.shards(data())[:FEW], record, BATCH, workers)


def mosaic(workers):
    def convert(sample):
        return dict(zip(("npy", "cls"), record(sample), strict=True))

    columns = {"npy": "ndarray:float16:256", "cls": "int"}
    return peers.mosaic_loader(data(), columns, convert, itemgetter("npy", "cls"), BATCH, workers)


def collate(records):
    vectors, labels = zip(*records, strict=True)
    return torch.from_numpy(np.stack(vectors)), torch.tensor(labels)


def spdl(threads):
    return peers.SpdlLoader(peers.shards(data()), record, collate, BATCH, max(threads, 1))


def stack(samples):
    for start in range(0, len(samples), BATCH):
        collate(list(map(record, samples[start : start + BATCH])))
    return len(samples)


def floor(workers):
    return peers.Floor(stack, peers.in_memory(data()), workers)


def count(loader):
    if isinstance(loader, peers.Floor):
        return loader.count()
    total = 0
    for vectors, labels in loader:
        assert (vectors.dtype, vectors.shape[1], labels.dtype) == (torch.float16, 256, torch.int64)
        total += len(vectors)
    assert total in (SHARDS * PER_SHARD, FEW * PER_SHARD, SHARDS * PER_SHARD * 9 // 10)
    return total


def main():
    sides = {side.__name__: side for side in (floor, webdataset, energon, shardpipes, litdata, mosaic, spdl)}
    sides["shardpipes_unindexed"] = partial(shardpipes, index=False)
    on_two_workers = {
        "two_workers": shardpipes,
        "skip": partial(shardpipes, on_error="skip"),
        "filter": partial(shardpipes, seed=True),
        "filter_unseeded": partial(shardpipes, seed=False),
    }
    data()
    fixed = {"floor", *on_two_workers}
    rates = harness.contest(sides | on_two_workers, count, lambda name: [2] if name in fixed else [0, 1, 2])
    harness.describe_machine("torch", *peers.PACKAGES)
    met = [
        harness.compare(rates, ours, theirs, target)
        for ours, over_litdata in {"shardpipes": 3.5, "shardpipes_unindexed": 2.5}.items()
        for theirs, target in {
            "webdataset": 15,
            "litdata": over_litdata,
            "energon": None,
            "mosaic": None,
            "spdl": None,
            "floor": None,
        }.items()
    ]
    for ours, target in {"skip": 0.95, "filter": 0.6, "filter_unseeded": 0.6}.items():
        met.append(harness.compare(rates, ours, "two_workers", target))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
