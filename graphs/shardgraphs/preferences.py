"""Pairs of a chosen and a rejected answer, for DPO and its relatives."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import shardpipes as sp
from shardgraphs._chat.batches import Collator
from shardgraphs._chat.encoder import Encoder
from shardgraphs._chat.stages import encoded, with_decoded_images
from shardgraphs._shared import Weights, mixed


def preferences(
    urls: Any,
    *,
    tokenizer: Any,
    length: int = 4096,
    batch_size: int = 4,
    train: bool = True,
    overlong: Literal["raise", "truncate", "drop"] = "raise",
    weights: Weights = None,
    messages_field: str = "messages;conversations",
    ignore_fields: Iterable[str] | str = (),
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    date: datetime.date | str = "2024-07-26",
    image_folder: str | os.PathLike[str] | None = None,
    image_token: str | None = None,
    image_tokens: int | None = None,
    transform: Callable[..., Any] | None = None,
    exif_rotate: bool = False,
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of N pairs as 2N padded rows of `input_ids`, `attention_mask` and `completion_mask`.

    The chosen conversations come first, and then the rejected ones in the same order, as TRL's `DPOTrainer`
    takes them. The options that are not described here are those of `conversations`.

    Args:
        length: The most tokens that a prompt and one of its answers may have.
        weights: The share of the pairs for each source.
        messages_field: The field with the messages of the prompt, for rows that have no `prompt`.
        **reading: Any other option goes to the `samples` graph.
    """
    encoder = Encoder(
        tokenizer,
        messages_field=messages_field,
        ignore_fields=ignore_fields,
        encoding=reading.get("encoding"),
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        date=date,
        image_folder=image_folder,
        image_token=image_token,
        image_tokens=image_tokens,
        transform=transform,
        exif_rotate=exif_rotate,
    )

    def pairs_of(source: Any) -> sp.Pipe:
        samples = sp.graph("samples", source, train=train, on_error=on_error, **reading)
        return encoded(samples, encoder.pair, length, overlong, on_error)

    pairs = with_decoded_images(mixed(pairs_of, urls, weights, train=train), encoder.vision, on_error)
    collator = Collator(encoder.tokenizer.pad_token_id or 0, encoder.vision)
    return pairs.batch(batch_size, drop_last).collate(collator.pairs)
