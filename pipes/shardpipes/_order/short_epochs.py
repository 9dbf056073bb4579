"""The stage behind `with_epoch`, which cuts an endless stream into epochs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.blocks import Blocks, Cursor, last_state
from shardpipes._model.item import State
from shardpipes._model.ledger import ShortEpoch
from shardpipes._model.state import ItemsSeen
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.change import Adapter, CannotAdapt, Change, has_same_options
from shardpipes._runtime.context import Context
from shardpipes._runtime.deal import counted
from shardpipes._runtime.node import Node, Operator
from shardpipes._runtime.survey import GIVEN, Progress, Survey


@dataclass
class WithEpoch(Operator):
    """Gives `size` items in each epoch.

    If it carries, the epochs are consecutive stretches of one stream, and its state counts the items of all
    of them. So any state from an earlier epoch is a short cut to the start of a later one.
    """

    size: int
    carries: bool
    name = "with_epoch"
    counts_a_ranks_items = limits_items = keeps_first_items = cuts_epochs = True
    behaviour = Behaviour(Effect.PASSES, Drops.BY_POSITION)
    changeable: ClassVar = {"stop": "size"}
    gives_blocks = True

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        seen, before = node.load_state(state, ItemsSeen(0, None))
        first_epoch = self._first_epoch(node, context)[0]
        # Each earlier epoch is passed over under its own number, which a user's filter may go by.
        for epoch in range(first_epoch, context.epoch + 1):
            stop = self._stretch(node, context, epoch).stop
            if seen >= stop:
                continue
            is_earlier = epoch < context.epoch
            upstream = replace(
                self._upstream(context), epoch=epoch, unwanted=stop - seen if is_earlier else 0
            )
            blocks = counted(Cursor(node.input.blocks(upstream, before)).first(stop - seen), seen)
            if not is_earlier:
                yield from blocks
            for block in blocks:
                seen, before = last_state(block)

    def length(self, node: Node, context: Context) -> int:
        return len(self._stretch(node, context, context.epoch))

    def skipped(self, node: Node, context: Context, state: State, count: int) -> tuple[State, int]:
        (seen, before), stretch = (
            node.load_state(state, ItemsSeen(0, None)),
            self._stretch(node, context, context.epoch),
        )
        if seen < stretch.start and node.depends_on_functions:  # those may go by the number of the epoch
            return super().skipped(node, context, state, count)
        start = max(seen, stretch.start)
        stop = min(start + count, stretch.stop)
        return ItemsSeen(
            stop, node.input.skipped(self._upstream(context), before, stop - seen)[0]
        ), stop - start

    def first_item(self, node: Node, context: Context) -> int:
        return self._stretch(node, context, context.epoch).start

    def signature(self) -> dict[str, Any]:
        return {"start": 0, "stop": self.size, "step": 1, "carry": self.carries}

    def survey(self, node: Node, ranks: list[Progress], survey: Survey) -> None:
        """Note how much of the epoch is left. Which items fill it is up to the new graph."""
        if any(own.is_complete for own in ranks):
            raise self.cannot_survey(node)
        context, left, traced = ranks[0].context, 0, []
        stretch = self._stretch(node, context, context.epoch)
        for own in ranks:
            seen, before = node.load_state(own.state, ItemsSeen(0, None))
            labels = own.labels_from(max(stretch.start - seen, 0))[: stretch.stop - seen]
            left += stretch.stop - seen - int(np.sum(labels == GIVEN))
            traced.append(Progress(self._upstream(own.context)).at(before, labels))
        # After a mere resize, the items that were left are still owed, unless the next epoch would give them.
        whole = None if survey.is_resize and not self.carries else self.size * len(ranks)
        survey.ledger.short_epochs[context.scope(node.salt)] = ShortEpoch(context.epoch, left, whole)
        node.input.survey(traced, survey)

    def adapter(self, node: Node, earlier: Node, change: Change) -> Adapter:
        if self.carries or not has_same_options(earlier, node):
            raise CannotAdapt

        def loaded(state: State) -> ItemsSeen:
            return node.load_state(take_notes(state)[1], ItemsSeen(0, None))

        inner = replace(change, states=[loaded(state).input_state for state in change.states])
        adapter = inner.adapter(earlier.input, node.input)

        def adapted(progress: Progress, survey: Survey) -> State:
            seen, before = loaded(progress.state)
            return ItemsSeen(seen, adapter(progress.at(before), survey))

        return adapted

    def _upstream(self, context: Context) -> Context:
        return replace(context, carries_on=True) if self.carries else context

    def _first_epoch(self, node: Node, context: Context) -> tuple[int, int]:
        """Return the epoch in which the input starts, and how many items this rank gives in that epoch."""
        changed = context.ledger and context.ledger.short_epochs.get(context.scope(node.salt))
        if not changed:
            return 0 if self.carries else context.epoch, self.size
        if changed.whole is None:  # the items that were left are divided among the new ranks
            return changed.epoch, -(-changed.left // context.world_size)
        return changed.epoch, -(-changed.left * self.size // max(changed.whole, 1))

    def _stretch(self, node: Node, context: Context, epoch: int) -> range:
        """Return the positions in the input of an epoch's items."""
        first_epoch, first_size = self._first_epoch(node, context)
        stop = first_size + (epoch - first_epoch) * self.size
        return range(0 if epoch == first_epoch else stop - self.size, stop)
