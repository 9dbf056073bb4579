"""JSONL files, tokenized as they are read and cut into shuffled rows of 2,048. Rates are of tokens."""

import os
import sys
from functools import partial
from itertools import accumulate

import corpus
import harness
import msgspec
import numpy as np
import peers
import rows
import torch
from corpus import BATCH, EOS, LENGTH

import shardpipes as sp

os.environ["HF_HUB_OFFLINE"] = "0"
TEXTS_A_CALL, END = 256, np.array([EOS])


def threads_for(workers):
    """A side that has no workers may let the tokenizer use all the cores."""
    return 1 if workers else os.cpu_count()


def tokenize(threads, texts):
    return [np.from_dlpack(one.ids_dlpack) for one in corpus.quick_tokenizer(threads).encode_batch(texts)]


def ended(threads, texts):
    return [np.concatenate([tokens, END]) for tokens in tokenize(threads, list(texts))]


def end_to_end(documents):
    return np.concatenate([part for tokens in documents for part in (tokens, END)])


def shardpipes(workers, method="concat"):
    options = {"length": LENGTH, "batch_size": BATCH, "shuffle_buffer": peers.BUFFER, "method": method}
    tokenizer = corpus.quick_tokenizer(threads_for(workers))
    pipe = sp.graph("text_packed", corpus.files(), tokenizer=tokenizer, eos_id=EOS, **options)
    return peers.ours(pipe, workers)


def shardpipes_best_fit(workers):
    return shardpipes(workers, "best_fit")


def streamed(files, workers):
    import datasets

    texts = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    return texts.shuffle(seed=0, buffer_size=peers.BUFFER // max(workers, 1))


def in_rows(tokenize_texts, batch):
    """As the `group_texts` of the usual recipe, it drops what is left of each 1,000 documents."""
    tokens = end_to_end(tokenize_texts(batch["text"]))
    return {"input_ids": tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)}


def mapped(tokenize_texts, files, workers):
    packed = streamed(files, workers).map(
        partial(in_rows, tokenize_texts), batched=True, remove_columns="text"
    )
    return peers.torch_loader(packed, BATCH, workers)


def usual_recipe(workers):
    """datasets with a tokenizer of transformers. It is given a quarter of the files, since it takes long."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(corpus.MODEL)
    options = {"return_attention_mask": False, "verbose": False}
    return mapped(lambda texts: tokenizer(texts, **options)["input_ids"], corpus.files()[::4], workers)


def datasets(workers):
    return mapped(partial(tokenize, threads_for(workers)), corpus.files(), workers)


class HandPacked(rows.Batches):
    def __iter__(self):
        rest, threads = END[:0], threads_for(torch.utils.data.get_worker_info() is not None)
        for (texts,) in super().__iter__():
            rest = np.concatenate([rest, end_to_end(tokenize(threads, texts))])
            whole, rest = np.split(rest, [len(rest) - len(rest) % (BATCH * LENGTH)])
            yield from (
                {"input_ids": torch.from_numpy(one.copy())} for one in whole.reshape(-1, BATCH, LENGTH)
            )


def datasets_packed_by_hand(workers):
    """datasets only reads and shuffles, with `iter`, and NumPy makes whole batches."""
    return peers.torch_loader(HandPacked(streamed(corpus.files(), workers)), None, workers)


class Lines:
    """Grain needs random access. Finding the lines is not timed."""

    def __init__(self):
        self.places, self.opened = [], {}
        for path in corpus.files():
            with open(path, "rb") as file:
                sizes = list(map(len, file))
            self.places += [
                (path, size, end - size) for size, end in zip(sizes, accumulate(sizes), strict=True)
            ]

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        path, size, offset = self.places[index]
        file = self.opened.get(path) or self.opened.setdefault(path, os.open(path, os.O_RDONLY))
        return msgspec.json.decode(os.pread(file, size, offset))["text"]


def grain(workers):
    import grain
    from absl import flags

    class Tokenize(grain.experimental.FlatMapTransform):
        max_fan_out = TEXTS_A_CALL

        def flat_map(self, texts):
            return [{"input_ids": tokens} for tokens in ended(threads_for(workers), texts)]

    flags.FLAGS.mark_as_parsed()
    texts = grain.MapDataset.source(Lines()).shuffle(seed=0).to_iter_dataset(grain.ReadOptions(0, 0))
    documents = grain.experimental.FlatMapIterDataset(texts.batch(TEXTS_A_CALL, batch_fn=list), Tokenize())
    packed = grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"input_ids": LENGTH})
    batches = packed.batch(BATCH)
    if not workers:
        return batches
    # Grain starts new workers for each pass, which take seconds. So one pass serves all the rounds.
    endless = iter(
        grain.experimental.RepeatIterDataset(batches).mp_prefetch(grain.MultiprocessingOptions(workers, 8))
    )
    return Stretches(endless, 1500)


class Stretches:
    def __init__(self, endless, batches):
        self.endless, self.batches = endless, batches

    def __iter__(self):
        return (next(self.endless) for _ in range(self.batches))


class AsOfTransformers:
    """zephon calls a tokenizer as transformers has it."""

    def __call__(self, texts, **_):
        return {"input_ids": ended(1, texts)}


def zephon(workers):
    """With no workers it runs its stages on threads, and otherwise in processes."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    def link(folder):
        for path in corpus.files():
            os.link(path, folder / os.path.basename(path))

    texts = Dataset.from_path("train", str(harness.dataset("corpus-zephon", link)))
    source = StaticMixtureWorkSource([texts], MixtureSpec({"train": 1.0}), exhausted_policy="repeat")
    options = {"add_attention_mask": False, "special_tokens": "tokenizer_default"}
    pipeline = Pipeline(source).tokenize(AsOfTransformers(), field="text", **options)
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap").batch(BATCH)
    pipeline = pipeline.options(runner="process" if workers else "threads", max_workers=workers or 2)
    return Stretches((batch.to_training() for batch in pipeline), 500)


def parse_and_tokenize(paths):
    total = 0
    for path in paths:
        with open(path, "rb") as file:
            texts = [msgspec.json.decode(line)["text"] for line in file]
        for start in range(0, len(texts), TEXTS_A_CALL):
            total += sum(map(len, corpus.quick_tokenizer().encode_batch(texts[start : start + TEXTS_A_CALL])))
    return total


def floor(workers):
    return peers.Floor(parse_and_tokenize, corpus.files(), workers)


def count(loader):
    if isinstance(loader, peers.Floor):
        return loader.count()
    total = 0
    for batch in loader:
        total += len(batch["input_ids"]) * LENGTH
        assert batch["input_ids"].shape[1] == LENGTH
    return total


def main():
    corpus.folder()
    torch.set_num_threads(1)
    ours, others = (shardpipes, shardpipes_best_fit), (datasets, datasets_packed_by_hand, grain, zephon)
    sides = {side.__name__: side for side in (floor, *ours, usual_recipe, *others)}
    rates = harness.contest(sides, count, lambda name: [2] if name == "floor" else [0, 2])
    harness.describe_machine("torch", "datasets", "transformers", "grain", "zephon")
    targets = {"usual_recipe": 15, "floor": 0.75} | {side.__name__: 2 for side in others}
    met = [harness.compare(rates, "shardpipes", *pair) for pair in targets.items()]
    harness.compare(rates, "shardpipes_best_fit", "floor")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
