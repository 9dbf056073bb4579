"""Reading a stage's input again as it was, although the excluded keys have changed since.

A placeholder keeps the place of one sample. But nobody knows how many items an unread sample would have made
in a `flatmap`, or whether a filter would have kept it. So a shuffle or a `compose` after such a stage reads
the inputs that it had taken under the keys that it had then, and only the later ones under today's keys.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from shardpipes._graph.stage import ExcludeStage
from shardpipes._model.item import Excluded, State, Stream
from shardpipes._model.state import Count, load_state
from shardpipes._plan.exclusions import DropStage
from shardpipes._stages.runtime.context import Context
from shardpipes._stages.runtime.node import Node
from shardpipes._stages.runtime.replay_check import ReplayCheck

_MOST_KEYS_NOTED = 1000
_STAND_IN_KEYS = -1
"""The digest of keys that a later stage has put in the place of today's."""


class ExclusionsNote(NamedTuple):
    earlier: tuple[tuple[Count, tuple[str, ...]], ...] = ()
    """For each earlier list of keys, the number of the input at which it ended, and the keys that it met."""
    digest: int = 0
    """It stands for the latest list of keys."""
    later_keys: tuple[str, ...] | None = ()
    """The keys that the latest list has met, or `None` if they are too many or not known."""


class EarlierExclusions:
    """The input of one stage in one pass. The inputs are numbered, placeholders included."""

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        self._notes = ReplayCheck(node.label, node.salt, context, "excluded")
        excludes = [part.stage for part in node.walk() if isinstance(part.stage, ExcludeStage)]
        if context.excluded is None:
            self._key_sets, digest = [one.keys for one in excludes], sum(one.digest for one in excludes)
        else:
            self._key_sets, digest = [context.excluded], _STAND_IN_KEYS if context.excluded else 0
        self.sees_placeholders = not any(
            isinstance(part.stage, DropStage) or (part.gets_placeholders and part.stage.drops_placeholders)
            for part in node.input.walk()
        )
        saved = load_state(self._notes.saved, ExclusionsNote(), node.label)
        self._has_changed = saved.later_keys is not None and (
            saved.digest != digest or digest == _STAND_IN_KEYS
        )
        self._saved, self._earlier, self._digest = saved, list(saved.earlier), digest
        self._later: deque[tuple[int, str]] = deque(maxlen=_MOST_KEYS_NOTED)
        self._later_keys: tuple[str, ...] | None = ()

    @property
    def has_just_changed(self) -> bool:
        return self._has_changed and self._context.excluded is None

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
                self._later.append((number, pair[0][1][1]))
                self._later_keys = None
            yield pair

    def still_excludes(self, key: object) -> bool:
        """Whether an item with this key, which was taken before the keys changed, must not be given."""
        return bool(self._earlier) and any(key in keys for keys in self._key_sets)

    def record(self, state: State, oldest: int) -> State:
        """Add the note to a state from which a resume reads the inputs from number `oldest` on."""
        while self._later and self._later[0][0] < oldest:
            self._later.popleft()
            self._later_keys = None
        is_known = len(self._later) < _MOST_KEYS_NOTED and (self.sees_placeholders or not self._digest)
        if is_known and self._later_keys is None:
            self._later_keys = tuple(key for _, key in self._later)
        self._earlier = [stretch for stretch in self._earlier if stretch[0] > oldest]
        note = tuple(self._earlier), self._digest, self._later_keys if is_known else None
        return self._notes.record(state, note)

    def warn_of_held_items(self, which: str) -> None:
        self._context.run.report_warning(
            self._node.label,
            f"the excluded keys have changed. Samples that it holds already may still come, {which}.",
        )
