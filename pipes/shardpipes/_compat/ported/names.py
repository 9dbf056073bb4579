"""Every name of torchdata 0.9's `datapipes.iter`, with its function here or with what replaces it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shardpipes._compat.ported import (
    archives,
    batches,
    branches,
    columns,
    combining,
    disk_cache,
    execution,
    functions,
    listers,
    openers,
    positions,
    saving,
    shuffles,
    text,
    webdataset,
)

STAGES: dict[str, Callable[..., Any]] = {
    "add_index": positions.add_index,
    "async_map_batches": functions.async_map_batches,
    "batch": batches.batch,
    "bucketbatch": shuffles.bucketbatch,
    "check_hash": saving.check_hash,
    "collate": batches.collate,
    "concat": combining.concat,
    "cycle": positions.cycle,
    "decompress": archives.decompress,
    "demux": branches.demux,
    "drop": columns.drop,
    "end_caching": disk_cache.end_caching,
    "enumerate": positions.enumerate,
    "extract": archives.decompress,
    "filter": functions.filter,
    "flatmap": functions.flatmap,
    "flatten": columns.flatten,
    "fork": branches.fork,
    "fullsync": execution.fullsync,
    "groupby": batches.groupby,
    "header": positions.header,
    "in_batch_shuffle": shuffles.in_batch_shuffle,
    "in_memory_cache": execution.in_memory_cache,
    "lines_to_paragraphs": text.lines_to_paragraphs,
    "list_files": listers.list_files,
    "list_files_by_fsspec": listers.list_files_by_fsspec,
    "list_files_by_s3": listers.list_files_by_s3,
    "load_files_by_s3": openers.load_files_by_s3,
    "load_from_bz2": archives.load_from_bz2,
    "load_from_tar": archives.load_from_tar,
    "load_from_xz": archives.load_from_xz,
    "load_from_zip": archives.load_from_zip,
    "map": functions.map,
    "map_batches": functions.map_batches,
    "max_token_bucketize": batches.max_token_bucketize,
    "mux": combining.mux,
    "mux_longest": combining.mux_longest,
    "on_disk_cache": disk_cache.on_disk_cache,
    "open_files": openers.open_files,
    "open_files_by_fsspec": openers.open_files_by_fsspec,
    "parse_csv": text.parse_csv,
    "parse_csv_as_dict": text.parse_csv_as_dict,
    "parse_json_files": text.parse_json_files,
    "pin_memory": execution.pin_memory,
    "prefetch": execution.prefetch,
    "random_split": positions.random_split,
    "read_from_http": openers.read_from_http,
    "read_from_remote": openers.read_from_remote,
    "read_from_stream": text.read_from_stream,
    "readlines": text.readlines,
    "repeat": positions.repeat,
    "round_robin_demux": branches.round_robin_demux,
    "rows2columnar": columns.rows2columnar,
    "save_by_fsspec": saving.save_by_fsspec,
    "save_to_disk": saving.save_to_disk,
    "set_length": positions.set_length,
    "shard_expand": listers.shard_expand,
    "sharding_filter": execution.sharding_filter,
    "sharding_round_robin_dispatch": execution.sharding_round_robin_dispatch,
    "shuffle": shuffles.shuffle,
    "slice": columns.slice,
    "threadpool_map": functions.threadpool_map,
    "to_map_datapipe": combining.to_map_datapipe,
    "unbatch": batches.unbatch,
    "unzip": branches.unzip,
    "webdataset": webdataset.webdataset,
    "zip": combining.zip,
    "zip_longest": combining.zip_longest,
    "zip_with_iter": combining.zip_with_iter,
    "zip_with_map": combining.zip_with_map,
}
"""The ported stages by their functional names. `shardpipes.datapipes.iter` has their class names."""


class LeftOut(NamedTuple):
    functional_name: str | None
    class_name: str | None
    replacement: str


_FROM_AIS = "with an `s3://` URL, as AIStore serves the S3 API"
LEFT_OUT = [
    LeftOut("dataframe", "DataFrameMaker", "`.batch(n).map(pandas.DataFrame)`"),
    LeftOut("list_files_by_ais", "AISFileLister", f"`.list_files_by_fsspec()` {_FROM_AIS}"),
    LeftOut("list_files_by_iopath", "IoPathFileLister", "`.list_files_by_fsspec()`"),
    LeftOut("load_files_by_ais", "AISFileLoader", f'`.open_files_by_fsspec("rb")` {_FROM_AIS}'),
    LeftOut("load_from_rar", "RarArchiveLoader", "`.flatmap(fn)` with a function that uses `rarfile`"),
    LeftOut("load_from_tfrecord", "TFRecordLoader", "`.flatmap(fn)` with a function that uses `tfrecord`"),
    LeftOut("load_parquet_as_df", "ParquetDataFrameLoader", "`sp.list_shards(urls).load_parquet()`"),
    LeftOut("memory_cell", None, "`.scan(fn, init)`, whose state can hold recent items"),
    LeftOut("open_files_by_iopath", "IoPathFileOpener", "`.open_files_by_fsspec()`"),
    LeftOut("read_from_gdrive", "GDriveReader", "`.open_files()` on a copy that you have downloaded"),
    LeftOut("routed_decode", "RoutedDecoder", "`.map(fn)`, or `.load_tar().group_by_key().decode()`"),
    LeftOut("save_by_iopath", "IoPathSaver", "`.save_by_fsspec()`"),
    LeftOut("shuffled_flatmap", "ShuffledFlatMapper", "`.flatmap(fn).shuffle(buffer_size=n)`"),
    LeftOut("trace_as_dataframe", None, "`.batch(n).map(pandas.DataFrame)`"),
    LeftOut(None, "HuggingFaceHubReader", "`IterableWrapper(datasets.load_dataset(..., streaming=True))`"),
    LeftOut(None, "Sampler", "`.shuffle()`, or `.resample(n)` for draws with replacement"),
]


def advice_on(name: str) -> str | None:
    """Return the error message for a functional name or a class name that has been left out."""
    for one in LEFT_OUT:
        if name in (one.functional_name, one.class_name):
            return f"torchdata's {name} is not part of shardpipes. In its place use {one.replacement}."
    return None
