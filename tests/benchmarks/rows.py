"""Documents of a web corpus, as JSONL and as Parquet, in shuffled batches of 256 texts."""

import json
import os
import sys
from functools import partial
from multiprocessing import Pool

import harness
import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shardpipes as sp

FILES, PER_FILE, BATCH, ROW_GROUP = 16 * harness.SCALE, 12_500, 256, 1000
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def documents(first, count):
    """Texts of about 2 KB, of which one in four is not plain ASCII, with the columns of a crawl."""
    rng = np.random.default_rng(first)
    letters = np.random.default_rng(0).integers(97, 123, (20_000, 9), np.uint8)
    words = np.array([bytes(word[: 2 + number % 7]).decode() for number, word in enumerate(letters)], object)
    for number in range(first, first + count):
        text = " ".join(words[rng.zipf(1.2, int(rng.lognormal(5.5, 0.8)) + 1) % len(words)])
        yield {
            "text": text.replace("q ", ".\n") + ("’" if number % 4 == 0 else ""),
            "id": f"{number:012d}",
            "url": f"https://example.com/{number}",
            "score": float(rng.random()),
        }


def write_file(kind, per_file, folder, file):
    rows, path = documents(file * per_file, per_file), f"{folder}/{file:03d}.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path, row_group_size=ROW_GROUP)
    else:
        with pa.output_stream(path) as lines:  # it compresses as the extension says
            lines.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())


def write(kind, files, per_file, folder):
    with Pool() as pool:
        pool.map(partial(write_file, kind, per_file, folder), range(files))


def data(kind, files=FILES, per_file=PER_FILE):
    return harness.dataset(f"{kind}-{files}x{per_file}", partial(write, kind, files, per_file))


def files(kind):
    return sorted(map(str, data(kind).glob(f"*.{kind}")))


def graph(kind, shards):
    shards = shards.detshuffle().sharding_filter()
    rows = shards.load_parquet(["text"]) if kind == "parquet" else shards.load_jsonl(["text"])
    return rows.detshuffle(peers.BUFFER).to_tuple("text").batch(BATCH).collate()


def shardpipes(kind, workers):
    return peers.ours(graph(kind, sp.list_shards(data(kind))), workers)


def texts(rows):
    return ([row["text"] for row in rows],)


def streamed(kind, buffer):
    import datasets

    options = {"columns": ["text"]} if kind == "parquet" else {}
    rows = datasets.load_dataset(
        kind.removesuffix("l"), data_files=files(kind), split="train", streaming=True, **options
    )
    return rows.select_columns("text").shuffle(seed=0, buffer_size=buffer)


def datasets(kind, workers):
    """As its guide to streaming has it, in torch's loader."""
    return peers.torch_loader(
        streamed(kind, peers.BUFFER // max(workers, 1)), BATCH, workers, collate_fn=texts
    )


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = self.rows if worker is None else self.rows.shard(worker.num_workers, worker.id)
        return ((batch["text"],) for batch in rows.iter(BATCH))


def datasets_in_batches(kind, workers):
    """With `iter`, it shuffles whole Arrow tables, and makes no dict for each row."""
    batches = Batches(streamed(kind, peers.BUFFER // max(workers, 1)))
    return peers.torch_loader(batches, None, workers, collate_fn=tuple)


def litdata(workers):
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    def index(folder):
        for path in files("parquet"):
            os.link(path, folder / os.path.basename(path))
        litdata.index_parquet_dataset(str(folder))

    reader = ParquetLoader(low_memory=True, columns=["text"])
    folder = str(harness.dataset("parquet-litdata", index))
    dataset = litdata.StreamingDataset(folder, item_loader=reader, shuffle=True, drop_last=False)
    options = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
    return litdata.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=workers, collate_fn=texts, **options
    )


def count(loader):
    total = 0
    for (batch,) in loader:
        assert type(batch[0]) is str
        total += len(batch)
    assert total == FILES * PER_FILE
    return total


def main():
    kinds = "jsonl", "parquet"
    sides = {
        f"{side.__name__}_{kind}": partial(side, kind)
        for kind in kinds
        for side in (shardpipes, datasets, datasets_in_batches)
    }
    list(map(data, kinds))
    rates = harness.contest(sides | {"litdata_parquet": litdata}, count, lambda name: [0, 2])
    harness.describe_machine("torch", "pyarrow", "datasets", "litdata")
    met = [
        harness.compare(rates, f"shardpipes_{kind}", f"{peer}_{kind}", target)
        for kind in kinds
        for peer, target in {"datasets": 3, "datasets_in_batches": 2.5 if kind == "jsonl" else 3}.items()
    ]
    met.append(harness.compare(rates, "shardpipes_parquet", "litdata_parquet", 2.5))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
