"""Decoding sound with FFmpeg, through PyAV, where libsndfile cannot read a file or cannot read all of it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from shardpipes._codecs.audio_parts import Allowance, AudioPart
from shardpipes._codecs.lengths import after_id3_tags
from shardpipes._errors import import_extra

# Without these limits FFmpeg would also read playlists, which name other files and URLs.
_OPTIONS = {
    "format_whitelist": "aac,ac3,amr,asf,avi,eac3,flv,matroska,mov,mp3,mpegts,ogg,wav",
    "protocol_whitelist": "none",
}


def read_with_ffmpeg(data: bytes, allowance: Allowance, **options: str) -> list[AudioPart]:
    """Decode the first sound track of a file. `options` go to FFmpeg's demuxer."""
    av = import_extra("av", "audio")
    # After a large tag, such as one with a picture, FFmpeg would not recognise the format.
    untagged = io.BytesIO(data[after_id3_tags(data) :])
    parts = []
    try:
        with av.open(untagged, container_options=_OPTIONS | options) as container:
            for samples, rate in _as_floats(av, _frames(av, container)):
                part = AudioPart(samples[: allowance.samples(rate)], rate)
                allowance.check_size(len(part.samples), samples.shape[1], rate)
                parts.append(part)
                if (allowance := allowance.after([part])).is_used_up:
                    break
    except av.FFmpegError as error:
        raise ValueError(
            f"it is damaged, cut short or not sound ({error.strerror}): it starts with {data[:24]!r}"
        ) from None
    if not parts:
        raise ValueError(f"no sound can be decoded from it: it starts with {data[:24]!r}")
    return parts


def _frames(av: Any, container: Any) -> Iterator[Any]:
    """Yield the decoded frames of the first sound track, and raise if it is damaged or cut short."""
    if not container.streams.audio:
        raise ValueError("the file has no sound track")
    stream = container.streams.audio[0]
    if (codec := stream.codec_context) is None:
        raise ValueError("FFmpeg has no decoder for its codec")
    codec.thread_count = 1
    count, has_begun, has_ended = 0, False, False
    for packet in container.demux(stream):
        # A WAV file is read in blocks, and FFmpeg marks the last block if it is not full.
        if packet.is_corrupt and container.format.name != "wav":
            raise ValueError(f"it is cut short or damaged, after {count:,} packets of sound")
        count += bool(packet.size)
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if container.format.name != "mp3":
                raise
            has_ended = has_begun  # an MP3 file may have other bytes before and after its frames
            continue
        if has_ended and frames:
            raise ValueError(f"it is damaged, after {count - 1:,} packets of sound")
        has_begun = has_begun or bool(frames)
        yield from frames
    if "mp4" in container.format.name and count < (listed := len(stream.index_entries)):
        raise ValueError(f"it is cut short: it has {count:,} of {listed:,} packets of sound")


def _as_floats(av: Any, frames: Iterator[Any]) -> Iterator[AudioPart]:
    """Convert frames to float32 samples, keeping their rate and channels."""
    converters: dict[tuple[str, str, int], Any] = {}
    for frame in frames:
        kind = frame.format.name, frame.layout.name, frame.sample_rate
        if kind not in converters:
            converters[kind] = av.AudioResampler("flt")
        for floats in converters[kind].resample(frame):
            yield AudioPart(floats.to_ndarray().reshape(floats.samples, -1), floats.sample_rate)
