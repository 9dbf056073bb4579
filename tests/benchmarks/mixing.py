"""How well data that is sorted by class is mixed, beside other loaders with the same total buffer.

The measure is the effective number of classes, exp(entropy), in ten consecutive global batches of 8 ranks.
"""

import os
import random
import statistics
import sys
from collections import Counter
from itertools import islice

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset as wds

import shardpipes as sp
from support import ranked

SHARDS, PER_SHARD, RANKS, WORKERS, BUFFER, BATCH = 512, 1000, 8, 8, 1000, 64
WARM_UP, STEPS, ROW_GROUP = 160, 100, 1000
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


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


def write_one_file(folder):
    table = pa.table({"cls": np.arange(SHARDS * PER_SHARD) // PER_SHARD})
    pq.write_table(table, folder / "sorted.parquet", row_group_size=ROW_GROUP)
    (folder / "sorted.jsonl").write_text("".join(f'{{"cls": {n}}}\n' for n in table["cls"].to_pylist()))


def ours_on_one_file(path, rank):
    samples = sp.graph("samples", path, shuffle_buffer=WORKERS * BUFFER)
    return iter(ranked(samples.to_tuple("cls").batch(BATCH), rank, RANKS))


def datasets_on_one_file(path, rank):
    """`reshard` makes a shard of each row group of a Parquet file. A JSONL file stays one shard."""
    import datasets
    from datasets.distributed import split_dataset_by_node

    kind = path.suffix[1:].removesuffix("l")
    rows = datasets.load_dataset(kind, data_files=str(path), split="train", streaming=True).reshard()
    own = split_dataset_by_node(rows.shuffle(seed=0, buffer_size=WORKERS * BUFFER), rank, RANKS)
    return (batch["cls"] for batch in own.iter(BATCH))


def mosaic_on_one_file(rank):
    """Its own functions give its order, for shards of a row group each and its default algorithm."""
    from streaming.base.partition import get_partitions
    from streaming.base.shuffle import get_shuffle

    count = SHARDS * PER_SHARD
    shuffled = get_shuffle("py1e", np.full(count // ROW_GROUP, ROW_GROUP), RANKS, 0, 0, WORKERS * BUFFER)
    own = get_partitions("relaxed", count, RANKS, 1, RANKS, 1, BATCH)[0, rank, 0]
    return iter((shuffled[own] // PER_SHARD).tolist())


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
    met = [min(found.values()) >= peer]
    mosaic = effective_classes(map(mosaic_on_one_file, range(RANKS)))
    for path in sorted(harness.dataset("one-sorted-file", write_one_file).iterdir()):
        own, theirs_too = (
            effective_classes(side(path, rank) for rank in range(RANKS))
            for side in (ours_on_one_file, datasets_on_one_file)
        )
        print(
            f"{path.name}: shardpipes {own:.0f}, datasets {theirs_too:.0f}, MosaicML Streaming {mosaic:.0f}"
        )
        met.append(own >= max(theirs_too, mosaic))
    sys.exit(not all(met))
