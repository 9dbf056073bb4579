"""Stages that turn folders, prefixes and patterns into the names of files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import braceexpand
import fsspec
from torch.utils.data.datapipes.utils.common import get_file_pathnames_from_root, match_masks

from shardpipes._compat.ported.expand import Outputs, expand
from shardpipes._graph.pipe import Pipe
from shardpipes._io import urls
from shardpipes._io.remote import filesystems
from shardpipes._order.limit import with_length

Masks: TypeAlias = str | list[str]

_BRACE_OUTSIDE_A_RANGE = re.compile(r"(\{\d+\.\.\d+\})|([{}\\])")


def with_declared_length(pipe: Pipe, length: int) -> Pipe:
    """Apply the parameter `length` of torchdata's listers and loaders, where -1 declares nothing."""
    return pipe if length == -1 else with_length(pipe, length)


def s3_options(request_timeout_ms: int, region: str) -> dict[str, Any]:
    """Return the options for s3fs that stand for the settings of torchdata's own S3 client."""
    options: dict[str, Any] = {"client_kwargs": {"region_name": region}} if region else {}
    if endpoint := os.environ.get("S3_ENDPOINT_URL"):
        scheme = "http" if os.environ.get("S3_USE_HTTPS") == "0" else "https"
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if request_timeout_ms > 0:
        options["config_kwargs"] = {"read_timeout": request_timeout_ms / 1000}
    return options


def list_files(
    root: Pipe,
    masks: Masks = "",
    *,
    recursive: bool = False,
    abspath: bool = False,
    non_deterministic: bool = False,
    length: int = -1,
) -> Pipe:
    """Give the paths of the files in each folder that match `masks`. They are always sorted."""
    names = partial(_local_files, masks=masks, recursive=recursive, abspath=abspath)
    return with_declared_length(expand(root, "list_files", names), length)


def _local_files(root: str | os.PathLike[str], **options: Any) -> Outputs:
    return _with_origins(get_file_pathnames_from_root(os.fspath(root), **options))


def list_files_by_fsspec(root: Pipe, masks: Masks = "", **kwargs: Any) -> Pipe:
    """Give the sorted URLs of the entries in each folder of an fsspec filesystem, which gets `kwargs`."""
    return expand(root, "list_files_by_fsspec", partial(_fsspec_entries, masks, kwargs))


def _fsspec_entries(masks: Masks, options: dict[str, Any], root: str | os.PathLike[str]) -> Outputs:
    root = os.fspath(root)
    filesystem, path = fsspec.core.url_to_fs(root, **options)
    filesystem.invalidate_cache()
    if filesystem.isfile(path):
        return _with_origins([root])
    scheme = root[: root.index("://") + 3] if "://" in root else ""
    names = sorted(name for name in filesystem.ls(path, detail=False) if match_masks(name, masks))
    return _with_origins(name if "://" in name else scheme + name for name in names)


def list_files_by_s3(
    source_datapipe: Pipe,
    length: int = -1,
    request_timeout_ms: int = -1,
    region: str = "",
    masks: Masks = "",
) -> Pipe:
    """Give the sorted URLs of all the objects whose URL starts with each prefix."""
    objects = partial(_s3_objects, masks, s3_options(request_timeout_ms, region))
    return with_declared_length(expand(source_datapipe, "list_files_by_s3", objects), length)


def _s3_objects(masks: Masks, options: dict[str, Any], prefix: str) -> Outputs:
    bucket, _, key = prefix.removeprefix("s3://").partition("/")
    folder, _, start = key.rpartition("/")
    client = filesystems.client(prefix, options)
    found = [f"s3://{path}" for path in sorted(client.find(f"{bucket}/{folder}", prefix=start))]
    return _with_origins(url for url in found if not url.endswith("/") and match_masks(url, masks))


def shard_expand(source_datapipe: Pipe) -> Pipe:
    """Give the names that each pattern such as `train-{000..127}.tar` stands for."""
    return expand(source_datapipe, "shard_expand", _expanded_ranges)


def _expanded_ranges(pattern: str) -> Outputs:
    """Only ranges of numbers are expanded, so all other braces are escaped."""
    escaped = _BRACE_OUTSIDE_A_RANGE.sub(lambda match: match[1] or f"\\{match[2]}", pattern)
    return _with_origins(braceexpand.braceexpand(escaped))


def _with_origins(paths: Iterable[str]) -> Iterator[tuple[tuple[str, str], str]]:
    """A file's name is its key, so that a resume notices other files, and allows another folder."""
    return ((urls.split(path), path) for path in paths)
