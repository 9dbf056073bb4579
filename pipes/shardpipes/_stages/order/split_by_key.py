"""`split_by_key`, which divides samples into parts that stay the same as data is added."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

from shardpipes._errors import GraphError, SampleError
from shardpipes._graph import checks
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage, pipes_in, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._model.keyed_random import digest

_NAME = "split_by_key"
_HASHES = 2**32


@builtin
def split_by_key(pipe: Pipe, /, *, seed: int = 0, **shares: float) -> dict[str, Pipe]:
    """Return a pipe for each named share of the samples, by default `train=0.98, val=0.02`.

    A hash of a sample's key and the seed decides its part, so it stays there however the data grows or moves.
    No sample is read for this. The parts are disjoint, and their sizes are only near their shares.

    >>> parts = sp.from_iterable([{"__key__": str(n)} for n in range(100)]).split_by_key(train=0.9, val=0.1)
    >>> sum(len(list(part)) for part in parts.values())
    100
    """
    checks.needs_samples(_NAME, pipe)
    seed, shares = checks.whole_number(_NAME, "seed", seed), shares or {"train": 0.98, "val": 0.02}
    are_shares = all(isinstance(share, Real) and float(share) >= 0 for share in shares.values())
    if not are_shares or not math.isclose(sum(shares.values()), 1):
        raise GraphError(f"the shares must be numbers that add up to 1, not {shares}.", stage=_NAME)
    # The order of the arguments does not matter, and dividing a small part further leaves the others alone.
    names = sorted(shares, key=lambda name: (-shares[name], name))
    if earlier_splits := sum(isinstance(stage_of(part), _Part) for part in pipes_in(pipe)):
        seed = digest(seed, earlier_splits) % _HASHES  # the same hash would put a whole part into one share
    ends = [round(end * _HASHES) for end in accumulate(shares[name] for name in names[:-1])]
    hashes = dict(zip(names, pairwise([0, *ends, _HASHES]), strict=True))
    return {name: add_stage(pipe, _part(seed, *hashes[name]), f"{_NAME}({name})") for name in shares}


@dataclass
class _Part(ItemStage):
    options: dict[str, int] = field(default_factory=dict)

    def signature(self) -> dict[str, Any]:
        return self.options


def _part(seed: int, least: int, end: int) -> _Part:
    options = {"seed": seed, "least hash": least, "end of hashes": end}
    return _Part(_NAME, partial(_is_in_part, seed, least, end), Returns.VERDICT, options=options)


def _is_in_part(seed: int, least: int, end: int, sample: Any) -> bool:
    key = sample.get("__key__") if isinstance(sample, Mapping) else None
    if not isinstance(key, str):
        raise SampleError(
            'it needs samples whose "__key__" is text. Put it ahead of any stage that drops it.'
        )
    return least <= digest(_NAME, seed, key) % _HASHES < end
