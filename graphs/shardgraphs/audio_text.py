"""Sound and its transcript."""

from __future__ import annotations

from typing import Any

from torch import tensor
from torch.nn.utils.rnn import pad_sequence

import shardpipes as sp


def audio_text(
    urls: Any,
    *,
    batch_size: int = 16,
    rate: int = 16_000,
    train: bool = True,
    batch_seconds: float | None = None,
    audio_field: str = "flac;wav;mp3;ogg;opus;m4a;aac",
    text_field: str = "txt",
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(float32 mono waves N×T, padded with zeros, their int64 lengths, transcripts)`.

    Args:
        batch_seconds: Put clips of similar length together, with at most this much sound in a batch,
            padding included.
        **reading: Any other option goes to the `samples` graph.
    """
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = pipe.decode(fields={text_field: "txt"}, only=text_field, on_error=on_error)
    pipe = pipe.decode_audio(rate, field=audio_field, mono=True, on_error=on_error)
    pipe = pipe.to_tuple(audio_field, text_field, on_error=on_error)
    if batch_seconds is None:
        return pipe.batch(batch_size).collate(_pad)
    budget, window = batch_seconds * rate, 16 * batch_size
    return pipe.bucket(_length, batch_size=batch_size, max_tokens=budget, buffer_size=window).collate(_pad)


def _length(pair: tuple[sp.Audio, str]) -> int:
    return len(pair[0].samples)


def _pad(pairs: list[tuple[sp.Audio, str]]) -> tuple[Any, Any, list[str]]:
    waves = pad_sequence([audio.samples for audio, _ in pairs], batch_first=True)
    return waves, tensor([_length(pair) for pair in pairs]), [text for _, text in pairs]
