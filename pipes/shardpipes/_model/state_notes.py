"""Notes that a stage attaches to a state, beside the position itself.

A position is a number, or a named tuple as `state.py` describes. A stage that has more to record, such as how
many items it has skipped, wraps the position in a dict: `{"state": position, "skips 3fa2c1": (450, 3,
True)}`. Every note is optional. A state may come from a release that wrote none, or from a graph in which the
stage had no reason to write one, for example before `on_error="skip"` was turned on.

`Node.run` takes the notes off again and puts them in the context, so a stage is always given a plain position
and need not know which notes its neighbours write.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from shardpipes._model.item import State

POSITION = "state"
"""The key under which a dict of notes holds the state that it wraps."""

IDENTITY = "identity"
"""The kind of note that tells which items a user's code has produced, which the position alone does not."""

CONTENTS = "contents"
"""The note with a digest of the keys in the open shards, which is `None` where they are not known ahead."""

STARTS = "starts"
"""The note beside `CONTENTS` that has, for each open shard, a digest of its first bytes or `None`."""

COUNTS = "counts"
"""The note with the numbers of samples in the latest shards, where no index has them."""

TAKEN = "taken"
"""The kind of note with the state of the input of a user's stage, for counting what remains."""

SOURCES = "sources"
"""The kind of note with the name, items, tokens and repeats of each input of a weighted `mux`."""


def note_name(kind: str, salt: int) -> str:
    """The salt tells a stage from the others of its kind that lie on the same path through the graph."""
    return f"{kind} {salt & 0xFFFFFF:06x}"


def with_notes(state: State, notes: dict[str, Any]) -> State:
    return {POSITION: state, **notes} if notes else state


def take_notes(state: State) -> tuple[dict[str, Any], State]:
    """Separate a state into its outermost notes and the plain position that they wrap."""
    notes: dict[str, Any] = {}
    while type(state) is dict:
        notes |= state
        state = notes.pop(POSITION)
    return notes, state


def parts_of(state: State) -> Iterator[State]:
    """Give a state and all the states and notes within it, from the output towards the sources."""
    waiting = deque([state])
    while waiting:
        yield (part := waiting.popleft())
        if isinstance(part, dict | list | tuple):
            waiting += [
                inner for inner in (part.values() if type(part) is dict else part) if type(inner) is not int
            ]


def notes_in(state: State, kind: str) -> Iterator[tuple[str, Any]]:
    """Give the name and the value of each note of this kind in a state, or in a collection of states."""
    for part in parts_of(state):
        if type(part) is dict:
            yield from ((name, note) for name, note in part.items() if str(name).startswith(f"{kind} "))


def without_notes(state: State, kinds: tuple[str, ...]) -> State:
    """Return a state that has come through JSON, less its notes of these kinds."""
    if type(state) is dict:
        kept = {name: part for name, part in state.items() if name.partition(" ")[0] not in kinds}
        return {name: without_notes(part, kinds) for name, part in kept.items()}
    return [without_notes(part, kinds) for part in state] if isinstance(state, list | tuple) else state


def comparable(state: State) -> Any:
    """A form of the state that is equal for equal positions, before and after a trip through JSON.

    It keeps the identity notes alone. The others come and go with changes that a resume allows.
    """
    if type(state) is dict:
        position = comparable(state[POSITION])
        identities = [comparable(note) for name, note in state.items() if name.startswith(IDENTITY)]
        return [position, identities] if identities else position
    return [comparable(part) for part in state] if isinstance(state, list | tuple) else state


def is_same_position(one: State, other: State) -> bool:
    """Whether two states stand at one place in the same data, as far as both of them know the data."""
    if comparable(one) != comparable(other):
        return False
    return all(
        first == second
        for notes, others in zip(_contents_notes(one), _contents_notes(other), strict=True)
        for first, second in zip(notes, others, strict=False)
        if first is not None and second is not None
    )


def _contents_notes(state: State) -> Iterator[list[int | None]]:
    if type(state) is dict and CONTENTS in state:
        yield [state[CONTENTS], *state.get(STARTS, ())]
    elif isinstance(state, dict | list | tuple):
        for part in [state[POSITION]] if type(state) is dict else state:
            yield from _contents_notes(part)
