"""Decoding sound. libsndfile reads the files that it can read whole, and FFmpeg (PyAV) reads the rest."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipes._codecs import joined_audio, lengths, ogg
from shardpipes._codecs.audio_parts import Allowance, AudioPart
from shardpipes._codecs.ffmpeg_audio import read_with_ffmpeg
from shardpipes._errors import import_extra

FIELDS = "flac;wav;mp3;ogg;opus;m4a;aac"

_BLOCK_SAMPLES = 1 << 16
_UNKNOWN_LENGTH = 2**63 - 1
_ID3V1_SIZE = 128
_MP3_GRANULE = 576
"""An MP3 frame has this many samples, or twice as many."""
_MP3_PADDING = 4 * _MP3_GRANULE
"""Encoders and decoders may disagree by so many samples about the length of a file."""
_MP3_FRAME = re.compile(rb"(TAG.{125})?\xff[\xe0-\xff]", re.DOTALL)
_WAV_METADATA = re.compile(rb"\0{0,3}(?:TAG|ID3|APETAGEX|[\w ]{4}(?P<size>.{4}))", re.DOTALL)


class Audio(NamedTuple):
    """Decoded sound."""

    samples: torch.Tensor
    """Values are float32 from -1 to 1. The shape is channels × time, or just time if it was made mono."""
    rate: int


def decode_audio(
    data: bytes, rate: int | None = None, mono: bool = False, seconds: float | None = None
) -> Audio:
    """Decode a sound file, optionally resampled to `rate`, mixed to mono and cut after `seconds`."""
    try:
        parts = _read_files(_split_joined_files(data), Allowance(seconds, rate))
    except _soundfile().LibsndfileError as error:
        raise ValueError(f"{error.error_string} It starts with {data[:24]!r}") from None
    rate = rate or parts[0].rate
    runs = []
    for (own_rate, _), run in groupby(parts, lambda part: (part.rate, part.samples.shape[1])):
        samples = _joined([part.samples for part in run])
        if mono:
            samples = samples.mean(1) if samples.shape[1] > 1 else samples[:, 0]
        runs.append(
            samples if own_rate == rate else import_extra("soxr", "audio").resample(samples, own_rate, rate)
        )
    if len(runs) > 1 and not mono:
        runs = _with_equal_channels(runs)
    return Audio(torch.from_numpy(_joined(runs).T).contiguous(), rate)


def _joined(blocks: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def _with_equal_channels(runs: list[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
    """Repeat the channel of each mono run, so that it has as many channels as the other runs."""
    counts = sorted({run.shape[1] for run in runs})
    if len(set(counts) - {1}) > 1:
        raise ValueError(f"its parts have different numbers of channels, {counts}. Pass mono=True.")
    return [np.broadcast_to(run, (len(run), counts[-1])) for run in runs]


def _split_joined_files(data: bytes) -> list[bytes]:
    """Split Ogg or WAV files that were joined end to end.

    Joined FLAC and MP3 files take longer to find, so they are split only after a decoder has stopped early.
    """
    if data.startswith(ogg.PAGE):
        return joined_audio.split_ogg(data)
    return joined_audio.split_wav(data) if data.startswith(b"RIFF") else [data]


def _read_files(files: list[bytes], allowance: Allowance) -> list[AudioPart]:
    """Decode files one after another, until the allowance is used up."""
    parts = found = _read_file(files[0], allowance)
    for data in files[1:]:
        if (allowance := allowance.after(found)).is_used_up:
            break
        found = _read_file(data, allowance)
        parts = parts + found
    return parts


def _read_file(data: bytes, allowance: Allowance) -> list[AudioPart]:
    """Decode one file with the decoder that suits it, and raise if the file is cut short."""
    lengths.check_whole(data)
    if data.startswith(b"fLaC", start := lengths.after_id3_tags(data)):
        return _read_flac(data[start:], allowance)
    stream = io.BytesIO(data)
    try:
        file = _forward_reader()(stream)
    except _soundfile().LibsndfileError as error:
        if not find_spec("av"):
            raise ValueError(
                f"{error.error_string} It starts with {data[:24]!r}. For AAC and other formats that "
                "libsndfile lacks, install shardpipes with its `audio` extra, which brings PyAV."
            ) from None
        return read_with_ffmpeg(data, allowance)
    with file:
        if (kind := file.format) == "MP3":
            return _read_mp3(file, stream, data, allowance)
        part = _read(file, allowance, None if file.frames == _UNKNOWN_LENGTH else file.frames)
        stopped_early = kind in ("WAV", "WAVEX", "RF64") and stream.tell() < len(data)
        if stopped_early and not allowance.is_filled_by(part) and _is_more_sound(data[stream.tell() :], part):
            return read_with_ffmpeg(data, allowance, ignore_length="1")
        return [part]


@functools.cache
def _soundfile() -> Any:
    return import_extra("soundfile", "audio")


@functools.cache
def _forward_reader() -> Any:
    """Return a subclass of `SoundFile` that never seeks.

    soundfile normally seeks after each read. That takes time, and fails in a file whose length is unknown.
    """

    class ForwardReader(_soundfile().SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            return False

    return ForwardReader


def _read(file: Any, allowance: Allowance, length: int | None) -> AudioPart:
    """Read `length` samples, or to the end of the file, but no more than the allowance."""
    most = allowance.samples(file.samplerate)
    if length is None:
        return AudioPart(np.concatenate(list(_blocks(file, allowance, most))), file.samplerate)
    allowance.check_size(min(length, most), file.channels, file.samplerate)
    return AudioPart(_next_samples(file, min(length, most)), file.samplerate)


def _check_length(part: AudioPart, allowance: Allowance, stated: int, slack: int = 0) -> None:
    """Raise if sound is missing, as it is when the decoder has passed over a damaged stretch."""
    if (found := len(part.samples)) + slack < min(stated, allowance.samples(part.rate)):
        raise ValueError(f"it is cut short or damaged: it has {found:,} of {stated:,} samples")


def _next_samples(file: Any, count: int) -> NDArray[np.float32]:
    """Return what `file.read` would, with less overhead for each call."""
    samples = np.empty((count, file.channels), np.float32)
    return samples[: file.buffer_read_into(samples, "float32")]


def _blocks(file: Any, allowance: Allowance, most: int) -> Iterator[NDArray[np.float32]]:
    """Yield up to `most` samples in blocks, for a file whose length is unknown."""
    count = 0
    while True:
        block = _next_samples(file, min(_BLOCK_SAMPLES, most - count))
        count += len(block)
        allowance.check_size(count, file.channels, file.samplerate)
        yield block
        if len(block) < _BLOCK_SAMPLES:
            return


def _read_flac(data: bytes, allowance: Allowance) -> list[AudioPart]:
    """Decode all the sound in a FLAC file, even if there is more than its header states.

    libsndfile stops at the length in the header, so it is given a copy in which that length is erased.
    """
    # The low 36 bits of these five bytes hold the length, or 0 if the writer did not know it.
    other_bits, length = divmod(int.from_bytes(data[21:26]), 1 << 36)
    end = -_ID3V1_SIZE if not length and data.startswith(b"TAG", -_ID3V1_SIZE) else None
    without_length = b"".join((data[:21], (other_bits << 36).to_bytes(5), memoryview(data)[26:end]))
    parts: list[AudioPart] = []
    try:
        with _forward_reader()(io.BytesIO(without_length)) as file:
            parts.append(first := _read(file, allowance, length or None))
            if length and not allowance.is_filled_by(first):
                _check_length(first, allowance, length)
                if len(beyond := _next_samples(file, 1)):
                    parts.append(AudioPart(beyond, first.rate))
                    parts.append(_read(file, allowance.after(parts), None))
    except _soundfile().LibsndfileError as error:
        if len(files := joined_audio.split_flac(data)) > 1:
            return _read_files(files, allowance)
        if len(parts) != 1:  # otherwise the sound is whole, and what follows it is a tag
            raise ValueError(f"this FLAC file is damaged or cut short ({error.error_string})") from None
    return parts


def _read_mp3(file: Any, stream: io.BytesIO, data: bytes, allowance: Allowance) -> list[AudioPart]:
    """Decode an MP3 file with libsndfile, and turn to FFmpeg if libsndfile stops before the end.

    libsndfile stops at the length in a Xing header, or else at a guess from the first frame's bit rate.
    """
    guessed = not lengths.counts_mp3_frames(data) or file.frames == _UNKNOWN_LENGTH
    part = _read(file, allowance, None if guessed else file.frames)
    if not guessed:
        _check_length(part, allowance, file.frames, _MP3_PADDING)
    count, end = len(part.samples), stream.tell()
    inside_a_frame = guessed and count == file.frames and count % _MP3_GRANULE
    if allowance.is_filled_by(part) or (end == len(data) and not inside_a_frame):
        return [part]
    only_a_tag_is_left = end == len(data) - _ID3V1_SIZE and data.startswith(b"TAG", end)
    if not only_a_tag_is_left and len(files := joined_audio.split_mp3(data)) > 1:
        return _read_files(files, allowance)
    # Where the rate changes, libsndfile stops after the next frame's header of four bytes.
    if not (inside_a_frame or _MP3_FRAME.match(data, end) or _MP3_FRAME.match(data, end - 4)):
        return [part]
    whole = read_with_ffmpeg(data, allowance)
    padding = 0 if guessed else _MP3_PADDING  # a Xing header tells the decoder to leave this out
    return whole if sum(len(each.samples) for each in whole) > count + padding else [part]


def _is_more_sound(rest: bytes, part: AudioPart) -> bool:
    """Whether the bytes after a WAV file's stated length are samples, as when a recorder never closed it."""
    if (metadata := _WAV_METADATA.match(rest)) and (
        metadata["size"] is None or int.from_bytes(metadata["size"], "little") <= len(rest)
    ):
        return False
    if not len(part.samples):
        return bool(rest)
    # Writers leave a few stray bytes, or pad with zeros to a block of the disk.
    return len(rest) > (256 if rest.strip(b"\0") else 4096)
