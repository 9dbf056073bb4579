"""The `shardpipes` command."""
