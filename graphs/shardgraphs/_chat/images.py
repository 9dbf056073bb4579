"""Finding the images of a conversation in its sample, and their places in its messages."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import fsspec

import shardpipes as sp
from shardgraphs._chat.messages import IMAGE_MARK, ImagePlace, Message

EncodedImage = bytes | str
"""The bytes of an image's file, or its path."""

_IMAGE_MEMBER = re.compile(r"(?:(.*)\.)?(?:jpe?g|png|webp|gif|bmp|tiff?|avif)", re.IGNORECASE)
_LEADS_ELSEWHERE = re.compile(r"^([/\\]|\w+:)|::|(^|[/\\])\.\.([/\\]|$)")
"""It finds an absolute path, a URL, a chain of fsspec's, and a step up."""


def images_in(
    sample: Mapping[str, Any], record: Mapping[str, Any], messages: list[Message], folder: str | None
) -> list[EncodedImage]:
    """Return the images in the order of their places. Those in a tar's sample replace any paths."""
    listed: Any = next(filter(None, map(record.get, ("images", "image", "image_path", "image_url"))), [])
    listed = list(listed) if isinstance(listed, list) else [listed]
    sources = [part.source for message in messages for part in message.parts if isinstance(part, ImagePlace)]
    if any(source is not None for source in sources):
        if listed and len(listed) not in (sources.count(None), len(sources)):
            raise ValueError(f"it lists {len(listed)} image(s), and its messages have {len(sources)}")
        if len(listed) != len(sources):
            listed = [listed.pop(0) if one is None and listed else one for one in sources]
    if members := _members(sample, listed):
        return [bytes(sample[name]) for name in members]
    folder = os.path.dirname(sample.get("__url__", "")) if folder is None else folder
    return [_bytes_or_path(image, folder) for image in listed]


def _members(sample: Mapping[str, Any], listed: list[Any]) -> list[str]:
    """Return a tar's images as the row names them, or else by their own names, with 2 ahead of 10."""
    stems = {
        name: found[1] or ""
        for name in sample
        if (found := _IMAGE_MEMBER.fullmatch(name)) and isinstance(sample[name], bytes)
    }
    members = sorted(stems, key=lambda name: (len(stems[name]), stems[name], name))
    named = [
        max((name for name in members if f".{path}".endswith(f".{name}")), key=len, default="")
        for path in listed
        if members and isinstance(path, str)
    ]
    return named if sorted(named) == sorted(members) else members


def _bytes_or_path(image: Any, folder: str) -> EncodedImage:
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path") or image.get("url")
    if isinstance(image, bytes):
        return bytes(image)
    if isinstance(image, str):
        if image.startswith("data:"):
            return base64.b64decode(image.partition(",")[2])
        whole_folder = folder if "://" in folder else os.path.abspath(folder)
        path = image.removeprefix("file://").removeprefix(f"{whole_folder.rstrip('/')}/")
        if not _LEADS_ELSEWHERE.search(path):
            return f"{folder.rstrip('/')}/{path}" if folder else path
    raise ValueError(f"an image must be named by a path within image_folder, not by {image!r:.80}")


def with_marks_as_places(messages: list[Message]) -> list[Message]:
    """Make a place for an image of each `<image>` in a prompt. In an answer it is only text."""
    return [
        message if message.role == "assistant" else replace(message, parts=_split_at_marks(message.parts))
        for message in messages
    ]


def _split_at_marks(parts: list[str | ImagePlace]) -> list[str | ImagePlace]:
    split: list[str | ImagePlace] = []
    for part in parts:
        if isinstance(part, str) and IMAGE_MARK in part:
            texts = filter(None, re.split(f"({IMAGE_MARK})", part))
            split += [ImagePlace(separator="") if text == IMAGE_MARK else text for text in texts]
        else:
            split.append(part)
    return split


def with_places(messages: list[Message], count: int, token: str) -> list[Message]:
    """If no message has a place for the images, nor the model's own token, they open the first question."""
    parts = [part for message in messages if message.role != "assistant" for part in message.parts]
    if not count or any(isinstance(part, ImagePlace) or token in part for part in parts):
        return messages
    at = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
    question = replace(messages[at], parts=[*[ImagePlace()] * count, *messages[at].parts])
    return [*messages[:at], question, *messages[at + 1 :]]


def bytes_of(image: EncodedImage) -> bytes:
    """A missing image is a fault of the data, which may be skipped. A store that fails is not."""
    if isinstance(image, bytes):
        return image
    try:
        filesystem, path = fsspec.core.url_to_fs(image)
        return bytes(filesystem.cat_file(path))
    except (FileNotFoundError, IsADirectoryError, ImportError):
        raise
    except Exception as error:
        raise sp.ShardError(f"its image {image!r} cannot be read: {error}") from error
