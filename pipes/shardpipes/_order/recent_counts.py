"""Noting the lengths of the latest shards in a reader's state, where no index has them.

To tell which samples a shuffle still holds, a changed run needs the lengths of the shards that were read
lately. With this note it need not download those shards again, and one of them may even have been deleted.
"""

from __future__ import annotations

import base64
from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from shardpipes._model.keyed_random import mix
from shardpipes._model.state_notes import CONTENTS, COUNTS, POSITION

_ENDED_SHARDS_KEPT = 64
_TAG_LENGTH = 8


def tag_of(identity: int, scope: int) -> str:
    """Return eight letters that tell a shard from all others in the states of a large job.

    Identities alone would not, since those of each list of shards start from 0, in every lap and branch.
    """
    return base64.b64encode(mix(identity + scope).to_bytes(8)[:6]).decode()


class RecentCounts:
    """The counts of the shards that have ended most recently. `saved` is the note of a loaded state."""

    def __init__(self, scope: int, saved: list[str] | None) -> None:
        self._scope = scope
        self._ended = deque(_parsed(saved[0]) if saved else (), _ENDED_SHARDS_KEPT)

    def add_ended(self, identity: int, count: int) -> None:
        self._ended.append((tag_of(identity, self._scope), count))

    def note(self, open_shards: Iterable[tuple[int, int | None]]) -> tuple[str, str]:
        """Return the note for a state, given the identity of each open shard with its count, if known."""
        known = [
            (tag_of(identity, self._scope), count) for identity, count in open_shards if count is not None
        ]
        return _written(self._ended), _written(known)


def noted_counts(state: Any) -> dict[str, int]:
    """Return the counts in all the notes within some states, by the shards' tags."""
    counts: dict[str, int] = {}
    waiting = [state]
    while waiting:
        if type(part := waiting.pop()) is dict:
            for text in part.get(COUNTS, ()) if part.keys() >= {POSITION, CONTENTS} else ():
                counts.update(_parsed(text))
            waiting += part.values()
        elif isinstance(part, list | tuple):
            waiting += [inner for inner in part if type(inner) is not int]
    return counts


def _written(counts: Iterable[tuple[str, int]]) -> str:
    """Write each run of equal counts as the count, a colon and the tags. Most shards are equally long."""
    runs = groupby(counts, itemgetter(1))
    return " ".join(f"{count}:{''.join(map(itemgetter(0), run))}" for count, run in runs)


def _parsed(text: str) -> list[tuple[str, int]]:
    runs = (run.split(":") for run in text.split())
    return [
        (tags[at : at + _TAG_LENGTH], int(count))
        for count, tags in runs
        for at in range(0, len(tags), _TAG_LENGTH)
    ]
