"""File formats: where the samples of a shard are, and the indexes that remember it."""
