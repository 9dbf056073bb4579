"""The tokens and labels of a sample's conversations, and fitting them to a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

import shardpipes as sp
from shardgraphs._chat.marks import Span


class Tokens(NamedTuple):
    """One conversation. It crosses between processes twice, which is quicker as bytes than as arrays."""

    input_ids: bytes
    """An int32 for each token."""
    has_loss: bytes
    """A bool for each token."""
    images: list[Span]
    """The tokens of each image."""

    @property
    def length(self) -> int:
        return len(self.has_loss)


def length_of(sample: Mapping[str, Any]) -> int:
    conversations: list[Tokens] = sample["tokens"]
    return max(tokens.length for tokens in conversations)


def fit_to_row(length: int, sample: dict[str, Any], *, truncates: bool) -> dict[str, Any]:
    """Return the sample, cut to a row if it may be, or raise if it is too long."""
    if (total := length_of(sample)) <= length:
        return sample
    problem = f"the conversation has {total:,} tokens, and a row holds {length:,}"
    if not truncates:
        raise sp.SampleError(f'{problem}. Raise length, or set overlong to "truncate" or "drop".')
    cut = []
    for ids, has_loss, images in sample["tokens"]:
        kept = [image for image in images if image[1] <= length]  # an image is kept whole or not at all
        stop = min([length, *(start for start, _ in images[len(kept) :])])
        if not any(has_loss[:stop]):
            raise sp.SampleError(f"{problem}, which end before its first answer.")
        cut.append(Tokens(ids[: 4 * stop], has_loss[:stop], kept))
    return sample | {"tokens": cut, "images": msgpack.packb(msgpack.unpackb(sample["images"])[: len(kept)])}
