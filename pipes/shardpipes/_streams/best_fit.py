"""Fitting things of known sizes into as few bins as can be, for `pack` and `bucket`."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from shardpipes._model.item import Item, State
from shardpipes._model.keyed_random import permuted

T = TypeVar("T")

BINS_IN_A_WINDOW = 256


def best_fit(
    things: Sequence[T], sizes: Sequence[float], capacity: float, seed: int, most: int | None = None
) -> list[list[T]]:
    """Put each thing, largest first, into the fullest bin that has room for it and holds fewer than `most`.

    That leaves the bins sorted by the sizes of their contents, so they are shuffled afterwards.
    """
    bins: list[list[T]] = []
    rooms: list[tuple[float, int]] = []  # each bin's free space and its number, in ascending order
    for at in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size = sizes[at]
        if rooms and rooms[-1][0] >= size:
            room, number = rooms.pop(bisect_left(rooms, (size, 0)))
            bins[number].append(things[at])
        else:
            room, number = capacity, len(bins)
            bins.append([things[at]])
        if len(bins[number]) != most:
            insort(rooms, (room - size, number))
    return permuted(bins, seed)


def filling(
    room: float, inputs: Iterator[tuple[Item, T, State]], size: Callable[[T], float]
) -> Iterator[tuple[Item, T, State]]:
    """Take inputs until their sizes fill so much room."""
    for entry in inputs:
        yield entry
        if (room := room - size(entry[1])) <= 0:
            return
