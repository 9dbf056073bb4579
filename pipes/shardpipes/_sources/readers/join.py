"""The stage that adds fields from a parallel set of shards."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from shardpipes._errors import GraphError, SampleError, plural, shown
from shardpipes._formats.counts import counted_in_the_cache
from shardpipes._formats.registry import format_of
from shardpipes._formats.rows.row_format import RowFormat
from shardpipes._formats.shard_format import ShardFormat
from shardpipes._graph.item_stage import RowCheck
from shardpipes._graph.pipe import Pipe, add_stage, info_of, inputs_of, pipes_in, shards_of, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.rewrite import rewritten
from shardpipes._graph.stage import Behaviour, Drops, Effect, ExcludeStage, SplitStage, Stage
from shardpipes._io import listing
from shardpipes._io.urls import Shard, common_folder
from shardpipes._model.blocks import Blocks, in_blocks
from shardpipes._model.item import Composite, Origin, State, Stream, load, view
from shardpipes._model.shard_table import plain_names
from shardpipes._model.stream_info import Kind
from shardpipes._runtime.compaction import compacted
from shardpipes._runtime.context import Context, log
from shardpipes._runtime.empty_stream_guard import EmptyStreamGuard
from shardpipes._runtime.node import Node, OneForOne
from shardpipes._sources.list_shards import list_shards
from shardpipes._sources.readers.read_shards import ReadShards
from shardpipes._sources.readers.row_partners import RowPartners
from shardpipes._sources.readers.tar_partners import TarPartners
from shardpipes._sources.shard_lists import shards_signature

_SUSPICIOUSLY_MANY_MISSES = 100


@builtin
def join(
    pipe: Pipe,
    urls: listing.Urls | Pipe,
    *,
    prefix: str = "",
    missing: Literal["raise", "skip", "keep"] = "raise",
) -> Pipe:
    """Add to each sample the fields under its key in another set of shards, such as captions or embeddings.

    Shards are paired by their names, or by the part in which the names of each set differ, such as a number.
    Within a tar the keys may be in any order. Rows are paired by their numbers, as in Dolma's attribute
    files, and a field that both rows have must be equal in them. With a prefix, that concerns `id` alone.

    Args:
        urls: As for `list_shards`, or its result.
        prefix: Goes before the added fields' names, as in `"new."`, where both sets have the same.
        missing: What to do with a sample whose key the other shard lacks.
    """
    source = pipe
    while _may_follow_a_join(stage_of(source)) and info_of(source).kind is Kind.SAMPLES:
        source = inputs_of(source)[0]
    joined = _add_join(source, urls, prefix, missing, has_moved=source is not pipe)
    return rewritten(pipe, lambda part: joined if part is source else None)


def _may_follow_a_join(stage: Stage) -> bool:
    """A join moves ahead of these stages, to the reader, where few shards are open at a time."""
    return stage.is_a_shuffle or stage.only_filters or isinstance(stage, SplitStage | ExcludeStage)


def _add_join(pipe: Pipe, urls: listing.Urls | Pipe, prefix: str, missing: str, *, has_moved: bool) -> Pipe:
    name, parts = _Join.name, list(pipes_in(pipe))
    earlier = list(takewhile(lambda stage: not isinstance(stage, ReadShards), map(stage_of, parts[::-1])))
    has_rows = bool(shards_of(pipe)) and all(
        _has_rows(info_of(pipe).shard_format, s) for s in shards_of(pipe)
    )
    later = {stage.name for stage in earlier if not isinstance(stage, RowCheck)} - {name}
    if len(earlier) == len(parts) or later != (set() if has_rows else {"group_by_key"}):
        raise GraphError(
            "put it after group_by_key or a reader of rows, with only shuffles and filters in between.",
            stage=name,
        )
    if missing not in ("raise", "skip", "keep"):
        raise GraphError(f'missing must be "raise", "skip" or "keep", not {missing!r}.', stage=name)
    if has_rows and missing != "raise":
        raise GraphError("rows are paired by their numbers, so none may be missing.", stage=name)
    other = list_shards(urls)
    own, extra = list(dict.fromkeys(shard.url for shard in shards_of(pipe))), stage_of(other).shards
    reader = next(stage for stage in map(stage_of, parts) if isinstance(stage, ReadShards))
    shard_format = replace(info_of(pipe).shard_format or reader.shard_format, skips_bad_samples=False)
    sources = sum(len(stage_of(part).datasets) for part in parts if info_of(part).mixed)
    if has_rows:
        partners = _of_rows(_paired(own, extra), shards_of(pipe), in_sections=bool(reader.sections))
        stage = _Join(partners, prefix, missing, reader, None, sources, has_moved)
    else:
        stage = _Join(_paired(own, extra), prefix.lower(), missing, reader, shard_format, sources, has_moved)
    return add_stage(pipe, stage, remote=info_of(pipe).remote or info_of(other).remote)


def _has_rows(shard_format: ShardFormat | None, shard: Shard) -> bool:
    return shard_format is not None and isinstance(shard_format.for_shard(shard.url), RowFormat)


def _of_rows(partners: dict[str, Shard], own: Sequence[Shard], *, in_sections: bool) -> dict[str, Shard]:
    """Check the partners of files of rows. Those that will be entered in the middle get an index."""
    if in_sections:
        uncounted = {url: partner for url, partner in partners.items() if partner.samples is None}
        partners = partners | dict(
            zip(uncounted, counted_in_the_cache(list(uncounted.values())), strict=True)
        )
    for shard in own:
        partner = partners[shard.url]
        if not _has_rows(format_of(partner.url), partner):
            problem = f"its partner {shown(partner.url)!r} is not named as a file of rows is."
        elif None not in (shard.samples, partner.samples) and shard.samples != partner.samples:
            problem = (
                f"it has {shard.samples:,} rows, and its partner {shown(partner.url)!r} {partner.samples:,}."
            )
        else:
            continue
        raise GraphError(problem, stage=_Join.name, url=shard.url)
    return partners


def _paired(own: list[str], extra: Sequence[Shard]) -> dict[str, Shard]:
    """Map the URL of each of the pipe's own shards to its partner in the other set."""
    paths, other_paths = plain_names([Shard(url) for url in own]), plain_names(extra)
    for identify in _file_names, _paths_within, _differing_parts:
        wanted, partners = identify(paths), dict(zip(identify(other_paths), extra, strict=True))
        if len(set(wanted)) == len(own) and len(partners) == len(extra) and partners.keys() >= set(wanted):
            return {url: partners[name] for url, name in zip(own, wanted, strict=True)}
    lacking = next((at for at, name in enumerate(wanted) if name not in partners), 0)
    raise GraphError(
        f"none of the {plural(len(extra), 'other shard')}, such as {shown(extra[0].url)!r}, is named as its "
        "partner alone. Partners have the same name, or the same number or word where the names of each set "
        "differ, as img-07.tar and caption-7.tar do. Rename them, or link to them by such names.",
        stage=_Join.name,
        url=own[lacking],
    )


