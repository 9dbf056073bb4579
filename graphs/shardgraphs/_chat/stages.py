"""The stages that both graphs have."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import shardpipes as sp
from shardgraphs._chat.tokens import fit_to_row
from shardgraphs._chat.vision import Vision

Overlong = Literal["raise", "truncate", "drop"]


def encoded(
    samples: sp.Pipe, encode: Callable[[Any], Any], length: int, overlong: Overlong, on_error: sp.OnError
) -> sp.Pipe:
    if overlong not in ("raise", "truncate", "drop"):
        raise sp.GraphError(f'overlong must be "raise", "truncate" or "drop", not {overlong!r}.')
    if not isinstance(length, int) or length < 2:
        raise sp.GraphError(f"length must be a whole number of at least 2, not {length!r}.")
    fit = partial(fit_to_row, length, truncates=overlong == "truncate")
    pipe = samples.map(encode, on_error=on_error, seed=False)
    return pipe.map(fit, on_error="raise" if overlong == "raise" else sp.Skip(share=1), seed=False)


def with_decoded_images(pipe: sp.Pipe, vision: Vision | None, on_error: sp.OnError) -> sp.Pipe:
    """This comes last, so that only encoded images wait to be packed or mixed."""
    if vision is None:
        return pipe
    return pipe.decode(fields={"images": vision.decoded}, only="images", on_error=on_error)
