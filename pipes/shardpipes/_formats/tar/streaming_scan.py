"""Finding the samples of a tar that is being downloaded, and deciding how soon they may be given.

Any later member may belong to the first sample, so the start of a tar never shows that a sample is complete.
Members are added at the end, however. If the end can be fetched ahead and looks like the start, samples are
given as they arrive. In all other cases, every header is seen first.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from shardpipes._errors import Damage
from shardpipes._formats.catalog import Catalog
from shardpipes._formats.shard_format import Samples
from shardpipes._formats.tar.adjacent_scan import LinkFound, MembersApart, adjacent_samples
from shardpipes._formats.tar.diagnosis import MAGIC_OFFSET
from shardpipes._formats.tar.headers import BLOCK
from shardpipes._formats.tar.member_names import Grouping
from shardpipes._io.compression import Corrupt
from shardpipes._io.spooled_download import SMALL_SHARD, RangedDownload, SpooledDownload, read_ahead
from shardpipes._io.stores import Read
from shardpipes._traffic import traffic

_FIRST_SAMPLES = 64
_READ_TWICE = "A shard is read twice, since the spool cannot hold it until all of its headers have been seen."

_Layout = frozenset[str]
"""The names of a sample's fields."""


class StreamingScan:
    """Gives the samples that a scan of a local file would find, and notes all else in `catalog`.

    `scan_whole` keeps a whole download in the spool, and is right for any order of the members.
    """

    def __init__(
        self,
        download: SpooledDownload,
        restart: Callable[[], SpooledDownload],
        grouping: Grouping,
        catalog: Catalog,
        scan_whole: Callable[[SpooledDownload], Samples],
    ) -> None:
        self._download = download
        self._restart = restart
        self._grouping = grouping
        self._catalog = catalog
        self._scan_whole = scan_whole

    def samples(self, wait: bool | None) -> Samples:
        """`wait` is the option `whole_shards`. If it is false, an orderly start is trusted by itself."""
        download = self._download
        if wait or download.is_small():
            yield from self._scan_whole(download)
        elif self._ends_are_alike() if wait is None else self._first_layouts():
            yield from self._as_they_arrive(download)
        elif download.try_to_hold():
            yield from self._scan_whole(download)
        else:
            yield from self._read_twice()

    def _ends_are_alike(self) -> bool:
        """Whether the last samples have the same kinds of member as the first, and those look complete.

        Two parts of one sample would have no field in common. Samples of a single member are not trusted,
        because that is how `tar cf x.tar *.jpg *.txt` and `tar cf x.tar folder` begin.
        """
        if not isinstance(download := self._download, RangedDownload):
            return False
        download.request_end()
        first = self._first_layouts()
        if 2 * sum(len(layout) == 1 for layout in first) >= len(first) or not frozenset.intersection(*first):
            return False
        for data in download.longer_and_longer_ends():
            if (last := self._last_layouts(data)) != []:
                return last is not None and set(last) <= set(first)
        return False

    def _first_layouts(self) -> list[_Layout]:
        """Return the layouts of the first samples, or none if those are damaged or out of order."""
        layouts = []
        try:
            for layout, offset in islice(self._layouts(self._download.read), _FIRST_SAMPLES):
                layouts.append(layout)
                if offset > SMALL_SHARD:
                    break
        except (LinkFound, MembersApart, Damage):
            return []
        return layouts

    def _last_layouts(self, data: bytes) -> list[_Layout] | None:
        """Return the layouts of the samples that begin in the end of a shard, or `None` if it has a fault."""
        blocks = range(len(data) % BLOCK, len(data), BLOCK)
        start = next((at for at in blocks if data.startswith(b"ustar", at + MAGIC_OFFSET)), None)
        if start is None:
            return []
        try:
            found = list(self._layouts(lambda offset, size: data[start + offset : start + offset + size]))
        except (LinkFound, MembersApart, Damage):
            return None
        return [layout for layout, _ in found[1:]]  # the first may have begun earlier

    def _layouts(self, read: Read) -> Iterator[tuple[_Layout, int]]:
        """Yield the layout of each run of members with one key, and the offset of its last member."""
        for _, fields in adjacent_samples(read, self._grouping._replace(whole_names=False), Catalog()):
            yield frozenset(fields), max(fields.values())[0]

    def _read_twice(self) -> Samples:
        """Go through the headers without keeping the bytes, and then download the shard again."""
        traffic.get().fallbacks |= {_READ_TWICE}
        scan: Callable[[SpooledDownload], Samples] = self._as_they_arrive
        try:
            deque(adjacent_samples(self._download.read_and_release, self._grouping, Catalog()), maxlen=0)
        except (LinkFound, MembersApart):
            scan = self._scan_whole
        except Damage:
            pass  # the second scan gives the samples ahead of it
        self._catalog.record_failure(self._download.failure)
        if not isinstance(self._catalog.damage, Corrupt):
            with self._started_again(self._download) as again:
                yield from scan(again)

    def _as_they_arrive(self, download: SpooledDownload) -> Samples:
        """Yield each sample once it has arrived. After a link, a whole second download gives the rest."""
        samples_given = members_given = 0
        try:
            for key, fields in adjacent_samples(download.read, self._grouping, self._catalog):
                span = download.span(fields.values())
                download.release_before(max(fields.values())[0] - BLOCK)
                samples_given, members_given = samples_given + 1, members_given + len(fields)
                yield key, span, fields
        except Damage as damage:
            self._catalog.damage = damage
        except LinkFound:
            with self._started_again(download) as again:
                rescanned = self._scan_whole(again)
                if sum(len(fields) for _, _, fields in islice(rescanned, samples_given)) != members_given:
                    raise MembersApart(None) from None
                yield from rescanned
            return
        self._catalog.record_failure(download.failure)

    def _started_again(self, earlier: SpooledDownload) -> contextlib.closing[SpooledDownload]:
        """Replace a download with a new one, which reads ahead by itself as the opener does not know it."""
        earlier.close()
        again = self._restart()

        def tick() -> bool:
            read_ahead([again], 1, 0)
            return self._download.tick()

        again.tick = tick
        return contextlib.closing(again)
