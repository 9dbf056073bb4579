"""`shardpipes check`: read and decode every sample, and report the problems."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import typer

import shardpipes as sp
from shardpipes._cli.arguments import AsJson, Shards, Split, Workers
from shardpipes._cli.odd_shards import Layout, differences
from shardpipes._cli.shard_contents import decode_field, rows_in
from shardpipes._cli.terminal import finish, tracked
from shardpipes._codecs import audio, images, table, video
from shardpipes._errors import PipeError, SampleError, ShardError, plural, shown, summary
from shardpipes._exec.cores import usable_cores
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.each_shard import each_shard
from shardpipes._formats.folder_rule import stray_damage
from shardpipes._formats.index import read_offsets
from shardpipes._formats.registry import format_of
from shardpipes._formats.rows.row_format import RowFormat, open_alone
from shardpipes._io.stores import stale_index
from shardpipes._io.urls import Shard
from shardpipes._sources.shard_lists import find_shards

_Sample = tuple[str, dict[str, Any]]
_PICKLES = ("pkl", "pickle", "pyd")
_DEEP_ONLY_WITH_PYAV = {"avif", "j2k", "jp2"}
"""Image formats that are checked as RGB, because the form "native" may need PyAV for them.

Other images are checked as "native", which reads every page.
"""


def check(
    urls: Shards,
    decode: Annotated[bool, typer.Option(help="Decode every field whose extension is known.")] = True,
    encoding: Annotated[
        str, typer.Option(help="The encoding of text that has no byte-order mark.")
    ] = "utf-8",
    workers: Workers = None,
    split: Split = None,
    as_json: AsJson = False,
) -> None:
    """List every damaged shard and sample, every stale index entry, and shards unlike the rest."""
    shards = find_shards("check", urls, None, None, split=split)
    codecs = (
        table.codecs("native", encoding=encoding, allow_pickle=False, exif_rotate=False) if decode else {}
    )
    codecs = {extension: codec for extension, codec in codecs.items() if extension not in _PICKLES}
    if decode:
        codecs |= dict.fromkeys(
            _DEEP_ONLY_WITH_PYAV - table.registered.keys(), partial(images.open_image, mode="RGB")
        )
    if decode and find_spec("soundfile"):
        codecs |= dict.fromkeys(audio.FIELDS.split(";"), audio.decode_audio)
    if decode and find_spec("av"):
        codecs |= dict.fromkeys(video.FIELDS.split(";"), partial(video.decode_video, size=1))
    service = sp.MultiProcessingReadingService(
        min(usable_cores() if workers is None else workers, len(shards))
    )
    errors: list[PipeError] = []
    samples, layouts = 0, dict[str, Layout]()
    with sp.DataLoader2(
        sp.from_iterable(shards).map(partial(_check_shard, codecs, encoding)), reading_service=service
    ) as loader:
        for (count, found, layout), shard in zip(tracked(loader, len(shards), "shards"), shards, strict=True):
            samples += count
            errors += found
            layouts[shown(shard.url)] = layout
    odd = [{"shard": url, "difference": words} for url, words in differences(layouts)]
    lines = [f"shard {one['shard']!r} differs: {one['difference']}" for one in odd]
    verdict = plural(len(errors), "problem") if errors else "no problems"
    verdict += f", {plural(len(odd), 'difference')}" if odd else ""
    lines.append(f"Checked {plural(samples, 'sample')} in {plural(len(shards), 'shard')}: {verdict}.")
    finish({"shards": len(shards), "samples": samples, "differences": odd}, lines, errors, as_json)


def _check_shard(
    codecs: dict[str, table.Codec], encoding: str, shard: Shard
) -> tuple[int, list[PipeError], Layout]:
    """Decode a shard's samples and compare them with its index. Return their number, errors and layout."""
    errors: list[PipeError] = []
    count, shard_format, layout = 0, format_of(shard.url), Layout()
    try:
        for sample in (
            _rows(shard, shard_format, encoding) if isinstance(shard_format, RowFormat) else _samples(shard)
        ):
            count += 1
            if isinstance(sample, PipeError):
                errors.append(sample)
            else:
                layout.add(_decoded(codecs, shard, *sample, errors))
        if shard.damage is not None:
            raise ShardError(shard.damage)
    except ShardError as error:
        errors.append(ShardError(error.args[0], url=shard.url, key=error.key))
    return count, errors, layout


def _samples(shard: Shard) -> Iterator[_Sample]:
    rows = []
    whole_shards = True if shard.offsets else None  # group samples as training would
    for _, samples, opened in each_shard([shard._replace(offsets=None)], whole_shards):
        for key, store, fields in samples:
            rows.append((key, fields))
            yield key, dict(zip(fields, store.read_fields(fields.values()), strict=True))
        if (damage := opened.catalog.damage or stray_damage(opened.catalog)) is not None:
            raise damage
    _, indexed = read_offsets(shard) or (None, Catalog())
    if shard.samples not in (None, len(rows)) or (shard.offsets and list(indexed) != rows):
        raise stale_index()


def _rows(shard: Shard, row_format: RowFormat, encoding: str) -> Iterator[_Sample | PipeError]:
    count = 0
    for row in rows_in(shard, row_format, encoding):
        if isinstance(row, ShardError):
            raise row
        count += 1
        yield (
            row
            if isinstance(row, PipeError)
            else (row[0], {name: one.read() for name, one in row[1].items()})
        )
    indexed = read_offsets(shard)
    if shard.samples not in (None, count) or (
        indexed and indexed[1].pages != row_format.catalog(open_alone(shard)).pages
    ):
        raise stale_index()


def _decoded(
    codecs: dict[str, table.Codec], shard: Shard, key: str, fields: dict[str, Any], errors: list[PipeError]
) -> dict[str, Any]:
    """Decode a sample's fields. One that fails stays as it is, and its error is added to `errors`."""
    decoded = dict(fields)
    for field, data in fields.items():
        try:
            decoded[field] = decode_field(codecs, field, data)
        except Exception as error:
            errors.append(SampleError(summary(error), url=shard.url, key=key, field=field))
    return decoded
