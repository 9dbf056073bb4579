"""WebDataset tar files as a `ShardFormat`."""

from __future__ import annotations

import contextlib
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import Samples, ShardFormat, file_name
from shardpipes._formats.tar.careful_scan import careful_scan
from shardpipes._formats.tar.diagnosis import TAR_SUFFIX, describe_shard_list
from shardpipes._formats.tar.headers import BLOCK
from shardpipes._formats.tar.member_names import KEY_RULES, Grouping, KeyRule, first_dot
from shardpipes._formats.tar.streaming_scan import StreamingScan
from shardpipes._formats.tar.vectorised_scan import vectorised_scan
from shardpipes._io import objects, urls
from shardpipes._io.spooled_download import SpooledDownload
from shardpipes._io.stores import Read
from shardpipes._io.urls import Shard

_TAR_NAME = re.compile(rf"(?is)[^.].*{TAR_SUFFIX}")


@dataclass(frozen=True, kw_only=True)
class TarFormat(ShardFormat):
    """Tar shards, in which a sample is all the members with one key, wherever they lie in the archive."""

    stage_name = "load_tar"
    extension = ".tar"

    rule: KeyRule = first_dot
    """The function that splits a member's name into the key of its sample and the name of its field."""
    whole_names: bool = False
    """Whether each field keeps its member's full name, for a stage that yields members one by one."""

    def scan(self, read: Read) -> Catalog:
        is_usual = not (self.obstacle_to_index() or self.with_checksums)
        return (vectorised_scan(read) if is_usual else None) or careful_scan(read, self._grouping)

    def scan_download(
        self,
        download: SpooledDownload,
        restart: Callable[[], SpooledDownload],
        catalog: Catalog,
        wait: bool | None,
    ) -> Samples:
        scan_whole = partial(super().scan_download, restart=restart, catalog=catalog, wait=True)
        return StreamingScan(download, restart, self._grouping, catalog, scan_whole).samples(wait)

    def has_own_extension(self, url: str) -> bool:
        return _TAR_NAME.fullmatch(file_name(url)) is not None

    def loses_stray_files(self) -> bool:
        return self.rule in KEY_RULES.values()

    def objection_to(self, start: bytes) -> str | None:
        return describe_shard_list(start)

    def published_count(self, shard: Shard) -> int | None:
        """Read the count from the `00000_stats.json` that img2dataset writes beside `00000.tar`."""
        stem = shard.url.removesuffix(".tar")
        count = None
        if stem != shard.url and urls.split(stem)[1].isdecimal():
            with contextlib.suppress(KeyError, TypeError, ValueError):
                text = objects.read_if_exists(f"{stem}_stats.json", shard.options)
                count = json.loads(text or "")["successes"]
        return count if type(count) is int and count >= 0 else None

    def stored_size(self, size: int) -> int:
        """A member takes one header block, and its data padded to whole blocks."""
        return BLOCK + size + -size % BLOCK

    def checksums_at_end(self, catalog: Catalog) -> dict[int, int]:
        """Expect the block of zeros that ended the tar, since appending to a tar overwrites it."""
        return {catalog.end + BLOCK: zlib.crc32(bytes(BLOCK))}

    def obstacle_to_index(self) -> str | None:
        if self.whole_names:
            return "group_by_key does not follow load_tar directly"
        return None if self.rule is first_dot else 'group_by_key has another key than "first_dot"'

    def fast_paths(self) -> dict[str, str | None]:
        return {"vectorised header scan": self.obstacle_to_index()}

    @property
    def _grouping(self) -> Grouping:
        return Grouping(self.rule, self.whole_names, self.with_checksums, self.skips_bad_samples)
