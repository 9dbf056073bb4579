"""The base of `pack` and `bucket`, which hold items for a while and go by their values to group them."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeAlias, TypeVar

from shardpipes._changes.excluded_now import ExcludedNow
from shardpipes._graph.stage import Behaviour, Drops, Effect
from shardpipes._model.item import Excluded, Item, State, Stream
from shardpipes._model.state_notes import take_notes
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node, TracedByRank
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import GIVEN, NOT_GIVEN, Progress, Survey, check_whole_groups

T = TypeVar("T")

Group: TypeAlias = list[Any]
"""The members of one output. Each is a tuple that starts with the uid and the origin of an input item."""
Groups: TypeAlias = Iterator[tuple[Group, State]]
Inputs: TypeAlias = Iterator[tuple[Item, T, State]]
"""Input items, each with its measurement and the state after it."""


class Regrouper(TracedByRank, Generic[T]):
    """A subclass says how to measure an item, how to form groups, and what a resume reads again."""

    behaviour = Behaviour(Effect.REGROUPS, Drops.BY_FUNCTION)
    drops_placeholders = True

    def groups(self, node: Node, context: Context, state: State, inputs: Inputs[T]) -> Groups:
        """Give the groups that follow `state`, where `inputs` starts at `input_state(state)`.

        Each comes with a named state whose field `input_state` is the very object that `inputs` has given.
        """
        raise NotImplementedError

    def assemble(self, group: Group) -> Item:
        raise NotImplementedError

    def input_state(self, node: Node, state: State) -> State:
        """Return the input's state ahead of the oldest item that is held at this state."""
        raise NotImplementedError

    def held(self, node: Node, context: Context, state: State, inputs: Inputs[T]) -> Inputs[T]:
        """Take from `inputs` exactly those that had been taken at this state."""
        raise NotImplementedError

    def label_of_unfinished(
        self, node: Node, context: Context, item: Item, measurement: T, waiting: Group, survey: Survey
    ) -> int:
        """Return the label of an input, from its members in the groups that have not been given."""
        return NOT_GIVEN

    def run(self, node: Node, context: Context, state: State) -> Stream:
        if node.notes_exclusions or node.gets_placeholders:
            groups = _Reading(self, node, context, state).groups()
        else:
            groups = self.groups(
                node, context, state, self.measured(node, context, self.input_state(node, state))
            )
        return ((self.assemble(group), after) for group, after in groups)

    def measured(self, node: Node, context: Context, state: State) -> Inputs[Any]:
        """Give the input's items with their measurements. That of a placeholder is not used."""
        raise NotImplementedError

    def trace(self, node: Node, progress: Progress, survey: Survey) -> Progress:
        """Run on as far as the labels reach, and then end the input, so that all that is held comes out."""
        context, state, labels, _ = progress
        check_whole_groups(labels, node.label)
        reading = _Reading(self, node, context, state, only_held=not len(labels), keeps_inputs=True)
        groups = (group for group, _ in reading.groups())
        labelled = list(islice(groups, len(labels)))
        reading.is_cut_off = len(labels) > 0  # with no labels, it reads only what was held
        waiting: defaultdict[int, Group] = defaultdict(list)
        for group, label in zip(chain(labelled, groups), chain(labels, repeat(NOT_GIVEN)), strict=False):
            for member in () if label == GIVEN else group:
                waiting[member[0]].append(member)
        traced = [
            self.label_of_unfinished(node, context, item, found, waiting[item[0]], survey)
            if item[0] in waiting
            else GIVEN
            for item, found in reading.taken
        ]
        if node.gets_placeholders:
            context = replace(
                context, excluded=frozenset(item[3] for item, _ in reading.taken if item[2] is Excluded)
            )
        return Progress(context).at(self.input_state(node, state), traced)


class _Reading(Generic[T]):
    """One pass of a `Regrouper` over an input from which samples may have been excluded.

    A resume must form the groups again that were under way, so it must see the items that were held even if
    they are excluded now, and no others. A note in the state lists the keys that were excluded among them.
    If the keys have changed, those items are read under the noted keys, and only then are the newly excluded
    ones taken out of their groups.
    """

    def __init__(
        self,
        stage: Regrouper[T],
        node: Node,
        context: Context,
        state: State,
        *,
        only_held: bool = False,
        keeps_inputs: bool = False,
    ) -> None:
        self.taken: list[tuple[Item, T]] = []
        """With `keeps_inputs`, this has every input that has been taken, placeholders included."""
        self.is_cut_off = False
        """Set this to end the input."""
        self._stage, self._node, self._context, self._state = stage, node, context, state
        self._only_held, self._keeps_inputs = only_held, keeps_inputs
        self._notes = ReplayCheck(node.label, node.salt, context, "excluded")
        self._excluded_now = ExcludedNow(node, context)
        self._digest = self._excluded_now.digest if context.excluded is None else None
        noted: tuple[int | None, Sequence[str]] = self._notes.saved or (0, ())
        self._noted_digest, self._noted_keys = noted
        # These are about the inputs after `_oldest`, each of which is known by the state after it.
        self._oldest = self._latest = stage.input_state(node, state)
        self._states: deque[State] = deque()
        self._excluded: deque[tuple[State, str]] = deque()
        self._read_as_noted = 0

    def groups(self) -> Groups:
        now = self._excluded_now
        for group, state in self._stage.groups(self._node, self._context, self._state, self._inputs()):
            if self._read_as_noted and now.sees_placeholders:
                group = [one for one in group if now.key_for(one[1]) is None]
            elif self._read_as_noted:
                now.refuse_samples_in([one[1] for one in group])
            self._forget_up_to(take_notes(state)[1].input_state)
            if group:
                digest = None if self._read_as_noted else self._digest
                yield group, self._notes.record(state, (digest, self._keys_to_note()))

    def _keys_to_note(self) -> Sequence[str]:
        """Where the samples have been dropped at an earlier stage, any of the keys may have been met."""
        if self._excluded_now.sees_placeholders:
            return [key for _, key in self._excluded]
        return self._noted_keys if self._read_as_noted else self._excluded_now.keys or ()

    def _inputs(self) -> Inputs[T]:
        digest, keys, node = self._noted_digest, self._noted_keys, self._node
        has_changed = (node.gets_placeholders or node.notes_exclusions) and (
            digest is None or digest != self._digest
        )
        if has_changed or self._only_held:
            as_noted = replace(self._context, excluded=frozenset(keys)) if has_changed else self._context
            yield from self._stage.held(
                self._node, self._context, self._state, self._read(as_noted, is_as_noted=has_changed)
            )
        if not self._only_held:
            yield from self._read(self._context, is_as_noted=False)

    def _read(self, context: Context, *, is_as_noted: bool) -> Inputs[T]:
        """Give the inputs after the latest one, without their placeholders."""
        inputs = self._stage.measured(self._node, context, self._latest)
        while not self.is_cut_off and (entry := next(inputs, None)) is not None:
            item, found, self._latest = entry
            self._states.append(self._latest)
            self._read_as_noted += is_as_noted
            if self._keeps_inputs:
                self.taken.append((item, found))
            if item[2] is Excluded:
                self._excluded.append((self._latest, item[3]))
            else:
                yield entry

    def _forget_up_to(self, oldest: State) -> None:
        while self._states and self._oldest is not oldest:
            self._oldest = self._states.popleft()
            self._read_as_noted = max(self._read_as_noted - 1, 0)
            if self._excluded and self._excluded[0][0] is self._oldest:
                self._excluded.popleft()
