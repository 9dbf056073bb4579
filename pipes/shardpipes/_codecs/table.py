"""Choosing the codec that decodes each field."""

from __future__ import annotations

import gzip
import io
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from shardpipes._codecs import arrays, images, text
from shardpipes._codecs.arrays import LARGEST_UNPACKED

Codec: TypeAlias = Callable[[bytes], Any]

GZIP_MAGIC = b"\x1f\x8b"

registered: dict[str, Codec] = {}
"""The codecs that users have registered, by extension. They override the built-in ones."""


def codecs(
    image_form: str | None, *, encoding: str, allow_pickle: bool, exif_rotate: bool
) -> dict[str, Codec]:
    """Return the codec for each extension. Images are left out if `image_form` is `None`."""
    groups: dict[str, Codec] = {
        "txt text transcript": partial(text.decode_text, encoding=encoding),
        "json jsn": partial(text.decode_json, encoding=encoding),
        "cls cls2 index inx id": partial(text.decode_class, encoding=encoding),
        "npy": partial(arrays.decode_npy, allow_pickle=allow_pickle),
        "npz": partial(arrays.decode_npz, allow_pickle=allow_pickle),
        "pkl pickle pyd": partial(arrays.decode_pickle, allow_pickle=allow_pickle),
        "pth": partial(arrays.decode_torch, allow_pickle=allow_pickle),
        "mp msg msgpack": arrays.decode_msgpack,
        "safetensors": arrays.decode_safetensors,
        "ten tb": arrays.decode_ten,
    }
    table = {extension: codec for names, codec in groups.items() for extension in names.split()}
    if image_form is not None:
        table |= dict.fromkeys(
            images.EXTENSIONS, partial(images.decode_image, form=image_form, exif_rotate=exif_rotate)
        )
    return table | registered


def for_field(name: str, table: dict[str, Codec]) -> Codec | None:
    """Return the codec for a field's last extension, or `None`. A `.gz` field is decompressed first."""
    rest, _, extension = name.rpartition(".")
    if extension == "gz":
        return partial(_gunzip, then=for_field(rest, table))
    return table.get(extension)


def has_parts(field: str) -> bool:
    """Whether a field decodes to dicts and lists, so that a name can be a path into it."""
    extension = field.removesuffix(".gz").rpartition(".")[2]
    return extension in (
        "json",
        "jsn",
        "mp",
        "msg",
        "msgpack",
        "npz",
        "pth",
        "safetensors",
        "pkl",
        "pickle",
        "pyd",
    )


def is_gzipped(field: str, data: bytes) -> bool:
    """Whether a field is named `.gz` and is still compressed. An earlier `decode` may have unpacked it."""
    return data.startswith(GZIP_MAGIC) and has_gzip_name(field)


def has_gzip_name(field: str) -> bool:
    return field.rpartition(".")[2].lower() == "gz"


def gunzipped(field: str, data: bytes) -> bytes:
    """Return the decompressed contents of a `.gz` field, or the bytes of any other field."""
    return _gunzip(data, None) if is_gzipped(field, data) else data


def behind_gunzip(field: str, codec: Codec) -> Codec:
    """Wrap a codec that the user chose for a field, so that a `.gz` field is decompressed first."""
    return partial(_unpack_and_decode, field, codec) if has_gzip_name(field) else codec


def _unpack_and_decode(field: str, codec: Codec, data: bytes) -> Any:
    return codec(gunzipped(field, data))


def for_columns(codec: Codec) -> Callable[[list[bytes]], Any] | None:
    """Return a quicker function that decodes a list of values as this codec would, if there is one.

    That function returns `None` if the values are unusual, and they must then be decoded one by one.
    """
    function = codec.func if type(codec) is partial else None
    if function is text.decode_text or function is text.decode_json:
        return lambda column: list(map(codec, column))
    if function is arrays.decode_npy:
        return arrays.decode_npys
    return text.decode_classes if function is text.decode_class else None


def _gunzip(data: bytes, then: Codec | None) -> Any:
    # The trailer has the size, modulo 4 GiB: enough to refuse most of what is too large at once.
    size = int.from_bytes(data[-4:], "little")
    if data.startswith(GZIP_MAGIC) and LARGEST_UNPACKED < size < 1032 * len(data):
        raise arrays.too_large()
    chunks, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
        while chunk := stream.read1(1 << 20):
            chunks.append(chunk)
            size += len(chunk)
            if size > LARGEST_UNPACKED:
                raise arrays.too_large()
    return b"".join(chunks) if then is None else then(b"".join(chunks))
