"""Conversations, labelled and packed, against the preparation that TRL's `SFTTrainer` does before it trains.

Both sides have the same tokenizer and Qwen2.5's template. TRL's side starts from a loaded dataset and makes
no batches, while ours reads the files and delivers batches.
"""

import json
import os
import sys
import tempfile
import time
from pydoc_data.topics import topics

os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

import harness
import numpy as np
import peers
import tokenizers
import torch
import transformers

import chat_models
import shardpipes as sp

CONVERSATIONS, LENGTH = 6000, 8192
CORPUS = " ".join(topics.values())


def chat(rng, rounds):
    sizes = np.minimum(rng.lognormal([5, 6.3] * rounds, 0.8), 3000).astype(int)
    return [
        {"role": "assistant" if turn % 2 else "user", "content": "So " + CORPUS[start : start + size]}
        for turn, (size, start) in enumerate(zip(sizes, rng.integers(300_000, size=len(sizes)), strict=True))
    ]


def write_files(folder):
    trained, rng = tokenizers.ByteLevelBPETokenizer(), np.random.default_rng(0)
    special = [
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|end|>",
        "<|return|>",
        "<end_of_turn>",
    ]
    trained.train_from_iterator([CORPUS], vocab_size=8000, special_tokens=special, show_progress=False)
    trained.save(str(folder / "tokenizer"))
    for number in range(12):
        rows = ({"messages": chat(rng, rng.integers(1, 5))} for _ in range(CONVERSATIONS // 12))
        (folder / f"{number:02}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def data():
    return harness.dataset("conversations", write_files)


def tokenizer(template="qwen2_5"):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(data() / "tokenizer"),
        chat_template=chat_models.trl_template(template),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
    )


def shardpipes(workers):
    pipe = sp.graph("conversations", f"{data()}/*.jsonl", tokenizer=tokenizer(), length=LENGTH)
    loader = peers.ours(pipe, workers)
    return lambda: sum(int(batch["document_ids"].amax(1).sum()) for batch in loader)


def trl_preparation(workers):
    import datasets
    import trl

    datasets.disable_caching()
    datasets.disable_progress_bars()
    lines = (line for path in sorted(data().glob("*.jsonl")) for line in path.read_text().splitlines())
    dataset = datasets.Dataset.from_list(list(map(json.loads, lines)))
    options = {"assistant_only_loss": True, "packing": True, "max_length": LENGTH, "use_cpu": True}
    config = trl.SFTConfig(tempfile.gettempdir(), dataset_num_proc=workers or None, report_to=[], **options)
    trainer = trl.SFTTrainer(
        chat_models.language_model(), config, train_dataset=dataset.take(8), processing_class=tokenizer()
    )

    def prepare():
        rows = trainer._prepare_dataset(dataset, trainer.processing_class, config, True, None, "train")
        return sum(map(len, rows.data["seq_lengths"]))

    return prepare


def count(epoch):
    found = epoch()
    assert found == CONVERSATIONS, found
    return found


def seconds_for_a_round(template, rounds):
    rng = np.random.default_rng(0)
    messages = chat(rng, 1024)
    rows = [{"messages": messages[at : at + 2 * rounds]} for at in range(0, 2048, 2 * rounds)]
    pipe = sp.graph(
        "conversations", sp.from_iterable(rows), tokenizer=tokenizer(template), length=1 << 18, packing=False
    )
    times = []
    for _ in range(5):
        started = time.process_time()
        list(pipe)
        times.append(time.process_time() - started)
    return min(times) / 1024


def main():
    data()
    torch.set_num_threads(1)
    sides = {"shardpipes": shardpipes, "trl": trl_preparation}
    sides |= {f"{name}_in_one_process": side for name, side in sides.items()}
    rates = harness.contest(sides, count, lambda name: [0] if name.endswith("process") else [2, 3])
    harness.describe_machine("tokenizers", "transformers", "trl", "datasets")
    met = [harness.compare(rates, "shardpipes", "trl", 2)]
    harness.compare(rates, "shardpipes", "trl_in_one_process")
    harness.compare(rates, "shardpipes_in_one_process", "trl_in_one_process")
    for template in ("qwen2_5", "qwen3", "llama3_1", "gemma3", "gptoss"):
        growth = seconds_for_a_round(template, 256) / seconds_for_a_round(template, 4)
        met.append(harness.within(f"{template}, the cost of a turn among 512 over one among 8", growth, 1.3))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
