"""Writing one shard."""

from __future__ import annotations

import bz2
import lzma
import os
import re
import zlib
from collections.abc import Mapping
from typing import IO, Any

from shardpipes._errors import GraphError, SampleError, ShardError
from shardpipes._formats import index as indexes
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.folder_rule import format_in_name
from shardpipes._formats.tar.headers import BLOCK
from shardpipes._graph import checks
from shardpipes._io import objects, urls
from shardpipes._io.compression import zstd_module
from shardpipes._io.objects import NewFile
from shardpipes._io.stores import Fields
from shardpipes._writing.counts_file import note_indexed
from shardpipes._writing.open_writers import Writer
from shardpipes._writing.samples import EncodedSample, encoded

END_OF_ARCHIVE = bytes(2 * BLOCK)


class TarWriter(Writer):
    """Writes samples to one shard, which appears whole at `close()` or not at all.

    Args:
        path_or_stream: A path or fsspec URL, compressed if it ends in `.gz`, `.tgz`, `.bz2`, `.xz` or
            `.zst`. It may also be an open binary stream, which is left open.
        index: Add the shard to the index beside it. A stream is never indexed.

    >>> import io
    >>> with sp.TarWriter(stream := io.BytesIO()) as writer:
    ...     writer.write({"__key__": "a", "cls": 7})
    >>> stream.getvalue()[:5], stream.getvalue()[512:513]
    (b'a.cls', b'7')
    """

    _samples: dict[str, Fields] | None = None
    """The places of the fields written so far, by key. It is `None` unless the writer is open."""
    _overwrite = False

    def __init__(
        self,
        path_or_stream: str | os.PathLike[str] | IO[bytes],
        *,
        overwrite: bool = False,
        index: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._file: NewFile | None = None
        self._shard = urls.Shard("<stream>")
        self._index = checks.flag("TarWriter", "index", index)
        if isinstance(path_or_stream, str | os.PathLike):
            self._shard = urls.Shard(urls.absolute(path_or_stream), options=storage_options)
            _check_name(self._shard.url)
            overwrite = self._overwrite = checks.flag("TarWriter", "overwrite", overwrite)
            self._file = NewFile(self._shard.url, storage_options, overwrite=overwrite)
        elif not hasattr(path_or_stream, "write"):
            raise GraphError(
                f"expected a path or a binary stream, not {path_or_stream!r}.", stage="TarWriter"
            )
        self._stream: Any = self._file or path_or_stream
        self._compressor = _compressor(self._shard.url)
        self._offset = 0
        self._samples = {}
        self._close_at_the_latest()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: a dict of `__key__` and fields, which are encoded by their extensions.

        If the sample is rejected, nothing of it is written.
        """
        self._add(encoded(sample))

    def close(self) -> None:
        self._finish(None)

    def _add(self, sample: EncodedSample) -> None:
        if self._samples is None:
            raise ShardError("the writer is closed.", url=self._shard.url)
        if sample.key in self._samples:
            raise SampleError(
                "the shard has this key already, and readers would merge the two. Give each sample its own.",
                url=self._shard.url,
                key=sample.key,
            )
        fields: Fields = {}
        for field, header, data in sample.members:
            fields[field] = self._offset + len(header), len(data), zlib.crc32(header[-BLOCK:])
            self._write_bytes(b"".join((header, data, bytes(-len(data) % BLOCK))))
        self._samples[sample.key] = fields

    def _write_bytes(self, data: bytes, *, last: bool = False) -> None:
        self._offset += len(data)
        try:
            if self._compressor is not None:
                data = self._compressor.compress(data) + (self._compressor.flush() if last else b"")
            # A raw stream may accept only part of the data in one call.
            while isinstance(written := self._stream.write(data), int) and written < len(data):
                data = data[written:]
        except BaseException:
            self._abandon()
            raise

    def _finish(self, series: int | None) -> None:
        """Publish the shard and index it. `series` is the first number of a `ShardWriter`."""
        if self._samples is None:
            return
        catalog = Catalog(end=self._offset)
        catalog.add(self._samples.items())
        self._write_bytes(END_OF_ARCHIVE, last=True)
        self._samples = None
        if self._file is None:
            if hasattr(self._stream, "flush"):
                self._stream.flush()
            return
        index = indexes.beside(self._shard)
        earlier = index.read_entry(self._shard) if self._overwrite else None
        self._file.publish()
        entry = indexes.Entry(self._file.size, catalog.count, offsets=self._compressor is None)
        if self._index:
            index.write_offsets(self._shard, entry, catalog, series)
        elif earlier is not None:
            objects.remove(index.offsets_url(self._shard), index.options)
        if self._index or earlier is not None:
            # Readers trust an earlier count for as long as the size fits.
            is_misleading = earlier is not None and (
                not self._index or (earlier != entry and earlier.size == entry.size)
            )
            note_indexed(self._shard, at_once=is_misleading)

    def _abandon(self) -> None:
        self._samples = None
        if self._file is not None:
            self._file.discard()


def _check_name(url: str) -> None:
    if (kind := format_in_name(urls.split(url)[1])) not in (None, ".tar"):
        problem = (
            f"the writer writes tars, which nothing could read under a name with {kind}. End it with .tar."
        )
        raise GraphError(problem, url=url)


def _compressor(url: str) -> Any:
    """Return a compressor for the extension of `url`, or `None` for a plain tar."""
    match re.findall(r"\.t?(gz|bz2?|xz|zstd?)$", url.lower()):
        case ["gz"]:
            return zlib.compressobj(wbits=31)
        case ["bz" | "bz2"]:
            return bz2.BZ2Compressor()
        case ["xz"]:
            return lzma.LZMACompressor()
        case ["zst" | "zstd"]:
            zstd = zstd_module()
            return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
    return None
