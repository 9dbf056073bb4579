"""What the stages with several inputs share. Each input is a *branch*, with random draws of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, repeat, starmap

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._graph.stage import Effect, Stage
from shardpipes._model.blocks import Blocks, one_by_one, renumbered
from shardpipes._model.item import State, Stream
from shardpipes._model.keyed_random import digest
from shardpipes._model.stream_info import Kind, StreamInfo
from shardpipes._runtime.context import Context
from shardpipes._runtime.node import Node
from shardpipes._runtime.survey import Progress, Survey


def combine(
    stage: Stage, pipe: Pipe, others: tuple[Pipe, ...], *, shortest: bool, is_read: Sequence[bool] = ()
) -> Pipe:
    """Make a pipe from a stage with several inputs. With `shortest`, it ends as soon as any input does."""
    for other in others:
        if not isinstance(other, Pipe):
            problem = f"expected a pipe, not {type(other).__name__}; see from_iterable."
            raise GraphError(problem, stage=stage.name)
    infos = [info_of(source) for source in (pipe, *others)]
    keeps_kind = stage.behaviour.effect is not Effect.MERGES and len({info.kind for info in infos}) == 1
    info = StreamInfo(
        kind=infos[0].kind if keeps_kind else Kind.UNKNOWN,
        endless=(all if shortest else any)(info.endless for info in compress(infos, is_read or repeat(True))),
        split=any(info.split for info in infos),
        shuffled=any(info.shuffled for info in infos),
        decoded=any(info.decoded for info in infos),
        counted=all(info.counted for info in infos),
        resampled=any(info.resampled for info in infos),
        batched=all(info.batched for info in infos),
        decodes_each=all(info.decodes_each for info in infos),
        is_for_evaluation=all(info.is_for_evaluation for info in infos),
        remote=any(info.remote for info in infos),
        shard_format=next((info.shard_format for info in infos if info.shard_format), None),
        device_stages=frozenset().union(*(info.device_stages for info in infos)),
    )
    return type(pipe)(stage, (pipe, *others), info)


def branch_salts(node: Node, numbers: Sequence[int] = ()) -> list[int | None]:
    """Return a salt for each input. It keeps its order, but each after the first gets other random draws.

    That is why `p.zip(p)` gives two differently augmented views of each sample. Unless a change has
    given the inputs other `numbers`, they go by their places.
    """
    return [digest(node.salt, n) if n else None for n in numbers or range(len(node.inputs))]


def in_branch(context: Context, salt: int | None) -> Context:
    return context if salt is None else replace(context, branches=(*context.branches, salt))


def salted_blocks(node: Node, salt: int | None, context: Context, state: State) -> Blocks:
    """Run a node with `salt` mixed into the identities and seeds of its items, unless the salt is `None`."""
    blocks = node.blocks(in_branch(context, salt), state)
    return (
        blocks if salt is None else starmap(lambda items, states: (renumbered(items, salt), states), blocks)
    )


def blocks_of_inputs(
    node: Node, context: Context, states: Sequence[State], numbers: Sequence[int] = ()
) -> list[Blocks]:
    inputs = zip(node.inputs, branch_salts(node, numbers), states, strict=True)
    return [salted_blocks(source, salt, context, state) for source, salt, state in inputs]


def run_inputs(node: Node, context: Context, states: Sequence[State]) -> list[Stream]:
    return list(map(one_by_one, blocks_of_inputs(node, context, states)))


def input_lengths(node: Node, context: Context, salts: list[int | None]) -> list[int] | None:
    """Return the length of each input, or `None` if any of them is unknown."""
    lengths = []
    for source, salt in zip(node.inputs, salts, strict=True):
        if (length := source.length(in_branch(context, salt))) is None:
            return None
        lengths.append(length)
    return lengths


def survey_inputs(node: Node, by_rank: list[list[Progress]], survey: Survey) -> None:
    """Survey each input, given every rank's progress in each of them."""
    for source, ranks in zip(node.inputs, zip(*by_rank, strict=True), strict=True):
        source.survey(list(ranks), survey)
