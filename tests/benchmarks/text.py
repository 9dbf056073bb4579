"""Documents of long-tailed lengths, tokenized by one BPE tokenizer and cut into rows. Rates are of tokens."""

import os
import sys
from functools import cache
from itertools import chain
from pydoc_data.topics import topics

import harness
import numpy as np
import peers
import tokenizers
import torch

import shardpipes as sp

os.environ["TOKENIZERS_PARALLELISM"] = "false"
DOCUMENTS, LENGTH, BATCH = 6000, 2048, 8


def write_shards(folder):
    corpus, rng = " ".join(topics.values()), np.random.default_rng(0)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([corpus], vocab_size=8000, special_tokens=["<eos>"], show_progress=False)
    trained.save(str(folder / "tokenizer.json"))
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=DOCUMENTS // 24) as writer:
        for number, size in enumerate(rng.lognormal(7, 1.2, DOCUMENTS).astype(int)):
            writer.write({"__key__": f"{number:06d}", "txt": corpus[rng.integers(300_000) :][:size]})


def data():
    return harness.dataset("text", write_shards)


@cache
def tokenizer():
    return tokenizers.Tokenizer.from_file(str(data() / "tokenizer.json"))


def tokenize(text):
    return np.array([*tokenizer().encode(text).ids, 0])


def shardpipes(workers, method="concat"):
    options = {"length": LENGTH, "batch_size": BATCH, "shuffle_buffer": peers.BUFFER, "method": method}
    return peers.ours(sp.graph("text_packed", data(), tokenizer=tokenizer(), eos_id=0, **options), workers)


def shardpipes_best_fit(workers):
    return shardpipes(workers, "best_fit")


def rows(documents):
    """The usual packer. It drops the last few tokens, and does not mark the documents."""
    rest = np.zeros(0, np.int64)
    for tokens in documents:
        rest = np.concatenate([rest, tokens])
        while len(rest) >= LENGTH:
            yield {"input_ids": torch.from_numpy(rest[:LENGTH])}
            rest = rest[LENGTH:]


def prepare(sample):
    return tokenize(sample["txt"].decode())


def webdataset(workers):
    samples = peers.webdataset_samples(peers.shards(data()), workers)
    return peers.torch_loader(samples.map(prepare).compose(rows), BATCH, workers)


def tokenize_many(samples):
    return [
        np.array([*one.ids, 0]) for one in tokenizer().encode_batch_fast([s["txt"].decode() for s in samples])
    ]


def webdataset_batched(workers):
    """The same batch call that shardpipes makes, which a user of webdataset can also write."""
    samples = peers.webdataset_samples(peers.shards(data()), workers)
    documents = samples.batched(64, collation_fn=None).compose(
        lambda lists: chain.from_iterable(map(tokenize_many, lists))
    )
    return peers.torch_loader(documents.compose(rows), BATCH, workers)


def floor(workers):
    return peers.Floor(
        lambda samples: sum(map(len, tokenize_many(samples))), peers.in_memory(data()), workers
    )


def count(loader):
    if isinstance(loader, peers.Floor):
        return loader.count()
    return sum(int(batch["input_ids"].count_nonzero()) for batch in loader)


def main():
    data()
    torch.set_num_threads(1)
    sides = {
        side.__name__: side
        for side in (floor, shardpipes, webdataset, webdataset_batched, shardpipes_best_fit)
    }
    rates = harness.contest(sides, count, lambda name: [2] if name == "floor" else [2, 3])
    harness.describe_machine("torch", "tokenizers", "webdataset")
    met = [harness.compare(rates, ours, "webdataset", 1.3) for ours in ("shardpipes", "shardpipes_best_fit")]
    harness.compare(rates, "shardpipes", "webdataset_batched")
    harness.compare(rates, "shardpipes", "floor")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
