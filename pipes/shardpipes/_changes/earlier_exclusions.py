"""Reading a stage's input again as it was, although the excluded keys have changed since.

A placeholder keeps the place of one sample. But nobody knows how many items an unread sample would have made
in a `flatmap`, or whether a filter would have kept it. So a shuffle, `scan` or `compose` after it reads
the inputs that it had taken under the keys that it had then, and only the later ones under today's keys.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from shardpipes._changes.excluded_now import STAND_IN_KEYS, ExcludedNow
from shardpipes._model.exclusions import MOST_KEYS_SAVED
from shardpipes._model.item import Excluded, Item, Origin, State, Stream
from shardpipes._model.state import Count, load_state
from shardpipes._model.state_notes import take_notes
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck


class ExclusionsNote(NamedTuple):
    earlier: tuple[tuple[Count, tuple[str, ...]], ...] = ()
    """For each earlier list of keys, the number of the input at which it ended, and the keys that it met."""
    digest: int = 0
    """It stands for the latest list of keys."""
    later_keys: tuple[str, ...] | None = ()
    """The keys that the latest list has met, or else the whole list. It is `None` if both are too long."""


class EarlierExclusions:
    """The input of one stage in one pass. The inputs are numbered, placeholders included."""

    def __init__(self, node: Node, context: Context) -> None:
        self._context = context
        self._notes = ReplayCheck(node.label, node.salt, context, "excluded")
        self.now = ExcludedNow(node, context)
        digest = self.now.digest
        saved = load_state(self._notes.saved, ExclusionsNote(), node.label)
        self._has_changed = saved.later_keys is not None and (
            saved.digest != digest or digest == STAND_IN_KEYS
        )
        self._saved, self._earlier, self._digest = saved, list(saved.earlier), digest
        self._later: deque[tuple[int, str]] = deque(maxlen=MOST_KEYS_SAVED)
        self._later_keys: tuple[str, ...] | None = ()

    def inputs(
        self,
        run: Callable[[Context, State], Stream],
        state: State,
        first: int,
        had_taken: Callable[[int], bool],
    ) -> Stream:
        """Give the inputs from number `first` on. `had_taken` says if one was taken before the state."""
        number = first
        stretches = [(end.__gt__, keys) for end, keys in self._saved.earlier]
        stretches += [(had_taken, self._saved.later_keys or ())] * self._has_changed
        for place, (lasts, keys) in enumerate(stretches):
            stream = run(replace(self._context, excluded=frozenset(keys)), state)
            while lasts(number) and (pair := next(stream, None)) is not None:
                number, state = number + 1, pair[1]
                if place == len(self._saved.earlier):
                    self._earlier[place:] = [(number, keys)]
                yield pair
            del stream
        for number, pair in enumerate(run(self._context, state), number):  # noqa: B020
            if pair[0][2] is Excluded:
                self._later.append((number, pair[0][3]))
                self._later_keys = None
            yield pair

    def finishing_an_input(self, run: Callable[[Context, State], Stream], state: State) -> Stream:
        """Run a stage that has a `PartlyGiven` state, and takes batches apart. It holds only one of them."""
        if _is_partly_given(state) and (self._earlier or self._has_changed):
            self._earlier = self._earlier or [(1, self._saved.later_keys or ())]
            no_workers = replace(self._context.run, pool=None)  # they would read ahead under the earlier keys
            as_then = replace(self._context, excluded=frozenset(self._earlier[0][1]), run=no_workers)
            for item, state in run(as_then, state):  # noqa: B020
                if (kept := self.without_excluded(item)) is not None:
                    yield kept, self.record(state, 0) if _is_partly_given(state) else state
                if not _is_partly_given(state):
                    break
        self._earlier = []
        for item, after in run(self._context, state):
            yield item, self.record(after, 0) if _is_partly_given(after) else after

    def key_for(self, origin: Origin) -> str | None:
        """Return the key that now excludes a sample which was taken before the keys changed, if one does."""
        return self.now.key_for(origin) if self._earlier else None

    def without_excluded(self, item: Item, kind: Kind = Kind.UNKNOWN) -> Item | None:
        return self.now.removed_from(item, kind) if self._earlier else item

    def record(self, state: State, oldest: int) -> State:
        """Add the note to a state from which a resume reads the inputs from number `oldest` on."""
        while self._later and self._later[0][0] < oldest:
            self._later.popleft()
            self._later_keys = None
        is_known = len(self._later) < MOST_KEYS_SAVED and (self.now.sees_placeholders or not self._digest)
        if is_known and self._later_keys is None:
            self._later_keys = tuple(key for _, key in self._later)
        self._earlier = [stretch for stretch in self._earlier if stretch[0] > oldest]
        note = tuple(self._earlier), self._digest, self._later_keys if is_known else self.now.keys
        return self._notes.record(state, note)


def _is_partly_given(state: State) -> bool:
    return state is not None and bool(take_notes(state)[1][1])
