"""`shardpipes check`: read and decode every sample, and report the problems."""

from __future__ import annotations

import warnings
from functools import partial
from importlib.util import find_spec
from typing import Annotated

import typer

import shardpipes as sp
from shardpipes._cli.arguments import AsJson, Shards, Workers
from shardpipes._cli.terminal import finish, tracked
from shardpipes._codecs import audio, images, table, video
from shardpipes._codecs.losses import LossWarning
from shardpipes._errors import PipeError, SampleError, ShardError, plural, summary
from shardpipes._exec.cores import usable_cores
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.each_shard import each_shard
from shardpipes._formats.index import read_offsets
from shardpipes._io.stores import stale_index
from shardpipes._io.urls import Shard
from shardpipes._stages.sources.shard_lists import find_shards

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
    as_json: AsJson = False,
) -> None:
    """List every damaged shard and sample, and every stale index entry."""
    shards = find_shards("check", urls, None, None)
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
    samples = 0
    with sp.DataLoader2(
        sp.from_iterable(shards).map(partial(_check_shard, codecs)), reading_service=service
    ) as loader:
        for count, found in tracked(loader, len(shards), "shards"):
            samples += count
            errors += found
    verdict = plural(len(errors), "problem") if errors else "no problems"
    line = f"Checked {plural(samples, 'sample')} in {plural(len(shards), 'shard')}: {verdict}."
    finish({"shards": len(shards), "samples": samples}, [line], errors, as_json)


def _check_shard(codecs: dict[str, table.Codec], shard: Shard) -> tuple[int, list[PipeError]]:
    """Decode a shard's samples and compare them with its index. Return their number and the errors."""
    errors: list[PipeError] = []
    rows = []
    whole_shards = True if shard.offsets else None  # group samples as training would
    try:
        for _, samples, opened in each_shard([shard._replace(offsets=None)], whole_shards):
            for key, store, fields in samples:
                rows.append((key, fields))
                for field, data in zip(fields, store.read_fields(fields.values()), strict=True):
                    try:
                        # The decoded value is thrown away, so it does not matter what decoding loses.
                        with warnings.catch_warnings(action="ignore", category=LossWarning):
                            (table.for_field(field, codecs) or bytes)(data)
                    except Exception as error:
                        errors.append(SampleError(summary(error), url=shard.url, key=key, field=field))
            if opened.catalog.damage is not None:
                raise opened.catalog.damage
        _, indexed = read_offsets(shard) or (None, Catalog())
        if shard.samples not in (None, len(rows)) or (shard.offsets and list(indexed) != rows):
            raise stale_index()
    except ShardError as error:
        errors.append(ShardError(error.args[0], url=shard.url, key=error.key))
    return len(rows), errors
