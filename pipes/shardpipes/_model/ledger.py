"""The ledger, which says what had been given of an epoch when the run was changed.

A position only means something to the graph that it was saved with. So when a run changes, the positions of
all ranks are turned into a ledger, which is about samples. The new graph then starts from the beginning, and
leaves out what the ledger lists. A later change adds to the same ledger, so changes do not pile up.

Its records are found by a *scope*, a number that stands for one stage in one lap of any `cycle` after it.
"""

from __future__ import annotations

import base64
import copy
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardpipes._model.keyed_random import digest, permutation
from shardpipes._model.shard_table import ShardTable
from shardpipes._model.shares import Share

T = TypeVar("T")

Flags: TypeAlias = NDArray[np.bool_]
Pick: TypeAlias = tuple[int, ...]
"""Some of a shard's samples: a seed that orders them, how many to take, and optionally how many to omit."""


def to_bits(flags: Flags) -> bytes:
    return np.packbits(flags, bitorder="little").tobytes().rstrip(b"\0")


def to_flags(bits: bytes, count: int) -> Flags:
    padded = bits.ljust(-(-count // 8), b"\0")
    return np.unpackbits(np.frombuffer(padded, np.uint8), count=count, bitorder="little").view(bool)


def picked(pick: Pick, count: int) -> Flags:
    """Return, for each of a shard's `count` samples, whether it is picked."""
    seed, wanted, omitted = (*pick, 0)[:3]
    flags = np.zeros(count, bool)
    flags[permutation(count, seed)[omitted : omitted + wanted]] = True
    return flags


class Piece(NamedTuple):
    """The parts that have been given of something that a stage cuts up, such as a document's tokens."""

    sample: int
    """The number of the sample in its shard. The piece is forgotten once all of that sample is given."""
    key: int
    """The number by which the stage looks it up."""
    bits: bytes


class Given(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What has been given of one item, which is usually a shard. The first three fields each name samples."""

    samples: bytes = b""
    """It has a bit for each sample."""
    shares: tuple[Share, ...] = ()
    pick: Pick | None = None
    count: int | None = None
    """The shard's number of samples, where that is known. It always is for a pick."""
    pieces: tuple[Piece, ...] = ()

    def __or__(self, other: Given) -> Given:
        samples = _union(self.samples, other.samples)
        pieces: dict[tuple[int, int], bytes] = {}
        for sample, key, bits in (*self.pieces, *other.pieces):
            if sample >> 3 >= len(samples) or not samples[sample >> 3] >> (sample & 7) & 1:
                pieces[sample, key] = _union(pieces.get((sample, key), b""), bits)
        return Given(
            samples,
            tuple(dict.fromkeys(self.shares + other.shares)),
            # Two picks from one shard have the same seed, so the larger one contains the other.
            max(filter(None, [self.pick, other.pick]), default=None),
            other.count or self.count,
            tuple(Piece(*place, bits) for place, bits in pieces.items()),
        )

    @property
    def names_samples(self) -> bool:
        return bool(self.samples or self.shares or self.pick)

    def flags(self, count: int) -> Flags:
        """Return, for each of a shard's `count` samples, whether it has been given."""
        flags = to_flags(self.samples, count)
        for share in self.shares:
            flags |= share.flags(count)
        return flags if self.pick is None else flags | picked(self.pick, count)


class Numbering(NamedTuple):
    """The numbers from which the identities of a dataset's shards are made. A change keeps them."""

    dataset: int
    shards: list[int]


class SourceRecord(NamedTuple):
    """What has been given of one source in one lap."""

    given: dict[int, Given | None]
    """This has each shard that has been touched, by its identity. `None` stands for the whole shard."""
    indexes: bytes = b""
    """For a sequence, this has a bit for each index, and `given` has only the items that are partly given."""
    numberings: list[Numbering] | None = None
    """This has one for each dataset of today's graph, if the lists of shards have changed."""
    removed: tuple[tuple[ShardTable, Numbering], ...] = ()
    """The shards that have been removed, which are remembered in case they come back."""


class ShortEpoch(NamedTuple):
    """What was left of an epoch that `with_epoch` limits."""

    epoch: int
    left: int
    """The number of items that all ranks together had yet to give."""
    whole: int | None
    """The length of the epoch on all ranks together, or `None` if the new ranks divide all that was left."""


class Ledger(msgspec.Struct, dict=True):
    sources: dict[int, SourceRecord] = {}
    laps: dict[int, tuple[int, int]] = {}
    """For each `cycle`, this has the first lap that is unfinished, and the last one that has been begun."""
    draws: dict[int, int] = {}
    """For each `resample`, this has a number of draws that no rank has gone beyond. For a weighted `mux` it
    has the items that all ranks have given, by which a schedule goes."""
    short_epochs: dict[int, ShortEpoch] = {}
    follows_a_change: bool = False
    """Whether the graph has changed, and not only the number of ranks."""
    branches: dict[int, list[int]] = {}
    """For each `mux` whose inputs have changed, the numbers that seed them, and then the next free one."""

    def copy(self) -> Ledger:
        """Return a copy whose records may be replaced."""
        return Ledger(*map(copy.copy, msgspec.structs.astuple(self)))

    @cached_property
    def pieces(self) -> dict[int, bytes]:
        """The bits of all pieces, by their keys."""
        return with_pieces_of((given for one in self.sources.values() for given in one.given.values()), {})

    @cached_property
    def text(self) -> str:
        return to_text(self)

    @cached_property
    def digest(self) -> int:
        return digest(self.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_text, (self.text, Ledger)  # this is far quicker than pickling an object for each shard


def with_pieces_of(records: Iterable[Given | None], earlier: dict[int, bytes]) -> dict[int, bytes]:
    """Add the pieces in some records to the bits of earlier ones, by their keys."""
    pieces = (piece for given in records if given for piece in given.pieces)
    added = {key: _union(bits, earlier.get(key, b"")) for _, key, bits in pieces}
    return earlier | added if added else earlier


def to_text(value: Any) -> str:
    """Encode a ledger or tables of shards for a state."""
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(value), 1)).decode()


def from_text(text: str, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)), type=kind)


def _union(one: bytes, other: bytes) -> bytes:
    both = int.from_bytes(one, "little") | int.from_bytes(other, "little")
    return both.to_bytes(max(len(one), len(other)), "little")
