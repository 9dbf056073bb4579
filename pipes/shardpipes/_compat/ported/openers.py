"""Stages that turn the name of a file into the pair `(name, stream)`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlparse

import fsspec

from shardpipes._compat.ported.listers import s3_options, with_declared_length
from shardpipes._compat.ported.streams import LazyStream
from shardpipes._errors import GraphError, SampleError
from shardpipes._errors.masking import scrubbed
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.skip_policy import Skip
from shardpipes._io import settings
from shardpipes._io.urls import Options
from shardpipes._model.stream_info import Kind


@dataclass
class Opener:
    """The function of an opening stage."""

    open_file: Callable[[str], Any]
    is_plain: bool = True
    """Whether the name and `options` are all that the library's own readers need to get the same bytes."""
    options: Options = None
    is_remote: bool = True
    opens_at_once: bool = False

    def __call__(self, path: Any) -> tuple[str, LazyStream]:
        if not isinstance(path, str | os.PathLike):
            raise SampleError(f"it works on the names of files, but gets {type(path).__name__}.")
        path = os.fspath(path)
        stream = LazyStream(partial(self.open_file, path), path)
        if self.opens_at_once:
            stream.file_obj = self.open_file(path)
        return path, stream


def _add_opener(pipe: Pipe, name: str, opener: Opener, skip: Skip | None = None) -> Pipe:
    if info_of(pipe).mixed:
        problem = "a mixture chooses among the samples of its shards, so it needs .load_tar().group_by_key()."
        raise GraphError(problem, stage=name)
    return add_stage(pipe, ItemStage(name, opener, skip=skip), kind=Kind.UNKNOWN)


def open_files(datapipe: Pipe, mode: str = "r", encoding: str | None = None, length: int = -1) -> Pipe:
    """Open each local file, as text or with the mode `"b"` as bytes."""
    if mode not in ("r", "t", "rt", "b", "rb"):
        raise GraphError(f'mode must be "r", "t", "rt", "b" or "rb", not {mode!r}.', stage="open_files")
    if "b" in mode and encoding is not None:
        raise GraphError("a binary mode takes no encoding.", stage="open_files")
    opener = Opener(partial(open, mode="rb" if "b" in mode else "r", encoding=encoding), is_remote=False)
    return with_declared_length(_add_opener(datapipe, "open_files", opener), length)


def open_files_by_fsspec(
    source_datapipe: Pipe, mode: str = "r", *, kwargs_for_open: dict[str, Any] | None = None, **kwargs: Any
) -> Pipe:
    """Open each URL with fsspec. The filesystem gets `kwargs`, and its `open` gets `kwargs_for_open`."""
    open_file = partial(open_by_fsspec, mode=mode, options=kwargs, kwargs_for_open=kwargs_for_open or {})
    opener = Opener(open_file, is_plain=not kwargs_for_open, options=kwargs or None)
    return _add_opener(source_datapipe, "open_files_by_fsspec", opener)


def open_by_fsspec(url: str, mode: str, options: dict[str, Any], kwargs_for_open: dict[str, Any]) -> Any:
    filesystem, path = fsspec.core.url_to_fs(url, **options)
    return filesystem.open(path, mode, **kwargs_for_open)


def load_files_by_s3(
    source_datapipe: Pipe,
    request_timeout_ms: int = -1,
    region: str = "",
    buffer_size: int | None = None,
    multi_part_download: bool | None = None,
) -> Pipe:
    """Open each `s3://` URL as bytes. `buffer_size` and `multi_part_download` have no effect."""
    options = s3_options(request_timeout_ms, region)
    opener = Opener(partial(open_by_fsspec, mode="rb", options=options, kwargs_for_open={}), options=options)
    return _add_opener(source_datapipe, "load_files_by_s3", opener)


def read_from_http(
    source_datapipe: Pipe, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
) -> Pipe:
    """Open each HTTP URL as bytes. `requests.get` gets `kwargs`, and skipped URLs are logged and counted."""
    open_file = partial(_open_http, timeout=timeout, options=kwargs)
    opener = Opener(open_file, is_plain=not (kwargs or skip_on_error), opens_at_once=skip_on_error)
    return _add_opener(source_datapipe, "read_from_http", opener, Skip(share=1) if skip_on_error else None)


def read_from_remote(
    source_datapipe: Pipe, *, timeout: float | None = None, skip_on_error: bool = False, **kwargs: Any
) -> Pipe:
    """Do as `read_from_http` does. A link to Google Drive is an error."""
    checked = add_stage(source_datapipe, ItemStage("read_from_remote", _refuse_google_drive))
    return read_from_http(checked, timeout, skip_on_error, **kwargs)


def _refuse_google_drive(url: str) -> str:
    if urlparse(url).hostname in ("drive.google.com", "docs.google.com"):
        raise SampleError(
            "Google Drive may send a web page in place of the file. Download it first.", url=url
        )
    return url


def _open_http(url: str, timeout: float | None, options: dict[str, Any]) -> Any:
    import requests  # most programs never need it

    try:
        response = requests.get(url, timeout=timeout or settings.timeout(), stream=True, **options)
        response.raise_for_status()
    except requests.RequestException as error:
        problem = scrubbed(str(error), url, options)
    else:
        return response.raw
    raise SampleError(problem, url=url)  # outside the handler, as the original may quote a signed URL
