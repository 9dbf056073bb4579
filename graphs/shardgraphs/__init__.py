"""Named graphs, written on the public API of shardpipes alone. Copy one to change it."""
