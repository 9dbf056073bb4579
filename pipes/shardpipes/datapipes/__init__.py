"""torchdata 0.9's `datapipes` package, so that a program written for it changes only its imports."""

from torch.utils.data import DataChunk

from shardpipes._compat.ported.classes import functional_datapipe
from shardpipes.datapipes import iter, map, utils

__all__ = ["DataChunk", "functional_datapipe", "iter", "map", "utils"]
