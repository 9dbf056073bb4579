"""Encoding decoded sound as a WAV or FLAC file."""

from __future__ import annotations

import io

import numpy as np
import torch

from shardpipes._codecs.audio import Audio
from shardpipes._errors import import_extra


def encode_audio(extension: str, audio: Audio) -> bytes:
    """Encode with 16 bits if they hold every sample exactly, or else as floats (WAV) or 24 bits (FLAC)."""
    if extension not in ("wav", "flac"):
        raise TypeError(
            "decoded sound is stored as wav or flac, which lose nothing. Rename the field, as in "
            f"rename(wav={extension!r}), or save it without decoding it"
        )
    if not (given := torch.as_tensor(audio.samples)).is_floating_point():
        raise TypeError(f"samples must be floats from -1 to 1, not {given.dtype}. Divide them by their range")
    samples = torch.atleast_2d(given).float().numpy(force=True).T
    in_16_bits = np.rint(np.nan_to_num(samples) * 2**15).clip(-(2**15), 2**15 - 1)
    if (in_16_bits == samples * 2**15).all():
        samples, subtype = in_16_bits.astype(np.int16), "PCM_16"
    elif extension == "wav":
        subtype = "FLOAT"
    elif np.abs(samples).max() <= 1:
        samples = np.rint(samples * 2**23).clip(max=2**23 - 1).astype(np.int32) << 8
        subtype = "PCM_24"
    else:
        raise ValueError("FLAC holds samples from -1 to 1, and these go beyond that. Store them as wav")
    stream = io.BytesIO()
    import_extra("soundfile", "audio").write(stream, samples, audio.rate, subtype, format=extension)
    if subtype == "FLOAT" and (peak := stream.getvalue().find(b"PEAK", 0, 128)) > 0:
        stream.seek(peak + 12)
        stream.write(bytes(4))  # libsndfile put the time here, but equal samples must give equal bytes
    return stream.getvalue()
