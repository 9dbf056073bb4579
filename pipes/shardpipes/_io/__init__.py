"""Bytes from disks, object stores and commands, with the spool and the cache. It knows no file format."""
