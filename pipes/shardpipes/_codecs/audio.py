"""Sound, through libsndfile."""

from __future__ import annotations

import io
from typing import NamedTuple

import torch

from shardpipes._codecs.arrays import LARGEST_UNPACKED, too_large
from shardpipes._codecs.lengths import check_whole
from shardpipes._errors import optional

FIELDS = "flac;wav;mp3;ogg;opus"
_UNKNOWN = 2**63 - 1


class Audio(NamedTuple):
    """Decoded sound."""

    samples: torch.Tensor
    """float32 from -1 to 1: channels × time, or time alone if it was made mono."""
    rate: int


def decode_audio(
    data: bytes, rate: int | None = None, mono: bool = False, seconds: float | None = None
) -> Audio:
    soundfile = optional("soundfile", "audio")
    check_whole(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            own = file.samplerate
            if file.frames == _UNKNOWN:
                raise ValueError("its header has no length, as after writing to a pipe. Encode it again.")
            frames = file.frames if seconds is None else min(file.frames, round(seconds * own))
            if 4 * frames * file.channels * max(1, (rate or own) / own) > LARGEST_UNPACKED:
                raise too_large()
            samples = file.read(frames, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{error.error_string} It starts with {data[:24]!r}") from None
    if mono:
        samples = samples.mean(1) if samples.shape[1] > 1 else samples[:, 0]
    if rate not in (None, own):
        samples = optional("soxr", "audio").resample(samples, own, rate)
    return Audio(torch.from_numpy(samples.T).contiguous(), rate or own)
