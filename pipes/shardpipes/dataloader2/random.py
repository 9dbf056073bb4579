"""The names that torchdata 0.9 has in `dataloader2.random`."""

from shardpipes.dataloader2 import SeedGenerator, dist_share_seed

__all__ = ["SeedGenerator", "dist_share_seed"]
