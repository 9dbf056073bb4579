"""Conversations, with or without images, in rows for fine-tuning."""

from __future__ import annotations

import datetime
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

import shardpipes as sp
from shardgraphs._chat.batches import Collator
from shardgraphs._chat.encoder import Encoder
from shardgraphs._chat.stages import encoded, with_decoded_images
from shardgraphs._chat.tokens import length_of
from shardgraphs._shared import Weights, mixed


def conversations(
    urls: Any,
    *,
    tokenizer: Any,
    length: int = 4096,
    batch_size: int = 4,
    train: bool = True,
    packing: bool = True,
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
    """Batches of rows of whole conversations, with `labels` for the answers alone, and any `pixel_values`.

    Args:
        tokenizer: A fast tokenizer of transformers, or for images a processor. It may also be the name or the
            folder of a model.
        packing: Fill each row with conversations. Otherwise a row has one, is padded to the longest of its
            batch, and comes with an `attention_mask`.
        overlong: What to do with a conversation that is longer than a row. Dropped ones are counted.
        weights: The share of the tokens for each source, as for `text_packed`.
        messages_field: The field with the list of messages. In a tar it is looked for in the member `json`.
        ignore_fields: Fields of rows, messages or parts to leave out.
        chat_template: A Jinja template to use in place of the tokenizer's.
        chat_template_kwargs: Variables for the template, such as `enable_thinking`. A row's own come first.
        date: The date for a template that writes today's. It is fixed so that a run can resume on any day.
        image_folder: The folder or URL in which images are named. By default it is that of the sample's file.
        image_token: The token that stands for an image. By default it is the processor's, or `<image>`.
        image_tokens: How many of those stand for one image, if there is no processor.
        transform: A function from an RGB PIL image to a tensor, if there is no processor.
        exif_rotate: Turn each image as its EXIF orientation says.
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

    def rows_of(source: Any) -> sp.Pipe:
        samples = sp.graph("samples", source, train=train, on_error=on_error, **reading)
        pipe = encoded(samples, encoder.conversation, length, overlong, on_error)
        return pipe.bucket(length_of, max_total=length) if packing else pipe

    rows = mixed(rows_of, urls, weights, train=train, tokens=_length_of_row if packing else length_of)
    collator = Collator(encoder.tokenizer.pad_token_id or 0, encoder.vision)
    batches = with_decoded_images(rows, encoder.vision, on_error).batch(batch_size, drop_last)
    return batches.collate(partial(collator.packed, length) if packing else collator.padded)


def _length_of_row(row: list[dict[str, Any]]) -> int:
    return sum(map(length_of, row))
