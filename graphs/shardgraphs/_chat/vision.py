"""What a model makes of an image: the tokens that stand for it, and its tensors."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgpack
import torch
from PIL import ExifTags, Image

import shardpipes as sp
from shardgraphs._chat.images import EncodedImage, bytes_of
from shardgraphs._chat.messages import IMAGE_MARK

Tensors = dict[str, torch.Tensor]
_TRIED_SIZES = (224, 224), (1200, 400), (60, 90)


class Vision(ABC):
    """A conversation is packed with room for its images' tokens, and the images are decoded afterwards."""

    def __init__(self, tokenizer: Any, token: str, exif_rotate: bool) -> None:
        if len(ids := tokenizer.encode(token, add_special_tokens=False)) != 1:
            raise sp.GraphError(
                f"The image token {token!r} is not one token. Name the model's own with image_token."
            )
        self.token, self.token_id, self._exif_rotate = token, ids[0], exif_rotate
        self.spelled_out = [
            number for letter in token for number in tokenizer.encode(letter, add_special_tokens=False)
        ]
        """The tokens of the image token's text, for an answer that quotes it."""
        self.token_types: dict[str, dict[int, int]] = {}
        """For each input such as `token_type_ids`, the tokens for which it is not 0."""

    @abstractmethod
    def expansions(self, images: list[EncodedImage]) -> list[str]:
        """Return the text that takes the place of the image token, for each image of a conversation."""

    @abstractmethod
    def tensors(self, image: Image.Image, expansion: str) -> Tensors:
        """Return the model's inputs for one image, with a first dimension along which a batch joins them."""

    def joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(tensors)

    def decoded(self, packed: bytes) -> list[Tensors]:
        """Decode a conversation's images, which wait with their expansions as one msgpack list."""
        return [
            self.tensors(sp.decode_image(bytes_of(image), exif_rotate=self._exif_rotate), expansion)
            for image, expansion in msgpack.unpackb(packed)
        ]


class TransformVision(Vision):
    """The user says how many tokens an image takes, and makes its tensor."""

    def __init__(
        self, tokenizer: Any, token: str, exif_rotate: bool, count: int, transform: Callable[..., Any]
    ) -> None:
        super().__init__(tokenizer, token, exif_rotate)
        self._count, self._transform = count, transform

    def expansions(self, images: list[EncodedImage]) -> list[str]:
        return [self.token * self._count] * len(images)

    def tensors(self, image: Image.Image, expansion: str) -> Tensors:
        return {"pixel_values": torch.as_tensor(self._transform(image))[None]}


class ProcessorVision(Vision):
    """A processor of transformers gives both. Its tokens for an image depend on the image's size alone."""

    def __init__(self, processor: Any, token: str, exif_rotate: bool) -> None:
        super().__init__(processor.tokenizer, token, exif_rotate)
        self._processor = processor
        tried = [self._processed(token, [Image.new("RGB", size)]) for size in _TRIED_SIZES]
        for inputs in tried:
            for name in filter(_is_token_type, inputs):
                pairs = zip(inputs["input_ids"][0].tolist(), inputs[name][0].tolist(), strict=True)
                if types := {number: kind for number, kind in pairs if kind}:
                    self.token_types[name] = self.token_types.get(name, {}) | types
        self.expansions_tried = list(map(self._text_of, tried))
        if not self._expands_like_this(1):
            raise sp.GraphError(
                f"{type(processor).__name__} does more to a text than to expand {token!r}. Name the token "
                "that it expands with image_token, or give image_tokens and transform."
            )
        self._takes_several = self._expands_like_this(2)

    def expansions(self, images: list[EncodedImage]) -> list[str]:
        if len(images) > 1 and not self._takes_several:
            raise ValueError(
                f"it has {len(images)} images, and this processor treats an image differently beside others"
            )
        if len(set(self.expansions_tried)) == 1:  # so no file needs to be read yet
            return self.expansions_tried[:1] * len(images)
        return [_expansion(self, self._size_of(image)) for image in images]

    def expansion_for(self, size: tuple[int, int]) -> str:
        return self._text_of(self._processed(self.token, [Image.new("RGB", size)]))

    def tensors(self, image: Image.Image, expansion: str) -> Tensors:
        inputs = self._processed(self.token, [image])
        if self._text_of(inputs) != expansion:
            raise ValueError(
                f"the processor makes other tokens of an image of {image.size} than it had shown"
            )
        return {
            name: torch.as_tensor(value)
            for name, value in inputs.items()
            if name not in ("input_ids", "attention_mask") and not _is_token_type(name)
        }

    def joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """An image with fewer tiles or pixels than another is filled up with zeros, as processors do."""
        largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        batch = tensors[0].new_zeros(sum(map(len, tensors)), *largest)
        for room, tensor in zip(batch.split(list(map(len, tensors))), tensors, strict=True):
            room[tuple(map(slice, tensor.shape))] = tensor
        return batch

    def _processed(self, text: str, images: list[Image.Image]) -> Any:
        return self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    def _text_of(self, inputs: Any) -> str:
        return str(
            self._processor.tokenizer.decode(inputs["input_ids"][0], clean_up_tokenization_spaces=False)
        )

    def _expands_like_this(self, count: int) -> bool:
        images = [Image.new("RGB", size) for size in _TRIED_SIZES[:count]]
        theirs = self._processed("Look:\n" + f"{self.token}\nhere " * count, images)["input_ids"][0].tolist()
        text = "Look:\n" + "".join(f"{expansion}\nhere " for expansion in self.expansions_tried[:count])
        return bool(self._processor.tokenizer.encode(text, add_special_tokens=False) == theirs)

    def _size_of(self, image: EncodedImage) -> tuple[int, int]:
        with Image.open(io.BytesIO(bytes_of(image))) as file:
            is_turned = self._exif_rotate and file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (file.height, file.width) if is_turned else file.size


_expansion = lru_cache(4096)(ProcessorVision.expansion_for)


def _is_token_type(name: str) -> bool:
    return name.endswith("token_type_ids")


def vision_of(
    processor: Any, token: str | None, count: int | None, transform: Any, exif_rotate: bool
) -> Vision | None:
    """Combine the graph's options with what a processor says. Return `None` for a model of text alone."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if hasattr(processor, "image_processor"):
        token = token or str(processor.image_token)
        if count is None or transform is None:
            own = ProcessorVision(processor, token, exif_rotate)
            if count is None and transform is None:
                return own
            if len(set(own.expansions_tried)) == 1 and not own.expansions_tried[0].replace(token, ""):
                count = count or own.expansions_tried[0].count(token)
                transform = transform or partial(_pixel_values, processor.image_processor)
    if count is None and transform is None:
        return None
    if not isinstance(count, int) or count < 1 or not callable(transform):
        raise sp.GraphError(
            "For images, give both image_tokens and transform, or a processor as the tokenizer."
        )
    return TransformVision(tokenizer, token or IMAGE_MARK, exif_rotate, count, transform)


def _pixel_values(image_processor: Any, image: Image.Image) -> Any:
    return image_processor(images=image, return_tensors="pt")["pixel_values"][0]
