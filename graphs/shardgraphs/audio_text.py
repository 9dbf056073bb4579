"""Sound and its transcript."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import tensor
from torch.nn.utils.rnn import pad_sequence

import shardpipes as sp
from shardgraphs._shared import with_decoded


def audio_text(
    urls: Any,
    *,
    batch_size: int = 16,
    rate: int = 16_000,
    train: bool = True,
    batch_seconds: float | None = None,
    audio_field: str = "flac;wav;mp3;ogg;opus;m4a;aac",
    text_field: str = "txt",
    transform: Callable[..., Any] | None = None,
    drop_last: bool = False,
    on_error: sp.OnError = "raise",
    **reading: Any,
) -> sp.Pipe:
    """Batches of `(float32 mono waves N×T, padded with zeros, their int64 lengths, transcripts)`.

    Args:
        batch_seconds: Put clips of similar length together, with at most this much sound in a batch,
            padding included.
        transform: A function from a wave to a tensor whose first dimension is time, such as a spectrogram.
        **reading: Any other option goes to the `samples` graph.
    """
    if drop_last and batch_seconds is not None:
        raise sp.GraphError("Batches of batch_seconds have no one size, so drop_last cannot be used with it.")
    pipe = sp.graph("samples", urls, train=train, on_error=on_error, **reading)
    pipe = with_decoded(pipe, {text_field: "txt"}, on_error, reading)
    pipe = pipe.decode_audio(rate, field=audio_field, mono=True, on_error=on_error)
    pipe = pipe.to_tuple(audio_field, text_field, expect=[None, "text"], on_error=on_error)
    pad = _pad if transform is None else partial(_pad, transform=transform)
    if batch_seconds is None:
        return pipe.batch(batch_size, drop_last).collate(pad)
    budget, window = batch_seconds * rate, 16 * batch_size
    return pipe.bucket(_length, batch_size=batch_size, max_tokens=budget, buffer_size=window).collate(pad)


def _length(pair: tuple[sp.Audio, str]) -> int:
    return len(pair[0].samples)


def _pad(
    pairs: list[tuple[sp.Audio, str]], transform: Callable[..., Any] | None = None
) -> tuple[Any, Any, list[str]]:
    """The transform comes after the bucket, which goes by the length of the sound."""
    waves = [audio.samples if transform is None else transform(audio.samples) for audio, _ in pairs]
    return pad_sequence(waves, batch_first=True), tensor(list(map(len, waves))), [text for _, text in pairs]
