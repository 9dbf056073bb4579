"""Stages that turn the names of shards into samples."""
