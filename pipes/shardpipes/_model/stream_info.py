"""What is known of a stream before it runs."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from shardpipes._formats.shard_format import ShardFormat


class Kind(enum.Enum):
    """What a stream holds, as far as the graph can tell. The values read well in messages."""

    SHARDS = "shard names"
    MEMBERS = "tar members"
    SAMPLES = "samples"
    BATCHES = "batches"
    UNKNOWN = "items"


class DeviceStage(NamedTuple):
    """A stage that leaves its images encoded, for the trainer to decode on a device."""

    name: str
    device: str

    @property
    def label(self) -> str:
        return f"{self.name} on {self.device}"


@dataclass(frozen=True)
class StreamInfo:
    """Each stage checks its input's description when it is added, and says how its output differs."""

    kind: Kind = Kind.UNKNOWN
    endless: bool = False
    split: bool = False
    """A `sharding_filter` has divided the stream among the ranks."""
    shuffled: bool = False
    decoded: bool = False
    counted: bool = True
    """Every listed shard has a known number of samples."""
    remote: bool = False
    """Some of the shards are in an object store, on a web server or behind a command."""
    mixed: bool = False
    """The stream stems from the shards of a mixture, and no stage has repeated or resampled them."""
    resampled: bool = False
    batched: bool = False
    """Each item is a batch, as a list or collated."""
    is_for_evaluation: bool = False
    """It is from a named graph with `train=False`, and has not been shuffled since."""
    decodes_each: bool = False
    """The batches are lists of `bucket(max_total=)`, in which a decoding stage works on each sample."""
    shard_format: ShardFormat | None = None
    """The format of the shards that the items were read from, if they were."""
    device_stages: frozenset[DeviceStage] = frozenset()
    """The stages whose work on the items has yet to be finished by whoever reads the stream."""

    @property
    def differs_by_rank(self) -> bool:
        return self.split or self.resampled
