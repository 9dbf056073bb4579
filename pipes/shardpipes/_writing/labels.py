"""Finding the labels of a folder's files for `shardpipes pack`: classes, or a file of metadata."""

from __future__ import annotations

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from shardpipes._errors import SampleError
from shardpipes._formats.splits import SPLIT_WORD, split_in
from shardpipes._graph.named_graphs import graph
from shardpipes._io.listing import files_under

METADATA_FILES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
"""The Hugging Face Hub's names for a table that has a row for each file, under `file_name`."""


def classes_in(place: Path) -> list[str]:
    """Return the classes of a folder, in torchvision's order, or those of a file that `pack` has written."""
    if place.is_dir():
        return sorted({name.partition("/")[0] for name in files_under(place) if "/" in name})
    try:
        classes = json.loads(place.read_bytes())
    except ValueError:
        classes = None
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise SampleError(f"{str(place)!r} is neither a folder of classes nor a JSON list of their names.")
    return classes


def training_folder(folder: Path) -> Path | None:
    """Return the folder whose path is like one such as `val2017` or `test/images`, but for training."""
    if (folder := folder.absolute()) == folder.parent:
        return None
    parent = training_folder(folder.parent)
    if split_in(folder.name) in (None, "train"):
        return parent / folder.name if parent and (parent / folder.name).is_dir() else None
    wanted = SPLIT_WORD.sub("", folder.name)
    siblings = (
        one
        for one in sorted((parent or folder.parent).iterdir())
        if one.is_dir() and split_in(one.name) == "train"
    )
    return next((one for one in siblings if SPLIT_WORD.sub("", one.name) == wanted), None)


def check_one_split(folder: Path, subfolders: set[str]) -> None:
    """Raise if the subfolders are splits, which would be mixed, and perhaps be taken for the classes."""
    if len(splits := set(map(split_in, subfolders))) > 1 and None not in splits:
        raise SampleError(
            f"the subfolders of {str(folder)!r} are splits ({', '.join(sorted(subfolders))}). Pack each of "
            "them by itself. To mix them, pass --classes or --no-classes."
        )


def add_metadata(root: Path, tables: list[str], samples: list[dict[str, Any]]) -> None:
    """Give each sample its row as the field `json`, and a `label` that is a whole number as `cls` too."""
    by_file = {path: sample for sample in samples for path in sample.values() if isinstance(path, Path)}
    if taken := next((sample["json"] for sample in samples if "json" in sample), None):
        raise SampleError(
            f"{str(taken)!r} and {tables[0]!r} would both be the field json. Remove one of them."
        )
    for table in tables:
        for row in _rows(root / table):
            if "file_name" not in row:
                raise SampleError(
                    f"{table!r} has no column file_name, but {list(row)}. In a CSV file, the first line must "
                    "name the columns, with commas between them."
                )
            name = str(row["file_name"]).replace("\\", "/")
            if (
                sample := by_file.get((root / table).parent / PurePosixPath(name))
            ) is None or "json" in sample:
                raise SampleError(
                    f"{table!r} has a row whose file_name is {row['file_name']!r}. It must be the path "
                    "of a file from there, and each file must have one row."
                )
            sample["json"] = row
            with contextlib.suppress(KeyError, TypeError, ValueError):  # a label may be a word
                if (label := float(row["label"])).is_integer():
                    sample.setdefault("cls", int(label))
    if left := next((path for path, sample in by_file.items() if "json" not in sample), None):
        raise SampleError(f"{str(left)!r} has no row in {tables[0]!r}. Add one, or move the file away.")


def _rows(table: Path) -> Iterator[dict[str, Any]]:
    if table.suffix != ".csv":
        for row in graph("samples", table, train=False):
            yield {name: value for name, value in row.items() if not name.startswith("__")}
        return
    with open(table, encoding="utf-8-sig", newline="") as file:
        try:
            yield from (row for row in csv.DictReader(file, skipinitialspace=True) if any(row.values()))
        except (UnicodeDecodeError, csv.Error) as error:
            raise SampleError(f"{str(table)!r} cannot be read as CSV in UTF-8: {error}") from None
