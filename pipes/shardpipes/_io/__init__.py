"""Reads bytes from disks, object stores and commands, and holds the spool and the cache.

Nothing in this package knows the format of a shard.
"""
