"""A quicker scan for the usual shard: one undamaged archive of plain files with short names.

It takes every block with the ustar magic word as a candidate header, and then verifies with NumPy that each
candidate leads to the next. At anything unusual it gives up and leaves the shard to `careful_scan`, so it
never has to report damage.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage
from shardpipes._formats.catalog import PAGE_SAMPLES, Catalog
from shardpipes._formats.tar.headers import BLOCK, DENSE_GAP, LONG_READ, SHORT_READ, next_archive
from shardpipes._formats.tar.member_names import first_dot, is_junk, may_contain_junk, strip_dot_slash
from shardpipes._io import settings
from shardpipes._io.stores import Fields, Read

_PAX, _FOLDER, _FILE = b"x50"
_MAGICS, _MAGIC_AT = (b"ustar\x0000", b"ustar  \0"), 257
_POSIX, _GNU = np.frombuffer(b"".join(_MAGICS), "<u8")
_HEADERS_PER_CHUNK = 1024
_MAX_MTIME_SIZE = 32
_INVALID_KEY = re.compile(r"\.[^/\0]*\0|/\0|\0\0")
"""In keys that are joined by NULs, this matches a base name that has a dot or is empty."""


class _Unusual(Exception):
    """The shard has something that only `careful_scan` can handle."""


def vectorised_scan(read: Read) -> Catalog | None:
    """Return the catalog that `careful_scan(read, Grouping())` would, or `None` for an unusual shard."""
    catalog = Catalog()
    try:
        chunks = list(starmap(_verify_candidates, _find_candidates(read, catalog)))
        if not any(len(places) for _, places in chunks):
            return None
        names = _decode_names(b"\0".join([text for text, places in chunks if len(places)]))
        places = np.concatenate([places for _, places in chunks])
        if len(names) != len(places):
            return None
        if not _add_uniform_samples(catalog, names, places):
            catalog.add(_grouped(names, places).items())
    except (_Unusual, Damage):
        return None
    return catalog


class _Candidates(NamedTuple):
    """Blocks that look like headers, but have not been verified yet."""

    headers: NDArray[np.uint8]
    """The bytes of the blocks, with one row for each."""
    starts: NDArray[np.int64]
    """The offset of each block in the shard."""
    records: NDArray[np.uint8]
    """The first bytes of the block after each PAX header, which is where its records are."""


def _find_candidates(read: Read, catalog: Catalog) -> Iterator[tuple[_Candidates, int, int]]:
    """Yield the candidate headers in chunks of about a thousand, and finally set `catalog.end`.

    Each chunk comes with the start and stop offsets of the part of the shard that its members must cover.
    """
    chunk_start = start = count = 0
    read_size = LONG_READ
    parts: list[_Candidates] = []
    while True:
        windows, offsets, stop = _read_windows(read, start, read_size)
        if windows:
            blocks = np.frombuffer(b"".join(windows), np.uint8).reshape(-1, BLOCK)
            words = blocks[:, _MAGIC_AT : _MAGIC_AT + 8].view("<u8")[:, 0]
            found = ((words == _POSIX) | (words == _GNU)).nonzero()[0]
            counts = np.fromiter(map(len, windows), np.int64) // BLOCK
            starts = (offsets - (counts.cumsum() - counts) * BLOCK).repeat(counts)[found] + found * BLOCK
            headers = blocks.take(found, 0)
            # If the last block is a PAX header, the candidates are wrong, and will fail verification.
            records = blocks.take(found[headers[:, 156] == _PAX] + 1, 0, mode="clip")[:, :_MAX_MTIME_SIZE]
            parts.append(_Candidates(headers, starts, records))
            read_size = LONG_READ if stop - start < len(found) * DENSE_GAP else SHORT_READ
            count += len(found)
        if count >= (_HEADERS_PER_CHUNK if windows else 1):
            yield _Candidates(*map(np.concatenate, zip(*parts, strict=True))), chunk_start, stop
            chunk_start, parts, count = stop, [], 0
        if not windows:
            break
        start = stop
    catalog.end = stop
    if read(stop, BLOCK)[:BLOCK] != bytes(BLOCK) or next_archive(read, 0, stop) is not None:
        raise _Unusual


def _read_windows(read: Read, offset: int, size: int) -> tuple[list[bytes], list[int], int]:
    """Read windows of up to `size` bytes that seem to begin and end with a header.

    The data of the last member in each window is skipped. The result is the windows, their offsets, and the
    offset at which the next header should be.
    """
    windows, offsets = [], []
    for _ in range(LONG_READ // size):
        window = read(offset, size)
        at = len(window) // BLOCK * BLOCK - BLOCK
        while at >= 0 and not window.startswith(_MAGICS, at + _MAGIC_AT):
            at -= BLOCK
        if at < 0:
            break
        offsets.append(offset)
        if window[at + 156] != _PAX:
            windows.append(window[: at + BLOCK])
            try:
                offset += at + BLOCK - abs(int(window[at + 124 : at + 135], 8)) // -BLOCK * BLOCK
            except ValueError:
                raise _Unusual from None
        elif at:  # the next window starts at this PAX header, to include its record and its member
            windows.append(window[:at])
            offset += at
        else:
            raise _Unusual
    return windows, offsets, offset


def _verify_candidates(candidates: _Candidates, start: int, stop: int) -> tuple[bytes, NDArray[np.int64]]:
    """Check that the candidates are valid headers whose members exactly cover `start` to `stop`.

    The result is the names of the files, joined by NULs, and an array with the `(offset, size)` of each.
    """
    headers, starts, records = candidates
    sizes, kinds = _parse_octal(headers[:, 124:136]), headers[:, 156].copy()
    ends = starts + BLOCK - sizes // -BLOCK * BLOCK
    if starts[0] != start or ends[-1] != stop or (starts[1:] != ends[:-1]).any():
        raise _Unusual
    # Headers are summed in halves, because the sum of half a block fits in 16 bits.
    halves = np.einsum("ij->i", headers.reshape(-1, BLOCK // 2), dtype=np.uint16)
    checksum_bytes = np.einsum("ij->i", headers[:, 148:156], dtype=np.int64)
    sums = 8 * ord(" ") - checksum_bytes + halves[::2] + halves[1::2]
    is_file, is_pax = kinds == _FILE, kinds == _PAX
    known = is_file | is_pax | ((kinds == _FOLDER) & (sizes == 0))
    usual = known & (sums == _parse_octal(headers[:, 148:155])) & (headers[:, 345] == 0)
    if not usual.all() or sizes.max() > settings.largest_member() or not _are_mtimes(records, sizes[is_pax]):
        raise _Unusual
    names = b"\0".join(headers[is_file, :100].view("S100")[:, 0].tolist())
    return names, np.stack([starts[is_file] + BLOCK, sizes[is_file]], 1)


def _are_mtimes(records: NDArray[np.uint8], sizes: NDArray[np.int64]) -> bool:
    """Whether each PAX header holds only a modification time, as in `28 mtime=1700000000.1234567`."""
    if not len(sizes) or sizes.min() < 10 or sizes.max() > _MAX_MTIME_SIZE:
        return not len(sizes)
    has_length = (records[:, 0] == ord("0") + sizes // 10) & (records[:, 1] == ord("0") + sizes % 10)
    has_newline = records[np.arange(len(sizes)), sizes - 1] == ord("\n")
    return bool((has_length & has_newline).all() and (records[:, 2:9].view("S7") == b" mtime=").all())


def _decode_names(joined: bytes) -> list[str]:
    """Split NUL-joined member names into a list without any leading `./`, and give up if any is junk."""
    text = joined.decode("utf-8", "surrogateescape")
    names = list(map(strip_dot_slash, text.split("\0"))) if "./" in text else text.split("\0")
    if may_contain_junk(text) and any(map(is_junk, names)):
        raise _Unusual
    return names


def _parse_octal(fields: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Parse each row as a number. A row must be all octal digits, except for a final NUL."""
    digits = fields[:, :-1] - np.uint8(ord("0"))
    if (digits > 7).any() or fields[:, -1].any():
        raise _Unusual
    weights = 8 ** np.arange(digits.shape[1] - 1, -1, -1, dtype=np.int64)
    return np.asarray(np.einsum("ij,j->i", digits, weights))


