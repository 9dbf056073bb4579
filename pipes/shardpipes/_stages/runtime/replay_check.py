"""Checking that a stage which reads part of its input again on resume is given the same items again.

A state holds no items. A shuffle, for example, rebuilds its buffer by reading its input from an earlier
position. If a user's filter has changed in the meantime, the buffer fills with other items, and samples would
be lost or repeated. Functions cannot be compared, so the stage records a digest of their effect in its state,
and compares it with what it finds on resume.
"""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from shardpipes._errors import StateError
from shardpipes._model.item import Item, Origin, State
from shardpipes._model.keyed_random import MASK, digest
from shardpipes._model.state_notes import POSITION, comparable, note_name
from shardpipes._stages.runtime.context import Context

if TYPE_CHECKING:
    from shardpipes._plan.plan import Node

_MULTIPLIER = 0x5851F42D4C957F2D
_PARTS_LOOKED_AT = 8
_SUSPICIOUSLY_MANY = 200_000


class ReplayCheck:
    """One stage's check in one pass. `saved` is what the loaded state recorded, or `None`."""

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
        "going on would lose or repeat samples. The data has changed, or a function in or ahead of this "
        "stage now keeps, skips or measures items differently. Resume with the original data and functions. "
        "A filter may change freely only after the last stage that holds items, such as a shuffle. Or call "
        "loader.set_epoch with the next epoch, which gives up the rest of this one.",
        stage=stage,
    )


def extended(so_far: int, identity: int) -> int:
    """The digest of a sequence, from that of its start and one more element."""
    return (so_far + identity + 1) * _MULTIPLIER & MASK


def sequence_digest(identities: Iterable[int]) -> int:
    so_far = 0
    for identity in identities:
        so_far = extended(so_far, identity)
    return so_far


def item_identity(item: Item) -> int:
    """A number that stands for an item wherever the data is stored: its place in the epoch, and its key."""
    origin = item[1]
    if type(origin) is tuple and type(key := origin[1]) is str:  # the usual case, without two further calls
        return item[0] + zlib.crc32(key.encode("utf-8", "surrogatepass"))
    return item[0] + origin_identity(origin)


def origin_identity(origin: Origin) -> int:
    """A batch's uid is that of its first member, so only its origin shows which the others are."""
    if type(origin) is not tuple:
        return sequence_digest(map(origin_identity, origin))
    key = origin[1]
    return _checksum(key) if type(key) is str else key or 0


def value_identity(value: Any, depth: int = 2) -> int:
    """A number that tells a user's items apart, as far as their keys, whole numbers and text do.

    Floats and arrays count for nothing, since random augmentations change them. Of a path or URL only the
    file name counts, since the data may move.
    """
    if isinstance(value, str):
        return _checksum(value.partition("?")[0].rpartition("/")[2])
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, torch.Tensor):
        is_whole_number = value.ndim == 0 and value.is_cpu and value.dtype is torch.int64
        return int(value) if is_whole_number else 0
    if hasattr(value, "__fspath__"):
        return value_identity(str(value))
    if depth and isinstance(value, Mapping):
        parts = [value["__key__"]] if "__key__" in value else islice(value.values(), _PARTS_LOOKED_AT)
        return sum(value_identity(part, depth - 1) for part in parts)
    if depth and isinstance(value, list | tuple):
        return sequence_digest(value_identity(part, depth - 1) for part in value[:_PARTS_LOOKED_AT])
    return 0


def read_whole_input(source: Node, context: Context, check: ReplayCheck) -> tuple[list[Item], Any]:
    """For a stage that reads all of its input before it gives anything: the items, and what to record."""
    items, last_state = [], None
    may_be_endless = any(node.info.endless for node in source.walk())
    for item, last_state in source.run(context):  # noqa: B007
        items.append(item)
        if may_be_endless and len(items) == _SUSPICIOUSLY_MANY:
            context.run.report_warning(
                check.label,
                f"it waits for the end of its input, which has given {len(items):,} items and stems from an "
                "endless stream. If nothing ends that stream, put .header(n) ahead of this stage.",
            )
    identities = sequence_digest(map(item_identity, items)) if source.depends_on_functions else None
    contents = len(items), digest(comparable(last_state)), identities
    check.verify(contents)
    return items, contents


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))
