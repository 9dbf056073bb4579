"""The names that torchdata 0.9 has in `dataloader2.adapter`."""

from shardpipes.dataloader2 import Adapter, CacheTimeout, Shuffle

__all__ = ["Adapter", "CacheTimeout", "Shuffle"]
