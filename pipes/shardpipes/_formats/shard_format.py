"""The interface between a file format and the rest of the library."""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from shardpipes._errors import Damage, ShardError, shown
from shardpipes._formats.catalog import PAGE_SAMPLES, Catalog
from shardpipes._io import urls
from shardpipes._io.compression import Corrupt
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Fields, Read, Store, checksum_before
from shardpipes._io.urls import Shard

Samples: TypeAlias = Iterator[tuple[str, Store, Fields]]
"""For each sample of a shard: its key, the store that has its bytes, and where its fields are."""
COMPRESSED = r"\.(gz|bz2|xz|zstd?)"
"""A pattern for the extensions of compressed files."""


LEAST_SECTION = 1024
"""A large file is cut into sections of no fewer samples than this."""


def file_name(url: str) -> str:
    """Return a shard's base name. For a command that is the last word which looks like a file's name."""
    if urls.protocol(url) != "pipe":
        return urls.split(url)[1]
    names = re.findall(r"""([^\s/'"?]+\.[a-z]\w*)(?=[\s'"?]|$)""", shown(url))  # a token may have dots
    return str(names[-1]) if names else ""


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    """Says where the samples of a shard are. A sample is a key, and a range of bytes for each field.

    A new format sets `stage_name` and `extension`, and writes `list_samples`. Counting, indexing,
    downloading, decompressing and reading the samples in workers all follow from those. The other methods
    have defaults, which a format overrides where it can do better.
    """

    stage_name: ClassVar[str]
    """The name of the stage that reads this format, such as "load_tar". States record it."""
    extension: ClassVar[str]
    """How the names of its files end, as in ".tar", ahead of any extension for compression."""

    holds_its_count: ClassVar[bool] = False
    """Whether `published_count` opens the shard itself."""
    holds_tokens: ClassVar[bool] = False
    """Whether its samples are documents whose references say how many tokens they have."""

    with_checksums: bool = False
    """Whether each place must have a checksum, because it will go into an index."""
    skips_bad_samples: bool = False
    """Whether a fault that concerns one sample should go into `Catalog.dropped` and not end the scan."""

    def list_samples(self, read: Read) -> Iterator[tuple[str, Fields]]:
        """Give the key of each sample in a shard, with the `(offset, size)` of each of its fields.

        `read(offset, size)` gives the shard's bytes, already decompressed, and fewer than `size` only at the
        end. Raise `Damage` where the bytes are wrong. The samples ahead of that point are kept.
        """
        raise NotImplementedError

    def scan(self, read: Read) -> Catalog:
        """Go through a whole shard. Damage is not raised here, but is noted in the catalog."""
        catalog, samples = Catalog(), []
        try:
            for key, fields in self.list_samples(read):
                if self.with_checksums:
                    fields = {name: (*at, checksum_before(read, at[0])) for name, at in fields.items()}
                samples.append((key, fields))
        except Damage as damage:
            catalog.damage = damage
        catalog.add(samples)
        return catalog

    def scan_download(
        self,
        download: SpooledDownload,
        restart: Callable[[], SpooledDownload],
        catalog: Catalog,
        wait: bool | None,
    ) -> Samples:
        """Give the samples of a shard that is still arriving, and fill in all else that `catalog` has.

        The default waits for the end of the shard. A format that can do without that must still wait if
        `wait` is true. `restart` downloads the shard again from its start.
        """
        download.all_is_needed = True
        found = self.scan(download.read)
        catalog.damage, catalog.dropped = found.damage, found.dropped
        catalog.stray_files, catalog.end = found.stray_files, found.end
        catalog.record_failure(download.failure)
        rows = () if isinstance(catalog.damage, Corrupt) else found
        stores = deque(download.span(fields.values()) for _, fields in rows)
        download.close()  # from now on, each segment of the spool lasts as long as the samples in it
        for key, fields in rows:
            yield key, stores.popleft(), fields

    def has_own_extension(self, url: str) -> bool:
        """Whether a file is named as the shards of this format are."""
        return (
            re.fullmatch(rf"(?is)[^.].*{re.escape(self.extension)}({COMPRESSED})?", file_name(url))
            is not None
        )

    def for_shard(self, url: str) -> ShardFormat:
        """The format in which this shard is read. It is another only where names choose the formats."""
        return self

    def loses_stray_files(self) -> bool:
        """Whether files that belong to no sample would be left out although the user has not said so."""
        return True

    def with_partitions(self, names: tuple[str, ...]) -> ShardFormat:
        """Return the format for files whose folders give these columns, if it has columns."""
        return self

    def counts_like(self, other: ShardFormat) -> bool:
        """Whether it finds the samples that another format has counted for an index."""
        return type(self) is type(other) and not self.obstacle_to_index()

    def objection_to(self, start: bytes) -> str | None:
        """An error message if a file that starts with these bytes cannot have been meant as a shard."""
        return None

    def published_count(self, shard: Shard) -> int | None:
        """The number of samples, if the tool that wrote the shard has recorded it nearby."""
        return None

    def estimated_count(self, shard: Shard, least: int) -> int:
        """Guess the samples of a shard that has no count, if it could be cut and may have over `least`."""
        return 0

    def seek_points(self, shard: Shard, wanted: int) -> list[int]:
        """The numbers of the samples at which reading can start at little cost, and then their count.

        To have as many as are `wanted` is worth some cost.
        """
        count = shard.samples or 0
        return [*range(0, count, PAGE_SAMPLES), count] if shard.offsets else []

    def stored_size(self, size: int) -> int:
        """How many bytes a field of this size takes in a shard. It is used for estimates alone.

        It is also given arrays of sizes, so it should use nothing but arithmetic.
        """
        return size

    def checksums_at_end(self, catalog: Catalog) -> dict[int, int]:
        """By offset, what `checksum_before` must give if nothing was added since the shard was indexed."""
        return {}

    def obstacle_to_index(self) -> str | None:
        """Why this format's options give other samples than an index lists, if they do."""
        return None

    def fast_paths(self) -> dict[str, str | None]:
        """For `explain`: the name of each shortcut of this format, with the reason if it does not apply."""
        return {}


@contextlib.contextmanager
def errors_name_shard(shard: Shard) -> Iterator[None]:
    """Add the shard's URL to any `ShardError` that the block raises."""
    try:
        yield
    except ShardError as error:
        error.url = shard.url
        raise
