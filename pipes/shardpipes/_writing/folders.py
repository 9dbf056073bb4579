"""Grouping the files of a folder into samples, for `shardpipes pack`."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from shardpipes._codecs.encoding import FileContents
from shardpipes._codecs.images import EXTENSIONS
from shardpipes._errors import SampleError, ShardError
from shardpipes._formats.folder_rule import is_document
from shardpipes._formats.tar.member_names import is_junk
from shardpipes._io.listing import files_under

_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.DOTALL)


def files_in(root: Path, avoid: str) -> tuple[list[str], list[str]]:
    """List the files under `root` by relative name: first those to pack, then those to leave out.

    Those are the files with no extension, and a README or the like at the top. Hidden files, junk, indexes
    and the subfolder `avoid` are not listed at all.
    """
    try:
        names = [name for name in files_under(root, avoid) if not is_junk(name)]
    except OSError as error:
        raise ShardError(f"{error.filename!r} cannot be listed: {error.strerror}.") from None
    others = [
        name for name in names if not _EXTENSION.fullmatch(name) or ("/" not in name and is_document(name))
    ]
    return sorted(set(names).difference(others)), others


def look_like_classes(names: list[str], least: int) -> bool:
    """Whether there are at least so many subfolders, which hold only images, and no images beside them."""
    inner = [name for name in names if "/" in name]
    no_top_images = not any(_is_image(name) for name in names if "/" not in name)
    return no_top_images and all(map(_is_image, inner)) and len(subfolders(names)) >= least


def first_non_image(samples: list[dict[str, Any]], names: list[str]) -> str | None:
    """Return the first file in a subfolder that is not an image, if the subfolders could be classes.

    They could be if there are several of them and most samples are a single file.
    """
    single = 1.25 * len(samples) >= len(names) and len(subfolders(names)) > 1
    return next((name for name in names if "/" in name and not _is_image(name)), None) if single else None


def by_class(root: Path, names: list[str], classes: list[str]) -> list[dict[str, Any]]:
    """Make a sample of each file in a subfolder, with the place of that subfolder among the classes."""
    if unknown := sorted(subfolders(names).difference(classes)):
        raise SampleError(
            f"the class {unknown[0]!r} is not one of the {len(classes):,} that training has, so it has no "
            "number. Name other classes with --classes-from, or pass --no-classes."
        )
    numbers = {name: number for number, name in enumerate(classes)}
    samples = [
        {"__key__": stem, field.lower(): root / name, "cls": numbers[name.partition("/")[0]]}
        for name in names
        if "/" in name
        for stem, field in [_split_extension(name)]
    ]
    return _with_usable_keys(samples)


def by_stem(root: Path, names: list[str]) -> list[dict[str, Any]]:
    """Make a sample of each group of files that have the same stem.

    `a.seg.png` joins `a.jpg` as its field `seg.png`. But `cat.1.jpg` and `take 2.0.mp3` are samples of their
    own.
    """
    stems = {_split_extension(name)[0] for name in names}
    samples: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name in names:
        stem, field = _split_extension(name)
        outer = _EXTENSION.fullmatch(stem)
        if outer and outer[1] in stems and not outer[2].isdecimal():
            stem, field = outer[1], f"{outer[2]}.{field}"
        if field.lower() in samples[stem]:
            raise SampleError(f"two files differ only in the case of their extension, one being {name!r}.")
        samples[stem] |= {"__key__": stem, field.lower(): root / name}
    return _with_usable_keys(list(samples.values()))


def read_files(sample: dict[str, Any]) -> dict[str, Any]:
    """Replace each path in a sample with the contents of that file."""
    return {
        field: FileContents(value.read_bytes()) if isinstance(value, Path) else value
        for field, value in sample.items()
    }


def subfolders(names: list[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _split_extension(name: str) -> tuple[str, str]:
    match = _EXTENSION.fullmatch(name)
    assert match is not None
    return match[1], match[2]


def _is_image(name: str) -> bool:
    return _split_extension(name)[1].lower() in EXTENSIONS


def _with_usable_keys(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Replace dots in the last part of each key, where readers would split it, and keep keys unique."""
    taken = set()
    for sample in samples:
        folder, slash, base = sample["__key__"].rpartition("/")
        key = folder + slash + base.replace(".", "_")
        while key in taken:
            key += "_"
        taken.add(key)
        sample["__key__"] = key
    return samples
