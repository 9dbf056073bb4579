"""Stages that decode sound and video."""

from __future__ import annotations

from functools import partial

from shardpipes._codecs import audio, video
from shardpipes._errors import import_extra
from shardpipes._graph import checks
from shardpipes._graph.pipe import Pipe
from shardpipes._graph.registry import builtin
from shardpipes._graph.skip_policy import OnError
from shardpipes._model.keyed_random import mix
from shardpipes._transforms.decode import DecodedField, add_field_decoder


@builtin
def decode_audio(
    pipe: Pipe,
    rate: int | None = None,
    *,
    field: str = audio.FIELDS,
    mono: bool = False,
    max_seconds: float | None = None,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded sound with an `sp.Audio` of its `samples` and their `rate`. Needs the `audio` extra.

    Args:
        rate: Resample to this many samples per second.
        mono: Average the channels, and leave out the channel dimension.
        max_seconds: Decode at most this many seconds from the start.
    """
    name = "decode_audio"
    import_extra("soundfile", "audio")  # import it now, so that workers inherit the module
    rate = None if rate is None else checks.whole_number(name, "rate", rate, least=1)
    mono = checks.flag(name, "mono", mono)
    max_seconds = None if max_seconds is None else checks.seconds(name, "max_seconds", max_seconds)
    codec = partial(_decode_audio, rate, mono, max_seconds)
    return add_field_decoder(pipe, name, field, codec, on_error)


@builtin
def decode_video(
    pipe: Pipe,
    frames: int | None = None,
    *,
    field: str = video.FIELDS,
    stride: int | None = None,
    size: int | None = None,
    random: bool = False,
    on_error: OnError = "raise",
) -> Pipe:
    """Replace an encoded video with some of its frames, a uint8 tensor T×3×H×W. Needs the `video` extra.

    Args:
        frames: How many frames to take, or `None` for all. A video that is too short repeats frames.
        stride: Take a clip of every `stride`-th frame. Without a stride, frames are spread over the video.
        size: Scale the shorter side to this many pixels, and crop the central square.
        random: Start the clip at a random frame or, without a stride, draw each frame from its own part of
            the video. By default the middle is taken.
    """
    name = "decode_video"
    import_extra("av", "video")
    frames = None if frames is None else checks.whole_number(name, "frames", frames, least=1)
    stride = None if stride is None else checks.whole_number(name, "stride", stride, least=1)
    size = None if size is None else checks.whole_number(name, "size", size, least=1)
    codec = partial(_decode_video, frames, stride, size, checks.flag(name, "random", random))
    return add_field_decoder(pipe, name, field, codec, on_error)


def _decode_audio(
    rate: int | None, mono: bool, seconds: float | None, data: bytes, seed: int
) -> DecodedField:
    return audio.decode_audio(data, rate, mono, seconds), {}


def _decode_video(
    frames: int | None, stride: int | None, size: int | None, random: bool, data: bytes, seed: int
) -> DecodedField:
    def fraction(draw: int) -> float:
        """Return a number in [0, 1) that says where to choose within a range of frames."""
        return (mix(seed + draw) >> 11) / 2**53 if random else 0.5

    def choose_frames(count: int) -> list[int]:
        """Return the numbers of the frames to decode, from a video that has `count` of them."""
        if frames is None:
            return list(range(0, count, stride or 1))
        if stride is None:
            return [min(int((part + fraction(part)) * count / frames), count - 1) for part in range(frames)]
        start = int(fraction(0) * max(count - (frames - 1) * stride, 1))
        return [min(start + step * stride, count - 1) for step in range(frames)]

    return video.decode_video(data, choose_frames, size), {}
