"""Keeping the spool small where a stage passes on only some of its items.

A sample that waits in a shuffle keeps the whole spool segment that it lies in. After a filter that keeps one
sample in twenty, a buffer would therefore need twenty times its own size. The samples that remain are copied
into segments of their own, and the sparse segments can go.
"""

from __future__ import annotations

from shardpipes._io.compaction import Compactor
from shardpipes._model.item import Stream, detached
from shardpipes._stages.runtime.node import Node


def compacted(node: Node, stream: Stream) -> Stream:
    """The node's own stream, with samples moved out of segments that are mostly unused."""
    if node.info.shard_format is None or not node.gives_references:
        return stream
    return _compacting(stream, Compactor(node.info.shard_format.stored_size))


def _compacting(stream: Stream, move: Compactor) -> Stream:
    for pair in stream:
        if getattr(pair[0][2], "may_be_spooled", False):
            pair = detached(pair[0], move), pair[1]
        yield pair
