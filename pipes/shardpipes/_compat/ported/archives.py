"""Stages that decompress streams, and that give the files within archives."""

from __future__ import annotations

import bz2
import copy
import gzip
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Self

from shardpipes._compat.ported.expand import Outputs, expand
from shardpipes._compat.ported.listers import with_declared_length
from shardpipes._compat.ported.streams import LazyStream, blocks_of, path_and_data, stream_of_bytes
from shardpipes._compat.ported.tar_members import member_path, read_members_by_name
from shardpipes._errors import GraphError, SampleError, ShardError
from shardpipes._graph.item_stage import ItemStage
from shardpipes._graph.pipe import Pipe, add_stage

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    "tar": partial(tarfile.open, None, "r:*"),
    "gzip": gzip.open,
    "lzma": lzma.open,
    "bz2": bz2.open,
    "zip": zipfile.ZipFile,
}
_EXTENSIONS = {
    "tar": (".tar", ".tar.gz", ".tar.xz"),
    "gzip": (".gz",),
    "lzma": (".xz",),
    "bz2": (".bz2",),
    "zip": (".zip",),
}


def decompress(source_datapipe: Pipe, file_type: str | None = None) -> Pipe:
    """Decompress each stream as `"gzip"`, `"lzma"`, `"bz2"`, `"tar"` or `"zip"`, by default by its path."""
    if file_type is not None and str(file_type).lower() not in _DECOMPRESSORS:
        problem = f"file_type must be one of {', '.join(_DECOMPRESSORS)}, not {file_type!r}."
        raise GraphError(problem, stage="decompress")
    stage = ItemStage("decompress", partial(_decompressed, file_type and file_type.lower(), ""))
    return add_stage(source_datapipe, stage)


def load_from_bz2(datapipe: Pipe, length: int = -1) -> Pipe:
    """Decompress each bzip2 stream, and take `.bz2` off its path."""
    stage = ItemStage("load_from_bz2", partial(_decompressed, "bz2", ".bz2"))
    return with_declared_length(add_stage(datapipe, stage), length)


def load_from_xz(datapipe: Pipe, length: int = -1) -> Pipe:
    """Decompress each xz stream, and take `.xz` off its path."""
    stage = ItemStage("load_from_xz", partial(_decompressed, "lzma", ".xz"))
    return with_declared_length(add_stage(datapipe, stage), length)


def _decompressed(file_type: str | None, extension_to_remove: str, item: Any) -> tuple[str, LazyStream]:
    path, stream = path_and_data(item)
    file_type = file_type or next((name for name, ends in _EXTENSIONS.items() if path.endswith(ends)), None)
    if file_type is None:
        raise SampleError("its extension does not say how it is compressed. Pass file_type.", url=path)
    path = path.removesuffix(extension_to_remove)
    return path, LazyStream(partial(_open_decompressed, file_type, stream), path)


def _open_decompressed(file_type: str, stream: Any) -> Any:
    """A lazy stream is read through a copy, so that another process can open it again from its start."""
    return _DECOMPRESSORS[file_type](copy.copy(stream) if isinstance(stream, LazyStream) else stream)


def load_from_tar(datapipe: Pipe, mode: str = "r:*", length: int = -1) -> Pipe:
    """Give `(path, stream)` for each file in each tar. The path is the tar's, followed by the member's."""
    members = read_members_by_name(datapipe) or expand(datapipe, "load_from_tar", partial(_tar_members, mode))
    return with_declared_length(members, length)


def _tar_members(mode: str, item: Any) -> Outputs:
    path, stream = path_and_data(item)
    with closing(stream):
        tar = getattr(stream, "file_obj", stream)
        if not isinstance(tar, tarfile.TarFile):  # else `decompress` has opened it
            reading: Any = mode if stream.seekable() else mode.replace(":", "|")
            tar = tarfile.open(fileobj=stream, mode=reading)  # noqa: SIM115
        tar.tarinfo = _CheckedHeader
        for member in tar:
            if member.isfile():
                yield _member(path, member.name, tar.extractfile(member).read())  # type: ignore[union-attr]
        # Reading to the end also has the checksum of a compressed tar compared.
        if any(block.strip(b"\0") for block in blocks_of(tar.fileobj)):
            raise ShardError(
                "it goes on after the end of its first archive. To read several archives in one file, put "
                "load_from_tar right after the opener."
            )


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive. This makes it an error."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            problem = f"the header at byte {tar.offset} is damaged or cut off. Get the file again."
            raise ShardError(problem) from error


def load_from_zip(datapipe: Pipe, length: int = -1) -> Pipe:
    """Give `(path, stream)` for each file in each zip. The path is the zip's, followed by the member's."""
    return with_declared_length(expand(datapipe, "load_from_zip", _zip_members), length)


def _zip_members(item: Any) -> Outputs:
    path, stream = path_and_data(item)
    with closing(stream):
        opened = getattr(stream, "file_obj", stream)
        archive = opened if isinstance(opened, zipfile.ZipFile) else zipfile.ZipFile(stream)
        for member in archive.infolist():
            if not member.is_dir():
                yield _member(path, member.filename, archive.read(member))


def _member(archive: str, name: str, data: bytes) -> tuple[tuple[str, str], tuple[str, LazyStream]]:
    path = member_path(os.fspath(archive), name)
    return (archive, name), (path, stream_of_bytes(data, path))
