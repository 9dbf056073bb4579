"""Memory, the spool and open files stay bounded, however the files are laid out and however many are open."""

import gzip
import os
import resource
import tracemalloc
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp
from row_files import file_bytes
from shardpipes._formats.rows import row_groups
from shardpipes._io.disk.spool import Segment
from shardpipes._io.stores import OpenFile
from support import run_script, tar_bytes


def linked(path, folder, count):
    folder.mkdir()
    for number in range(count):
        os.link(path, folder / f"{number:03d}{path.name}")
    return folder


def test_large_pages_and_repeated_values_take_bounded_memory(tmp_path):
    """Each open file of the first two kinds would hold 60 MB or more, and a block of the others 400 MB."""
    images = pa.table({"x": [os.urandom(30_000) for _ in range(1000)]})
    repeated = pa.DictionaryArray.from_arrays([0] * 300 + [1] * 4000, ["short", "long" * 25_000])
    files = [
        (images, 6, {}),
        (images, 6, {"use_dictionary": False, "data_page_size": 1 << 30}),
        (pa.table({"x": repeated}), 1, {"store_schema": False}),
        (pa.table({"x": repeated}), 1, {}),
    ]
    folders = []
    for number, (table, count, options) in enumerate(files):
        pq.write_table(table, path := tmp_path / f"{number}.parquet", **options)
        folders.append(linked(path, tmp_path / str(number), count))
    script = """
        import itertools, sys, pyarrow, shardpipes as sp
        from shardpipes._formats.rows import row_groups
        row_groups._MOST_FOR_ONE //= 2
        for folder in sys.argv[1:]:
            for _ in itertools.islice(sp.list_shards(folder).load_parquet(interleave=6), 600):
                pass
        print(pyarrow.default_memory_pool().max_memory() >> 20)
    """
    assert int(run_script(script, *folders)) < 150


def test_many_open_parquet_files_share_one_budget(tmp_path):
    table = pa.table({"x": [os.urandom(1000) for _ in range(16_000)]})
    pq.write_table(table, tmp_path / "a.parquet")
    script = """
        import sys, pyarrow, shardpipes as sp
        from shardpipes._formats.rows import row_groups
        row_groups._MOST_FOR_ALL = 16 << 20
        sp.list_shards(sys.argv[1]).load_parquet(interleave=32).peek(32)
        print(pyarrow.default_memory_pool().max_memory() >> 20)
    """
    assert int(run_script(script, linked(tmp_path / "a.parquet", tmp_path / "many", 32))) < 100


def test_a_decoder_that_is_closed_within_its_group_loses_no_row(tmp_path, monkeypatch, spool):
    monkeypatch.setattr(row_groups, "_MOST_FOR_ALL", -1)
    monkeypatch.setattr(row_groups, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(row_groups, "_SPOOL_SHARE", 0)
    monkeypatch.setattr(row_groups, "_LARGE_GROUP", 5000)
    rows = [{"text": f"{n:0100d}"} for n in range(900)]
    (tmp_path / "a.parquet").write_bytes(file_bytes("parquet", rows, row_group_size=400))
    pipe = sp.list_shards(tmp_path / "a.parquet").load_parquet().map(lambda row: int(row["text"]))
    assert list(pipe) == list(range(900))
    sp.testing.assert_resumable(pipe.batch(250), epochs=1)


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int32(), pa.string()), pa.string_view()])
def test_the_spool_gets_only_the_values_that_a_block_uses(tmp_path, monkeypatch, kind):
    texts, written, finish = [os.urandom(250).hex() for _ in range(20_000)], [], Segment.finish
    pq.write_table(pa.table({"x": pa.array(texts, kind)}), tmp_path / "a.parquet")
    monkeypatch.setattr(Segment, "finish", lambda self, end: (written.append(end.size), finish(self, end)))
    assert [
        row["x"] for batch in sp.list_shards(tmp_path).load_parquet().batch(500) for row in batch
    ] == texts
    assert 10_000_000 < sum(written) < 10_500_000


@contextmanager
def few_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/dev/fd")) + 100, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "parquet", "tgz"])
def test_more_files_may_be_read_at_a_time_than_a_process_may_open(tmp_path, monkeypatch, extension):
    monkeypatch.setattr("shardpipes._formats.rows.text.CHUNK_BYTES", 200)
    texts = [f"document {n} " * 5 for n in range(12)]
    (path := tmp_path / f".{extension}").write_bytes(
        gzip.compress(tar_bytes([(f"{n}.txt", text.encode()) for n, text in enumerate(texts)]))
        if extension == "tgz"
        else file_bytes(extension, [{"text": text} for text in texts], row_group_size=2)
    )
    sources = [linked(path, tmp_path / str(number), 32) for number in range(10)]
    options = {"weights": [1] * 10, "length": 64, "method": "concat", "shuffle_buffer": 40}
    pipe = sp.graph("text_packed", sources, **options)
    with few_descriptors():
        found = list(islice(pipe, 10))
    sp.testing.assert_same(found, list(islice(pipe, 10)))


def test_a_file_that_was_replaced_while_it_had_no_descriptor_is_an_error(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    kept, replaced = OpenFile(f"{tmp_path}/a"), OpenFile(f"{tmp_path}/b")
    for _ in range(256):
        OpenFile(f"{tmp_path}/c")
    (tmp_path / "b").unlink()
    (tmp_path / "b").write_text("other")
    assert kept.read(0, 9) == b"a"
    with pytest.raises(sp.ShardError, match="changed while it was being read"):
        replaced.read(0, 9)


def test_text_files_that_wait_for_their_turns_hold_none_of_their_bytes(tmp_path):
    (tmp_path / "a.txt").write_text(("a" * 4999 + "\n") * 300)
    rows = iter(sp.list_shards(linked(tmp_path / "a.txt", tmp_path / "many", 100)).load_lines(interleave=100))
    tracemalloc.start()
    try:
        assert len({row["__url__"] for row in islice(rows, 100)}) == 100
        assert tracemalloc.get_traced_memory()[0] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_remote_group_of_one_page_is_downloaded_once(web, monkeypatch):
    monkeypatch.setattr(row_groups, "_MOST_FOR_ONE", 4 << 20)
    images = [os.urandom(20_000) for _ in range(600)]
    pq.write_table(pa.table({"x": images}), web.folder / "a.parquet")
    with sp.DataLoader2(sp.list_shards(f"{web.url}/a.parquet").load_parquet()) as loader:
        assert [row["x"] for row in loader] == images
        assert 12_000_000 < loader.stats()["bytes_downloaded"] < 13_000_000
