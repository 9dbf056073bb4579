"""Tokenized documents in each loader's own format, as shuffled batches of 8 rows. Rates are of tokens."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import corpus
import harness
import numpy as np
import peers
import torch
from corpus import BATCH, EOS, LENGTH

import shardpipes as sp

COPIES = 2
"""The corpus is stored so many times, or an epoch would be too short to time."""


def write(folder):
    with tempfile.TemporaryDirectory() as once:
        options = ["--tokenizer", str(corpus.folder()), "--eos-id", str(EOS)]
        subprocess.run(
            [sys.executable, "-m", "shardpipes", "tokenize", *corpus.files(), once, *options], check=True
        )
        documents = [one["input_ids"] for one in sp.list_shards(once).load_tokens()] * COPIES
    builder = megatron_core().indexed_dataset.IndexedDatasetBuilder(f"{folder}/corpus.bin", np.uint16)
    for tokens in documents:
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{folder}/corpus.idx")


def megatron_core():
    sys.path.append(os.environ["SHARDPIPES_PRETRAINERS"])
    with warnings.catch_warnings(action="ignore"):
        import megatron.core.datasets.gpt_dataset
    return megatron.core.datasets


def data():
    return harness.dataset("token-files", write)


def all_rows():
    tokens = np.fromfile(data() / "corpus.bin", np.uint16)
    return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)


def shardpipes(workers, **options):
    options = {"length": LENGTH, "batch_size": BATCH, "method": "concat"} | options
    return peers.ours(sp.graph("text_packed", data(), **options), workers)


def stacked(rows):
    return {"input_ids": torch.from_numpy(np.stack(rows).astype(np.int64))}


def with_positions(rows):
    """Work out where the documents are, as a batch of shardpipes says."""
    tokens = np.stack(rows).astype(np.int64)
    is_first = np.ones(tokens.shape, bool)
    is_first[:, 1:] = tokens[:, :-1] == EOS
    lengths = np.diff(starts := np.flatnonzero(is_first), append=tokens.size)
    positions = np.arange(tokens.size) - starts.repeat(lengths)
    return {
        "input_ids": torch.from_numpy(tokens),
        "position_ids": torch.from_numpy(positions).view(-1, LENGTH),
    }


def litdata(workers, collate=stacked):
    import litdata
    from litdata.streaming.cache import Cache
    from litdata.streaming.item_loader import TokensLoader

    def convert(folder):
        cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
        for index, row in enumerate(all_rows()):
            cache[index] = row
        cache.done()
        cache.merge()

    folder = str(harness.dataset("token-files-litdata", convert))
    dataset = litdata.StreamingDataset(folder, item_loader=TokensLoader(LENGTH), shuffle=True)
    return litdata.StreamingDataLoader(
        dataset, batch_size=BATCH, num_workers=workers, persistent_workers=workers > 0, collate_fn=collate
    )


def mosaic(workers):
    """The rows are stored as bytes, as LLM Foundry has them."""
    import streaming

    def convert(folder):
        with streaming.MDSWriter(out=str(folder), columns={"tokens": "bytes"}, size_limit="64mb") as writer:
            for row in all_rows():
                writer.write({"tokens": row.tobytes()})

    def collate(samples):
        return stacked([np.frombuffer(sample["tokens"], np.uint16) for sample in samples])

    path, local = harness.dataset("token-files-mosaic", convert), tempfile.mkdtemp(dir=harness.DATA)
    shutil.copytree(path, local, copy_function=os.link, dirs_exist_ok=True)
    atexit.register(shutil.rmtree, local)
    dataset = streaming.StreamingDataset(local=local, shuffle=True, batch_size=BATCH)
    return peers.torch_loader(dataset, BATCH, workers, collate_fn=collate)


def megatron(workers):
    """Its quickest settings, with no masks and no restart of the positions. Its shuffling is not timed."""
    datasets = megatron_core()
    from megatron.core.tokenizers import MegatronTokenizer

    config = datasets.gpt_dataset.GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([f"{data()}/corpus"], None),
        split="1,0,0",
        path_to_cache=str(harness.DATA / "token-files-megatron"),
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=49152),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    stored = datasets.indexed_dataset.IndexedDataset(f"{data()}/corpus")
    numbers = np.arange(len(stored), dtype=np.int32)
    dataset = datasets.gpt_dataset.GPTDataset(
        stored, f"{data()}/corpus", numbers, None, datasets.utils.Split.train, config
    )
    return peers.torch_loader(dataset, BATCH, workers)


def count(loader):
    total = sum(batch["tokens" if "tokens" in batch else "input_ids"].numel() for batch in loader)
    assert abs(2 * total / (data() / "corpus.bin").stat().st_size - 1) < 0.02
    return total


def main():
    data()
    torch.set_num_threads(1)
    sides = {side.__name__: side for side in (shardpipes, litdata, mosaic, megatron)}
    sides["litdata_with_positions"] = partial(litdata, collate=with_positions)
    sides["shardpipes_best_fit"] = partial(shardpipes, method="best_fit")
    sides["shardpipes_with_labels"] = partial(shardpipes, labels=True)
    rates = harness.contest(sides, count, lambda name: [0, 2])
    harness.describe_machine("torch", "litdata", "mosaicml-streaming")
    targets = {"mosaic": 2, "litdata": 2, "litdata_with_positions": None, "megatron": 1}
    met = [harness.compare(rates, "shardpipes", *pair) for pair in targets.items()]
    for ours in ("shardpipes_best_fit", "shardpipes_with_labels"):
        harness.compare(rates, ours, "megatron")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
