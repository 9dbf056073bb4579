"""Writing documents as Megatron's `.bin` and `.idx`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardpipes._formats.tokens.dtypes import CODES
from shardpipes._formats.tokens.megatron_index import index_bytes
from shardpipes._formats.tokens.token_format import index_url
from shardpipes._io import objects

Joined: TypeAlias = tuple[NDArray[Any], NDArray[np.int32]]
"""The tokens of some documents end to end, and the length of each."""


def dtype_for(largest_token: int) -> np.dtype[Any]:
    return np.dtype("<u2" if largest_token < 2**16 else "<i4")


def joined(dtype: np.dtype[Any], documents: list[NDArray[Any]]) -> Joined:
    lengths = np.array(list(map(len, documents)), np.int32)
    return np.concatenate(documents, out=np.empty(lengths.sum(), dtype), casting="unsafe"), lengths


def write_tokens(url: str, dtype: np.dtype[Any], parts: Iterable[Joined]) -> Iterator[Joined]:
    """Give each part once it is written. The `.bin` appears last, so it is never seen without its `.idx`."""
    file, lengths = objects.NewFile(url, None, overwrite=True), [np.zeros(0, np.int32)]
    try:
        for part in parts:
            file.write(part[0].tobytes())
            lengths.append(part[1].copy())
            yield part
        if objects.exists(url, None):
            objects.remove(url, None)
        objects.write(index_url(url), None, index_bytes(CODES[dtype], np.concatenate(lengths)))
        file.publish()
    finally:
        file.discard()
