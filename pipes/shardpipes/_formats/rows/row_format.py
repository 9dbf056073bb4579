"""The interface of the formats whose samples are rows.

A tar is scanned whole, and its catalog lists every sample. A file of rows may have many millions, so it is
read a block at a time and nothing is kept of the blocks that have gone by.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardpipes._errors import suggestion
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.routes import ReadOptions
from shardpipes._formats.rows.shard_file import ShardFile
from shardpipes._formats.shard_format import COMPRESSED, ShardFormat, file_name
from shardpipes._io.disk.spool import Segment, Spool
from shardpipes._io.remote.source import Source
from shardpipes._io.stores import ByteRange, LocalCopy, Store
from shardpipes._io.urls import Shard

Records: TypeAlias = NDArray[np.int64]
"""Three numbers for each row: where it is in its store, its size, and the number that an error gives."""
Rows: TypeAlias = list[dict[str, Any]] | dict[str, list[Any]]
"""The fields of several rows, either row by row or as a column for each field."""
Pieces: TypeAlias = list[bytes | memoryview]
UNREADABLE = ValueError, OverflowError, RecursionError
"""What `read_rows` raises for a row whose bytes have arrived and are wrong."""
_EXTENSIONS = re.compile(rf"(?i)(\.(jsonl?|ndjson|txt|parquet|bin|npy))?({COMPRESSED})?$")


def records_from(places: ArrayLike, sizes: ArrayLike, numbers: ArrayLike) -> Records:
    return np.stack(np.broadcast_arrays(places, sizes, numbers), axis=1)


class Selection(Protocol):
    """The rows of a file that are wanted. Rows are numbered from 0."""

    first: int
    """No row ahead of this one is wanted."""
    stop: int | None
    """No row from this one on is wanted. It is `None` if the file must be read to its end."""

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        """Return the wanted rows in a range. The ranges follow each other, from `first` or earlier."""


@dataclass
class RowRange:
    """A selection of neighbouring rows."""

    first: int = 0
    stop: int | None = None

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        return np.arange(max(start, self.first), stop if self.stop is None else min(stop, self.stop))


class NoRows(RowRange):
    """The selection with which a file is only counted."""

    def among(self, start: int, stop: int) -> NDArray[np.intp]:
        return np.arange(0)


class Block(NamedTuple):
    """The wanted rows of a stretch of a file."""

    stop: int
    """The number of rows in the file up to the end of the stretch."""
    numbers: NDArray[np.intp] = np.zeros(0, np.intp)
    records: Records = np.zeros((0, 3), np.int64)
    contents: Store | Pieces | Source = []  # noqa: RUF012 (it is never changed)
    """The store that has the rows, the bytes that must go into the spool, or a remote file to fetch from."""


Blocks: TypeAlias = Generator[Block, None, None]


class UnreadableRows(NamedTuple):
    """The store of rows that are known to be there, and cannot be decoded."""

    problem: str

    def read_fields(self, places: Iterable[ByteRange]) -> list[bytes]:
        raise ValueError(self.problem)


@dataclass(frozen=True, kw_only=True)
class RowFormat(ShardFormat):
    """Finds the rows of a file in the planner, and parses them in a worker.

    A row that cannot be parsed keeps its place among the others, and fails only when it is loaded.
    """

    unit: ClassVar[str]
    """What the last number of a record counts, such as "line"."""
    arrays: bool = False
    """Whether a field that is a list of numbers becomes a NumPy array."""
    columns: tuple[tuple[str, ...], ...] | None = None
    """The fields to read, each with its alternatives, or `None` for all."""
    partitions: tuple[str, ...] = ()
    """The columns that the names of the listed files' folders have, which the files may therefore lack."""

    def blocks(self, file: ShardFile, wanted: Selection) -> Blocks:
        """Give the wanted rows. Raise `Damage` at a place beyond which no row can be found."""
        raise NotImplementedError

    def catalog(self, file: ShardFile) -> Catalog:
        """Count the rows of a file, and note whatever helps to start in its middle, for an index."""
        raise NotImplementedError

    def read_rows(self, stores: Sequence[Store], which: NDArray[np.intp], records: Records) -> Rows:
        """Read and parse some rows, each from the store at its place in `which`.

        It may refuse rows that it takes one by one.
        """
        raise NotImplementedError

    def chosen_columns(self, names: Collection[str]) -> list[str]:
        """Return the fields to read of a row that has these, or raise a `ValueError` if it lacks one."""
        for alternatives in self.columns or ():
            if not any(name in names or name in self.partitions for name in alternatives):
                wanted = ";".join(alternatives)
                raise ValueError(
                    f"it has no field {wanted!r}.{suggestion(wanted, names)} Its fields are {list(names)}."
                )
        return list(names) if self.columns is None else [name for name in self.named_columns if name in names]

    @property
    def named_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(chain.from_iterable(self.columns or ())))

    def with_partitions(self, names: tuple[str, ...]) -> ShardFormat:
        return replace(self, partitions=names)

    def store_in(self, segment: Segment) -> Store:
        """Return the store of the block that has been written to this segment."""
        return LocalCopy(((segment.path, 0, segment.size),), [segment])

    def waits_while_reading(self, shard: Shard) -> bool:
        """Whether `blocks` spends its time on downloads or on unpacking, which a thread can overlap."""
        return True

    def spooled(
        self, block: Block, allocate: Callable[[list[tuple[int, int]]], list[Segment] | None]
    ) -> Block:
        """Return the block with its rows in a store, unless `allocate` finds no room in the spool."""
        if not len(block.numbers) or not isinstance(block.contents, list):
            return block
        if (segments := allocate([(0, sum(map(len, block.contents)))])) is None:
            return block
        segments[0].fill(block.contents)
        if segments[0].error is not None:
            raise segments[0].error
        return block._replace(contents=self.store_in(segments[0]))

    def spooled_ahead(self, block: Block, room: Spool) -> Block:
        """Return a block whose turn has not come, with its rows in the spool unless that is half full."""
        return self.spooled(block, lambda ranges: room.try_allocate(ranges, 0.5))


def key_prefix(url: str) -> str:
    """A row's key is its file's name without the extensions, a slash, and the row's number."""
    return _EXTENSIONS.sub("", file_name(url)) + "/"


def open_alone(shard: Shard) -> ShardFile:
    """Open a file outside any graph."""
    return ShardFile(shard, ReadOptions(), threading.Event())
