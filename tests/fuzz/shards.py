"""Feeds mutated shards to the reader. It must give samples or a ShardError, soon and in little memory."""

import argparse
import bz2
import faulthandler
import gzip
import logging
import lzma
import random
import re
import resource
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

import shardpipes as sp
from shardpipes._formats.tar import streaming_scan
from shardpipes._io.compression import zstd_module
from support import contents, samples, tar_bytes

FIELDS = [(0, 100), (124, 12), (156, 1), (157, 100), (257, 8), (345, 155)]
VALUES = [
    b"77777777777",
    b"\x80" + b"\xff" * 11,
    b"\xff" * 12,
    b"-1",
    b"1e9",
    b"0",
    b"1000",
    b"a.jpg",
    b"./",
    b"../a",
]
VALUES += [
    b"12 size=999\n",
    b"9 path=a\n",
    b"0 ",
    b"99999999 x=",
    b"22 GNU.sparse.major=1\n",
    *(bytes([c]) for c in b"0125LKxgSVD"),
]
COMPRESSORS = [
    gzip.compress,
    lambda d: bz2.compress(d, 1),
    lambda d: lzma.compress(d, preset=0),
    zstd_module().compress,
]
MOST_GROWTH_MB = 200


def archive(rng):
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    keys = rng.sample(["a", "b", "d/c", "./e", "d" * 99 + "/é"], rng.randint(1, 4))
    members = [
        (f"{key}.{field}", rng.randbytes(rng.choice([0, 1, 512, 700]))) for key in keys for field in "xy"
    ]
    if rng.random() < 0.3:
        link = tarfile.TarInfo("l.x")
        link.type, link.linkname = rng.choice([tarfile.LNKTYPE, tarfile.SYMTYPE]), rng.choice(["a.x", "l.x"])
        members.insert(rng.randrange(len(members)), link)
    if rng.random() < 0.2:
        rng.shuffle(members)
    return tar_bytes(members, format) + (archive(rng) if rng.random() < 0.1 else b"")


def mutated(rng, data):
    data = bytearray(data)
    at = rng.randrange(len(data.rstrip(b"\0")) + 1)
    block, kind = at // 512 * 512, rng.random()
    if kind < 0.7:
        start, size = rng.choice([*FIELDS, (rng.randrange(40), 30)])
        value = rng.choice([*VALUES, rng.randbytes(size)])[:size]
        data[block + start : block + start + len(value) + (len(value) < size)] = (value + b"\0")[:size]
        if data[block + 257 : block + 262] == b"ustar":  # a right checksum lets the mutation reach the parser
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 156] = b"%06o\0 " % sum(data[block : block + 512])
    elif kind < 0.8:
        data[block:block] = data[(other := rng.randrange(9) * 512) : other + 512]
    else:
        data[at : at + rng.choice([0, 1, 512, len(data)])] = rng.randbytes(rng.choice([0, 1, 9]))
    return bytes(data)


def outcome(path, data):
    path.write_bytes(data)
    try:
        return contents(samples(path))
    except sp.ShardError as error:
        if error.__cause__ is not None:  # an exception that the reader did not expect
            raise
        contents(samples(path, on_error=sp.Skip(share=1), whole_shards=True))
        return re.sub(r"'.*|\".*|\d+", "", error.args[0])[:40]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    streaming_scan._PROBE_BYTES = 1024  # so that these small shards are read while they arrive
    peak_mb = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10  # noqa: E731
    seen, first_peak, end = Counter(), peak_mb(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            case = options.seed + seen.total()
            rng = random.Random(case)
            faulthandler.dump_traceback_later(10, exit=True)
            data = archive(rng)
            for _ in range(rng.randint(1, 4)):
                data = mutated(rng, data)
            try:
                plain = outcome(Path(folder, "plain"), data)
                packed = rng.choice(COMPRESSORS)(data)
                streamed = outcome(Path(folder, "packed"), packed)
                assert isinstance(streamed, str) or streamed == plain
                outcome(Path(folder, "packed"), mutated(rng, packed))
                assert peak_mb() - first_peak < MOST_GROWTH_MB
            except Exception as error:
                error.add_note(f"Repeat with --seed {case}")
                raise
            seen[plain if isinstance(plain, str) else "samples"] += 1
    faulthandler.cancel_dump_traceback_later()
    print(
        f"{seen.total():,} cases, peak memory up {peak_mb() - first_peak} MB. Outcomes: "
        f"{dict(seen.most_common())}"
    )


if __name__ == "__main__":
    main()
