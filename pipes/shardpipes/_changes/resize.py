"""The stage that divides the lanes with which an epoch began into another number of lanes."""

from __future__ import annotations

from shardpipes._changes.base_streams import BaseStreams, CountedBaseStreams
from shardpipes._changes.stored_deal import StoredDeal
from shardpipes._model.blocks import Blocks, in_blocks
from shardpipes._model.item import State
from shardpipes._model.state import base_number
from shardpipes._plan.split import ResizeStage
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import Progress, Survey, not_split


class Resize(ResizeStage, Operator):
    root: Node
    """The last node of the graph, in whose items the positions of the old ranks are counted."""

    gives_blocks = passes_states_on = True  # a run that has been resized is never adapted

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        if not context.resizes:
            return node.input.blocks(context, state)
        if (base := base_number(context.resizes)) is None:
            return compacted(node, in_blocks(self._stored.run(node, context, state)))
        return compacted(node, in_blocks(BaseStreams(node, self.root, base).run(context, state)))

    def length(self, node: Node, context: Context) -> int | None:
        if not context.resizes:
            return node.input.length(context)
        if (base := base_number(context.resizes)) is None:
            return self._stored.length(node, context)
        return CountedBaseStreams(node, self.root, base, self.batch_sizes).length(context)

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        if not (resizes := ranks[0].context.resizes):
            return node.input.survey(ranks, survey)
        if not node.info.differs_by_rank and max(len(ranks), len(resizes[-1].stops)) > 1:
            raise not_split(self.name)
        if (base := base_number(resizes)) is None:
            return node.survey(self._stored.progress(node, ranks, survey), survey)
        node.survey(list(BaseStreams(node, self.root, base).progress(ranks, survey)), survey)

    def count_after(self, node: Node, context: Context, state: State, limit: int, survey: Survey) -> int:
        if not context.resizes:
            return node.input.count_after(context, state, limit, survey)
        return super().count_after(node, context, state, limit, survey)

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        if not context.resizes:
            return node.input.skipped(context, state, count)
        return super().skipped(node, context, state, count)

    @property
    def _stored(self) -> StoredDeal:
        return StoredDeal(self.root, self.batch_sizes)
