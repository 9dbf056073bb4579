# The methods that the registry attaches at run time. A test keeps this list complete.

from collections.abc import Iterator
from typing import Any

from shardpipes._compat import bare_pipe as _bare_pipe
from shardpipes._compat.torchdata import exports as _exports
from shardpipes._inspect import dry_run as _dry_run
from shardpipes._inspect import explain as _explain
from shardpipes._inspect import gallery as _gallery
from shardpipes._inspect import keys as _keys
from shardpipes._inspect import profile as _profile
from shardpipes._order import batch as _batch
from shardpipes._order import concat as _concat
from shardpipes._order import exclude as _exclude
from shardpipes._order import limit as _limit
from shardpipes._order import mux as _mux
from shardpipes._order import repeat as _repeat
from shardpipes._order import replicate as _replicate
from shardpipes._order import shuffle as _shuffle
from shardpipes._order import split as _split
from shardpipes._sources.readers import group_by_key as _group_by_key
from shardpipes._sources.readers import join as _join
from shardpipes._sources.readers import load_rows as _load_rows
from shardpipes._sources.readers import load_tar as _load_tar
from shardpipes._sources.readers import load_tokens as _load_tokens
from shardpipes._streams import bucket as _bucket
from shardpipes._streams import cache as _cache
from shardpipes._streams import compose as _compose
from shardpipes._streams import pack as _pack
from shardpipes._streams import scan as _scan
from shardpipes._streams import zip as _zip
from shardpipes._transforms import collate as _collate
from shardpipes._transforms import crop as _crop
from shardpipes._transforms import decode as _decode
from shardpipes._transforms import fields as _fields
from shardpipes._transforms import functions as _functions
from shardpipes._transforms import media as _media
from shardpipes._transforms import split_by_key as _split_by_key
from shardpipes._writing import save as _save

class PipeMethods:
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...
    set_epoch = _bare_pipe.set_epoch
    explain = _explain.explain
    batch = _batch.batch
    bucket = _bucket.bucket
    collate = _collate.collate
    compose = _compose.compose
    concat = _concat.concat
    cycle = _repeat.cycle
    decode = _decode.decode
    exclude = _exclude.exclude
    decode_audio = _media.decode_audio
    decode_center_crop = _crop.decode_center_crop
    decode_random_crop = _crop.decode_random_crop
    decode_video = _media.decode_video
    detshuffle = _shuffle.detshuffle
    dry_run = _dry_run.dry_run
    filter = _functions.filter
    flatmap = _functions.flatmap
    group_by_key = _group_by_key.group_by_key
    header = _limit.header
    in_memory_cache = _cache.in_memory_cache
    join = _join.join
    keys_at = _keys.keys_at
    load_by_extension = _load_rows.load_by_extension
    load_jsonl = _load_rows.load_jsonl
    load_lines = _load_rows.load_lines
    load_parquet = _load_rows.load_parquet
    load_tar = _load_tar.load_tar
    load_tokens = _load_tokens.load_tokens
    map = _functions.map
    map_batches = _functions.map_batches
    map_dict = _functions.map_dict
    map_tuple = _functions.map_tuple
    mux = _mux.mux
    pack = _pack.pack
    peek = _gallery.peek
    profile = _profile.profile
    rename = _fields.rename
    replicate = _replicate.replicate
    resample = _repeat.resample
    save = _save.save
    scan = _scan.scan
    sharding_filter = _split.sharding_filter
    shuffle = _shuffle.detshuffle
    slice = _limit.slice
    split_by_key = _split_by_key.split_by_key
    to_datapipe = _exports.to_datapipe
    to_node = _exports.to_node
    to_tuple = _fields.to_tuple
    unbatch = _batch.unbatch
    with_epoch = _repeat.with_epoch
    with_length = _limit.with_length
    zip = _zip.zip
