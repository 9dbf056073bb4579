"""Writing a numbered series of shards."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from shardpipes._errors import GraphError, ShardError, shown
from shardpipes._formats import index as indexes
from shardpipes._formats.discovery import discover_shards
from shardpipes._graph import checks
from shardpipes._io import objects, settings, urls
from shardpipes._writing.counts_file import note_indexed, write_waiting_counts
from shardpipes._writing.open_writers import Writer
from shardpipes._writing.samples import EncodedSample, encoded
from shardpipes._writing.tar_writer import END_OF_ARCHIVE, TarWriter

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
        overwrite: Replace shards that exist, and delete those of the earlier series that are left over.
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
        self.shards: list[str] = []
        """The names of the finished shards."""
        self._closed = False
        # The first shard is opened now, so that a name that is taken is an error before any work is done.
        self._current: TarWriter | None = self._open()
        self._close_at_the_latest()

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
            if self._options["overwrite"]:
                self._remove_left_overs()
        finally:
            self._abandon()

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

    def _remove_left_overs(self) -> None:
        """Delete the rest of a longer series of these names, which a folder or a glob would read too."""
        options = self._options["storage_options"]
        for later in count(len(self.shards)):
            if not objects.exists(url := self._url(later), options):
                return
            [shard] = discover_shards([Path(url)] if not urls.protocol(url) else url, options)
            if (series := (index := indexes.beside(shard)).read_series(shard)) is None:
                raise ShardError(
                    "the new shards are complete, but this one was there before, and would be read with "
                    "them. It is not known to be of the series that they replace, so delete it and those "
                    "after it.",
                    url=url,
                )
            if series != self._start_shard:  # another writer's numbers begin here
                return
            objects.remove(url, options)
            objects.remove(index.offsets_url(shard), options)
            note_indexed(shard)

    def _url(self, place: int) -> str:
        *_, number = NUMBER.finditer(self._pattern)  # the working directory's name may hold a `%d` too
        before, after = self._pattern[: number.start()], self._pattern[number.end() :]
        return before + number[0] % (self._start_shard + place) + after

    def _open(self) -> TarWriter:
        writer = TarWriter(self._url(len(self.shards)), **self._options)
        writer._owner_pid = 0  # this writer closes it
        return writer

    def _finish_shard(self) -> None:
        """Publish the current shard, unless it is empty, and call `post` with its name."""
        if self._current is None or not self._current._samples:
            return
        shard = self._current._shard
        self._current._finish(self._start_shard)
        self._current = None
        self.shards.append(shard.url)
        if self._post is not None:
            self._post(shard.url)

    def _abandon(self) -> None:
        """Discard any unfinished shard, and write the counts of the finished ones to their index."""
        self._closed = True
        if self._current is not None:
            self._current._abandon()
        write_waiting_counts()
