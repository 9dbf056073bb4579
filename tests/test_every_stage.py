"""Each built-in stage: its values, its length, and resume at every step, with and without workers."""

import itertools
import random

import pytest
import torch

import shardpipes as sp
from row_files import numbered_files, write_megatron
from shardpipes._registered import STAGE_PACKAGES
from support import built_in_methods, film, number, samples, sound, tone

N = sp.from_iterable(range(7))
LETTERS = sp.from_iterable("ab")
ROWS = sp.from_iterable([{"a": 1, "b": b"2"}, {"a": 3, "b": b"4"}])


class Countdown:
    def __iter__(self):
        yield from (3, 2, 1)


class Squares(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return index**2

    def __len__(self):
        return 3


VALUES = {
    "from_iterable": (sp.from_iterable(Countdown()), [3, 2, 1]),
    "from_iterable dataset": (sp.from_iterable(Squares()), [0, 1, 4]),
    "from_iterable datapipe": (
        sp.from_iterable(torch.utils.data.datapipes.iter.IterableWrapper("xy")),
        ["x", "y"],
    ),
    "map": (N.map(lambda x: x or None), [None, 1, 2, 3, 4, 5, 6]),
    "map_batches": (N.map_batches(lambda xs: [-x for x in xs], 3), [0, -1, -2, -3, -4, -5, -6]),
    "filter and batch": (N.map(abs).filter(lambda x: x % 3).batch(3), [[1, 2, 4], [5]]),
    "filter": (N.filter(lambda x: x % 3), [1, 2, 4, 5]),
    "flatmap": (N.header(4).flatmap(range), [0, 0, 1, 0, 1, 2]),
    "flatmap twice": (N.header(4).flatmap(range).flatmap(lambda x: [x, -x][x:]), [0, 0, 0, 0, -1, 0, 0, -1]),
    "map_dict": (ROWS.map_dict(**{"c;b": int}), [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
    "to_tuple": (ROWS.to_tuple("b", "c;a"), [(b"2", 1), (b"4", 3)]),
    "map_tuple": (ROWS.to_tuple("a b").map_tuple(None, int), [(1, 2), (3, 4)]),
    "rename": (ROWS.rename(c="a", keep=False), [{"c": 1}, {"c": 3}]),
    "decode": (ROWS.decode(fields={"b": "txt"}), [{"a": 1, "b": "2"}, {"a": 3, "b": "4"}]),
    "batch": (N.map(str).batch(3), [["0", "1", "2"], ["3", "4", "5"], ["6"]]),
    "batch drop_last": (N.batch(3, drop_last=True), [[0, 1, 2], [3, 4, 5]]),
    "batch twice": (N.map(abs).batch(3).batch(2), [[[0, 1, 2], [3, 4, 5]], [[6]]]),
    "collate": (N.batch(4).collate(), [torch.arange(4), torch.arange(4, 7)]),
    "collate function": (N.batch(4).collate(sum), [6, 15]),
    "unbatch": (N.batch(3).unbatch(), list(range(7))),
    "header": (N.header(2), [0, 1]),
    "header past the end": (LETTERS.header(9), ["a", "b"]),
    "slice": (N.slice(1, 6, 2), [1, 3, 5]),
    "cycle": (LETTERS.cycle(3), list("ababab")),
    "with_epoch": (LETTERS.with_epoch(5), list("ababa")),
    "with_length": (N.filter(bool).with_length(6), [1, 2, 3, 4, 5, 6]),
    "concat": (LETTERS.concat(N.header(0), N.header(1)), ["a", "b", 0]),
    "mux": (LETTERS.mux(N.header(4)), ["a", 0, "b", 1, 2, 3]),
    "mux shortest": (N.mux(LETTERS, shortest=True), [0, "a", 1, "b", 2]),
    "mux weights": (N.mux(LETTERS, weights=[3, 1]), [0, 1, "a", 2, 3, 4, "b", 5, 6]),
    "zip": (LETTERS.zip(N.map(float)), [("a", 0.0), ("b", 1.0)]),
    "compose": (N.compose(itertools.accumulate), [0, 1, 3, 6, 10, 15, 21]),
    "scan": (
        N.scan(lambda held, n: ([], [*held, n]) if n % 4 == 2 else ([*held, n], []), [], flush=reversed),
        list(range(7)),
    ),
    "scan with a flush": (
        N.scan(lambda held, n: ([*held, n], [n] * (n == 2)), [], flush=list),
        [2, *range(7)],
    ),
    "bucket": (N.bucket(abs, batch_size=2, boundaries=[2]), [[0, 1], [3, 4], [5, 6], [2]]),
    "in_memory_cache": (N.map(str).in_memory_cache(), list("0123456")),
    "replicate": (N.replicate(), list(range(7))),
    "sharding_filter": (N.sharding_filter(), list(range(7))),
}

RANDOM = {
    "detshuffle": lambda shards, _: N.detshuffle(),
    "shuffle": lambda shards, _: sp.from_iterable(range(30)).shuffle(3),
    "resample": lambda shards, _: N.resample(9),
    "split_by_key": lambda shards, _: samples(shards).split_by_key(train=0.7, val=0.3)["train"].detshuffle(),
    "cycle": lambda shards, _: N.detshuffle(3).cycle().header(17),
    "compose": lambda shards, _: N.compose(lambda items: (item + random.random() for item in items)),
    "scan": lambda *_: N.detshuffle(3).scan(lambda x, n, rng: (x + rng.random(), [x, random.random()]), 0),
    "from_iterable dataset": lambda *_: sp.from_iterable(Squares()).cycle(3).detshuffle(4).batch(2),
    "load_tar": lambda shards, _: sp.list_shards(shards).detshuffle().load_tar(interleave=2).header(15),
    "group_by_key": lambda shards, _: (
        sp.list_shards(shards).detshuffle().sharding_filter().load_tar(interleave=3).group_by_key()
    ),
    "group_by_key after a filter": lambda shards, _: (
        sp.list_shards(shards).detshuffle().load_tar().filter(lambda m: "cls" in m["name"]).group_by_key()
    ),
    "resample shards": lambda shards, _: (
        sp.list_shards(shards).resample().load_tar(interleave=2).group_by_key().shuffle(4).with_epoch(20)
    ),
    "unbatch, shuffle, batch": lambda shards, _: (
        samples(shards).map(number).batch(4).unbatch().detshuffle(5).batch(3).collate()
    ),
    "pack": lambda *_: N.detshuffle().map(lambda n: [n] * n).pack(4, window=2),
    "pack concat": lambda *_: N.detshuffle().map(lambda n: [n] * n).pack(4, method="concat"),
    "bucket sorted": lambda shards, _: (
        samples(shards).shuffle(4).bucket(number, max_tokens=40, buffer_size=9)
    ),
    "in_memory_cache of shards": lambda shards, _: samples(shards).in_memory_cache().shuffle().batch(4),
    "join": lambda shards, _: samples(shards, interleave=2).join(shards, prefix="b.").shuffle(3).batch(4),
    "exclude": lambda shards, _: samples(shards).map(number).shuffle(3).batch(4).exclude(["00002", "00011"]),
    "decode_audio": lambda *_: N.map(lambda n: {"flac": sound(tone(100 * n, 0.01))}).decode_audio(8000),
    "decode_video": lambda *_: sp.from_iterable([{"mp4": film(12)}] * 3).decode_video(2, random=True),
    "decode_random_crop": lambda _, pictures: samples(pictures).header(5).decode_random_crop(8),
    "decode_center_crop": lambda _, pictures: samples(pictures).detshuffle().header(5).decode_center_crop(8),
}


def assert_resumable_both_ways(pipe):
    sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(2))
    sp.testing.assert_resumable(
        pipe, reading_service=sp.MultiProcessingReadingService(1), resume_service=sp.InProcessReadingService()
    )


@pytest.mark.parametrize("case", VALUES)
def test_values_length_and_resume(case):
    pipe, expected = VALUES[case]
    sp.testing.assert_same(list(pipe), expected)
    if (
        case.split()[0] not in ("filter", "flatmap", "unbatch", "compose", "scan", "bucket")
        and case != "from_iterable"
    ):
        assert len(pipe) == len(expected)
    assert_resumable_both_ways(pipe)


@pytest.mark.parametrize("case", RANDOM)
def test_random_stages_resume(case, numbered, pictures):
    assert_resumable_both_ways(RANDOM[case](numbered, pictures))


ROW_READERS = {
    "load_jsonl": "jsonl.gz",
    "load_lines": "txt",
    "load_parquet": "parquet",
    "load_by_extension": "json",
}


@pytest.mark.parametrize("stage", ROW_READERS)
def test_readers_of_rows_resume(stage, tmp_path):
    shards = sp.list_shards(numbered_files(tmp_path, ROW_READERS[stage], [5, 0, 8])).detshuffle()
    assert_resumable_both_ways(getattr(shards, stage)(interleave=2).shuffle(3).batch(2))


def test_load_tokens_resumes(tmp_path):
    files = [write_megatron(tmp_path / f"{n}.bin", [[n] * length for length in range(5)]) for n in range(3)]
    documents = sp.list_shards(files).detshuffle().load_tokens(interleave=2).shuffle(3)
    assert_resumable_both_ways(documents.pack(3, window=2).batch(2).collate())


def test_no_built_in_stage_is_left_out():
    stages = set(built_in_methods(STAGE_PACKAGES))
    assert "map" in stages
    assert stages <= {case.split()[0] for case in (*VALUES, *RANDOM, *ROW_READERS, "load_tokens")}


def test_a_torchdata_node_is_a_source():
    from torchdata import nodes

    pipe = sp.from_iterable(nodes.Mapper(nodes.IterableWrapper(range(3)), str))
    assert list(pipe) == list(pipe) == ["0", "1", "2"]


def test_strict_zip_notices_unequal_inputs():
    with pytest.raises(sp.SampleError, match="input 1 ended before the others"):
        list(N.zip(LETTERS, strict=True))


def test_zipping_a_pipe_with_itself_gives_two_views_of_each_item():
    views = N.detshuffle().map(lambda x: (x, random.random()))
    pairs = list(views.zip(views))
    assert [one[0] for one, _ in pairs] == [other[0] for _, other in pairs]
    assert len({view[1] for pair in pairs for view in pair}) == 14
