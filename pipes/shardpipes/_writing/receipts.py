"""What `save` notes of each output that stands for an input shard, so that a later call can go on from there.

A receipt is written before its output is begun, and again when the output has been indexed and posted.
"""

from __future__ import annotations

import zlib
from functools import partial
from typing import Literal

import msgspec

from shardpipes._formats import index as indexes
from shardpipes._io import objects, urls
from shardpipes._io.urls import Shard


class Receipt(msgspec.Struct):
    is_done: bool
    size: int | None
    """This and the next two describe the input."""
    version: str | None
    checksum: int | None
    """A local input has one, since a copy of it has another version."""
    format: Literal["shardpipes-receipt 1"] = "shardpipes-receipt 1"
    recipe: str = ""
    """A digest of the tokenizer and the options of `shardpipes tokenize`."""
    source: int | None = None
    """A checksum of the input's URL."""

    def is_for(self, source: Shard) -> bool:
        if self.size != source.size:
            return False
        # A store's version is of the contents, but two local files may have been written at one time.
        is_vouched_for = bool(urls.protocol(source.url)) or self.has_the_name_of(source)
        return (self.version == source.version and is_vouched_for) or (
            self.checksum is not None and self.checksum == _checksum(source)
        )

    def has_the_name_of(self, source: Shard) -> bool:
        return self.source in (None, _checksum_of_name(source))


def read_receipt(output: Shard) -> Receipt | None:
    """A receipt that cannot be understood vouches for nothing."""
    if (data := objects.read_if_exists(_url(output), output.options)) is None:
        return None
    try:
        return msgspec.json.decode(data, type=Receipt)
    except msgspec.DecodeError:
        return Receipt(False, None, None, None)


def write_receipt(output: Shard, source: Shard, recipe: str, *, is_done: bool) -> None:
    checksum = _checksum(source) if is_done else None
    receipt = Receipt(
        is_done, source.size, source.version, checksum, recipe=recipe, source=_checksum_of_name(source)
    )
    objects.write(_url(output), output.options, msgspec.json.encode(receipt))


def _url(output: Shard) -> str:
    return urls.join(indexes.beside(output).folder, f"{indexes.entry_name(output)}.receipt")


def _checksum_of_name(source: Shard) -> int:
    return zlib.crc32(ascii(urls.without_query(source.path)).encode())


def _checksum(source: Shard) -> int | None:
    if urls.protocol(source.url):
        return None
    checksum = 0
    with open(source.path, "rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum
