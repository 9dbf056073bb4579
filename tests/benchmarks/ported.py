"""One program for torchdata 0.9, on torchdata and on `shardpipes.datapipes`: list, untar, group and batch."""

import importlib
import os
import sys
from functools import partial

import harness
import numpy as np
from torch.utils.data import DataLoader

SHARDS, BATCH = 16, 64
WORKLOADS = {"small": (2000, 600), "large": (400, 110_000)}
"""For each workload, the number of samples in a shard and the size of a sample."""


def write_shards(per_shard, size, folder):
    import shardpipes as sp

    content = np.random.default_rng(0).bytes(size)
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=per_shard, index=False) as writer:
        for number in range(SHARDS * per_shard):
            writer.write({"__key__": f"{number:09d}", "bin": content, "cls": number % 1000})


def data(workload):
    return harness.dataset(f"ported-{workload}", partial(write_shards, *WORKLOADS[workload]))


def size_and_label(sample):
    return len(sample[".bin"].read()), int(sample[".cls"].read())


def program(package, workload):
    if package == "torchdata":
        sys.path.insert(0, os.environ["SHARDPIPES_TORCHDATA_09"])
    datapipes = importlib.import_module(f"{package}.datapipes.iter")
    names = datapipes.FileLister(str(data(workload)), "*.tar").shuffle().sharding_filter()
    samples = names.open_files(mode="b").load_from_tar().webdataset()
    return samples.map(size_and_label).batch(BATCH)


def with_dataloader2(package, workload, workers):
    datapipe = program(package, workload)
    loaders = importlib.import_module(f"{package}.dataloader2")
    service = loaders.MultiProcessingReadingService(workers) if workers else None
    return loaders.DataLoader2(datapipe, reading_service=service)


def with_torchs_loader(workload, workers):
    datapipe = program("torchdata", workload)
    return DataLoader(datapipe, None, collate_fn=list, num_workers=workers, persistent_workers=workers > 0)


def count(loader):
    sizes = [size for batch in loader for size, _ in batch]
    assert (len(sizes) / SHARDS, *set(sizes)) in WORKLOADS.values()
    return len(sizes)


def main():
    sides = {}
    for workload in WORKLOADS:
        data(workload)
        sides[f"shardpipes_{workload}"] = partial(with_dataloader2, "shardpipes", workload)
        sides[f"torchdata_{workload}"] = partial(with_dataloader2, "torchdata", workload)
        sides[f"torchdata_in_torch_{workload}"] = partial(with_torchs_loader, workload)
    rates = harness.contest(sides, count, lambda name: [0, 1, 2])
    harness.describe_machine("torch")
    met = [
        harness.compare(rates, f"shardpipes_{workload}", f"{peer}_{workload}", 2)
        for workload in WORKLOADS
        for peer in ("torchdata", "torchdata_in_torch")
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
