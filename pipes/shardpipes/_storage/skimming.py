"""A quicker scan for the usual shard: one undamaged archive of plain files with short names.

It follows the sizes in Python and checks all else on arrays of headers. At anything unusual it gives up, and
`catalog.scan` does the job. So only that one says what is wrong with a shard.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from shardpipes._storage import settings, tar
from shardpipes._storage.catalog import Catalog, Fields
from shardpipes._storage.names import first_dot, is_litter, may_hold_litter, tidy
from shardpipes._storage.tar import BLOCK, Damage, Read

_AT_A_TIME = 1024
_PAX, _FOLDER, _FILE = b"x50"
_NO_SIZE = bytes(12)


class _Unusual(Exception):
    pass


def skim(read: Read) -> Catalog | None:
    """What `scan(read, Naming())` gives, or `None`."""
    catalog, samples, members = Catalog(), dict[str, Fields](), 0
    try:
        for headers, offsets in _headers(read, catalog):
            members += _group(samples, *_files(headers, offsets))
    except (_Unusual, Damage, IndexError, ValueError):
        return None
    if members != sum(map(len, samples.values())):  # a field is repeated
        return None
    catalog.add(samples.items())
    return catalog


def _headers(read: Read, catalog: Catalog) -> Iterator[tuple[list[bytes], list[int]]]:
    """Headers and their offsets, unchecked. Of PAX headers it takes those that hold a time alone."""
    headers: list[bytes] = []
    offsets: list[int] = []
    steps: dict[bytes, tuple[int, int, bytes]] = {}
    offset, size, after_pax = 0, tar.SHORT_READ, False
    while True:
        window, at, before = read(offset, size), 0, len(headers)
        last = len(window) - (2 * BLOCK if len(window) >= size else BLOCK)  # with room for a PAX record
        if last < 0:
            raise _Unusual
        while at <= last:
            header = window[at : at + BLOCK]
            if (step := steps.get(field := header[124:136])) is None:
                if field == _NO_SIZE:
                    catalog.end = offset + at
                    if after_pax or any(header) or tar.next_archive(read, 0, catalog.end) is not None:
                        raise _Unusual
                    yield headers, offsets
                    return
                length = int(field[:11], 8)
                step = steps[field] = BLOCK + abs(length) + -length % BLOCK, length, b"%d mtime=" % length
            after_pax = header[156] == _PAX
            if after_pax and not (
                window.startswith(step[2], at + BLOCK) and window[at + 511 + step[1]] == 10
            ):
                raise _Unusual
            headers.append(header)
            offsets.append(offset + at)
            at += step[0]
        size = tar.LONG_READ if at < (len(headers) - before) * tar.CLOSE else tar.SHORT_READ * 2
        offset += at
        if len(headers) >= _AT_A_TIME:
            yield headers, offsets
            headers, offsets = [], []


def _files(headers: list[bytes], offsets: list[int]) -> tuple[list[bytes], list[int], list[int]]:
    """The names, data offsets and sizes of the files."""
    rows = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, BLOCK)
    sizes, kinds = _octal(rows[:, 124:136]), rows[:, 156]
    sums = rows.sum(1, dtype=np.uint32) - rows[:, 148:156].sum(1, dtype=np.uint32) + 8 * ord(" ")
    files = kinds == _FILE
    known = files | ((kinds == _FOLDER) & (sizes == 0)) | ((kinds == _PAX) & (sizes <= BLOCK))
    usual = known & (sums == _octal(rows[:, 148:155])) & (rows[:, 345] == 0)
    if not (usual & (sizes <= settings.largest_member())).all():
        raise _Unusual
    names = rows[files, :100].view("S100")[:, 0].tolist()
    return names, (np.array(offsets, np.int64)[files] + BLOCK).tolist(), sizes[files].tolist()


def _octal(fields: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Of fields that are digits up to a last NUL."""
    digits = fields[:, :-1] - np.uint8(ord("0"))
    if (digits > 7).any() or fields[:, -1].any():
        raise _Unusual
    return digits @ 8 ** np.arange(digits.shape[1] - 1, -1, -1, dtype=np.int64)


def _group(samples: dict[str, Fields], raw: list[bytes], offsets: list[int], sizes: list[int]) -> int:
    if not raw:
        return 0
    text = b"\0".join(raw).decode("utf-8", "surrogateescape")
    names = text.split("\0")
    names = list(map(tidy, names)) if "./" in text else names
    if len(names) != len(raw) or (may_hold_litter(text) and any(map(is_litter, names))):
        raise _Unusual
    last, fields, labels = None, {}, dict[str, str]()
    parts = map(first_dot, names) if "/" in text else map(str.split, names, repeat("."), repeat(1))
    try:
        for (key, label), place in zip(parts, zip(offsets, sizes, strict=True), strict=True):  # type: ignore[misc]
            if key != last:
                last, fields = key, samples.setdefault(key, {})
            fields[labels.get(label) or labels.setdefault(label, label.lower())] = place
    except TypeError:  # a name with no extension
        raise _Unusual from None
    if "" in samples:
        raise _Unusual
    return len(raw)
