"""The images of a conversation: finding them in a sample, making room for their tokens, and decoding them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import fsspec
import msgpack
import torch
from PIL import Image

import shardpipes as sp
from shardgraphs._chat import IMAGE_MARK, Message

_IMAGE_MEMBER = re.compile(r"(.*\.)?(jpe?g|png|webp)")
_LEADS_ELSEWHERE = re.compile(r"^([/\\]|\w+:)|::|(^|[/\\])\.\.([/\\]|$)")
"""It finds an absolute path, a URL, a chain of fsspec's, and a step up."""


@dataclass
class Vision:
    """What a model makes of an image."""

    token: str
    token_id: int
    tokens: int
    """How many tokens stand for one image."""
    transform: Callable[[Image.Image], Any]


def vision_of(processor: Any, token: str | None, tokens: int | None, transform: Any) -> Vision | None:
    """Combine the graph's options with what a processor says. Return `None` for a model of text alone."""
    if hasattr(processor, "image_processor"):
        token = token or processor.image_token
        tokens = tokens or _tokens_per_image(processor)
        transform = transform or partial(_pixel_values, processor.image_processor)
    if tokens is None and transform is None:
        return None
    if not isinstance(tokens, int) or tokens < 1 or not callable(transform):
        raise sp.GraphError(
            "For images, give both image_tokens and transform, or a processor as the tokenizer."
        )
    tokenizer, token = getattr(processor, "tokenizer", processor), token or IMAGE_MARK
    if len(ids := tokenizer.encode(token, add_special_tokens=False)) != 1:
        raise sp.GraphError(
            f"The image token {token!r} is not one token. Name the model's own with image_token."
        )
    return Vision(token, ids[0], tokens, transform)


def _tokens_per_image(processor: Any) -> int:
    token_id = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
    counts = {
        list(processor(text=[processor.image_token], images=[Image.new("RGB", size)])["input_ids"][0]).count(
            token_id
        )
        for size in ((224, 224), (1200, 400))
    }
    if len(counts) > 1:
        raise sp.GraphError(
            "This processor makes more tokens of some images than of others, so conversations cannot be "
            "packed before their images are decoded. Give image_tokens, and a transform to one size."
        )
    return counts.pop()


def _pixel_values(image_processor: Any, image: Image.Image) -> Any:
    return image_processor(images=image, return_tensors="pt")["pixel_values"][0]


def images_in(sample: Mapping[str, Any], record: Mapping[str, Any], folder: str | None) -> list[bytes | str]:
    """Return the bytes or the path of each image. Those in a tar's sample take the place of any paths."""
    if members := [
        name for name in sample if _IMAGE_MEMBER.fullmatch(name) and isinstance(sample[name], bytes)
    ]:
        return [bytes(sample[name]) for name in sorted(members, key=lambda name: (len(name), name))]
    found = record.get("images") or record.get("image") or []
    folder = os.path.dirname(sample.get("__url__", "")) if folder is None else folder
    return [_bytes_or_path(image, folder) for image in (found if isinstance(found, list) else [found])]


def _bytes_or_path(image: Any, folder: str) -> bytes | str:
    if isinstance(image, bytes):
        return bytes(image)
    path = image["path"] if isinstance(image, Mapping) else image
    if not isinstance(path, str) or _LEADS_ELSEWHERE.search(path):
        raise ValueError(f"an image must be named by a path within image_folder, not by {path!r:.80}")
    return f"{folder.rstrip('/')}/{path}" if folder else path


def with_image_tokens(messages: list[Message], count: int, vision: Vision | None) -> list[Message]:
    """Write the model's image token at each mark. If there is no mark, the images open the first question."""
    if vision is None:
        if count:
            raise ValueError("the sample has images. Give a processor, or image_tokens and transform")
        return messages
    messages = [one | {"content": one["content"].replace(IMAGE_MARK, vision.token)} for one in messages]
    if count and not any(vision.token in message["content"] for message in messages):
        question = next((message for message in messages if message["role"] == "user"), messages[0])
        question["content"] = f"{vision.token}\n" * count + question["content"]
    return messages


def decoded(transform: Callable[[Image.Image], Any], packed: bytes) -> list[torch.Tensor]:
    """Decode the images that `images_in` has found, which wait as one msgpack list."""
    pixels = []
    for image in msgpack.unpackb(packed):
        data = _read(image) if isinstance(image, str) else image
        pixels.append(torch.as_tensor(transform(sp.decode_image(data))))
    return pixels


def _read(url: str) -> bytes:
    """A missing image is a fault of the data, which may be skipped. A store that fails is not."""
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
        return bytes(filesystem.cat_file(path))
    except (FileNotFoundError, IsADirectoryError, ImportError):
        raise
    except Exception as error:
        raise sp.ShardError(f"its image {url!r} cannot be read: {error}") from error
