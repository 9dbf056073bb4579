"""Videos and captions."""

from __future__ import annotations

from typing import Any

import shardpipes as sp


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
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(uint8 clips N×T×3×H×W, captions)`.

    Args:
        stride: Take every `stride`-th frame of one stretch. Without it, frames are spread over the video.
        train: Shuffle, and choose the frames at random. Otherwise take the middle ones.
        **reading: Any other option goes to the `samples` graph.
    """
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = pipe.decode(fields={text_field: "txt"}, only=text_field, on_error=on_error).decode_video(
        frames, field=video_field, stride=stride, size=image_size, random=train, on_error=on_error
    )
    return pipe.to_tuple(video_field, text_field, on_error=on_error).batch(batch_size, drop_last).collate()
