"""A quicker scan for the usual shard: one undamaged archive of plain files with short names.

It follows the sizes in Python and checks all else on arrays of headers. At anything unusual it gives up, and
`catalog.scan` does the job. So only that one says what is wrong with a shard.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardpipes._storage import settings, tar
from shardpipes._storage.catalog import PAGE, Catalog, Fields
from shardpipes._storage.names import first_dot, is_litter, may_hold_litter, tidy
from shardpipes._storage.tar import BLOCK, Damage, Read

_AT_A_TIME = 1024
_PAX, _FOLDER, _FILE = b"x50"
_NO_SIZE = bytes(12)
_NO_KEY = re.compile(r"\.[^/\0]*\0|/\0|\0\0")
"""A dot in a base name, or an empty one."""


class _Unusual(Exception):
    pass


def skim(read: Read) -> Catalog | None:
    """What `scan(read, Naming())` gives, or `None`."""
    catalog = Catalog()
    try:
        parts = [_files(headers, offsets) for headers, offsets in _headers(read, catalog)]
        names, places = (
            [name for part, _ in parts for name in part],
            np.concatenate([part for _, part in parts]),
        )
        if not _add_alike(catalog, names, places):
            catalog.add(_grouped(names, places).items())
    except (_Unusual, Damage, IndexError, ValueError):
        return None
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
        size = tar.LONG_READ if at < (len(headers) - before) * tar.CLOSE else tar.SHORT_READ
        offset += at
        if len(headers) >= _AT_A_TIME:
            yield headers, offsets
            headers, offsets = [], []


def _files(headers: list[bytes], offsets: list[int]) -> tuple[list[str], NDArray[np.int64]]:
    """The names and places of the files."""
    rows = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, BLOCK)
    sizes, kinds = _octal(rows[:, 124:136]), rows[:, 156]
    sums = rows.sum(1, dtype=np.uint32) - rows[:, 148:156].sum(1, dtype=np.uint32) + 8 * ord(" ")
    files = kinds == _FILE
    known = files | ((kinds == _FOLDER) & (sizes == 0)) | ((kinds == _PAX) & (sizes <= BLOCK))
    usual = known & (sums == _octal(rows[:, 148:155])) & (rows[:, 345] == 0)
    if not (usual & (sizes <= settings.largest_member())).all():
        raise _Unusual
    text = b"\0".join(rows[files, :100].view("S100")[:, 0].tolist()).decode("utf-8", "surrogateescape")
    names = text.split("\0") if files.any() else []
    names = list(map(tidy, names)) if "./" in text else names
    if len(names) != files.sum() or (may_hold_litter(text) and any(map(is_litter, names))):
        raise _Unusual
    return names, np.stack([np.array(offsets, np.int64) + BLOCK, sizes], 1)[files]


def _octal(fields: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Of fields that are digits up to a last NUL."""
    digits = fields[:, :-1] - np.uint8(ord("0"))
    if (digits > 7).any() or fields[:, -1].any():
        raise _Unusual
    return np.asarray(digits @ 8 ** np.arange(digits.shape[1] - 1, -1, -1, dtype=np.int64))


def _add_alike(catalog: Catalog, names: list[str], places: NDArray[np.int64]) -> bool:
    """If every sample has the same fields as neighbours in one order, add them, by work on whole columns."""
    first = _split(names[0])[0] + "."
    width = next((at for at, name in enumerate(names) if not name.startswith(first)), len(names))
    endings = [name[len(first) - 1 :] + "\0" for name in names[:width]]
    columns = ["\0".join([*names[at::width], ""]) for at in range(width)]
    keys, layout = columns[0].split(endings[0])[:-1], tuple(ending[1:-1].lower() for ending in endings)
    if not (len(set(keys)) * width == len(keys) * len(set(layout)) == len(names)):
        return False
    if [ending.join([*keys, ""]) for ending in endings] != columns or _NO_KEY.search(
        "\0".join(["", *keys, ""])
    ):
        return False
    records = places.astype("<i8").reshape(len(keys), -1).view(f"V{16 * width}")[:, 0]
    for at in range(0, len(keys), PAGE):
        page = keys[at : at + PAGE]
        catalog.add_page(page, [layout], bytes(len(page)), records[at : at + PAGE].tolist())
    return True


def _grouped(names: list[str], places: NDArray[np.int64]) -> dict[str, Fields]:
    samples: dict[str, Fields] = {}
    for (key, label), place in zip(map(_split, names), places.tolist(), strict=True):
        samples.setdefault(key, {})[label.lower()] = place
    if sum(map(len, samples.values())) < len(names):  # a field is repeated
        raise _Unusual
    return samples


def _split(name: str) -> tuple[str, str]:
    if (parts := first_dot(name)) is None:
        raise _Unusual
    return parts
