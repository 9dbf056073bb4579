"""Finding the samples that an item was made of, from its origin. See `item.py`."""

from __future__ import annotations

from collections.abc import Iterator

from shardpipes._model.item import Origin


class MadeOf(list[Origin]):
    """The last element of the origin of a packed row or a zipped tuple, with the origins of all its parts."""


def made_of(origins: list[Origin]) -> Origin:
    """Return an origin that names the first of several parts, for errors and digests, and lists them all."""
    first = origins[0]
    return (*first[:2], MadeOf(origins)) if len(origins) > 1 and type(first) is tuple else first


def samples_in(origin: Origin) -> Iterator[Origin]:
    """Give the origin of each sample, in order."""
    if type(origin) is tuple and type(origin[-1]) is not MadeOf:
        yield origin
    else:
        for part in origin[-1] if type(origin) is tuple else origin:
            yield from samples_in(part)
