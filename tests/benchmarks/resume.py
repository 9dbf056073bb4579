"""How long a resume takes beside a fresh start, and planning for 1,024 ranks."""

import json
import os
import statistics
import sys
import time
from itertools import islice

import harness
import s3fs
import store
from harness import within

import shardpipes as sp
from support import ranked

SHARDS = {"1x": 64, "10x": 640}
PER_SHARD, SAMPLE, BATCH, ROUNDS = 2000, 1000, 64, 3


def write_shards(folder):
    store.write(folder, SHARDS["10x"], PER_SHARD, SAMPLE)


def write_many(folder, samples=100):
    """100,000 names for one shard, and their counts."""
    store.write(folder / "one", 1, samples, 10)
    shard = folder / "one/000.tar"
    for number in range(100_000):
        os.symlink("one/000.tar", folder / f"{number:06d}.tar")
    entry = {"size": shard.stat().st_size, "samples": samples, "offsets": True}
    counts = {
        "format": "shardpipes-index",
        "version": 1,
        "shards": {f"{n:06d}.tar": entry for n in range(100_000)},
    }
    (folder / "shardpipes-index").mkdir()
    (folder / "shardpipes-index/counts.json").write_text(json.dumps(counts))


def training(shards, batch=BATCH):
    """The order of the named graphs' defaults."""
    samples = shards.detshuffle().sharding_filter().load_tar(interleave=32).group_by_key().detshuffle(20_000)
    return samples.to_tuple("jpg", "cls").batch(batch)


def first_batch(pipe, state=None):
    with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2)) as loader:
        started = time.perf_counter()
        if state is not None:
            loader.load_state_dict(state)
        batch = next(iter(loader))
        return time.perf_counter() - started, batch


def at_90_percent(pipe):
    loader = sp.DataLoader2(pipe)
    batches = iter(loader)
    for _ in islice(batches, len(loader) * 9 // 10):
        pass
    return loader.state_dict(), next(batches)


def resuming():
    folder, met = harness.dataset("resume", write_shards), []
    if not (fs := s3fs.S3FileSystem()).exists("bench/resume/639.tar"):
        fs.put(f"{folder}/", "bench/resume", recursive=True)
    names = {size: f"{{000..{count - 1:03d}}}.tar" for size, count in SHARDS.items()}
    saved = {size: at_90_percent(training(sp.list_shards(f"{folder}/{names[size]}"))) for size in SHARDS}
    medians = {}
    for route, root, index in (
        ("local", folder, False),
        ("local, indexed", folder, None),
        ("S3, indexed", "s3://bench/resume", None),
    ):
        pipes = {size: training(sp.list_shards(f"{root}/{names[size]}", index=index)) for size in SHARDS}
        times = {(size, how): [] for size in SHARDS for how in ("fresh", "resumed")}
        for _ in range(ROUNDS):
            for size, (state, expected) in saved.items():
                times[size, "fresh"].append(first_batch(pipes[size])[0])
                seconds, batch = first_batch(pipes[size], state)
                assert batch == expected
                times[size, "resumed"].append(seconds)
        median = {key: statistics.median(values) for key, values in times.items()}
        for size in SHARDS:
            fresh = median[size, "fresh"]
            met.append(
                within(
                    f"{route}, {size}: seconds to resume (fresh {fresh:.2f})",
                    median[size, "resumed"],
                    2 * fresh + 1,
                )
            )
        medians[route] = median
        met.append(within(f"{route}: 10x over 1x", median["10x", "resumed"] / median["1x", "resumed"], 1.5))
    for (size, how), seconds in medians["S3, indexed"].items():
        met.append(within(f"{size}, {how}: S3 over local", seconds / medians["local, indexed"][size, how], 2))
    return met


def planning():
    folder, met = harness.dataset("many", write_many), []
    for index, uneven in ((None, "pad"), (False, "allow")):
        started = time.perf_counter()
        pipe = training(sp.list_shards(folder / "{000000..099999}.tar", index=index))
        listed = time.perf_counter()
        loader = ranked(pipe, 700, 1024, uneven=uneven)
        next(batches := iter(loader))
        print(f"Rank 700 of 1,024, index={index}: listing 100,000 shards took {listed - started:.2f} s")
        met.append(within("Seconds from there to a batch", time.perf_counter() - listed, 2))
        list(islice(batches, 100))
        met.append(within("Bytes of state", len(json.dumps(loader.state_dict())), 8000))
    return met


if __name__ == "__main__":
    harness.describe_machine("torch", "s3fs")
    with store.minio({}):
        sys.exit(not all([*planning(), *resuming()]))
