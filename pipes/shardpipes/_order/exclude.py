"""`exclude`, which drops samples by their keys."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator

from shardpipes._errors import GraphError, shown
from shardpipes._graph.files import files_read_by
from shardpipes._graph.pipe import Pipe, add_stage, info_of
from shardpipes._graph.registry import builtin
from shardpipes._graph.stage import ExcludeStage
from shardpipes._io import objects, urls
from shardpipes._model.stream_info import Kind


@builtin
def exclude(pipe: Pipe, keys: Iterable[str] | str | os.PathLike[str]) -> Pipe:
    """Drop the samples with these keys, without reading them. The other samples keep their order.

    You may add this stage or change its keys on any resume. It may stand anywhere after `group_by_key`, even
    after `batch`, because it takes effect ahead of the stages that read samples.

    Args:
        keys: A collection of keys, or the path or URL of a UTF-8 text file with one key on each line. A
            key that cannot name one sample of the graph is an error. If files share keys, write them as
            `keys_at` does.
    """
    if info_of(pipe).kind in (Kind.SHARDS, Kind.MEMBERS) or info_of(pipe).shard_format is None:
        problem = (
            "it works on the samples of shards, so put it after group_by_key. For other items, use filter."
        )
        raise GraphError(problem, stage=ExcludeStage.name)
    if isinstance(keys, Iterator):  # the graph may be built again from this call's arguments
        return exclude(pipe, list(keys))
    found = _read_keys(os.fspath(keys)) if isinstance(keys, str | os.PathLike) else _checked_keys(keys)
    checksums = (zlib.crc32(key.encode("utf-8", "surrogatepass")) + 1 for key in found)
    files = files_read_by(pipe)
    return add_stage(
        pipe, ExcludeStage(found, sum(checksums), files, files.key_set(found), files.objections_to(found))
    )


def _checked_keys(keys: Iterable[str]) -> frozenset[str]:
    listed = list(keys) if isinstance(keys, Iterable) else [keys]
    for key in listed:
        if not isinstance(key, str):
            raise GraphError(
                f'keys are text, as in "000123", but one is {key!r:.40}.', stage=ExcludeStage.name
            )
    return frozenset(listed)


def _read_keys(url: str) -> frozenset[str]:
    if (contents := objects.read_if_exists(urls.plain(url), None)) is None:
        problem = (
            f"the file of keys {shown(url)!r} is missing or may not be read. To exclude one key, pass a list."
        )
        raise GraphError(problem, stage=ExcludeStage.name)
    try:
        lines = contents.decode("utf-8-sig").replace("\r", "\n").split("\n")
    except UnicodeDecodeError as error:
        raise GraphError(f"{shown(url)!r} must be saved as UTF-8: {error}", stage=ExcludeStage.name) from None
    return frozenset(map(str.strip, lines)) - {""}
