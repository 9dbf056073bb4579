"""torchdata 0.9's map-style datapipes. All but `IterToMapConverter` are torch's own."""

from typing import Any

from torch.utils.data import MapDataPipe
from torch.utils.data.datapipes.map import Batcher, Concater, Mapper, SequenceWrapper, Shuffler, Zipper

from shardpipes._compat.ported.classes import constructor as _constructor

IterToMapConverter = _constructor("to_map_datapipe")

__all__ = [
    "Batcher",
    "Concater",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "Zipper",
]

_REPLACEMENTS = {
    "InMemoryCacheHolder": "`MapToIterConverter(datapipe).in_memory_cache()`",
    "UnZipper": "`datapipe.map(operator.itemgetter(column))` for each column",
}


def __getattr__(name: str) -> Any:
    if name in _REPLACEMENTS:
        raise ImportError(
            f"torchdata's map-style {name} is not part of shardpipes. Use {_REPLACEMENTS[name]}."
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
