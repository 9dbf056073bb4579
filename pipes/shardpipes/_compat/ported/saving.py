"""Stages that check the contents of files and write them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardpipes._compat.ported.openers import open_by_fsspec
from shardpipes._compat.ported.streams import blocks_of, path_and_data
from shardpipes._errors import GraphError, SampleError
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage
from shardpipes._io.objects import NewFile


def checked_hash_type(stage: str, hash_type: str) -> str:
    if hash_type not in ("sha256", "md5"):
        raise GraphError(f'hash_type must be "sha256" or "md5", not {hash_type!r}.', stage=stage)
    return hash_type


def check_replacing_mode(stage: str, mode: str) -> None:
    """Workers write in any order, and a resume may write a file again, so nothing can be appended."""
    if "w" not in mode:
        raise GraphError(
            f'it always replaces a whole file, so mode must be "w" or "wb", not {mode!r}. To append, write '
            "the items in the loop that reads the pipe.",
            stage=stage,
        )


def check_hash(
    source_datapipe: Pipe, hash_dict: Mapping[str, str], hash_type: str = "sha256", rewind: bool = True
) -> Pipe:
    """Raise unless the data of each `(path, data)` has the hash that `hash_dict` has under its path."""
    check = partial(_with_checked_hash, hash_dict, checked_hash_type("check_hash", hash_type), rewind)
    return add_stage(source_datapipe, ItemStage("check_hash", check))


def _with_checked_hash(hashes: Mapping[str, str], hash_type: str, rewind: bool, item: Any) -> tuple[str, Any]:
    path, data = path_and_data(item)
    found = hashlib.new(hash_type)
    for block in blocks_of(data):
        found.update(block)
    _compare_hash(path, found, hashes)
    if rewind and hasattr(data, "read"):
        data.seek(0)
    return path, data


def _compare_hash(path: str, found: Any, hashes: Mapping[str, str]) -> None:
    if path not in hashes:
        raise SampleError("hash_dict has no entry for this path.", url=path)
    if found.hexdigest() != hashes[path]:
        raise SampleError(
            f"its {found.name} is {found.hexdigest()}, but hash_dict says {hashes[path]}. Get the file "
            "again, or correct the hash.",
            url=path,
        )


def write_file(path: str, data: Any, hashes: Mapping[str, str] | None = None, hash_type: str = "md5") -> None:
    """Write a file that appears only once it is complete, and has been found to have any expected hash."""
    file, found = NewFile(os.fspath(path), None, overwrite=True), hashlib.new(hash_type)
    try:
        for block in blocks_of(data):
            file.write(block)
            if hashes is not None:
                found.update(block)
        if hashes is not None:
            _compare_hash(path, found, hashes)
        file.publish()
    finally:
        file.discard()


def save_to_disk(
    source_datapipe: Pipe, mode: str = "w", filepath_fn: Callable[[Any], str] | None = None
) -> Pipe:
    """Write the data of each `(name, data)` to `filepath_fn(name)`, and give that path. Text is UTF-8."""
    check_replacing_mode("save_to_disk", mode)
    return add_stage(source_datapipe, ItemStage("save_to_disk", partial(_saved, write_file, filepath_fn)))


def save_by_fsspec(
    source_datapipe: Pipe,
    mode: str = "w",
    filepath_fn: Callable[[Any], str] | None = None,
    *,
    kwargs_for_open: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Pipe:
    """Do as `save_to_disk` does, on an fsspec filesystem that gets `kwargs`."""
    check_replacing_mode("save_by_fsspec", mode)
    open_file = partial(open_by_fsspec, mode=mode, options=kwargs, kwargs_for_open=kwargs_for_open or {})
    save = partial(_saved, partial(_write_with, open_file), filepath_fn)
    return add_stage(source_datapipe, ItemStage("save_by_fsspec", save))


def _write_with(open_file: Callable[[str], Any], url: str, data: Any) -> None:
    with open_file(url) as file:
        file.write(data)


def _saved(write: Callable[[str, Any], None], path_of: Callable[[Any], str] | None, item: Any) -> Any:
    name, data = path_and_data(item)
    path = name if path_of is None else path_of(name)
    write(path, data)
    return path
