"""Keeping the spool small where a stage passes on only some of its items.

A sample that waits in a shuffle keeps the whole spool segment that it lies in. After a filter that keeps one
sample in twenty, a buffer would therefore need twenty times its own size. The samples that remain are copied
into segments of their own, and the sparse segments can go.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from shardpipes._model.item import Stream, detached

if TYPE_CHECKING:
    from shardpipes._plan.plan import Node


def compacted(node: Node, stream: Stream) -> Stream:
    """The node's own stream, with samples moved out of segments that are mostly unused."""
    return stream if node.info.new_compactor is None or not node.defers else _compacting(node, stream)


def _compacting(node: Node, stream: Stream) -> Stream:
    assert node.info.new_compactor is not None
    move = node.info.new_compactor()
    for pair in stream:
        if getattr(pair[0][2], "may_be_spooled", False):
            pair = detached(pair[0], move), pair[1]
        yield pair
