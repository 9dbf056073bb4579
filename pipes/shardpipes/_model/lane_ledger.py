"""What one lane has of the shards, after a change that has left each lane with those that it had."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np

from shardpipes._model.item import Item
from shardpipes._model.ledger import Given, from_text, to_bits
from shardpipes._model.shard_slice import Section, ShardSlice, carried_slice
from shardpipes._model.shares import Share


class LanePart(NamedTuple):
    """A shard, or a part of one, that belongs to a lane. It stays in the list if the shard is removed."""

    uid: int
    share: Share | None
    section: Section | None
    samples: int | None
    """The number of samples in its section."""
    given: Given | None
    """`None` stands for all of the part."""

    @classmethod
    def of(cls, item: Item) -> LanePart:
        part = carried_slice(item)
        assert part is not None
        samples = part.section and part.shard.samples
        return cls(item[0], part.share, part.section, samples, part.given or Given())

    def item(self, listed: Item) -> Item:
        """Make its item from any of today's for the same file, which may be cut in another way."""
        other = carried_slice(listed)
        assert other is not None
        samples = self.samples or (other.section.total if other.section else other.shard.samples)
        given = self.given if self.given != Given() else None
        part = ShardSlice(
            other.shard._replace(samples=samples), self.share, given=given, section=self.section
        )
        return self.uid, (part.shard.url, None, part), *listed[2:]

    def given_of_file(self) -> Given | None:
        """Return what has been given, with the samples numbered as in the whole file."""
        if self.section is None:
            return Given(shares=(self.share,)) if self.given is None and self.share else self.given
        (start, total), size = self.section, self.samples or 0
        flags = (self.given or Given(shares=(self.share or Share(0, 1, 1),))).flags(size)
        pieces = (piece._replace(sample=start + piece.sample) for piece in (self.given or Given()).pieces)
        return Given(to_bits(np.append(np.zeros(start, bool), flags)), count=total, pieces=tuple(pieces))


LaneLedger: TypeAlias = dict[int, list[LanePart]]
"""By the scope of their source, the lane's parts in the order in which it reads them."""


@lru_cache(maxsize=64)
def lane_ledger_in(text: str) -> LaneLedger:
    return from_text(text, LaneLedger) if text else {}


def given_of_files(parts: Iterable[LanePart], earlier: dict[int, Given | None]) -> dict[int, Given | None]:
    """Join the parts of all lanes into the `given` of a `SourceRecord`, which was `earlier` before them."""
    by_file, given = defaultdict(list), dict(earlier)
    for part in parts:
        by_file[part.uid].append(part)
    for uid, own in by_file.items():
        if all(part.given is None for part in own):
            given[uid] = None
        elif any(part.given != Given() for part in own):
            given[uid] = reduce(or_, filter(None, [earlier.get(uid), *map(LanePart.given_of_file, own)]))
    return given