def _file_names(paths: list[str]) -> list[str]:
    return [path.rpartition("/")[2] for path in paths]


def _paths_within(paths: list[str]) -> list[str]:
    folder = common_folder(paths)
    return [path.removeprefix(folder) for path in paths]


def _differing_parts(paths: list[str]) -> list[str]:
    """Return the words and numbers of each name, less those with which all of the names start and end."""
    words = [[one.lstrip("0") or "0" for one in re.findall(r"\d+|[^\W\d_]+", path)] for path in paths]
    start = len(os.path.commonprefix(words))  # noqa: RUF071 (these are lists)
    end = len(os.path.commonprefix([one[start:][::-1] for one in words]))  # noqa: RUF071
    return [" ".join(one[start : len(one) - end]) for one in words]


class _WithoutPartner(Composite):
    """The form of a sample that lacks a partner, which is an error unless a later stage drops the sample.

    Its data is the sample's own item, and an item that has the error's message.
    """

    may_be_spooled = True

    @staticmethod
    def load(origin: Origin, data: Any) -> Any:
        raise SampleError(load(data[1]), stage=_Join.name, url=origin[0], key=origin[1])

    @classmethod
    def view(cls, origin: Origin, data: Any) -> Any:
        return view(data[0])


@dataclass
class _Join(OneForOne):
    partners: dict[str, Shard]
    prefix: str
    missing: str
    reader: ReadShards
    shard_format: ShardFormat | None
    """That of the partners if they are tars."""
    mixed_sources: int
    """How many sources a mixture ahead of it has. Each of them keeps shards open."""
    has_moved: bool
    """Whether it has moved ahead of other stages. The samples that those drop need no partner."""
    name = "join"
    gives_blocks = True

    def __post_init__(self) -> None:
        self.behaviour = Behaviour(Effect.WRAPS, Drops.BAD_ITEMS if self.missing == "skip" else Drops.NOTHING)

    def blocks(self, node: Node, context: Context, state: State) -> Blocks:
        blocks = in_blocks(self._joined(node, context, state))
        return compacted(node, blocks) if self.missing == "skip" else blocks

    def _joined(self, node: Node, context: Context, state: State) -> Stream:
        advice = "The other shards have none of these keys. Check that the two sets are a pair."
        guard = EmptyStreamGuard(context.run, node.label, endless=node.info.endless, advice=lambda: advice)
        found_any = False
        most_open, options = self.reader.width + 2 * self.mixed_sources, self.reader.options
        partners: RowPartners | TarPartners = (
            RowPartners(node, context, options, self.prefix, most_open)
            if self.shard_format is None
            else TarPartners(node, context, self.shard_format, options, self.prefix, most_open)
        )
        misses: dict[str, int] = {}
        with closing(partners):
            for item, after in node.input.run(context, state):
                url, key = item[1][:2]
                if url not in self.partners:
                    problem = "a stage has changed the shards' names, so they cannot be paired."
                    raise GraphError(problem, stage=node.label)
                joined = partners.joined(item, self.partners[url])
                misses[url] = 0 if joined else misses.get(url, 0) + 1
                if misses[url] == _SUSPICIOUSLY_MANY_MISSES:
                    log.warning(
                        "join: %r has none of %d keys in a row of %r. Are they a pair?",
                        shown(self.partners[url].url),
                        _SUSPICIOUSLY_MANY_MISSES,
                        shown(url),
                    )
                if joined:
                    found_any, guard.misses = True, 0
                    yield joined, after
                elif self.missing == "keep":
                    yield item, after
                elif self.missing == "skip":
                    context.run.report_skip(node.label, f"{shown(url)!r}: join finds no key {key!r}")
                    guard.count_miss()
                else:
                    problem = (
                        f"{shown(self.partners[url].url)!r} lacks this key. "
                        'If they are a pair, allow that with missing="skip" or "keep".'
                    )
                    if not self.has_moved:
                        raise SampleError(problem, stage=node.label, url=url, key=key)
                    yield (item[0], item[1], _WithoutPartner, (item, (0, None, None, problem))), after
        if context.is_whole_pass(state) and not found_any:
            guard.report_empty_pass()

    def signature(self) -> dict[str, Any] | None:
        return self._signature if self.missing == "skip" else None

    @cached_property
    def _signature(self) -> dict[str, Any]:
        """The partner shards decide which samples are skipped, so a state depends on them."""
        partners = shards_signature(list(self.partners.values()))
        return {"missing": self.missing} | {f"partner {name}": value for name, value in partners.items()}