def _add_uniform_samples(catalog: Catalog, names: list[str], places: NDArray[np.int64]) -> bool:
    """Add the samples to the catalog if they are uniform, and return whether they were.

    Samples are uniform if each has the same fields, as adjacent members in the same order. They can then be
    checked and added a whole column at a time, which is much quicker than `_grouped`.
    """
    prefix = _split_name(names[0])[0] + "."
    # The first sample sets the number of fields, and how the name of the member for each one must end.
    width = next((at for at, name in enumerate(names) if not name.startswith(prefix)), len(names))
    endings = [name[len(prefix) - 1 :] + "\0" for name in names[:width]]
    columns = ["\0".join([*names[at::width], ""]) for at in range(width)]
    keys = columns[0].split(endings[0])[:-1]
    layout = tuple(ending[1:-1].lower() for ending in endings)
    # Keys must be distinct, as must field names, and together they must account for every member.
    if not (len(set(keys)) * width == len(keys) * len(set(layout)) == len(names)):
        return False
    expected_columns = [ending.join([*keys, ""]) for ending in endings]
    if expected_columns != columns or _INVALID_KEY.search("\0".join(["", *keys, ""])):
        return False
    records = places.astype("<i8").reshape(len(keys), -1).view(f"V{16 * width}")[:, 0]
    for at in range(0, len(keys), PAGE_SAMPLES):
        page = keys[at : at + PAGE_SAMPLES]
        catalog.add_page(page, [layout], bytes(len(page)), records[at : at + PAGE_SAMPLES].tolist())
    return True


def _grouped(names: list[str], places: NDArray[np.int64]) -> dict[str, Fields]:
    """Group the members into samples one at a time, wherever they lie in the archive."""
    samples: dict[str, Fields] = {}
    for (key, field), place in zip(map(_split_name, names), places.tolist(), strict=True):
        samples.setdefault(key, {})[field.lower()] = place
    if sum(map(len, samples.values())) < len(names):  # a field is repeated
        raise _Unusual
    return samples


def _split_name(name: str) -> tuple[str, str]:
    if (parts := first_dot(name)) is None:
        raise _Unusual
    return parts
