"""Conversations, with or without images, packed into rows for fine-tuning."""

from __future__ import annotations

import importlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import msgpack
import numpy as np
import torch

import shardpipes as sp
from shardgraphs._chat import IGNORED, Chat, messages_of, without_nulls
from shardgraphs._chat_images import Vision, decoded, images_in, vision_of, with_image_tokens


def conversations(
    urls: Any,
    *,
    tokenizer: Any,
    length: int = 4096,
    batch_size: int = 4,
    train: bool = True,
    overlong: Literal["raise", "truncate", "drop"] = "raise",
    messages_field: str = "messages;conversations",
    chat_template: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    image_token: str | None = None,
    image_tokens: int | None = None,
    transform: Callable[..., Any] | None = None,
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of rows of whole conversations, with `labels` for the answers alone, and any `pixel_values`.

    Args:
        tokenizer: A fast tokenizer of transformers, or for images a processor such as LLaVA's. It may also be
            the name or the folder of a model.
        overlong: What to do with a conversation that is longer than a row. Dropped ones are counted.
        messages_field: The field with the list of messages. In a tar it is looked for in the member `json`.
        chat_template: A Jinja template to use in place of the tokenizer's.
        image_folder: The folder or URL in which images are named. By default it is that of the sample's file.
        image_token: The token that stands for a part of an image. By default it is the processor's, or
            `<image>`.
        image_tokens: How many of those stand for one image, if there is no processor.
        transform: A function from an RGB PIL image to a tensor, if there is no processor.
        **reading: Any other option goes to the `samples` graph.
    """
    if overlong not in ("raise", "truncate", "drop"):
        raise sp.GraphError(f'overlong must be "raise", "truncate" or "drop", not {overlong!r}.')
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = importlib.import_module("transformers").AutoProcessor.from_pretrained(tokenizer)
    chat, vision = (
        _chat_of(tokenizer, chat_template),
        vision_of(tokenizer, image_token, image_tokens, transform),
    )
    if not chat.ends_answers():
        warnings.warn(
            "The chat template ends an answer with no special token, so the model cannot learn to stop. "
            "Pass a chat_template that does.",
            stacklevel=3,
        )
    encoding = reading.get("encoding")
    folder = None if image_folder is None else os.fspath(image_folder)
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = pipe.map(
        partial(tokenize, chat, vision, messages_field.split(";"), folder, encoding),
        on_error=on_error,
        seed=False,
    )
    fit = partial(fit_to_row, length, vision, truncates=overlong == "truncate")
    pipe = pipe.map(fit, on_error="raise" if overlong == "raise" else sp.Skip(share=1), seed=False)
    pipe = pipe.bucket(_length, max_total=length)
    if vision is not None:  # only the encoded images have waited to be packed
        pipe = pipe.decode(
            fields={"images": partial(decoded, vision.transform)}, only="images", on_error=on_error
        )
    return pipe.batch(batch_size, drop_last).collate(partial(_rows, length, chat.tokenizer.pad_token_id or 0))


def _chat_of(processor: Any, template: str | None) -> Chat:
    tokenizer = getattr(processor, "tokenizer", processor)
    if not getattr(tokenizer, "is_fast", False):
        raise sp.GraphError(
            f"tokenizer must be a fast tokenizer or a processor of transformers: {processor!r:.40}"
        )
    if template is None and processor is not tokenizer and processor.chat_template:
        return Chat(tokenizer, processor.chat_template, wants_parts=True)
    if template is None and not tokenizer.chat_template:
        raise sp.GraphError(
            "The tokenizer has no chat template. Use an instruction model's, or pass chat_template."
        )
    return Chat(tokenizer, template, wants_parts=False)


def tokenize(
    chat: Chat,
    vision: Vision | None,
    fields: list[str],
    folder: str | None,
    encoding: str | None,
    sample: Mapping[str, Any],
) -> dict[str, Any]:
    """Return a sample's tokens and labels, and its images still encoded."""
    record: Any = sample
    if isinstance(member := sample.get("json"), bytes):
        record = json.loads(member if encoding is None else member.decode(encoding))
    elif isinstance(member, dict | list) and not any(field in sample for field in fields):
        record = member  # the source has decoded it
    record = {fields[0]: record} if isinstance(record, list) else record
    if (turns := next(filter(None, (_at_path(record, field) for field in fields)), None)) is None:
        raise ValueError(f"it has no messages under {' or '.join(fields)}. Its fields are {list(record)}")
    images = images_in(sample, record, folder)
    turns, tools = (
        json.loads(one) if isinstance(one, str) and one[:1] == "[" else one
        for one in (turns, record.get("tools"))
    )
    if sample.get("__url__", "").endswith(".parquet"):
        turns, tools = without_nulls([turns, tools])
    messages = messages_of(turns)
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record["system"]})
    tokens, labels = chat.encode(with_image_tokens(messages, len(images), vision), tools or None)
    if vision is not None:
        if (is_image := tokens == vision.token_id).sum() != len(images):
            raise ValueError(
                f"it has {len(images)} image(s), and {is_image.sum()} place(s) for one in its text"
            )
        copies = np.where(is_image, vision.tokens, 1)
        tokens, labels = tokens.repeat(copies), np.where(is_image, IGNORED, labels).repeat(copies)
    labels[0] = IGNORED  # a model would predict it from the conversation before this one
    names = {name: sample[name] for name in ("__key__", "__url__") if name in sample}
    return names | {"input_ids": tokens, "labels": labels, "images": msgpack.packb(images)}


