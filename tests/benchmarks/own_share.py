"""What a change costs one rank of 1,024, which packs 8 weighted sources of compressed JSONL with no index."""

import gzip
import json
import logging
import os
import statistics
import sys
import time
from collections import deque
from itertools import islice
from multiprocessing import Pool
from pydoc_data.topics import topics

import harness
import numpy as np
import psutil

import shardpipes as sp
from support import ranked

RANKS, RANK, FILES, DOCUMENTS, STEPS, ROUNDS = 1024, 300, 2048, 10_000, 100, 5
WEIGHTS = dict(zip("abcdefgh", [4, 3, 2, 2, 1, 1, 1, 1], strict=True))
PLAIN, EIGHT_CHANGES = "plain resume", "a shard removed from each source"
CHANGES = {
    PLAIN: {},
    "twice the ranks, half the batch": {"world_size": 2 * RANKS, "batch_size": 4},
    "half the ranks, twice the batch": {"world_size": RANKS // 2, "batch_size": 16},
    "half the batch": {"batch_size": 4},
    "other weights": {"weights": dict.fromkeys(WEIGHTS, 1)},
    "twice the row length": {"length": 4096},
    "a shard removed": {"files": {"a": range(1, FILES)}},
    "100 shards added": {"files": {"a": range(FILES + 100)}},
    "a source added": {"weights": WEIGHTS | {"i": 2}},
    "a source removed": {"weights": dict(islice(WEIGHTS.items(), 1, None))},
    EIGHT_CHANGES: {"files": dict.fromkeys(WEIGHTS, range(1, FILES))},
}


def write_sources(folder):
    """All files of a source are links to one."""
    corpus, rng = " ".join(topics.values()), np.random.default_rng(0)
    for name in [*WEIGHTS, "i"]:
        (folder / name).mkdir()
        sizes = rng.lognormal(7, 1.2, DOCUMENTS).astype(int)
        lines = (json.dumps({"text": corpus[rng.integers(300_000) :][:size]}) + "\n" for size in sizes)
        (folder / name / "0000.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode(), 1))
        for number in range(1, FILES + 100):
            os.link(folder / name / "0000.jsonl.gz", folder / name / f"{number:04d}.jsonl.gz")


def graph(weights=WEIGHTS, files=(), **options):
    folder, numbers = (
        harness.dataset("own-share", write_sources),
        dict.fromkeys(weights, range(FILES)) | dict(files),
    )
    urls = {
        name: folder / name / f"{{{own[0]:04d}..{own[-1]:04d}}}.jsonl.gz" for name, own in numbers.items()
    }
    return sp.graph("text_packed", urls, weights=weights, lanes=RANKS, **options)


def states_of(ranks):
    pipe, states = graph(), []
    for rank in ranks:
        with ranked(pipe, rank, RANKS) as loader:
            deque(islice(loader, STEPS), 0)
            states.append(loader.state_dict())
    return states


def write_states(folder):
    graph()  # so that the processes do not all write the sources
    with Pool() as pool:
        parts = pool.map(states_of, np.arange(RANKS).reshape(16, -1).tolist())
    (folder / "states.json").write_text(json.dumps([state for part in parts for state in part]))


def cost(states, world_size=RANKS, **change):
    """The CPU seconds and the bytes read, from loading the states to the first batch."""
    loader, process = ranked(graph(**change), RANK, world_size, on_change="continue"), psutil.Process()
    started, read = time.process_time(), process.io_counters().read_chars
    loader.load_state_dict(states)
    next(iter(loader))
    return time.process_time() - started, process.io_counters().read_chars - read


def main():
    harness.describe_machine("torch")
    harness.dataset("own-share-states", write_states)
    costs = {name: [] for name in CHANGES}
    for number in range(ROUNDS):
        for name in list(CHANGES)[:: -1 if number % 2 else 1]:
            costs[name].append(harness.run_side(__file__, name))
    seconds, size = np.median(costs[PLAIN], 0)
    print(f"{PLAIN}: {seconds:.2f} CPU seconds, {size / 1e6:.1f} MB read")
    for name in islice(CHANGES, 1, None):
        for what, ratios in zip(["CPU time", "bytes"], np.divide(costs[name], costs[PLAIN]).T, strict=True):
            title, ratio = f"{name}: {what} over a plain resume", statistics.median(ratios)
            if name == EIGHT_CHANGES:
                print(f"{title}: {ratio:.3f}")
            else:
                yield harness.within(title, ratio, 2)


if __name__ == "__main__":
    logging.getLogger("shardpipes").setLevel(logging.ERROR)
    if sys.argv[1:2] == ["--side"]:
        saved = json.loads((harness.dataset("own-share-states", write_states) / "states.json").read_text())
        print(json.dumps(cost(saved, **CHANGES[sys.argv[2]])))
    else:
        sys.exit(not all(list(main())))
