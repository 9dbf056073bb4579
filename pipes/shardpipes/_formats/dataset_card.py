"""The configurations of a dataset from the Hugging Face Hub, which the header of its README.md lists.

They are alternatives, such as a corpus and a sample of it, so a folder may not stand for several at once.
"""

from __future__ import annotations

import contextlib
import re
from fnmatch import fnmatchcase
from typing import Any

import yaml

from shardpipes._errors import ShardError, shown
from shardpipes._io import objects, urls
from shardpipes._io.urls import Options

CARD = "README.md"


def check_one_configuration(folder: str, names: list[str], options: Options) -> None:
    """Raise unless one configuration has all of these files that any has."""
    files = {
        configuration: found
        for configuration, patterns in _patterns(objects.read_if_exists(urls.join(folder, CARD), options))
        if (found := {name for name in names if any(fnmatchcase(name, one) for one in patterns)})
    }
    if files and set().union(*files.values()) not in files.values():
        examples = [f"{name}: {min(found)!r}" for name, found in list(files.items())[:8]]
        raise ShardError(
            f"the {CARD} of {shown(folder)!r} divides its files into several configurations "
            f"({'; '.join(examples)}), which may hold the same samples. Name the subfolder of one, or choose "
            "the files with a glob."
        )


def _patterns(card: bytes | None) -> list[tuple[str, list[str]]]:
    """A README that is no dataset card has no configurations."""
    with contextlib.suppress(yaml.YAMLError, TypeError, KeyError):
        if header := re.match(rb"---\s(.*?)\n---", card or b"", re.DOTALL):
            return [
                (one["config_name"], _paths(one["data_files"]))
                for one in yaml.safe_load(header[1])["configs"]
            ]
    return []


def _paths(files: Any) -> list[str]:
    """The files are a pattern, a split with its `path`, or a list of those."""
    if isinstance(files, list):
        return [path for one in files for path in _paths(one)]
    return [files] if isinstance(files, str) else _paths(files["path"])
