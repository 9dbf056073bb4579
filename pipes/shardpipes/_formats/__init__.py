"""File formats: finding the samples in a shard, and the indexes that record where they are."""
