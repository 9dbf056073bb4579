"""Downloading what references point to, just ahead of the stage that needs the bytes."""

from __future__ import annotations

from collections import deque
from functools import partial
from itertools import chain, islice, starmap
from typing import NamedTuple

from shardpipes._errors import PipeError, ShardError
from shardpipes._formats.registry import format_of
from shardpipes._model.blocks import Blocks, Cursor
from shardpipes._model.item import NO_VALUE, Download, Item, Origin, State, Stream, downloads, locate
from shardpipes._model.lists import list_item
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node

_FIRST_HORIZON, _LAST_HORIZON = 4 << 20, 192 << 20
_LEAST_SIZE = 4 << 10
_UNKNOWN_SIZE = 1 << 20


class _Entry(NamedTuple):
    item: Item
    state: State
    downloads: list[tuple[Download, Origin]]
    size: int


def with_downloads(node: Node, context: Context, state: State) -> Stream:
    """Run a node, and give each item only once its bytes have arrived, so that it can be loaded."""
    stream = node.run(context, state)
    wanted = downloading_ahead(stream) if node.info.remote and node.gives_references else stream
    if not context.unwanted:
        return wanted
    return chain(((NO_VALUE, after) for _, after in islice(stream, context.unwanted)), wanted)


def downloaded(source: Cursor, most: int) -> Blocks:
    """Give the same items in blocks of up to this length, each once its bytes have arrived."""
    lists = starmap(lambda items, states: (list_item(items), states), iter(partial(source.take, most), None))
    return starmap(lambda item, states: (item[3], states), downloading_ahead(lists))


def downloading_ahead(source: Stream) -> Stream:
    """Look ahead in a stream, and request the bytes of its items before they are needed.

    An item waits among the `seen` for a horizon's worth of bytes, and then among the `requested` for another.
    By the time it is requested, the stages upstream have dropped what they will drop, so a request takes only
    neighbours that are wanted. The horizon grows with what has been given, so a peek at a few items downloads
    little. At first fewer items are requested than are seen, because the first requests are small ones.
    """
    seen: deque[_Entry] = deque()
    requested: deque[_Entry] = deque()
    horizon, seen_size, requested_size, ended = _FIRST_HORIZON, 0, 0, False
    error, given_size = None, 0
    while seen or requested or not ended:
        front = requested[0] if requested else seen[0] if seen else None
        while not ended and (front is None or (front.downloads and seen_size + requested_size < 2 * horizon)):
            try:
                item, state = next(source)
            except (StopIteration, PipeError) as end:
                ended, error = True, end if isinstance(end, PipeError) else None
                break
            parts = downloads(item)
            size = sum([max(part.size, _LEAST_SIZE) for part, _ in parts]) or _UNKNOWN_SIZE
            seen.append(_Entry(item, state, parts, size))
            seen_size += size
            front = front or seen[0]
        while seen and (
            not requested or (requested_size < min(horizon, 3 * given_size) and _request(seen[0]))
        ):
            requested.append(seen.popleft())
            seen_size, requested_size = seen_size - requested[-1].size, requested_size + requested[-1].size
        if requested:
            entry = requested.popleft()
            requested_size -= entry.size
            horizon = min(horizon + 3 * entry.size, _LAST_HORIZON)
            _wait(entry)
            given_size += entry.size
            yield entry.item, entry.state
    if error is not None:
        raise error


def _request(entry: _Entry) -> bool:
    """Start an item's downloads if the spool has room for them, and return whether it had."""
    try:
        return all(part.request(needed=False) for part, _ in entry.downloads)
    except ShardError:
        return False  # the error is raised again, in its place, when the item is needed


def _wait(entry: _Entry) -> None:
    _request(entry)
    for part, origin in entry.downloads:
        try:
            part.wait()
        except ShardError as error:
            raise locate(ShardError(error.args[0]), format_of(origin[0]).stage_name, origin) from None
