"""`shardpipes inspect`: summarise what a set of shards holds."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any

import typer
from PIL import Image
from rich.filesize import decimal

from shardpipes._cli.arguments import AsJson, Shards, Split
from shardpipes._cli.distributions import lines_of_sizes, sizes_of, summary_of_sizes, with_bars
from shardpipes._cli.shard_contents import contents_of, decode_field
from shardpipes._cli.terminal import finish, tracked
from shardpipes._codecs import images, table, tiff
from shardpipes._codecs.text import decode_text
from shardpipes._errors import PipeError, SampleError, ShardError, plural, shown, summary
from shardpipes._io.urls import protocol
from shardpipes._model.field_paths import outer_fields
from shardpipes._sources.shard_lists import find_shards
from shardpipes._transforms.fields import value_of

_LONGEST_TEXT = 80
_IMAGE_FIELDS = {*images.EXTENSIONS, "image", "images"}


def _whole_image(data: bytes) -> Any:
    """Decode an image. One that Pillow cannot hold whole becomes an array, to show its full shape."""
    with suppress(ValueError):
        if data.startswith(tiff.MAGIC) or not images.has_frames(images.identify(data)):
            return images.decode_image(data, "pilnative")
    return images.decode_image(data, "native")


_CODECS = dict.fromkeys(images.EXTENSIONS, _whole_image) | table.codecs(
    None, encoding="utf-8", allow_pickle=False, exif_rotate=False
)


def inspect(
    urls: Shards,
    first: Annotated[int, typer.Option(min=0, help="How many samples to show.")] = 3,
    count: Annotated[
        str | None,
        typer.Option(metavar="FIELD", help="Count the values of this field, such as cls or json.label."),
    ] = None,
    image_sizes: Annotated[bool, typer.Option("--sizes", help="Show how large the images are.")] = False,
    split: Split = None,
    as_json: AsJson = False,
) -> None:
    """Show the numbers of shards and samples, their sizes and fields, and the first samples."""
    shards = find_shards("inspect", urls, None, None, split=split)
    indexed = all(shard.samples is not None for shard in shards)
    if (
        count is not None or image_sizes
    ):  # one pass over a remote shard is quicker than a request for each sample
        shards = [shard._replace(offsets=None) if protocol(shard.url) else shard for shard in shards]
    occurrences, sizes, values = Counter[str](), Counter[str](), Counter[str]()
    shapes, countable = Counter[tuple[int, int]](), [] if count is None else [count, *outer_fields(count)]
    lengths = []
    examples: list[dict[str, str]] = []
    errors: list[PipeError] = []
    for shard, contents in tracked(contents_of(shards), len(shards), "shards"):
        lengths.append(0)
        for sample in contents:
            if isinstance(sample, PipeError):
                errors.append(sample)
                continue
            key, fields = sample
            lengths[-1] += 1
            for name, field in fields.items():
                occurrences[name] += 1
                sizes[name] += field.size
            if len(examples) < first:
                described = {
                    name: _describe(name, field.read(), field.size) for name, field in fields.items()
                }
                examples.append({"__key__": key, "__url__": shown(shard.url), **described})
            for name in fields:
                try:
                    if count is not None and name == next(filter(fields.__contains__, countable), None):
                        values[_value_to_count(name, fields[name].read(), count)] += 1
                    if image_sizes and name.rpartition(".")[2] in _IMAGE_FIELDS:
                        shapes.update(sizes_of(fields[name].read()))
                except ShardError:
                    raise
                except Exception as error:
                    problem = error.args[0] if isinstance(error, SampleError) else summary(error)
                    errors.append(SampleError(problem, url=shard.url, key=key, field=name))
    if count is not None and not values and len(errors) > 1 and len({error.args for error in errors}) == 1:
        del errors[1:]  # the path is misspelt, which every sample would say
    if count is not None and occurrences.keys().isdisjoint(countable):
        errors.append(SampleError(f"No sample has a field {count!r}. The fields are {list(occurrences)}."))
    known_sizes = [shard.size for shard in shards if shard.size is not None]
    report: dict[str, Any] = {
        "shards": len(shards),
        "samples": sum(lengths),
        "bytes": sum(known_sizes) if len(known_sizes) == len(shards) else None,
        "indexed": indexed,
        "samples_per_shard": {"least": min(lengths), "most": max(lengths)},
        "fields": {field: {"samples": occurrences[field], "bytes": sizes[field]} for field in occurrences},
        "first": examples,
    }
    if count is not None:
        report["counts"] = dict(
            sorted(values.items(), key=lambda pair: (not pair[0].isdecimal(), pair[0].zfill(20)))
        )
    if image_sizes:
        report["image_sizes"] = summary_of_sizes(shapes)
    finish(report, _report_lines(report), errors, as_json)


def _value_to_count(field: str, data: Any, path: str) -> str:
    """Decode a field, and return the text under which `--count` counts the value at this path."""
    value = (table.for_field(field, _CODECS) or decode_text)(data) if isinstance(data, bytes) else data
    value = value_of({field: value}, (path,))
    if hasattr(value, "tolist"):
        value = value.tolist()
    return value.strip() if isinstance(value, str) else json.dumps(value, sort_keys=True, default=_summarise)


def _describe(field: str, data: Any, size: int) -> str:
    """Describe a field's value in a short line, or say why it could not be decoded."""
    try:
        text = _summarise(decode_field(_CODECS, field, data))
    except Exception as error:
        return f"{decimal(size)}, not decoded: {summary(error)}"
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}... ({decimal(size)})"


def _summarise(value: Any) -> str:
    """Describe an image or an array by its type and size, and any other value by its `repr`."""
    if isinstance(value, list) and value and isinstance(value[0], Image.Image):
        return "; ".join(map(_summarise, value))
    if isinstance(value, Image.Image):
        return f"{value.mode} image, {value.width}x{value.height}"
    return f"{value.dtype} array {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)


def _report_lines(report: dict[str, Any]) -> list[str]:
    size, each = report["bytes"], report["samples_per_shard"]
    lines = [
        f"{plural(report['samples'], 'sample')} in {plural(report['shards'], 'shard')} "
        f"({each['least']:,} to {each['most']:,} each)"
        + (f", {decimal(size)}" if size else "")
        + (", indexed" if report["indexed"] else ", not indexed"),
        "\nFields:",
    ]
    for name, field in report["fields"].items():
        mean = decimal(field["bytes"] // field["samples"])
        lines.append(f"  {name!r}: in {plural(field['samples'], 'sample')}, {mean} on average")
    for example in report["first"]:
        lines.append(f"\nSample {example['__key__']!r}:")
        lines += [f"  {name!r}: {text}" for name, text in example.items() if not name.startswith("__")]
    if counts := report.get("counts"):
        lines += ["\nCounts:", *with_bars({f"{value!r}": number for value, number in counts.items()})]
    if "image_sizes" in report:
        lines += ["", *lines_of_sizes(report["image_sizes"])]
    return lines
