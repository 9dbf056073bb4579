"""Arrays, tensors and packed objects."""

from __future__ import annotations

import functools
import io
import math
import pickle
import struct
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_TEN_MAGIC = b"~TenBin~"
_OPT_IN = "Pickles can run code when loaded. If you trust these shards, use decode(allow_pickle=True)."


def decode_npy(data: bytes, allow_pickle: bool = False) -> NDArray[Any]:
    if data.startswith(b"\x93NUMPY\x01\x00"):
        start = 10 + int.from_bytes(data[8:10], "little")
        shape, fortran_order, dtype = _npy_header(data[8:start])
        if dtype.hasobject and not allow_pickle:
            raise ValueError(f"this array holds pickled objects. {_OPT_IN}")
        if dtype.itemsize and not dtype.hasobject:
            flat = np.frombuffer(data, dtype, math.prod(shape), start).copy()
            return flat.reshape(shape, order="F" if fortran_order else "C")
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)


@functools.lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Cached: parsing takes far longer than copying a small array, and a dataset has few distinct headers."""
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    if any(extent < 0 for extent in shape):
        raise ValueError(f"the shape {shape} is negative")
    return shape, fortran_order, dtype


def decode_npz(data: bytes, allow_pickle: bool = False) -> dict[str, NDArray[Any]]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=allow_pickle) as archive:
        return dict(archive)


def decode_pickle(data: bytes, allow_pickle: bool = False) -> Any:
    if not allow_pickle:
        raise ValueError(_OPT_IN)
    return pickle.loads(data)


def decode_torch(data: bytes, allow_pickle: bool = False) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)


def decode_msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


def decode_safetensors(data: bytes) -> dict[str, torch.Tensor]:
    import safetensors.torch

    return safetensors.torch.load(data)


def decode_ten(data: bytes) -> list[NDArray[Any]]:
    """webdataset's tenbin: for each array a chunk with its type and shape, and a chunk with its values."""
    chunks = []
    at = 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sQ", data, at)
        if magic != _TEN_MAGIC or at + 16 + size > len(data):
            raise ValueError(f"no whole tenbin chunk starts at byte {at}")
        chunks.append(data[at + 16 : at + 16 + size])
        at += 16 + -(-size // 64) * 64
    arrays = []
    for header, values in zip(chunks[::2], chunks[1::2], strict=True):
        code, _, rank = struct.unpack_from("<8s8sQ", header)
        shape = struct.unpack_from(f"<{rank}Q", header, 24)
        arrays.append(np.frombuffer(values, code.rstrip(b"\0").decode()).reshape(shape).copy())
    return arrays
