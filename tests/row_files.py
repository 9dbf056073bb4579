"""Writing the same rows in each format."""

import gzip
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardpipes as sp
from shardpipes._io.compression import zstd_module

READERS = {
    "jsonl": "load_jsonl",
    "jsonl.gz": "load_jsonl",
    "jsonl.zst": "load_jsonl",
    "json": "load_jsonl",
    "txt": "load_lines",
    "parquet": "load_parquet",
}
"""The stage that reads each extension."""


def parquet_bytes(rows, schema=None, **options):
    pq.write_table(pa.Table.from_pylist(rows, schema), stream := io.BytesIO(), **options)
    return stream.getvalue()


def file_bytes(extension, rows, row_group_size=7):
    if extension == "parquet":
        return parquet_bytes(
            rows, None if rows else pa.schema({"text": pa.string()}), row_group_size=row_group_size
        )
    if extension == "json":
        return json.dumps(rows, indent=2).encode()
    lines = "".join(f"{row['text'] if extension == 'txt' else json.dumps(row)}\n" for row in rows).encode()
    if extension.endswith(".gz"):
        return gzip.compress(lines, 1, mtime=0)
    return zstd_module().compress(lines) if extension.endswith(".zst") else lines


def numbered_files(folder, extension, sizes, text=str, **options):
    """Files with these many rows. A row's text starts with its number among them all. Return their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, first = [folder / f"{number:03d}.{extension}" for number in range(len(sizes))], 0
    for path, size in zip(paths, sizes, strict=True):
        path.write_bytes(
            file_bytes(extension, [{"text": text(n)} for n in range(first, first + size)], **options)
        )
        first += size
    return paths


def write_megatron(path, documents, dtype="<i4"):
    """Write a `.bin` and its `.idx` by hand. A document is a list of tokens, or a tuple of such lists."""
    documents = [one if isinstance(one, tuple) else (one,) for one in documents]
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    code = {"<u2": 8, "<i4": 4, "<i8": 5}[dtype]
    tables = (
        np.array(list(map(len, sequences)), "<i4"),
        np.cumsum([0, *(one.nbytes for one in sequences)], dtype="<i8")[:-1],
        np.cumsum([0, *map(len, documents)], dtype="<i8"),
    )
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(one.tobytes() for one in sequences))
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    return path


def row_number(row):
    return int(row["text"].split()[0])


def read(extension, shards, **options):
    return getattr(sp.list_shards(shards), READERS[extension])(**options)
