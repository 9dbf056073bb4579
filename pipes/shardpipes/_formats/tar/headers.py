"""Parsing the headers of a tar in the ustar, GNU and PAX formats, and verifying their checksums.

`tarfile` is not used because it is several times slower, and mistakes a damaged header for the end of the
archive.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from zlib import adler32

from shardpipes._errors import Damage
from shardpipes._formats.tar.diagnosis import describe_non_tar, mixed_bytes_hint
from shardpipes._io import settings
from shardpipes._io.stores import Read

BLOCK = 512
_LARGEST_EXTENSION = 1 << 20

FILE, HARD_LINK, SYMLINK, END = b"012\xff"
_FILES = frozenset(b"0\x007")
_NO_DATA = frozenset(b"123456")
_PAX, _GLOBAL_PAX, _SOLARIS_PAX, _LONG_NAME, _LONG_LINK, _SPARSE = b"xgXLKS"
_EXTENSIONS = frozenset((_PAX, _GLOBAL_PAX, _SOLARIS_PAX, _LONG_NAME, _LONG_LINK))
_FOLDER_DUMP, _LABEL = b"DV"
_ZEROS = bytes(BLOCK)
_USUAL_RECORD = 20 * BLOCK
"""The size of a record in most tars. Writers pad an archive with zeros to a whole number of records."""
_RECORD_SIZES = [blocks * BLOCK for blocks in (*range(1, 129), 256, 512, 1024, 2048)]

# While headers are closer together than this on average, one long read costs less than a read for each.
DENSE_GAP = 8 << 10
LONG_READ, SHORT_READ = 256 << 10, 8 * BLOCK


def walk_headers(read: Read) -> Iterator[tuple[int, str, int, int, bytes]]:
    """Yield `(kind, name, data offset, size, extra)` for each file and link in a tar.

    `extra` is the header block of a file, or the target of a link. After each archive in the shard comes an
    entry of kind `END`, with the offset of the end-of-archive mark.

    A truncated member is noticed only at the header after it, so a member is known to be complete only once
    the next entry has been yielded.
    """
    offset = window_start = header_count = archive_start = 0
    window = name = b""
    largest = settings.largest_member()
    extended: dict[bytes, bytes] = {}
    while True:
        at = offset - window_start
        header = window[at : at + BLOCK]
        if len(header) < BLOCK:
            dense = offset - window_start < header_count * DENSE_GAP
            window, window_start, header_count = read(offset, LONG_READ if dense else SHORT_READ), offset, 0
            header = window[:BLOCK]
            if len(header) < BLOCK:
                raise _truncation_error(read, offset, header, name)
        # The low half of Adler-32 is the sum of the bytes, modulo 65521, and is computed in C.
        if adler32(header, 0) & 0xFFFF != _expected_sum(header[148:156]):
            if header == _ZEROS and not extended:
                next_start = next_archive(read, archive_start, offset)
                yield END, "", offset, 0, b""
                if next_start is None:
                    return
                offset = archive_start = next_start
                continue
            _check_signed_sum(read, header, offset)
        header_count += 1
        size = _parse_number(header[124:136])
        kind = header[156]
        if size < 0:
            raise Damage(f"the header at byte {offset} has no valid size.")
        offset += BLOCK
        if kind in _EXTENSIONS:
            if size > _LARGEST_EXTENSION:
                raise Damage(f"the extended header at byte {offset - BLOCK} claims {size} bytes.")
            body = window[offset - window_start : offset - window_start + size]
            if len(body) < size and len(body := read(offset, size)[:size]) < size:
                raise _truncation_error(read, offset - BLOCK, header, name)
            _parse_extended(extended, kind, body, offset - BLOCK)
            offset += -(-size // BLOCK) * BLOCK
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        link = b""
        if extended:
            name, link = extended.get(b"path", name), extended.get(b"linkpath", b"")
            if b"size" in extended:
                size = int(extended[b"size"])
            if b"sparse" in extended:
                kind, name = _SPARSE, extended[b"sparse"] or name
            extended = {}
        if size > largest:
            raise Damage(
                f"member {_decode(name)!r} at byte {offset} claims {size:,} bytes, and the limit is "
                f"{largest:,}. If that is right, raise SHARDPIPES_MAX_MEMBER_SIZE."
            )
        if kind in _FILES:
            if name[-1:] != b"/":  # the oldest tars mark a folder by its name alone
                yield FILE, name.decode("utf-8", "surrogateescape"), offset, size, header
        elif kind in _NO_DATA:
            size = 0
            if kind in (HARD_LINK, SYMLINK):
                yield kind, _decode(name), offset, 0, link or header[157:257].partition(b"\0")[0]
        elif kind == _SPARSE:
            raise Damage(f"member {_decode(name)!r} is sparse. Make the tar again without --sparse.")
        elif kind not in (_FOLDER_DUMP, _LABEL):
            raise Damage(f"member {_decode(name)!r} at byte {offset} has the unknown type {chr(kind)!r}.")
        offset += -(-size // BLOCK) * BLOCK


def _decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


@functools.lru_cache(maxsize=4096)
def _parse_number(field: bytes) -> int:
    """Parse a numeric header field, which is octal or base-256. Return -1 if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    return -1 if digits.strip(b"01234567") else int(digits or b"0", 8)


