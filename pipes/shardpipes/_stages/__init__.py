"""The built-in stages. Importing this package registers them."""

from shardpipes._stages import (  # noqa: F401
    batching,
    collating,
    combining,
    composing,
    cropping,
    decoding,
    fields,
    grouping,
    limiting,
    loading,
    mapping,
    repeating,
    shuffling,
    splitting,
)
