"""Keeping track of the outputs of a program that gives several for one input, as `flatmap` does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate

from shardpipes._graph.item_stage import Returns
from shardpipes._model.blocks import Block
from shardpipes._model.digests import extend_digest, origin_identity
from shardpipes._model.item import Item, State
from shardpipes._model.keyed_random import MASK
from shardpipes._model.ledger import Given, Piece
from shardpipes._model.state import PartlyGiven
from shardpipes._model.state_notes import is_same_position, with_notes
from shardpipes._plan.program import Program, Step
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.replay_check import ReplayCheck
from shardpipes._runtime.survey import GIVEN, NOT_GIVEN, CannotSurvey, Survey
from shardpipes._tasks.outputs import Boundary

_UIDS_IN_A_PIECE = 1024
"""The outputs of one input have consecutive uids, so one piece of a ledger has the bits for so many."""


class FanOut:
    """It works out the `PartlyGiven` states among the outputs of one input, and checks them on resume."""

    def __init__(self, node: Node, program: Program, context: Context) -> None:
        self._input_is_selected = node.input.depends_on_functions
        step = _first_fan_out(program)
        self.check = ReplayCheck(step.label, step.salt, context)

    def block(
        self, outputs: list[Item], given: int, before: Boundary, after: Boundary, *, complete: bool
    ) -> Block:
        """Return the outputs of one input but for the first `given`, which a resume has found again."""
        total, check = len(outputs) if complete else None, self.check
        members = origin_identity(outputs[0][1]) if outputs and self._input_is_selected else None
        digests = list(accumulate([item[0] for item in outputs], extend_digest, initial=0))
        if given > len(outputs) and complete:
            raise check.failure()
        if 0 < given <= len(outputs):
            check.verify((digests[given], total, members, None))
            if check.saved is not None and not is_same_position(check.saved[-1], after.state):
                raise check.failure()

        def state_after(at: int) -> State:
            if (count := given + at + 1) == total:
                return with_notes(PartlyGiven(after.state, 0), after.notes)
            # A resume runs an unfinished input again, and so counts its failures again.
            found = digests[count], total, members, after.state
            return with_notes(check.record(PartlyGiven(before.state, count), found), before.notes)

        return outputs[given:], state_after


def new_outputs(program: Program, context: Context) -> Callable[[Item], bool]:
    """Return the test that leaves out the outputs which were given before the run was changed."""
    if not program.fans_out or not (pieces := context.pieces()):
        return bool
    scope = context.scope(_first_fan_out(program).salt)

    def is_new(output: Item) -> bool:
        key, bit = _place_in_piece(output, scope)
        return not int.from_bytes(pieces.get(key, b""), "little") >> bit & 1

    return is_new


def label_of_input(
    program: Program, context: Context, outputs: list[Item], labels: list[int], survey: Survey
) -> int:
    """Return the label of a program's input, from those of its outputs."""
    if all(label == GIVEN for label in labels):
        return GIVEN
    if not program.fans_out or not any(labels):
        return labels[0] if len(labels) == 1 else NOT_GIVEN
    step, given = _first_fan_out(program), survey.parts(labels)
    if given.names_samples:
        raise CannotSurvey("it turns one item into the names of several shards.", stage=step.label)
    scope, bits = context.scope(step.salt), defaultdict[int, int](int)
    for output, label in zip(outputs, labels, strict=True):
        if label == GIVEN:
            key, bit = _place_in_piece(output, scope)
            bits[key] |= 1 << bit
    pieces = [Piece(0, key, own.to_bytes(-(-own.bit_length() // 8), "little")) for key, own in bits.items()]
    return survey.label_for(given | Given(pieces=tuple(pieces)))


def _place_in_piece(output: Item, scope: int) -> tuple[int, int]:
    block, bit = divmod(output[0], _UIDS_IN_A_PIECE)
    return block + scope & MASK, bit


def _first_fan_out(program: Program) -> Step:
    return next(step for step in program.steps if step.stage.returns is Returns.ITEMS)
