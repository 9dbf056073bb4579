"""Local room for remote bytes, shared by the processes of a node: the spool and the cache."""
