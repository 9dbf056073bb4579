"""The spool and the cache: local disk space for remote bytes, shared by the processes of a node."""
