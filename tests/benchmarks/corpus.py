"""Real text for the benchmarks of language models: the installed Python source, with its documentation."""

import json
import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

import harness
import numpy as np

MODEL, EOS = "HuggingFaceTB/SmolLM2-135M-Instruct", 0
FILES, LENGTH, BATCH = 32, 2048, 8
PACKAGES = "torch", "transformers", "sympy", "pyarrow", "numpy", "ray", "datasets", "lightning", "sphinx"


def documents():
    """Each file is cut, between two lines, into documents of long-tailed lengths, as a crawl has them."""
    import torch

    rng, installed = np.random.default_rng(0), Path(torch.__file__).parents[1]
    paths = [path for name in PACKAGES for path in sorted((installed / name).rglob("*.py"))]
    for path in [*sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), *paths]:
        text, start = path.read_text(errors="replace"), 0
        while start < len(text):
            stop = text.find("\n", start + int(rng.lognormal(7.7, 1.1))) + 1 or len(text)
            yield text[start:stop]
            start = stop


def write(folder):
    from huggingface_hub import hf_hub_download

    texts = list(documents())
    np.random.default_rng(0).shuffle(texts)
    for number in range(FILES):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[number::FILES])
        (folder / f"{number:02d}.jsonl").write_text("".join(lines))
    (folder / "tokenizer.json").write_bytes(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())


def folder():
    return harness.dataset("corpus", write)


def files():
    return sorted(map(str, folder().glob("*.jsonl")))


@cache
def quick_tokenizer(threads=1):
    sys.path.insert(0, os.environ["SHARDPIPES_TOKENIZERS_1"])
    import tokenizers

    tokenizers.set_max_threads(threads)
    return tokenizers.Tokenizer.from_file(str(folder() / "tokenizer.json")).compile()
