"""`shardpipes pack`: turn a folder of files into shards."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

import shardpipes as sp
from shardpipes._cli.arguments import AsJson
from shardpipes._cli.terminal import finish, tracked
from shardpipes._codecs.images import EXTENSIONS
from shardpipes._errors import plural, shown
from shardpipes._io import objects, urls
from shardpipes._writing import folders
from shardpipes._writing.labels import (
    METADATA_FILES,
    add_metadata,
    check_one_split,
    classes_in,
    training_folder,
)

_USUAL_IMAGE_FIELDS = {"jpg", "jpeg", "png", "webp"}
"""The named graphs look for these by default."""


def pack(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Local files to pack.")],
    pattern: Annotated[str, typer.Argument(help="A path or URL such as shards/train-%06d.tar.")],
    classes: Annotated[
        bool | None, typer.Option(help="Treat subfolders as classes. Default: if they hold only images.")
    ] = None,
    classes_from: Annotated[
        Path | None,
        typer.Option(exists=True, help="The folder or classes file of training, by which to number classes."),
    ] = None,
    shuffle: bool = True,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    max_count: Annotated[int, typer.Option(min=1, help="The most samples in a shard.")] = 100_000,
    max_size: Annotated[str, typer.Option(help="The most bytes in a shard.")] = "1GiB",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace shards that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a folder's files to indexed shards, with a sample for each stem or a class for each subfolder."""
    target = urls.split(urls.absolute(pattern))[0]
    names, left_out = folders.files_in(folder, avoid=target)
    tables = [name for name in names if name.rpartition("/")[2] in METADATA_FILES]
    names, labels = [name for name in names if name not in tables], None
    training = classes_from or training_folder(folder)
    if classes is None:
        check_one_split(folder, folders.subfolders(names))
        # A validation folder may have one class alone.
        has_classes = folders.look_like_classes(names, least=1 if training else 2)
        classes = classes_from is not None or (has_classes and not tables) or None
    if classes:
        labels = classes_in(training) if training else sorted(folders.subfolders(names))
        samples = folders.by_class(folder, names, labels)
        left_out += [name for name in names if "/" not in name]
    else:
        samples = folders.by_stem(folder, names)
    if tables:
        add_metadata(folder, tables, samples)
    if not samples:
        raise sp.SampleError(f"{str(folder)!r} holds no file to pack.")
    pipe = sp.from_iterable(samples).detshuffle() if shuffle else sp.from_iterable(samples)
    loader = sp.DataLoader2(pipe.map(folders.read_files, seed=False), seed=seed)
    with sp.ShardWriter(pattern, max_count=max_count, max_size=max_size, overwrite=overwrite) as writer:
        for sample in tracked(loader, len(samples), "samples"):
            writer.write(sample)
    lines = [f"Wrote {plural(len(samples), 'sample')} to {plural(len(writer.shards), 'shard')}."]
    if labels is not None:
        listing = urls.join(urls.split(writer.shards[0])[0], _classes_name(pattern))
        objects.write(listing, None, json.dumps(labels, indent=0).encode())
        lines.append(f"There are {len(labels):,} classes in cls, from {labels[0]!r} to {labels[-1]!r}.")
        lines += [f"They are numbered as in {str(training)!r}."] * (training is not None)
        lines.append(f"Their names are in {shown(listing)!r}.")
        fields = {field for sample in samples for field in sample if field in EXTENSIONS}
        if fields - _USUAL_IMAGE_FIELDS:
            lines.append(f'To read all of the images, give a graph image_field="{";".join(sorted(fields))}".')
    elif classes is None and not tables and (odd := folders.first_non_image(samples, names)):
        lines.append(f"Subfolders were not taken as classes, since {odd!r} is no image. --classes does that.")
    if left_out:
        lines.append(
            f"Left out {plural(len(left_out), 'file')} that no sample has a place for, such as "
            f"{left_out[0]!r}."
        )
    shards = [shown(url) for url in writer.shards]
    finish(
        {"shards": shards, "samples": len(samples), "classes": labels, "left_out": left_out},
        lines,
        [],
        as_json,
    )


def _classes_name(pattern: str) -> str:
    """Name the file that lists the classes, such as `classes-train.json` for `train-%06d.tar`.

    The name includes the shards' prefix because training and validation shards may share a folder. It does
    not start with the prefix, because `train-*` should match only shards.
    """
    return f"classes-{urls.split(pattern)[1].partition('%')[0].strip('-_.')}".rstrip("-") + ".json"
