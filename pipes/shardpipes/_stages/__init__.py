"""The built-in stages. Importing this package registers them."""

from shardpipes._stages import (  # noqa: F401
    batching,
    bucketing,
    caching,
    collating,
    combining,
    composing,
    cropping,
    decoding,
    fields,
    grouping,
    joining,
    limiting,
    loading,
    mapping,
    media,
    packing,
    repeating,
    shuffling,
    splitting,
)
