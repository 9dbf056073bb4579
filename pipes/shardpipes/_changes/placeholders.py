"""Making, handing on and dropping the placeholders of excluded samples. See `_plan/exclusions.py`."""

from __future__ import annotations

from shardpipes._graph.stage import ExcludeStage
from shardpipes._model.blocks import Blocks, part_of
from shardpipes._model.item import State
from shardpipes._model.reference_table import origins_of, placeholders_in, with_placeholders
from shardpipes._plan.exclusions import DropStage
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node, OneForOne


class Exclude(ExcludeStage, OneForOne):
    """Replaces each excluded sample with a placeholder, which has its identity and origin.

    The placeholder's data is the key as the user has written it.
    """

    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        return compacted(node, self._marked(node, context, state))

    def _marked(self, node: Node, context: Context, state: State) -> Blocks:
        key_set = self.key_set_of(context.excluded)
        advice = "Every key is excluded."
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
        for items, state_after in node.input.blocks(context, state):
            found = key_set.among(origins_of(items))
            if len(found) < len(items):
                guard.misses = 0
            for _ in found if len(found) == len(items) else ():
                guard.count_miss()
            items = with_placeholders(items, found) if found else items
            yield items, state_after


class DropPlaceholders(DropStage, OneForOne):
    passes_states_on = True
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        for block in node.input.blocks(context, state):
            if (flags := placeholders_in(block[0])) is None:
                yield block
            elif kept := [at for at, is_placeholder in enumerate(flags) if not is_placeholder]:
                yield part_of(block, kept)
