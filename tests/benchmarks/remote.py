"""Reading from MinIO: the bytes downloaded, the spool and memory, and the speed beside webdataset."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import harness
import psutil
import s3fs
import store
import torch
import webdataset as wds
from harness import within
from relay import relay

import shardpipes as sp

DATASETS = {"main": (16, 2400), "one": (1, 9000), "small": (8, 240), "large": (8, 2400)}
BUFFER, BUDGET = 500, 400_000_000
PEERS = ("http_2", "http_4", "pipe_2", "pipe_4")


def payload(sample):
    return len(sample["jpg"]) + len(sample["cls"])


def samples(name, index=False, shuffle=True, **options):
    shards = sp.list_shards(f"s3://bench/{name}", index=None if index else False)
    if not shuffle:
        return shards.load_tar(**options).group_by_key()
    return shards.detshuffle().load_tar(interleave=4, **options).group_by_key().detshuffle(BUFFER)


def ours(pipe):
    pipe = pipe.map(payload, seed=False).batch(64).collate()
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2))


def theirs(route, workers):
    urls = [f"{os.environ['AWS_ENDPOINT_URL']}/bench/main/{n:03d}.tar" for n in range(DATASETS["main"][0])]
    urls = [f"pipe:curl -s -f {url}" for url in urls] if route == "pipe" else urls
    dataset = wds.WebDataset(urls, shardshuffle=len(urls)).shuffle(BUFFER // workers).map(payload)
    return torch.utils.data.DataLoader(dataset, 64, num_workers=workers, persistent_workers=True)


def speed(side):
    """Megabytes of payload a second, over the second epoch. A worker sees every byte."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    route, _, workers = side.partition("_")
    loader = theirs(route, int(workers)) if side in PEERS else ours(samples("main", index=side == "indexed"))
    for _ in range(2):
        started = time.perf_counter()
        sizes = torch.cat(list(loader))
        seconds = time.perf_counter() - started
        assert len(sizes) == DATASETS["main"][0] * DATASETS["main"][1]
    return sizes.sum().item() / seconds / 1e6


def footprint(name):
    """The peaks, in megabytes, of the spool and of the processes' own memory during an epoch."""
    spool = memory = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SHARDPIPES_SPOOL_DIR=folder, SHARDPIPES_SPOOL_SIZE=str(BUDGET))
        with ours(samples(name)) as loader:
            for _ in loader:
                with contextlib.suppress(FileNotFoundError):
                    spool = max(spool, sum(path.stat().st_size for path in Path(folder).glob("*/*/*.part")))
                memory = max(
                    memory, sum(p.memory_full_info().uss for p in psutil.Process().children(recursive=True))
                )
    return spool / 1e6, memory / 1e6


def downloads(endpoint):
    met = []
    with (
        relay(endpoint, 0) as (os.environ["AWS_ENDPOINT_URL"], count),
        tempfile.TemporaryDirectory() as cache,
    ):
        size = sum(
            info["size"] for info in s3fs.S3FileSystem().glob("bench/main/*.tar", detail=True).values()
        )

        def share(loader):
            count.value = 0
            assert list(loader)
            return count.value / size

        for index in (False, True):
            pipe = samples("one", index, shuffle=False)
            count.value = 0
            with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2)) as loader:
                next(iter(loader))
                met.append(
                    within(f"MB before the first sample of 1 GB, index={index}", count.value / 1e6, 32)
                )
            met.append(
                within(
                    f"An epoch's share of the data, index={index}", share(ours(samples("main", index))), 1.05
                )
            )
        cached = ours(samples("main", cache_dir=cache))
        met.append(within("The same, filling the cache", share(cached), 1.05))
        met.append(within("Bytes for each shard in a cached epoch", share(cached) * size / 16, 2000))
        chosen = samples("main", index=True, shuffle=False).filter(
            lambda sample: sample["__key__"].endswith("42")
        )
        met.append(within("The share for 1% of the keys", share(ours(chosen)), 0.05))
        cached.shutdown()
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side")
    options = parser.parse_args()
    if options.side:
        return print(json.dumps((footprint if options.side in DATASETS else speed)(options.side)))
    harness.describe_machine("torch", "s3fs", "webdataset")
    with store.minio(DATASETS) as endpoint:
        (spool, memory), (more_spool, more_memory) = (
            harness.run_side(__file__, name) for name in ("small", "large")
        )
        met = [
            within(f"Peak spool in MB ({spool:.0f} for a tenth of the data)", more_spool, BUDGET // 10**6),
            within(f"Peak memory for ten times the data, over {memory:.0f} MB", more_memory / memory, 1.25),
            *downloads(endpoint),
        ]
        for delay in (0, 0.05):
            print(f"Megabytes a second, with {delay * 1000:.0f} ms added to each request:")
            with relay(endpoint, delay) as (relayed, _):
                os.environ["AWS_ENDPOINT_URL"] = relayed if delay else endpoint
                rates = harness.alternate(__file__, ["unindexed", *PEERS, "indexed"], options.rounds)
            best = max(PEERS, key=lambda peer: sum(rates[peer]))
            met += [harness.compare(rates, side, best, 1.5) for side in ("unindexed", "indexed")]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
