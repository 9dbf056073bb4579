"""Showing the pictures and sounds among a sample's values, as HTML elements that embed their data."""

from __future__ import annotations

import base64
import io
import math
import wave
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from shardpipes._codecs.audio import Audio
from shardpipes._codecs.images import open_image
from shardpipes._codecs.pictures import in_mode, is_deep_grey
from shardpipes._markup import Html, joined, tag

_THUMBNAIL_PIXELS = 128
_MOST_FRAMES = 8
_MOST_SECONDS = 30
"""Decoded audio is cut off after this many seconds."""
_LARGEST_SOUND_BYTES = 4 << 20
_IMAGE_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF"
_SOUND_TYPES = {b"RIFF": "wav", b"fLaC": "flac", b"OggS": "ogg", b"ID3": "mpeg", b"\xff\xfb": "mpeg"}
"""The MIME subtype of a sound file, by its first bytes."""


def media(value: Any) -> Html | None:
    """Return thumbnails or an audio player for a value, or `None` if it is neither a picture nor a sound."""
    if isinstance(value, Audio):
        return _player(_wav(value), "wav") if is_array(value.samples) and value.samples.ndim <= 2 else None
    if isinstance(value, bytes) and not _is_image_file(value):
        return _encoded_sound(value)
    return joined(map(_thumbnail, pictures)) if (pictures := pictures_in(value)) else None


def pictures_in(value: Any) -> list[Image.Image]:
    """Return the image that a value holds, or some frames of its video, or nothing."""
    if isinstance(value, bytes) and _is_image_file(value):
        try:
            return [open_image(value, "RGB")]
        except Exception:  # whoever looks into a dataset wants to see its damaged samples too
            return []
    if isinstance(value, Image.Image) and min(value.size):
        return [_to_image(np.asarray(value)[..., None]) if is_deep_grey(value) else value]
    if not is_array(value) or value.ndim not in (3, 4) or min(value.shape) == 0:
        return []
    frames = value[None] if value.ndim == 3 else value[:: math.ceil(len(value) / _MOST_FRAMES)]
    frames = frames.detach().cpu().double().numpy() if isinstance(frames, torch.Tensor) else frames
    # Tensors have their channels first as a rule, and arrays last.
    channels_first, channels_last = (frames.shape[axis] in (1, 3, 4) for axis in (1, 3))
    if not (channels_first or channels_last):
        return []
    if channels_first and (isinstance(value, torch.Tensor) or not channels_last):
        frames = frames.transpose(0, 2, 3, 1)
    eight_bits = str(value.dtype).endswith("uint8")
    return [_to_image(frame.astype(np.uint8) if eight_bits else frame) for frame in frames]


def is_array(value: Any) -> bool:
    """Return whether the value is a dense tensor or array of real numbers that can be read."""
    if isinstance(value, torch.Tensor):
        return not (value.is_meta or value.is_complex() or value.is_sparse or value.is_nested)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _is_image_file(data: bytes) -> bool:
    return data.startswith(_IMAGE_SIGNATURES) and data[8:12] != b"WAVE"


def _encoded_sound(data: bytes) -> Html | None:
    """Return an audio player for the bytes of a file, if its format is recognised."""
    kind = next((kind for signature, kind in _SOUND_TYPES.items() if data.startswith(signature)), None)
    kind = "mp4" if data.startswith(b"ftypM4A", 4) else kind
    return _player(data, kind) if kind and len(data) <= _LARGEST_SOUND_BYTES else None


def _to_image(pixels: NDArray[Any]) -> Image.Image:
    """Turn an array with its channels last into an image.

    Values that are neither bytes nor between 0 and 1, such as normalised ones, are stretched to fit.
    """
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        least, most = min(pixels.min(), 0), max(pixels.max(), 1)
        pixels = np.rint((pixels - least) * 255 / (most - least)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _thumbnail(image: Image.Image) -> Html:
    small, stream = in_mode(image, "RGB").copy(), io.BytesIO()
    small.thumbnail((2 * _THUMBNAIL_PIXELS, 2 * _THUMBNAIL_PIXELS))
    small.save(stream, "JPEG", quality=80)
    width = max(small.width * (_THUMBNAIL_PIXELS / max(small.size)), 1)
    style = f"width:{width:.0f}px;display:inline-block;margin:0 2px 0 0;border-radius:4px"
    return tag("img", src=_data_url(stream.getvalue(), "image/jpeg"), style=style, alt="")


def _wav(audio: Audio) -> bytes:
    """Return the start of the audio as a 16-bit mono WAV file."""
    samples = torch.atleast_2d(torch.as_tensor(audio.samples))[:, : _MOST_SECONDS * audio.rate]
    mono = samples.detach().cpu().float().mean(0).nan_to_num().clamp(-1, 1)
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, audio.rate, len(mono), "NONE", ""))
        file.writeframes((mono * 32767).short().numpy().tobytes())
    return stream.getvalue()


def _player(data: bytes, kind: str) -> Html:
    return tag("audio", controls="", src=_data_url(data, f"audio/{kind}"), style="height:32px;width:240px")


def _data_url(data: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
