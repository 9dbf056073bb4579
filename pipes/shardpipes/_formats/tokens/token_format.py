"""Token files as a `RowFormat`, in which each document is a sample. Its reference says how long it is."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardpipes._errors import Damage, ShardError
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.rows.row_format import (
    Block,
    Blocks,
    Records,
    RowFormat,
    Rows,
    Selection,
    open_alone,
    records_from,
)
from shardpipes._formats.rows.shard_file import ShardFile
from shardpipes._formats.shard_format import (
    COMPRESSED,
    LEAST_SECTION,
    ShardFormat,
    errors_name_shard,
    file_name,
)
from shardpipes._formats.tokens.dtypes import DTYPES
from shardpipes._formats.tokens.flat import Flat, flat_layout, index_by_end_token
from shardpipes._formats.tokens.megatron_index import MegatronIndex
from shardpipes._io.remote.retries import Denied, Missing
from shardpipes._io.stores import Store, read_each
from shardpipes._io.urls import Shard, protocol, without_query

PIECE_LENGTH = 32_768
_NAME = re.compile(rf"(?is)[^.].*\.(bin|npy)({COMPRESSED})?")
_DOCUMENTS_IN_A_BLOCK = 2048
_MOST_SEEK_POINTS = 4096


@dataclass(frozen=True, kw_only=True)
class TokenFormat(RowFormat):
    """The last number of a record is the code of the tokens' type."""

    stage_name = "load_tokens"
    extension = ".bin"
    unit = "document"
    holds_its_count = holds_tokens = True

    code: int | None = None
    eos_id: int | None = None
    piece_length: int = PIECE_LENGTH

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        if file.shard.damage is not None:
            raise Damage(file.shard.damage)
        layout = self._layout(file)
        stop = layout.count if wanted.stop is None else min(wanted.stop, layout.count)
        for start in range(wanted.first, stop, _DOCUMENTS_IN_A_BLOCK):
            end = min(start + _DOCUMENTS_IN_A_BLOCK, stop)
            if len(numbers := wanted.among(start, end)):
                bounds = layout.bounds(start, end)
                offsets, ends = bounds[numbers - start], bounds[numbers - start + 1]
                records = records_from(offsets, ends - offsets, layout.code)
                yield Block(end, numbers, records, file.store or file.source)
        yield Block(layout.count)

    def read_rows(self, stores: Sequence[Store], which: NDArray[np.intp], records: Records) -> Rows:
        found = zip(
            read_each(stores, which, records[:, 0], records[:, 1]), records[:, 2].tolist(), strict=True
        )
        return {"input_ids": [np.frombuffer(data, DTYPES[code]).astype(np.int64) for data, code in found]}

    def catalog(self, file: ShardFile) -> Catalog:
        try:
            return Catalog(count=self._layout(file).count)
        except Damage as damage:
            return Catalog(damage=damage)

    def published_count(self, shard: Shard) -> int | None:
        """The documents of a flat file depend on the options of `load_tokens`, which counts them itself."""
        with errors_name_shard(shard), suppress(Damage):
            if (file := _index_beside(shard)) is not None:
                return MegatronIndex(*file.random_access(), range(_size_of(open_alone(shard)))).count
        return None

    def counted(self, shard: Shard) -> Shard:
        """Return the shard with the number of its documents, or with what is wrong with it."""
        with errors_name_shard(shard):
            catalog = self.catalog(open_alone(shard))
        return shard._replace(
            samples=catalog.count, damage=catalog.damage.args[0] if catalog.damage else None
        )

    def seek_points(self, shard: Shard, wanted: int) -> list[int]:
        count = shard.samples or 0
        return [*range(0, count, max(count // _MOST_SEEK_POINTS, LEAST_SECTION)), count]

    def has_own_extension(self, url: str) -> bool:
        return _NAME.fullmatch(file_name(url)) is not None

    def counts_like(self, other: ShardFormat) -> bool:
        return True

    def waits_while_reading(self, shard: Shard) -> bool:
        return bool(protocol(shard.url))

    def _layout(self, file: ShardFile) -> MegatronIndex | Flat:
        size = _size_of(file)
        if "layout" not in file.known:
            file.known["layout"] = self._found_layout(file, size)
        return file.known["layout"]  # type: ignore[no-any-return]

    def _found_layout(self, file: ShardFile, size: int) -> MegatronIndex | Flat:
        if (index := _index_beside(file.shard)) is not None:
            return MegatronIndex(*index.random_access(), range(size))
        flat = flat_layout(file.random_access()[0], size, self.code, self.piece_length)
        if self.eos_id is None or flat.has_rows:
            return flat
        index = open_alone(index_by_end_token(file, flat, self.eos_id))
        return MegatronIndex(*index.random_access(), flat.tokens)


def index_url(url: str) -> str:
    return re.sub(r"\.\w+$", "", without_query(url)) + ".idx"


def has_index(shard: Shard) -> bool:
    return _index_beside(shard) is not None


def _index_beside(shard: Shard) -> ShardFile | None:
    """S3 answers "denied" for a missing object when the caller may not list the bucket."""
    url = index_url(shard.path)
    if file_name(shard.url).lower().endswith(".npy") or protocol(shard.url) == "pipe":
        return None
    with suppress(Missing, Denied):
        if protocol(url) or os.path.lexists(url):
            return open_alone(Shard(url, options=shard.options))
    return None


def _size_of(file: ShardFile) -> int:
    """With a cache, this puts the file there."""
    if file.fills_cache:
        file.random_access()
    if file.size is None:
        raise ShardError(
            "tokens are read from any offset, which a compressed file, a command and some servers do not "
            "allow. Unpack or download the file."
        )
    return file.size
