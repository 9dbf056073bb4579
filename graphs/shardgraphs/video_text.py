"""Videos and captions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import shardpipes as sp
from shardgraphs._shared import Normalize, transformed, with_decoded


def video_text(
    urls: Any,
    *,
    batch_size: int = 8,
    frames: int = 8,
    stride: int | None = None,
    image_size: int = 224,
    train: bool = True,
    video_field: str = "mp4;webm;mkv;mov;avi",
    text_field: str = "txt",
    normalize: Normalize = False,
    transform: Callable[..., Any] | None = None,
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(uint8 clips N×T×3×H×W, captions)`.

    Args:
        stride: Take every `stride`-th frame of one stretch. Without it, frames are spread over the video.
        train: Shuffle, and choose the frames at random. Otherwise take the middle ones.
        normalize: Give float32 clips, standardised with ImageNet's statistics or with `(mean, std)`.
        transform: A function from a uint8 clip T×3×H×W to a tensor.
        **reading: Any other option goes to the `samples` graph.
    """
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = with_decoded(pipe, {text_field: "txt"}, on_error, reading).decode_video(
        frames, field=video_field, stride=stride, size=image_size, random=train, on_error=on_error
    )
    pipe = pipe.to_tuple(video_field, text_field, expect=[None, "text"], on_error=on_error)
    return transformed(pipe, transform, normalize).batch(batch_size, drop_last).collate()
