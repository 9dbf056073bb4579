"""`replicate`, which says that a branch is meant to stay unsplit."""

from __future__ import annotations

from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import ReplicateStage
from shardpipes._model.blocks import Blocks
from shardpipes._model.item import State
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator


@builtin
def replicate(pipe: Pipe) -> Pipe:
    """Say that every rank is meant to get all that this branch gives it. The items do not change.

    On several ranks, a branch that has neither this nor a `sharding_filter` is an error. Use it for a table
    or a constant that all ranks need, and for a source that you have divided among the ranks yourself.

    >>> list(sp.from_iterable("ab").replicate())
    ['a', 'b']
    """
    return add_stage(pipe, _Replicate())


class _Replicate(ReplicateStage, Operator):
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        return node.input.blocks(context, state)
