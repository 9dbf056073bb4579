"""How well class-sorted shards are mixed, beside webdataset with the same total buffer.

The measure is the effective number of classes, exp(entropy), in ten consecutive global batches of 8 ranks.
"""

import random
import statistics
import sys
from collections import Counter
from itertools import islice

import harness
import numpy as np
import webdataset as wds

import shardpipes as sp
from support import ranked

SHARDS, PER_SHARD, RANKS, WORKERS, BUFFER, BATCH = 512, 1000, 8, 8, 1000, 64
WARM_UP, STEPS = 160, 100


def write_shards(folder):
    with sp.ShardWriter(folder / "%03d.tar", max_count=PER_SHARD) as writer:
        for number in range(SHARDS * PER_SHARD):
            writer.write({"__key__": f"{number:06d}", "cls": number // PER_SHARD})


def ours(urls, rank, interleave):
    shards = sp.list_shards(urls).detshuffle().sharding_filter()
    samples = shards.load_tar(interleave=interleave).group_by_key().detshuffle(WORKERS * BUFFER)
    return iter(ranked(samples.to_tuple("cls").batch(BATCH), rank, RANKS))


def theirs(urls, rank):
    """Each worker's own pipeline, on the shards that webdataset's splits give it, and batches in turn."""
    order = random.Random(0).sample(urls, len(urls))[rank::RANKS]
    datasets = [wds.WebDataset(order[worker::WORKERS], shardshuffle=False) for worker in range(WORKERS)]
    streams = [
        d.shuffle(BUFFER, initial=BUFFER, seed=n).to_tuple("cls").listed(BATCH)
        for n, d in enumerate(datasets)
    ]
    return (batch for turn in zip(*streams, strict=False) for batch in turn)


def effective_classes(ranks):
    by_rank = [list(islice(batches, WARM_UP, WARM_UP + STEPS)) for batches in ranks]
    measures = []
    for start in range(0, STEPS, 10):
        counts = Counter(item for own in by_rank for batch in own[start : start + 10] for item in batch)
        assert counts.total() == 10 * RANKS * BATCH
        shares = np.array(list(counts.values())) / counts.total()
        measures.append(np.exp(-(shares * np.log(shares)).sum()))
    return float(statistics.mean(measures))  # sys.exit takes a NumPy bool for an error message


if __name__ == "__main__":
    urls = sorted(map(str, harness.dataset("sorted", write_shards).glob("*.tar")))
    peer = effective_classes(theirs(urls, rank) for rank in range(RANKS))
    found = {n: effective_classes(ours(urls, rank, n) for rank in range(RANKS)) for n in (16, 32)}
    print(
        f"Effective classes of {SHARDS}: webdataset {peer:.0f}, "
        + ", ".join(f"interleave={n} {v:.0f}" for n, v in found.items())
    )
    sys.exit(min(found.values()) < peer)
