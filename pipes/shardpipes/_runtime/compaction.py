"""Keeping the spool small where a stage passes on only some of its items.

A sample that waits in a shuffle keeps the whole spool segment that it lies in. After a filter that keeps one
sample in twenty, a buffer would therefore need twenty times its own size. The samples that remain are copied
into segments of their own, and the sparse segments can go.
"""

from __future__ import annotations

from functools import partial
from itertools import starmap

from shardpipes._io.compaction import Compactor
from shardpipes._model.blocks import Block, Blocks, Items, StateAfter
from shardpipes._model.item import detached
from shardpipes._model.reference_table import forms_of
from shardpipes._runtime.node import Node


def compacted(node: Node, blocks: Blocks) -> Blocks:
    """The node's own blocks, with samples moved out of segments that are mostly unused."""
    if node.info.shard_format is None or not node.gives_references:
        return blocks
    return starmap(partial(_moved, Compactor(node.info.shard_format.stored_size)), blocks)


def _moved(move: Compactor, items: Items, state_after: StateAfter) -> Block:
    if spooled := {form for form in forms_of(items)[0] if getattr(form, "may_be_spooled", False)}:
        items = [detached(item, move) if item[2] in spooled else item for item in items]
    return items, state_after
