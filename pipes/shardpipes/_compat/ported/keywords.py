"""Lets plain pipes take torchdata's keywords, on the stages that both libraries have."""

from __future__ import annotations

import functools
from typing import Any

from shardpipes._compat.ported.names import LEFT_OUT, STAGES
from shardpipes._compat.ported.pipe import PortedPipe
from shardpipes._graph.pipe import IN_PLACE_OF, Pipe

_KEYWORDS = {
    "batch": {"batch_size", "wrapper_class"},
    "collate": {"collate_fn", "conversion"},
    "filter": {"filter_fn", "input_col"},
    "flatmap": {"input_col"},
    "header": {"limit"},
    "in_memory_cache": {"size"},
    "map": {"input_col", "output_col"},
    "map_batches": {"batch_size", "input_col"},
    "sharding_filter": {"sharding_group_filter"},
    "shuffle": {"unbatch_level"},
    "unbatch": {"unbatch_level"},
}


def _accept(name: str, keywords: set[str]) -> None:
    """Send a call that has any of these keywords to the ported stage."""
    own, torchdatas = getattr(Pipe, name), getattr(PortedPipe, name)

    @functools.wraps(own)
    def method(pipe: Pipe, /, *args: Any, **kwargs: Any) -> Any:
        return (own if keywords.isdisjoint(kwargs) else torchdatas)(pipe, *args, **kwargs)

    setattr(Pipe, name, method)


for _name, _keywords in _KEYWORDS.items():
    _accept(_name, _keywords)
for _name in STAGES:
    IN_PLACE_OF.setdefault(_name, f"shardpipes.datapipes.iter.IterableWrapper(pipe).{_name}(...)")
IN_PLACE_OF.update({one.functional_name: one.replacement for one in LEFT_OUT if one.functional_name})
