"""Mutates the indexes and headers of token files. A reader must give every token once, or a ShardError."""

import argparse
import faulthandler
import random
import re
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import shardpipes as sp
from row_files import write_megatron

VALUES = [0, 1, 2, 8, -1, -2, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
MOST_GROWTH_MB = 200


def mutated(rng, data):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    if rng.random() < 0.7:
        at, width = rng.choice([9, 17, 18, 26, at - (at - 34) % 4]), rng.choice([1, 4, 8])
        value = rng.choice([*VALUES, int.from_bytes(data[at : at + 4], "little") + rng.randint(-4, 4)])
        data[at : at + width] = (value % 2**64).to_bytes(8, "little")[:width]
    else:
        data[at : at + rng.choice([0, 1, 8, len(data)])] = rng.randbytes(rng.choice([0, 1, 8]))
    return bytes(data)


def outcome(seed, folder):
    """A change may move the border of two documents, or name another type of the same width."""
    rng = random.Random(seed)
    documents = [
        tuple(rng.sample(range(1, 99), rng.choice([0, 1, 3, 9])) for _ in range(rng.randrange(3)))
        for _ in range(rng.randrange(7))
    ]
    tokens = [token for document in documents for sequence in document for token in sequence]
    if rng.random() < 0.8:
        path = write_megatron(Path(folder, "a.bin"), documents, rng.choice(["<u2", "<i4"]))
        changed = path.with_suffix(rng.choice([".idx"] * 9 + [".bin"]))
    else:
        np.save(changed := (path := Path(folder, "b.npy")), np.array(tokens, np.uint16))
    data = original = changed.read_bytes()
    for _ in range(rng.randint(1, 3)):
        data = mutated(rng, data)
    changed.write_bytes(data)
    try:
        rows = sp.list_shards(path).load_tokens(piece_length=4).pack(5, method="concat")
        found = [token for row in rows for token in row["input_ids"][row["document_ids"] > 0].tolist()]
    except sp.ShardError as error:
        if error.__cause__ is not None:  # an exception that the reader did not expect
            raise
        return re.sub(r"b?['\"(].*|[\d,]+", "", error.args[0])[:40]
    has_same_tokens = changed.suffix == ".idx" or (path.suffix == ".npy" and data[128:] == original[128:])
    assert found == tokens or not has_same_tokens, (found, tokens)
    return "tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    peak_mb = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10  # noqa: E731
    seen, first_peak, end = Counter(), peak_mb(), time.monotonic() + options.seconds
    while time.monotonic() < end:
        faulthandler.dump_traceback_later(10, exit=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                seen[outcome(case := options.seed + seen.total(), folder)] += 1
                assert peak_mb() - first_peak < MOST_GROWTH_MB
            except Exception as error:
                error.add_note(f"Repeat with --seed {case}")
                raise
    faulthandler.cancel_dump_traceback_later()
    print(f"{seen.total():,} cases. Outcomes: {dict(seen.most_common())}")


if __name__ == "__main__":
    main()
