"""Programs that run unchanged on torchdata 0.9's datapipes and on ours.

Each takes the `datapipes` package and the places of the test data. Run as a script, this module writes what
torchdata gives for each program.
"""

import asyncio
import bz2
import gzip
import hashlib
import inspect
import io
import json
import lzma
import os
import pickle
import sys
import tarfile
import tempfile
import zipfile
from operator import add, itemgetter
from pathlib import Path
from types import SimpleNamespace

from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

PROGRAMS = {}
RANDOM = set()
LINES = b'name,age\r\nann,7\n\n"b,ob",9\ncaf\xc3\xa9,11'


def write_data(folder):
    from support import tar_bytes

    link = tarfile.TarInfo("link.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "README"
    for name in ("tars", "text/inner", "packed", "json"):
        (folder / name).mkdir(parents=True)
    for shard in range(3):
        numbers = range(4 * shard, 4 * shard + 4)
        members = [(f"./d.{n % 2}/{n}.{end}", b"%d" % n * 3) for n in numbers for end in ("cls", "Seg.png")]
        odd = [("README", b"r"), link, ("__meta__/a.txt", b"m"), ("._a.txt", b"1"), ("._a.txt", b"2")]
        (folder / f"tars/{shard}.tar").write_bytes(tar_bytes(members + odd * (shard == 1)))
    tar, archive = (folder / "tars/1.tar").read_bytes(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        zipped.mkdir("sub")
        zipped.writestr("sub/a.txt", LINES)
        zipped.writestr("b.txt", b"b")
    files = {
        "text/a.csv": LINES,
        "text/b.csv": b"name,age\ndee,1\n",
        "text/c.txt": b"one\ntwo\n\n\nthree\n",
        "text/inner/d.csv": b"name,age\n",
        "json/a.json": json.dumps({"x": [1.5, None]}).encode(),
        "json/b.json": b"[2.5]",
        "packed/a.txt.gz": gzip.compress(LINES),
        "packed/b.txt.bz2": bz2.compress(LINES),
        "packed/c.txt.xz": lzma.compress(LINES),
        "packed/d.tar.gz": gzip.compress(tar),
        "packed/e.zip": archive.getvalue(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)


def plain(value):
    """The value with streams read, and with the types that differ between the libraries made alike."""
    if hasattr(value, "read"):
        return "stream", value.read()
    if hasattr(value, "tolist"):
        return str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value


def programs(*, is_random=False, **named):
    PROGRAMS.update(named)
    RANDOM.update(named if is_random else ())


def numbers(dp, count=7):
    return dp.iter.IterableWrapper(range(count))


def rows(dp):
    return dp.iter.IterableWrapper([(n, 10 * n, (n, [n]), "x") for n in range(4)])


def dicts(dp):
    return dp.iter.IterableWrapper([{"a": n, "b": {"c": 2 * n, "d": {}}, "e": "x"} for n in range(4)])


def words(dp):
    return dp.iter.IterableWrapper([chr(97 + n) * (1 + 7 * n % 9) for n in range(20)])


def opened(dp, at, folder, masks="", mode="b"):
    return dp.iter.FileOpener(dp.iter.FileLister(f"{at.local}/{folder}", masks), mode=mode)


def wrap(dp, *items):
    return dp.iter.IterableWrapper(list(items))


def is_odd(number):
    return number % 2 == 1


def read_member(item):
    return item[0], item[1].read()


def name_and_content(path):
    return os.path.basename(path), Path(path).read_bytes()


async def doubled(value):
    await asyncio.sleep(0)
    return 2 * value


def in_folder(folder):
    return lambda name: os.path.join(folder, os.path.basename(name))


def downloads(dp, at, folder):
    hashes = {f"{folder}/d.tar.gz": hashlib.md5(Path(at.local, "packed/d.tar.gz").read_bytes()).hexdigest()}
    cached = wrap(dp, f"{at.http}/packed/d.tar.gz").on_disk_cache(in_folder(folder), hashes, "md5")
    return dp.iter.HttpReader(cached).end_caching(mode="wb", same_filepath_fn=True)


def downloaded_and_extracted(dp, at):
    folder = tempfile.mkdtemp(dir=at.scratch)
    cached = dp.iter.OnDiskCacheHolder(downloads(dp, at, folder), filepath_fn=lambda _: f"{folder}/out")
    members = cached.open_files("b").load_from_tar().filter(lambda member: member[0].endswith(".cls"))
    paths = dp.iter.EndOnDiskCacheHolder(members, mode="wb", filepath_fn=in_folder(f"{folder}/out"))
    return paths.map(name_and_content)


def checked(dp, at):
    hashes = {
        str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(at.local).glob("json/*")
    }
    return opened(dp, at, "json").check_hash(hash_dict=hashes)


def own_datapipes(dp, at):
    class Letters(dp.iter.IterDataPipe[str]):
        def __iter__(self):
            yield from "abcdefgh"

    @dp.functional_datapipe("paired_twice")
    class PairedTwice(dp.iter.IterDataPipe):
        def __init__(self, source, *others, step):
            self.source, self.others, self.step = source, others, step

        def __iter__(self):
            for _ in range(2):
                for number, *more in zip(self.source, *self.others):  # noqa: B905
                    yield number * self.step, more, len(self.source)

        def __len__(self):
            return 2 * len(self.source)

    return numbers(dp, 3).paired_twice(Letters().map(str.upper), Letters(), step=5).batch(2)


def samples(members):
    return members.load_from_tar().webdataset()


programs(
    IterableWrapper=lambda dp, at: dp.iter.IterableWrapper({"a": 1, "b": 2}, deepcopy=False),
    IterDataPipe=own_datapipes,
    MapToIterConverter=lambda dp, at: dp.iter.MapToIterConverter(dp.map.SequenceWrapper("abc"), [2, 0]),
    add_index=lambda dp, at: dicts(dp).add_index(index_name="row"),
    async_map_batches=lambda dp, at: rows(dp).async_map_batches(doubled, 3, input_col=1, output_col=-1),
    async_map_batches__lists=lambda dp, at: numbers(dp).async_map_batches(doubled, 3, flatten=False),
    batch=lambda dp, at: numbers(dp).batch(batch_size=3),
    batch__class=lambda dp, at: dp.iter.Batcher(
        datapipe=numbers(dp), batch_size=3, drop_last=True, wrapper_class=tuple
    ),
    check_hash=checked,
    collate=lambda dp, at: rows(dp).batch(3).collate(),
    collate__function=lambda dp, at: numbers(dp).batch(3).collate(collate_fn=sum),
    concat=lambda dp, at: numbers(dp).concat(words(dp), rows(dp)) + dicts(dp),
    cycle=lambda dp, at: numbers(dp, 3).cycle(count=3),
    cycle__endless=lambda dp, at: numbers(dp, 3).cycle().map(abs).header(8).set_length(8),
    decompress=lambda dp, at: opened(dp, at, "packed", "*.txt.*").decompress(),
    decompress__tar=lambda dp, at: opened(dp, at, "packed", "*.tar.gz").decompress().load_from_tar(),
    demux=lambda dp, at: dp.iter.Zipper(
        *numbers(dp, 12).demux(2, lambda n: [0, 1, None][n % 3], drop_none=True)
    ),
    drop=lambda dp, at: rows(dp).drop(indices=[0, 2]).concat(dicts(dp).drop("b"), rows(dp).map(list).drop(1)),
    enumerate=lambda dp, at: words(dp).enumerate(starting_index=5),
    extract=lambda dp, at: opened(dp, at, "packed", "a*").extract(file_type="gzip").readlines(),
    filter=lambda dp, at: numbers(dp).filter(filter_fn=is_odd).concat(rows(dp).filter(is_odd, input_col=0)),
    flatmap=lambda dp, at: rows(dp).flatmap(range, input_col=[0, 1]).concat(rows(dp).flatmap()),
    flatten=lambda dp, at: (
        rows(dp).flatten().concat(dicts(dp).flatten(), rows(dp).flatten(indices=[1]), dicts(dp).flatten("b"))
    ),
    fork=lambda dp, at: dp.iter.Zipper(*numbers(dp).fork(num_instances=3, buffer_size=9)),
    fullsync=lambda dp, at: numbers(dp).fullsync(timeout=60),
    groupby=lambda dp, at: words(dp).groupby(len, keep_key=True, buffer_size=6),
    groupby__sizes=lambda dp, at: numbers(dp, 11).groupby(
        group_key_fn=is_odd, group_size=3, guaranteed_group_size=2
    ),
    header=lambda dp, at: words(dp).header().concat(words(dp).header(limit=2), numbers(dp).header(None)),
    in_memory_cache=lambda dp, at: numbers(dp).in_memory_cache().cycle(2),
    lines_to_paragraphs=lambda dp, at: opened(dp, at, "text", mode="r").readlines().lines_to_paragraphs(),
    list_files=lambda dp, at: dp.iter.FileLister(root=f"{at.local}/text", masks=["*.csv"], recursive=True),
    list_files__several=lambda dp, at: wrap(dp, f"{at.local}/text", f"{at.local}/json/b.json").list_files(
        length=4
    ),
    list_files_by_fsspec__s3=lambda dp, at: dp.iter.FSSpecFileLister(f"{at.s3}/tars", masks="*[02].tar"),
    list_files_by_s3=lambda dp, at: wrap(dp, f"{at.s3}/t").list_files_by_s3(
        region="us-east-1", masks="*.csv"
    ),
    load_files_by_s3=lambda dp, at: wrap(dp, f"{at.s3}/text/a.csv").load_files_by_s3(region="us-east-1"),
    load_files_by_s3__tars=lambda dp, at: samples(
        dp.iter.S3FileLoader(dp.iter.S3FileLister(wrap(dp, f"{at.s3}/tars/")))
    ),
    load_from_bz2=lambda dp, at: opened(dp, at, "packed", "*.bz2").load_from_bz2(),
    load_from_tar=lambda dp, at: opened(dp, at, "tars").load_from_tar(),
    load_from_tar__compressed=lambda dp, at: opened(dp, at, "packed", "*.tar.gz").load_from_tar(mode="r:gz"),
    load_from_tar__streams=lambda dp, at: opened(dp, at, "tars").map(tuple).load_from_tar(),
    load_from_xz=lambda dp, at: opened(dp, at, "packed", "*.xz").load_from_xz(),
    load_from_zip=lambda dp, at: opened(dp, at, "packed", "*.zip").load_from_zip(),
    map=lambda dp, at: (
        rows(dp).map(add, input_col=(1, 0)).map(str, 0, -1).map(fn=len, input_col=1, output_col=[2])
    ),
    map__dicts=lambda dp, at: dicts(dp).map(str, input_col="a", output_col="f").map(len, "b"),
    map_batches=lambda dp, at: rows(dp).map_batches(
        lambda pairs: [sum(map(sum, pairs))], batch_size=3, input_col=[0, 1]
    ),
    max_token_bucketize=lambda dp, at: words(dp).max_token_bucketize(
        max_token_count=12, min_len=2, max_len=8, buffer_size=5
    ),
    max_token_bucketize__padding=lambda dp, at: words(dp).max_token_bucketize(
        18, buffer_size=4, include_padding=True
    ),
    mux=lambda dp, at: numbers(dp).mux(words(dp), rows(dp)),
    mux_longest=lambda dp, at: numbers(dp).mux_longest(words(dp), rows(dp)),
    on_disk_cache=lambda dp, at: downloads(dp, at, tempfile.mkdtemp(dir=at.scratch)).map(name_and_content),
    end_caching=downloaded_and_extracted,
    open_files=lambda dp, at: dp.iter.FileLister(f"{at.local}/text").open_files(mode="t", encoding="latin-1"),
    open_files_by_fsspec=lambda dp, at: wrap(dp, f"{at.s3}/text/c.txt").open_files_by_fsspec(),
    open_files_by_fsspec__tars=lambda dp, at: samples(
        wrap(dp, f"{at.s3}/tars/1.tar").open_files_by_fsspec("rb", anon=False)
    ),
    parse_csv=lambda dp, at: opened(dp, at, "text", "*.csv").parse_csv(
        skip_lines=1, return_path=True, as_tuple=True
    ),
    parse_csv__options=lambda dp, at: opened(dp, at, "text", "*.csv", "r").parse_csv(delimiter="a"),
    parse_csv_as_dict=lambda dp, at: opened(dp, at, "text", "*.csv").parse_csv_as_dict(),
    parse_json_files=lambda dp, at: opened(dp, at, "json").parse_json_files(parse_float=str),
    prefetch=lambda dp, at: numbers(dp).prefetch(buffer_size=3),
    random_split=lambda dp, at: dp.iter.Concater(
        *numbers(dp, 50).random_split(weights={"a": 0.7, "b": 0.2, "c": 0.13}, seed=3)
    ),
    random_split__target=lambda dp, at: (
        numbers(dp, 40).filter(is_odd).random_split({"a": 3, "b": 1}, 0, 20, "b")
    ),
    read_from_http=lambda dp, at: wrap(dp, f"{at.http}/text/a.csv", f"{at.http}/none").read_from_http(
        9, True, headers={"A": "b"}
    ),
    read_from_http__tars=lambda dp, at: (
        wrap(dp, f"{at.http}/tars/0.tar").read_from_http().load_from_tar().map(read_member)
    ),
    read_from_remote=lambda dp, at: wrap(dp, f"{at.http}/text/c.txt").read_from_remote(timeout=9),
    read_from_stream=lambda dp, at: opened(dp, at, "text").read_from_stream(chunk=8),
    readlines=lambda dp, at: opened(dp, at, "text").readlines(skip_lines=1, decode=True, return_path=False),
    readlines__raw=lambda dp, at: opened(dp, at, "text").readlines(strip_newline=False),
    repeat=lambda dp, at: numbers(dp, 3).repeat(times=3),
    round_robin_demux=lambda dp, at: dp.iter.ZipperLongest(*numbers(dp).round_robin_demux(3)),
    rows2columnar=lambda dp, at: (
        dicts(dp).batch(3).rows2columnar().concat(rows(dp).batch(3).rows2columnar(column_names=list("wxyz")))
    ),
    save_by_fsspec=lambda dp, at: (
        wrap(dp, ("a", b"1"), ("b", b"2"))
        .save_by_fsspec("wb", in_folder(tempfile.mkdtemp(dir=at.scratch)))
        .map(name_and_content)
    ),
    save_to_disk=lambda dp, at: (
        wrap(dp, ("a", "1"), ("b", ""))
        .save_to_disk(filepath_fn=in_folder(f"{tempfile.mkdtemp(dir=at.scratch)}/new"))
        .map(name_and_content)
    ),
    set_length=lambda dp, at: numbers(dp).filter(is_odd).set_length(length=3),
    shard_expand=lambda dp, at: wrap(dp, "a-{08..11}-{0..1}.tar", "b{9..10}{x,y}\\z", "c").shard_expand(),
    sharding_filter=lambda dp, at: (
        numbers(dp)
        .sharding_filter(sharding_group_filter=SHARDING_PRIORITIES.DISTRIBUTED)
        .sharding_filter(SHARDING_PRIORITIES.MULTIPROCESSING)
    ),
    sharding_round_robin_dispatch=lambda dp, at: numbers(dp).sharding_round_robin_dispatch(
        SHARDING_PRIORITIES.MULTIPROCESSING
    ),
    shuffle__off=lambda dp, at: words(dp).shuffle().set_shuffle(False),
    slice=lambda dp, at: (
        rows(dp)
        .slice(1, 4, 2)
        .concat(rows(dp).slice([3, 0]), dicts(dp).slice(["e", "a"]), dicts(dp).slice("a"))
    ),
    threadpool_map=lambda dp, at: rows(dp).threadpool_map(str, input_col=1, scheduled_tasks=3, max_workers=2),
    to_map_datapipe=lambda dp, at: dp.iter.MapToIterConverter(
        words(dp).enumerate().to_map_datapipe(), [3, 1]
    ),
    unbatch=lambda dp, at: (
        numbers(dp).batch(2).batch(2).unbatch().concat(wrap(dp, [[1, [2]], (3, 4)]).unbatch(unbatch_level=-1))
    ),
    unzip=lambda dp, at: dp.iter.Zipper(*rows(dp).unzip(sequence_length=4, columns_to_skip=[1])[::-1]),
    webdataset=lambda dp, at: samples(opened(dp, at, "tars")),
    webdataset__decoded=lambda dp, at: opened(dp, at, "tars").load_from_tar().map(read_member).webdataset(),
    zip=lambda dp, at: numbers(dp).zip(words(dp), rows(dp)),
    zip_longest=lambda dp, at: numbers(dp).zip_longest(rows(dp), fill_value=-1),
    zip_with_iter=lambda dp, at: wrap(dp, 2, 0, 3).zip_with_iter(
        rows(dp), key_fn=abs, ref_key_fn=itemgetter(0), keep_key=True
    ),
    zip_with_map=lambda dp, at: wrap(dp, 2, 0).zip_with_map(
        rows(dp).to_map_datapipe(itemgetter(0, 1)), abs, merge_fn=add
    ),
)
programs(
    is_random=True,
    SampleMultiplexer=lambda dp, at: dp.iter.SampleMultiplexer({numbers(dp): 3, words(dp): 1.5}, seed=0),
    bucketbatch=lambda dp, at: (
        numbers(dp, 23).map(lambda n: 7 * n % 23).bucketbatch(3, batch_num=4, sort_key=sorted)
    ),
    bucketbatch__unsorted=lambda dp, at: (
        numbers(dp, 23).bucketbatch(3, batch_num=2, use_in_batch_shuffle=False).unbatch()
    ),
    in_batch_shuffle=lambda dp, at: (
        numbers(dp, 23)
        .batch(9)
        .in_batch_shuffle()
        .enumerate()
        .flatmap(lambda pair: [(pair[0], n) for n in pair[1]])
    ),
    list_files_by_fsspec=lambda dp, at: wrap(
        dp, f"{at.local}/text", f"file://{at.local}/json"
    ).list_files_by_fsspec(),
    shuffle=lambda dp, at: numbers(dp, 23).batch(2).shuffle(buffer_size=5, unbatch_level=1),
    shuffle__tars=lambda dp, at: samples(opened(dp, at, "tars").shuffle().sharding_filter()).shuffle(
        buffer_size=10**9
    ),
)


def length_of(datapipe):
    try:
        return len(datapipe)
    except TypeError:
        return None


def parameters_of(kind):
    """The names of the parameters of one of torchdata's classes, each with whether it may be positional."""
    maker = kind.__new__ if "__new__" in vars(kind) else kind.__init__
    parameters = list(inspect.signature(maker).parameters.values())[1:]
    return [
        (one.name, one.kind is one.POSITIONAL_OR_KEYWORD)
        for one in parameters
        if one.kind is not one.VAR_POSITIONAL
    ]


def refusals_of_torchdatas_services():
    """The errors for a ported pipe under each of torchdata's own reading services."""
    from torchdata import dataloader2

    import shardpipes.datapipes

    for service in (dataloader2.MultiProcessingReadingService(1), dataloader2.DistributedReadingService()):
        try:
            iter(dataloader2.DataLoader2(numbers(shardpipes.datapipes).sharding_filter(), None, service))
        except shardpipes.GraphError as error:
            yield str(error)


if __name__ == "__main__":
    import torch.distributed
    import torchdata.datapipes

    places, results = SimpleNamespace(**json.loads(sys.argv[1])), {}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for name, program in PROGRAMS.items():
        datapipe = program(torchdata.datapipes, places)
        results[name] = length_of(datapipe), [plain(item) for item in datapipe]
    functions = torchdata.datapipes.iter.IterDataPipe.functions
    classes = {name: getattr(torchdata.datapipes.iter, name) for name in torchdata.datapipes.iter.__all__}
    names = {
        name: next((key for key, call in functions.items() if getattr(call, "args", [0])[0] is kind), None)
        for name, kind in classes.items()
    }
    parameters = {name: parameters_of(classes[name]) for name in names}
    found = {
        "results": results,
        "functional names": list(functions),
        "classes": names,
        "parameters": parameters,
        "refusals": list(refusals_of_torchdatas_services()),
    }
    Path(sys.argv[2]).write_bytes(pickle.dumps(found | {"version": torchdata.__version__}))
