"""`split_by_key`, which divides samples into parts that stay the same as data is added."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any
from uuid import UUID

from shardpipes._codecs.text import decode_json
from shardpipes._errors import GraphError, SampleError
from shardpipes._formats.rows.row_format import RowFormat
from shardpipes._graph import checks
from shardpipes._graph.files import files_read_by
from shardpipes._graph.item_stage import ItemStage, Returns
from shardpipes._graph.pipe import Pipe, add_stage, info_of, pipes_in, stage_of
from shardpipes._graph.registry import builtin
from shardpipes._io import urls
from shardpipes._model.field_paths import outer_fields
from shardpipes._model.keyed_random import digest

_NAME = "split_by_key"
_HASHES = 2**32


@builtin
def split_by_key(
    pipe: Pipe, /, *, by: str | Callable[[Any], Any] | None = None, seed: int = 0, **shares: float
) -> dict[str, Pipe]:
    """Return a pipe for each named share of the samples, by default `train=0.98, val=0.02`.

    A hash of a sample's key and the seed decides its part, so it stays there however the data grows or moves.
    No sample is read for its key. The parts are disjoint, and their sizes are only near their shares.

    Args:
        by: A field to hash in place of the key, such as "id" or "json.speaker", or a function that returns
            that value. Samples with equal values stay together. Rows need this, since their keys go by their
            places in their files.

    >>> parts = sp.from_iterable([{"__key__": str(n)} for n in range(100)]).split_by_key(train=0.9, val=0.1)
    >>> sum(len(list(part)) for part in parts.values())
    100
    """
    checks.needs_samples(_NAME, pipe)
    _check_by(pipe, by)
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
    return {
        name: add_stage(pipe, _part(by or "__key__", seed, *hashes[name]), f"{_NAME}({name})")
        for name in shares
    }


@dataclass
class _Part(ItemStage):
    options: dict[str, Any] = field(default_factory=dict)

    def signature(self) -> dict[str, Any]:
        return self.options


def _check_by(pipe: Pipe, by: Any) -> None:
    if by is not None:
        if not callable(by) and not (by and isinstance(by, str)):
            raise GraphError(f"by must be the name of a field, or a function, not {by!r}.", stage=_NAME)
        return
    files = files_read_by(pipe)
    folders = [urls.split(shard.url)[0] for shard in files.tars_with_one_key]
    if files.rows or isinstance(info_of(pipe).shard_format, RowFormat):
        cause = "a row's key is its place in its file, so rows would change parts with the files' names"
    elif len(set(folders)) < len(folders):
        cause = "the keys start anew in each of these tars, so they do not tell the samples apart"
    else:
        return
    raise GraphError(
        f'{cause}. Name a field that identifies a sample, as in by="id" or by="text".', stage=_NAME
    )


def _part(by: str | Callable[[Any], Any], seed: int, least: int, end: int) -> _Part:
    options = {"seed": seed, "least hash": least, "end of hashes": end} | ({} if callable(by) else {"by": by})
    value_of = by if callable(by) else partial(_field_of, by)
    return _Part(_NAME, partial(_is_in_part, value_of, seed, least, end), Returns.VERDICT, options=options)


def _field_of(name: str, sample: Any) -> Any:
    """The name may be a path into a field, which may still be the bytes of JSON."""
    fields = sample if isinstance(sample, Mapping) else {}
    for field_name in name, *outer_fields(name):
        if field_name in fields:
            value, path = fields[field_name], name[len(field_name) + 1 :]
            if not path:
                return value
            return _field_of(path, decode_json(value) if isinstance(value, bytes) else value)
    raise SampleError(
        f"it needs samples that have {name!r}, and finds {list(fields)}. Put it ahead of any stage that "
        "drops that field."
    )


def _is_in_part(value_of: Callable[[Any], Any], seed: int, least: int, end: int, sample: Any) -> bool:
    """A value has one hash in every format, whether it comes as bytes, as text or as a whole number."""
    value = value_of(sample)
    if not isinstance(value, str | bytes | Integral | UUID):
        raise SampleError(f"it splits by text or by whole numbers, not by {value!r:.40}.")
    text = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)
    return least <= digest(_NAME, seed, text) % _HASHES < end