def _at_path(record: Mapping[str, Any], name: str) -> Any:
    """Return a field, or else the value at a path such as "json.meta.turns", or `None`."""
    value: Any = record
    for part in [name] if name in record else name.removeprefix("json.").split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def fit_to_row(
    length: int, vision: Vision | None, sample: dict[str, Any], *, truncates: bool
) -> dict[str, Any]:
    """Return the conversation, cut to a row if it may be, or raise if it is too long."""
    if (total := _length(sample)) <= length:
        return sample
    problem = f"the conversation has {total:,} tokens, and a row holds {length:,}"
    if not truncates:
        raise sp.SampleError(f'{problem}. Raise length, or set overlong to "truncate" or "drop".')
    if vision is not None:  # an image is kept whole or not at all
        places = (sample["input_ids"][:length] == vision.token_id).nonzero()[0]
        kept, rest = divmod(len(places), vision.tokens)
        length = int(places[-rest]) if rest else length
        sample = sample | {"images": msgpack.packb(msgpack.unpackb(sample["images"])[:kept])}
    if (sample["labels"][:length] == IGNORED).all():
        raise sp.SampleError(f"{problem}, which end before its first answer.")
    return sample | {name: sample[name][:length] for name in ("input_ids", "labels")}


def _length(sample: Mapping[str, Any]) -> int:
    return len(sample["input_ids"])


def _rows(length: int, pad_id: int, rows: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """Make a batch as `pack(fields=...)` and `collate` do, with the images in their order."""
    tokens, labels, positions, documents = ids = np.zeros((4, len(rows), length), np.int64)
    tokens[:], labels[:], boundaries = pad_id, IGNORED, [0]
    for row, samples in enumerate(rows):
        start = 0
        for number, sample in enumerate(samples, 1):
            place = row, slice(start, start := start + _length(sample))
            tokens[place], labels[place] = sample["input_ids"], sample["labels"]
            positions[place], documents[place] = np.arange(_length(sample)), number
            boundaries.append(row * length + start)
        boundaries += [(row + 1) * length] * (start < length)
    names = "input_ids", "labels", "position_ids", "document_ids"
    batch: dict[str, Any] = dict(zip(names, torch.from_numpy(ids), strict=True))
    batch |= {
        "cu_seqlens": torch.tensor(boundaries, dtype=torch.int32),
        "max_seqlen": int(np.diff(boundaries).max()),
    }
    images = [
        image
        for samples in rows
        for one in samples
        if isinstance(one["images"], list)
        for image in one["images"]
    ]
    return batch | {"pixel_values": torch.stack(images)} if images else batch
