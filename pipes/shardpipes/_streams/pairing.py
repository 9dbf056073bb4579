"""Checking that `zip` pairs the samples that belong together, where its inputs are parallel sets of files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardpipes._errors import SampleError, shown
from shardpipes._formats.registry import format_of
from shardpipes._formats.rows.text import LinesFormat
from shardpipes._graph.files import files_read_by
from shardpipes._graph.pipe import Pipe, info_of, pipes_in, salt_of, stage_of
from shardpipes._model.item import Origin
from shardpipes._model.keys import Files, first_key
from shardpipes._model.origins import samples_in
from shardpipes._runtime.context import Run


def are_parallel(pipes: Sequence[Pipe]) -> bool:
    """Whether these pipes read different files of the same samples, in what is meant to be the same order."""
    if any(info_of(pipe).shard_format is None or info_of(pipe).resampled for pipe in pipes):
        return False
    first, *others = sets = [files_read_by(pipe) for pipe in pipes]
    are_alike = all(
        one.is_complete and (len(one.tars), len(one.rows)) == (len(first.tars), len(first.rows))
        for one in sets
    )
    is_one_set = all(
        (one.tars.keys(), one.rows.keys()) == (first.tars.keys(), first.rows.keys()) for one in others
    )
    if not are_alike or is_one_set or any(_shuffles(pipe) != _shuffles(pipes[0]) for pipe in pipes):
        return False
    if first.tars:
        keys = {first_key(next(iter(one.tars.values()))) for one in sets}
        return len(keys) == 1 and None not in keys
    are_lines = all(type(format_of(url)) is LinesFormat for one in sets for url in one.rows)
    have_one_length = None not in _counts(first) and all(_counts(one) == _counts(first) for one in others)
    return are_lines or have_one_length or not info_of(pipes[0]).shuffled


def _shuffles(pipe: Pipe) -> list[Any]:
    return [(salt_of(part), stage_of(part).signature()) for part in pipes_in(pipe) if stage_of(part).reorders]


def _counts(files: Files) -> list[int | None]:
    return [shard.samples for shard in files.rows.values()]


def check_pair(origins: Sequence[Origin], run: Run, stage: str) -> None:
    """Raise unless the items are made of the same keys of tars, or the same lines or rows of other files."""
    for first, *others in zip(*map(samples_in, origins), strict=False):
        for other in others:
            if (
                first[0] is None
                or other[0] is None
                or (own := _identity(first, run)) == (theirs := _identity(other, run))
            ):
                continue
            if first[1].rpartition("/")[2] == other[1].rpartition("/")[2] and isinstance(own, int):
                cause = (
                    f"they are the lines {own + 1:,} and {int(theirs) + 1:,}, because blank lines are no "
                    "samples. Take the lines that are blank in one file out of all the files."
                )
            else:
                cause = (
                    "a filter, a skip or the split among ranks has treated the inputs differently. Put such "
                    "stages after zip, or pair tars with join. If the inputs are unrelated, shuffle one of "
                    "them with a seed of its own."
                )
            raise SampleError(
                f"it would be paired with {other[1]!r} of {shown(other[0])!r}, although the two sets of "
                f"files are parallel: {cause}",
                stage=stage,
                url=first[0],
                key=first[1],
            )


def _identity(origin: Origin, run: Run) -> str | int:
    url, key = origin[:2]
    if run.blank_lines is None or (blank := run.blank_lines.get(url)) is None:
        return key  # type: ignore[no-any-return]
    row = int(key.rpartition("/")[2])
    return row + blank.ahead_of(row)
