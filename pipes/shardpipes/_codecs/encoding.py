"""Encoding values as bytes, by their field's extension. The same value always gives the same bytes."""

from __future__ import annotations

import gzip
import io
import json
import operator
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgpack
import numpy as np
import torch
from PIL import Image

from shardpipes._codecs import arrays, audio, images, table
from shardpipes._codecs.audio_encoding import encode_audio
from shardpipes._codecs.image_encoding import encode_image


class FileContents(bytes):
    """Bytes that are stored exactly as they are, whatever their field is called."""


def encode(field: str, value: Any) -> bytes:
    """Encode a value as the extension of its field says.

    Bytes are taken as already encoded, but those of a `.gz` field are compressed if they are not yet.
    """
    rest, _, extension = field.lower().rpartition(".")
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        if extension != "gz" or isinstance(value, FileContents) or table.is_gzipped(field, data):
            return data
    if extension == "gz":
        return gzip.compress(encode(rest, value), mtime=0)
    if isinstance(value, audio.Audio) and extension not in _ENCODERS:
        return encode_audio(extension, value)
    if isinstance(value, Image.Image) and extension not in images.EXTENSIONS and images.has_frames(value):
        raise TypeError("this image has several frames, which only an image format keeps. Name the field tif")
    return _ENCODERS.get(extension, _text_or_number)(value)


def _text_or_number(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, int | np.integer):
        return _whole_number(value)
    raise TypeError(
        f"this field's name does not say how to store a {type(value).__name__}. Pass bytes, or end the name "
        "in json, npy, png or the like"
    )


def _whole_number(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def _json(value: Any) -> bytes:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            json.loads(value)
        except ValueError:
            pass
        else:
            return value.encode()  # the caller has dumped it, as webdataset allows
    return json.dumps(value, default=_as_list).encode()


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be stored in this format")
    return value.tolist()


def _array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _written_by(write: Callable[[io.BytesIO, Any], object], value: Any) -> bytes:
    """Return the bytes that `write(stream, value)` writes."""
    stream = io.BytesIO()
    write(stream, value)
    return stream.getvalue()


def _npz(stream: io.BytesIO, value: Mapping[str, Any]) -> None:
    named = {name: _array(array) for name, array in value.items()}
    if any(array.dtype.hasobject for array in named.values()):
        raise TypeError("an array of objects would need a pickle")
    np.savez(stream, **named)


def _pth(stream: io.BytesIO, value: Any) -> None:
    # Without the clone, a view would be saved with the whole of the tensor that it views.
    torch.save(value.clone() if isinstance(value, torch.Tensor) else value, stream)


def _pt(value: Any) -> bytes:
    """Encode with `torch.save`, except text and whole numbers, since `pt` is also the code for Portuguese."""
    return _text_or_number(value) if isinstance(value, str | int | np.integer) else _written_by(_pth, value)


def _safetensors(value: Mapping[str, Any]) -> bytes:
    import safetensors.torch

    return safetensors.torch.save(
        {name: torch.as_tensor(tensor).contiguous() for name, tensor in value.items()}
    )


_GROUPS: dict[str, Callable[[Any], bytes]] = {
    "json jsn": _json,
    "cls cls2 index inx": _whole_number,
    "npy": partial(_written_by, lambda stream, value: np.save(stream, _array(value), allow_pickle=False)),
    "npz": partial(_written_by, _npz),
    "pkl pickle pyd": partial(pickle.dumps, protocol=4),
    "pth": partial(_written_by, _pth),
    "pt": _pt,
    "mp msg msgpack": partial(msgpack.packb, default=_as_list),
    "safetensors": _safetensors,
    "ten tb": arrays.encode_ten,
    **{extension: partial(encode_image, extension) for extension in images.EXTENSIONS},
}
_ENCODERS = {extension: encoder for names, encoder in _GROUPS.items() for extension in names.split()}