@functools.lru_cache(maxsize=4096)
def _expected_sum(field: bytes) -> int:
    """Return the sum, modulo 65521, of the bytes of a valid header that has this checksum field.

    The stored checksum counts its own field as spaces, so the field's real bytes are put in their place.
    """
    stored = _parse_number(field)
    return (stored - 8 * ord(" ") + sum(field)) % 65521 if stored > 0 else -1


def _check_signed_sum(read: Read, header: bytes, offset: int) -> None:
    """Raise `Damage` unless the checksum is right as a sum of signed bytes, which old tars used."""
    rest = header[:148] + header[156:]
    if _parse_number(header[148:156]) == sum(memoryview(rest).cast("b")) + 8 * ord(" ") > 0:
        return
    data = read(offset, SHORT_READ)
    if offset == 0 and header[257:262] != b"ustar":
        raise Damage(describe_non_tar(data))
    raise Damage(f"the header at byte {offset} is damaged: its checksum is wrong.{mixed_bytes_hint(data)}")


def _parse_extended(extended: dict[bytes, bytes], kind: int, body: bytes, offset: int) -> None:
    """Add to `extended` what a PAX or GNU extended header says about the next member."""
    if kind in (_LONG_NAME, _LONG_LINK):
        extended[b"path" if kind == _LONG_NAME else b"linkpath"] = body.partition(b"\0")[0]
        return
    if kind == _GLOBAL_PAX:
        return  # it holds owners, times and comments, which are not needed
    extended[b"pax"] = b""  # a member must follow, even if no record matters
    at = 0
    while at < len(body) and body[at]:
        digits = body[at : at + 9].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = body[at + len(digits) + 1 : end].partition(b"=")
        value, last = value[:-1], value[-1:]
        bad_size = key == b"size" and not (value.isdigit() and len(value) < 20)
        if not equals or last != b"\n" or end > len(body) or bad_size:
            raise Damage(f"the PAX header at byte {offset} is damaged.")
        if key.startswith(b"GNU.sparse."):
            extended[b"sparse"] = value if key == b"GNU.sparse.name" else extended.get(b"sparse", b"")
        elif value:
            extended[key] = value
        at = end


def next_archive(read: Read, archive_start: int, end: int) -> int | None:
    """Return the offset of the archive that follows the end-of-archive mark at `end`, or `None`.

    A shard holds several archives if tars were joined with `cat`. This raises `Damage` if the zeros at `end`
    look like a hole in the file and not like the end of the archive that began at `archive_start`.
    """
    offset, next_start = end, None
    while next_start is None and offset - end < 2 * _RECORD_SIZES[-1] and (data := read(offset, LONG_READ)):
        offset += len(data)
        if rest := len(data.lstrip(b"\0")):
            offset = next_start = (offset - rest) // BLOCK * BLOCK
    if next_start is not None and next_start - end < 2 * BLOCK:
        raise Damage(f"the header at byte {end} is damaged: it is all zeros, and data follows.")
    if offset % BLOCK:
        raise Damage(
            f"it ends at byte {offset}, which is no multiple of {BLOCK}: it is cut short, or other bytes, "
            "such as a tool's progress text, are mixed into it."
        )
    # An archive ends with two zero blocks and is padded to a whole record. Any more zeros than that mean
    # that members have been lost.
    padding = offset - end - 2 * BLOCK
    length = offset - archive_start
    whole_records = length % _USUAL_RECORD == 0 and padding < 3 * _USUAL_RECORD  # empty tars may follow
    if next_start is not None and padding and not whole_records:
        raise Damage(
            f"from byte {end} it has {offset - end} zeros, and data follows. A failed download leaves such a "
            "hole: copy it again. If tars of an unusual record size were joined here, keep them apart."
        )
    if padding >= _USUAL_RECORD and not any(padding < n and length % n == 0 for n in _RECORD_SIZES):
        raise Damage(
            f"from byte {end} it has at least {offset - end} zeros, too many for the end of an archive. An "
            "interrupted download leaves that. Copy it again."
        )
    return next_start


def _truncation_error(read: Read, offset: int, header: bytes, name: bytes) -> Damage:
    """Make the error for a tar that ends before the header at `offset` is complete.

    `header` is as much of that header as exists, and `name` is the name of the member before it.
    """
    if offset == 0 and header[257:262] != b"ustar":
        return Damage(describe_non_tar(header))
    if header:
        where = f"inside the header at byte {offset}"
    elif read(offset - 1, 1):
        where = f"at byte {offset}, after member {_decode(name)!r}, without an end-of-archive mark"
    else:
        where = f"before byte {offset}, inside member {_decode(name)!r}"
    return Damage(f"the tar is cut short: it ends {where}. Copy or write it again.{mixed_bytes_hint(header)}")
