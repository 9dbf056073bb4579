"""Checking that a stage which reads part of its input again on resume is given the same items again.

A state holds no items. A shuffle, for example, rebuilds its buffer by reading its input from an earlier
position. If a user's filter has changed in the meantime, the buffer fills with other items, and samples would
be lost or repeated. Functions cannot be compared, so the stage records a digest of their effect in its state,
and compares it with what it finds on resume.
"""

from __future__ import annotations

from typing import Any

from shardpipes._errors import StateError
from shardpipes._model.blocks import Blocks, Items, joined, last_state
from shardpipes._model.digests import items_digest
from shardpipes._model.item import State
from shardpipes._model.keyed_random import digest
from shardpipes._model.state_notes import POSITION, comparable, note_name
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node

_SUSPICIOUSLY_MANY = 200_000


class ReplayCheck:
    """The check of one stage in one pass. `saved` is what the loaded state recorded, or `None`."""

    def __init__(self, label: str, salt: int, context: Context, kind: str = "check") -> None:
        self.label = label
        self._name = note_name(kind, salt)
        self.saved: Any = context.notes.get(self._name)

    @classmethod
    def of(cls, node: Node, context: Context) -> ReplayCheck:
        return cls(node.label, node.salt, context)

    def record(self, state: State, found: Any) -> State:
        """The state with a note of what the stage has found."""
        return {POSITION: state, self._name: found}

    def verify(self, found: Any) -> None:
        """Compare with the note. Where that is a tuple, a part that is `None` on either side is left out."""
        if self.saved is None:
            return
        pairs = zip(self.saved, found, strict=True) if isinstance(found, tuple) else [(self.saved, found)]
        if any(then != now for then, now in pairs if then is not None and now is not None):
            raise self.failure()

    def failure(self) -> StateError:
        return replay_failure(self.label)


def replay_failure(stage: str) -> StateError:
    return StateError(
        "the items that it reads again on resume are not those that it had when the state was saved, so "
        "going on would lose or repeat samples. The data has changed, or a function or an exclude in or "
        "ahead of this stage now keeps, skips or measures items differently. Resume with the original data "
        "and functions. A filter may change freely only after the last stage that holds items, such as a "
        "shuffle. Or call loader.set_epoch with the next epoch, which gives up the rest of this one.",
        stage=stage,
    )


def read_whole_input(source: Node, blocks: Blocks, context: Context, check: ReplayCheck) -> tuple[Items, Any]:
    """Read all of a node's items. Return them with a summary for the caller to note in its states."""
    parts, count, block = [], 0, None
    for block in blocks:
        parts.append(block[0])
        earlier, count = count, count + len(block[0])
        if source.upstream.is_endless and earlier < _SUSPICIOUSLY_MANY <= count:
            context.run.report_warning(
                check.label,
                f"it waits for the end of its input, which has given {_SUSPICIOUSLY_MANY:,} items and stems "
                "from an endless stream. If nothing ends that stream, put .header(n) ahead of this stage.",
            )
    items = joined(parts)
    identities = items_digest(items) if source.depends_on_functions else None
    contents = count, digest(comparable(block and last_state(block))), identities
    check.verify(contents)
    return items, contents
