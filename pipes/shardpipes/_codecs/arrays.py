"""Codecs for arrays, tensors and serialised objects."""

from __future__ import annotations

import functools
import io
import math
import pickle
import re
import struct
import zipfile
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

LARGEST_UNPACKED = 1 << 30
"""The limit, in bytes, on what one field may unpack or decode to."""
_SMALL_NPY = 16 << 10
_TEN_MAGIC = b"~TenBin~"
_PICKLE_ADVICE = "Pickles can run code when loaded. If you trust these shards, pass allow_pickle=True."


def too_large() -> ValueError:
    return ValueError(f"it unpacks to more than the limit of {LARGEST_UNPACKED:,} bytes")


def decode_npy(data: bytes, allow_pickle: bool = False) -> NDArray[Any]:
    if not data.startswith(b"\x93NUMPY"):
        raise ValueError(f"not an npy file: it starts with {data[:24]!r}")
    length = data[8:10] if data[6:7] == b"\x01" else data[8:12]
    start = 8 + len(length) + int.from_bytes(length, "little")
    shape, fortran_order, dtype = _npy_header(data[6:start])
    if dtype.hasobject and not allow_pickle:
        raise ValueError(f"this array holds pickled objects. {_PICKLE_ADVICE}")
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data) - start:
        raise ValueError(f"it is too short for the shape {shape} that it claims")
    if dtype.hasobject or not dtype.itemsize or data[6] > 2:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    flat = np.frombuffer(data, dtype, math.prod(shape), start).copy()
    return flat.reshape(shape, order="F" if fortran_order else "C")


def decode_npys(column: list[bytes]) -> NDArray[Any] | None:
    """Decode many small npy files with identical headers at once, or return `None` for any others.

    The results are the rows of one array.
    """
    try:
        first, size = decode_npy(column[0]), len(column[0])
    except ValueError:
        return None  # it may hold pickled objects, which the caller may have allowed
    start = 10 + int.from_bytes(column[0][8:10], "little")
    usual = first.ndim and first.flags.c_contiguous and 0 < first.nbytes == size - start and column[0][6] == 1
    if not usual or size > _SMALL_NPY or set(map(len, column)) != {size}:
        return None
    rows = np.frombuffer(b"".join(column), np.uint8).reshape(-1, size)
    if (rows[:, :start] != rows[0, :start]).any():
        return None
    return rows[:, start:].copy().view(first.dtype).reshape(-1, *first.shape)


@functools.lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parse an npy header into its shape, whether it is in Fortran order, and its dtype.

    This is cached because parsing takes far longer than copying a small array, and a dataset has few distinct
    headers.
    """
    parse = np.lib.format.read_array_header_1_0 if header[0] == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = parse(io.BytesIO(header[2:]))
    if any(extent < 0 for extent in shape):
        raise ValueError(f"the shape {shape} is negative")
    return shape, fortran_order, dtype


def decode_npz(data: bytes, allow_pickle: bool = False) -> dict[str, NDArray[Any]]:
    with _open_zip_within_limit(data) as archive:
        return {
            name.removesuffix(".npy"): decode_npy(archive.read(name), allow_pickle)
            for name in archive.namelist()
        }


def _open_zip_within_limit(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(member.file_size for member in archive.infolist()) > max(LARGEST_UNPACKED, len(data)):
        raise too_large()
    return archive


def decode_pickle(data: bytes, allow_pickle: bool = False) -> Any:
    if not allow_pickle:
        raise ValueError(_PICKLE_ADVICE)
    return pickle.loads(data)


def decode_torch(data: bytes, allow_pickle: bool = False) -> Any:
    if data.startswith(b"PK"):
        _open_zip_within_limit(data).close()
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=not allow_pickle)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if allow_pickle or "weights_only" not in str(error):
            raise
        # torch's message advises options of its own, which `decode` does not have.
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
    problem = f"it needs {needed[1]}" if needed else "it is damaged, or it needs Python's own unpickler"
    raise ValueError(
        f"only tensors and plain values are loaded from a pth field, but {problem}. {_PICKLE_ADVICE}"
    )


def decode_msgpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def decode_safetensors(data: bytes) -> dict[str, torch.Tensor]:
    import safetensors.torch

    return safetensors.torch.load(data)


def decode_ten(data: bytes) -> list[NDArray[Any]]:
    """Decode webdataset's tenbin, where each array is a chunk of type and shape, then a chunk of values."""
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


def encode_ten(arrays: list[NDArray[Any]]) -> bytes:
    chunks = []
    for array in [arrays] if isinstance(arrays, np.ndarray) else map(np.asarray, arrays):
        if array.dtype.kind not in "iuf":
            raise TypeError(f"tenbin holds integers and floats, not {array.dtype}")
        code = array.dtype.str[1:]
        chunks.append(struct.pack(f"<8s8sQ{array.ndim}Q", code.encode(), b"", array.ndim, *array.shape))
        chunks.append(array.astype(code).tobytes())
    return b"".join(
        struct.pack("<8sQ", _TEN_MAGIC, len(chunk)) + chunk + bytes(-len(chunk) % 64) for chunk in chunks
    )
