"""Writing a numbered series of shards."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from shardpipes._errors import GraphError, ShardError, shown
from shardpipes._formats import index as indexes
from shardpipes._graph import checks
from shardpipes._io import objects, settings, urls
from shardpipes._writing.samples import EncodedSample, encoded
from shardpipes._writing.tar_writer import END_OF_ARCHIVE, TarWriter, Writer

NUMBER = re.compile(r"%(0\d+)?d")


def could_write(pattern: str | os.PathLike[str], url: str) -> bool:
    """Whether `url` is one of the names that a `ShardWriter` with this pattern could write."""
    template, url = (
        name if urls.protocol(name) else os.path.realpath(name) for name in (urls.absolute(pattern), url)
    )
    return re.fullmatch(r"\d+".join(map(re.escape, NUMBER.split(template)[::2])), url) is not None


class ShardWriter(Writer):
    """Writes samples to numbered shards and indexes them. Each shard appears whole or not at all.

    Args:
        pattern: A path or fsspec URL as for `TarWriter`, with one number in it, such as `%06d`.
        max_count: The most samples in a shard.
        max_size: The most bytes in a shard before any compression, unless one sample is larger.
        post: A function that is called with the name of each shard once it is in place.
        start_shard: The number of the first shard.
        overwrite: Replace shards that exist.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_count: int = 100_000,
        max_size: int | str = 1 << 30,
        post: Callable[[str], object] | None = None,
        start_shard: int = 0,
        overwrite: bool = False,
        index: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        name = type(self).__name__
        if not isinstance(pattern, str | os.PathLike) or len(NUMBER.findall(os.fspath(pattern))) != 1:
            raise GraphError(
                f'the pattern needs one number, as in "train-%06d.tar", but is {shown(str(pattern))!r}.',
                stage=name,
            )
        self._pattern = urls.absolute(pattern)
        self._max_count = checks.whole_number(name, "max_count", max_count, least=1)
        self._max_size = settings.byte_count("max_size", max_size)
        self._post = post and checks.function(name, post)
        self._start_shard = checks.whole_number(name, "start_shard", start_shard)
        self._options: dict[str, Any] = {
            "overwrite": overwrite,
            "index": index,
            "storage_options": storage_options,
        }
        self._entries: defaultdict[str, dict[str, indexes.Entry]] = defaultdict(dict)
        self.shards: list[str] = []
        """The names of the finished shards."""
        self._closed = False
        # The first shard is opened now, so that a name that is taken is an error before any work is done.
        self._current: TarWriter | None = self._open()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: a dict of `__key__` and fields, which are encoded by their extensions.

        If the sample is rejected, nothing of it is written.
        """
        self._add(encoded(sample))

    def close(self) -> None:
        if self._closed:
            return
        try:
            self._finish_shard()
        finally:
            self._abandon()
        if self._options["overwrite"] and objects.exists(self._next_url(), self._options["storage_options"]):
            warnings.warn(
                f"{shown(self._next_url())!r} was there before and is not one of the new shards. A glob or a "
                "folder would read it with them.",
                stacklevel=2,
            )

    def _add(self, sample: EncodedSample) -> None:
        if self._closed:
            raise ShardError("the writer is closed.", url=self._pattern)
        current = self._current
        bytes_needed = sample.size + len(END_OF_ARCHIVE)
        if current and current._samples and current._offset + bytes_needed > self._max_size:
            self._finish_shard()
        self._current = self._current or self._open()
        self._current._add(sample)
        if len(self._current._samples or ()) >= self._max_count:
            self._finish_shard()

    def _next_url(self) -> str:
        *_, number = NUMBER.finditer(self._pattern)  # the working directory's name may hold a `%d` too
        before, after = self._pattern[: number.start()], self._pattern[number.end() :]
        return before + number[0] % (self._start_shard + len(self.shards)) + after

    def _open(self) -> TarWriter:
        return TarWriter(self._next_url(), **self._options)

    def _finish_shard(self) -> None:
        """Publish the current shard, unless it is empty, and call `post` with its name."""
        if self._current is None or not self._current._samples:
            return
        shard = self._current._shard
        entry = self._current._finish()
        self._current = None
        self.shards.append(shard.url)
        if entry is not None:
            self._entries[indexes.beside(shard).folder][indexes.entry_name(shard)] = entry
        if self._post is not None:
            self._post(shard.url)

    def _abandon(self) -> None:
        """Discard any unfinished shard, and write the counts of the finished ones to their index."""
        self._closed = True
        if self._current is not None:
            self._current._abandon()
        while self._entries:
            folder, entries = self._entries.popitem()
            indexes.Index(folder, self._options["storage_options"]).write_counts(entries)
