"""The peak memory of a loader's processes in an epoch of text or tokens, and of ten times as much."""

import itertools
import sys
import tempfile
from pathlib import Path

import corpus
import harness
import peers
import psutil
import token_files

import shardpipes as sp


def peak_megabytes(kind, copies):
    with tempfile.TemporaryDirectory(dir=harness.DATA) as folder:
        for copy, path in itertools.product(range(copies), corpus.files() if kind == "text" else ()):
            Path(folder, f"{copy}-{Path(path).name}").hardlink_to(path)
        for copy, path in itertools.product(
            range(copies), token_files.data().iterdir() if kind != "text" else ()
        ):
            Path(folder, f"{copy}-{path.name}").hardlink_to(path)
        options = {"tokenizer": corpus.quick_tokenizer(), "eos_id": corpus.EOS} if kind == "text" else {}
        with peers.ours(sp.graph("text_packed", folder, **options), 2) as loader:
            return max(megabytes() for step, _ in enumerate(loader) if step % 500 == 0)


def megabytes():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) >> 20


def main():
    if sys.argv[1:2] == ["--side"]:
        return print(peak_megabytes(sys.argv[2], int(sys.argv[3])))
    met = []
    for kind in "text", "tokens":
        once, ten_times = (harness.run_side(__file__, kind, copies) for copies in (1, 10))
        met.append(harness.within(f"{kind}: {ten_times} MB against {once} MB", ten_times / once, 1.15))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
