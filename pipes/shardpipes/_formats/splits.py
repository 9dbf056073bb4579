"""Telling from a file's name which split of a dataset it belongs to, as the Hugging Face Hub does."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
"""The words that name a split, each with the usual one."""

SPLIT_WORD = re.compile(rf"(?i)(?<![^\W\d_])({'|'.join(SPLIT_WORDS)})(?=(?:data)?(?:set)?(?![^\W\d_]))")
"""It matches such a word where it stands alone, and in names such as `testset` and `TrainData`."""
ONE_OF_MANY = re.compile(r"(?:(?P<name>.*?)[-_.]?)(?P<number>\d+)[-_]of[-_](?P<total>\d+)")
"""It matches the start of a name such as `train-00001-of-00004.parquet`."""


def split_in(name: str) -> str | None:
    """Return the usual word for the split that the name of one file or folder mentions."""
    return SPLIT_WORDS[match[1].lower()] if (match := SPLIT_WORD.search(name)) else None


def _split_of_folder(name: str) -> str | None:
    """Only a name such as `val` or `test2017` counts here, since any folder may be called `test_run`."""
    return SPLIT_WORDS.get(name.lower().rstrip("0123456789_-"))


def splits_of(names: Iterable[str]) -> dict[str, list[str]]:
    """Group some relative paths by their splits. Those that name none are under "".

    A folder's name goes before a file's. A numbered set may be a split of any name, such as `test_matched`,
    but it takes two such names in one folder to show that.
    """
    names, set_names = list(names), defaultdict(set)
    numbered = {name: match for name in names if (match := ONE_OF_MANY.match(name.rpartition("/")[2]))}
    for name, match in numbered.items():
        set_names[name.rpartition("/")[0]].add(match["name"])
    by_folder: dict[str, str | None] = {}
    groups = defaultdict(list)
    for name in names:
        folder, _, base = name.rpartition("/")
        if folder not in by_folder:
            by_folder[folder] = split_in(folder)
        own = numbered[name]["name"] if name in numbered and len(set_names[folder]) > 1 else None
        if own and (usual := split_in(own)) and list(map(split_in, set_names[folder])).count(usual) == 1:
            own = usual
        groups[by_folder[folder] or own or split_in(base) or ""].append(name)
    return dict(groups)


def files_of_split(names: list[str], split: str, top: str) -> list[str]:
    """Return the relative paths that belong to a split. `top` is the name of the folder that they are in."""
    groups, usual = splits_of(names), SPLIT_WORDS.get(split.lower())
    if split in groups:
        return groups[split]
    if usual is None:  # such a split may be a subfolder, or a file, of just that name
        return [
            name
            for name in names
            if split in [*name.split("/")[:-1], re.split(r"[-.]", name.rpartition("/")[2])[0]]
        ]
    if list(groups) == [""]:
        return names if usual == (_split_of_folder(top) or "train") else []
    alike = [files for name, files in groups.items() if split_in(name) == usual]
    return alike[0] if len(alike) == 1 else []
