"""torchdata 0.9's iterable datapipes, under its class names.

Each makes a pipe that has torchdata's functional names as its methods. It resumes exactly, and gives the same
items on any number of workers.

>>> from shardpipes.datapipes.iter import IterableWrapper
>>> list(IterableWrapper("ab").enumerate().batch(batch_size=2))
[[(0, 'a'), (1, 'b')]]
"""

from typing import Any

from shardpipes._compat.ported.classes import (
    IterableWrapper,
    IterDataPipe,
    MapToIterConverter,
    SampleMultiplexer,
)
from shardpipes._compat.ported.classes import constructor as _constructor
from shardpipes._compat.ported.names import advice_on as _advice_on

BatchAsyncMapper = _constructor("async_map_batches")
BatchMapper = _constructor("map_batches")
Batcher = _constructor("batch")
BucketBatcher = _constructor("bucketbatch")
Bz2FileLoader = _constructor("load_from_bz2")
CSVDictParser = _constructor("parse_csv_as_dict")
CSVParser = _constructor("parse_csv")
Collator = _constructor("collate")
Concater = _constructor("concat")
Cycler = _constructor("cycle")
Decompressor = _constructor("decompress")
Demultiplexer = _constructor("demux")
Dropper = _constructor("drop")
EndOnDiskCacheHolder = _constructor("end_caching")
Enumerator = _constructor("enumerate")
Extractor = _constructor("extract")
FSSpecFileLister = _constructor("list_files_by_fsspec")
FSSpecFileOpener = _constructor("open_files_by_fsspec")
FSSpecSaver = _constructor("save_by_fsspec")
FileLister = _constructor("list_files")
FileOpener = _constructor("open_files")
Filter = _constructor("filter")
FlatMapper = _constructor("flatmap")
Flattener = _constructor("flatten")
Forker = _constructor("fork")
FullSync = _constructor("fullsync")
Grouper = _constructor("groupby")
HashChecker = _constructor("check_hash")
Header = _constructor("header")
HttpReader = _constructor("read_from_http")
InBatchShuffler = _constructor("in_batch_shuffle")
InMemoryCacheHolder = _constructor("in_memory_cache")
IndexAdder = _constructor("add_index")
IterKeyZipper = _constructor("zip_with_iter")
JsonParser = _constructor("parse_json_files")
LengthSetter = _constructor("set_length")
LineReader = _constructor("readlines")
MapKeyZipper = _constructor("zip_with_map")
Mapper = _constructor("map")
MaxTokenBucketizer = _constructor("max_token_bucketize")
Multiplexer = _constructor("mux")
MultiplexerLongest = _constructor("mux_longest")
OnDiskCacheHolder = _constructor("on_disk_cache")
OnlineReader = _constructor("read_from_remote")
ParagraphAggregator = _constructor("lines_to_paragraphs")
PinMemory = _constructor("pin_memory")
Prefetcher = _constructor("prefetch")
RandomSplitter = _constructor("random_split")
Repeater = _constructor("repeat")
RoundRobinDemultiplexer = _constructor("round_robin_demux")
Rows2Columnar = _constructor("rows2columnar")
S3FileLister = _constructor("list_files_by_s3")
S3FileLoader = _constructor("load_files_by_s3")
Saver = _constructor("save_to_disk")
ShardExpander = _constructor("shard_expand")
ShardingFilter = _constructor("sharding_filter")
ShardingRoundRobinDispatcher = _constructor("sharding_round_robin_dispatch")
Shuffler = _constructor("shuffle")
Slicer = _constructor("slice")
StreamReader = _constructor("read_from_stream")
TarArchiveLoader = _constructor("load_from_tar")
ThreadPoolMapper = _constructor("threadpool_map")
UnBatcher = _constructor("unbatch")
UnZipper = _constructor("unzip")
WebDataset = _constructor("webdataset")
XzFileLoader = _constructor("load_from_xz")
ZipArchiveLoader = _constructor("load_from_zip")
Zipper = _constructor("zip")
ZipperLongest = _constructor("zip_longest")

__all__ = [
    "BatchAsyncMapper",
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Concater",
    "Cycler",
    "Decompressor",
    "Demultiplexer",
    "Dropper",
    "EndOnDiskCacheHolder",
    "Enumerator",
    "Extractor",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Flattener",
    "Forker",
    "FullSync",
    "Grouper",
    "HashChecker",
    "Header",
    "HttpReader",
    "InBatchShuffler",
    "InMemoryCacheHolder",
    "IndexAdder",
    "IterDataPipe",
    "IterKeyZipper",
    "IterableWrapper",
    "JsonParser",
    "LengthSetter",
    "LineReader",
    "MapKeyZipper",
    "MapToIterConverter",
    "Mapper",
    "MaxTokenBucketizer",
    "Multiplexer",
    "MultiplexerLongest",
    "OnDiskCacheHolder",
    "OnlineReader",
    "ParagraphAggregator",
    "PinMemory",
    "Prefetcher",
    "RandomSplitter",
    "Repeater",
    "RoundRobinDemultiplexer",
    "Rows2Columnar",
    "S3FileLister",
    "S3FileLoader",
    "SampleMultiplexer",
    "Saver",
    "ShardExpander",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "Shuffler",
    "Slicer",
    "StreamReader",
    "TarArchiveLoader",
    "ThreadPoolMapper",
    "UnBatcher",
    "UnZipper",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "Zipper",
    "ZipperLongest",
]


def __getattr__(name: str) -> Any:
    # Python would replace the message of an AttributeError with its own in `from ... import name`.
    if (advice := _advice_on(name)) is not None:
        raise ImportError(advice)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
