"""Shard lists, tar files and their bytes. Knows nothing of graphs."""
