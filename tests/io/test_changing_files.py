"""A shard that is written while a job reads it never passes for the one that was listed."""

import gzip
import os
from itertools import islice

import pytest

import shardpipes as sp
from support import (
    bulky_members,
    command,
    loader,
    number,
    numbered_shards,
    run_script,
    samples,
    tar_bytes,
    write_tar,
)


def overwrite(path, data):
    """In place, as `tar cf` and `cp` do. The time is set, since the file system's clock is coarse."""
    modified = path.stat().st_mtime_ns + 10**9
    path.write_bytes(data)
    os.utime(path, ns=(modified, modified))


@pytest.mark.parametrize("batch_size", [1, 50])
@pytest.mark.parametrize("index", [False, True])
def test_a_shard_that_is_written_over_in_place_is_an_error(tmp_path, batch_size, index):
    shard = write_tar(tmp_path / "a.tar", [(f"{n}.txt", b"old") for n in range(500)])
    pipe = samples(sp.list_shards(shard, index=index), on_error="skip").to_tuple("txt").batch(batch_size)
    batches = iter(pipe)
    assert [next(batches) for _ in range(3)] == [[(b"old",)] * batch_size] * 3
    overwrite(shard, shard.read_bytes().replace(b"old", b"new"))
    with pytest.raises(sp.ShardError, match="changed while it was being read"):
        next(batches)


def test_a_compressed_shard_that_is_written_over_is_not_skipped_as_damage(tmp_path, spool):
    shard = tmp_path / "a.tgz"
    shard.write_bytes(gzip.compress(tar_bytes(bulky_members(range(900))), 1))
    stream = iter(samples(shard, on_error="skip"))
    next(stream)
    overwrite(shard, b"other bytes")
    with pytest.raises(sp.ShardError, match="changed while it was being read"):
        list(stream)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [3, 40], ids=["same size", "other size"])
@pytest.mark.parametrize("remote", [False, True])
def test_a_shard_that_is_replaced_after_it_was_listed_is_an_error(web, tmp_path, workers, count, remote):
    data = numbered_shards(tmp_path, [2, 2])
    pipe = samples(f"{web.url}/00{{0..1}}.tar" if remote else data).map(number)
    overwrite(data / "001.tar", tar_bytes([(f"{n}.cls", b"9") for n in range(count)]))
    with (
        loader(pipe, workers) as running,
        pytest.raises(sp.ShardError, match=r"001\.tar'.* has been written again"),
    ):
        list(running)


@pytest.mark.filterwarnings("error")
def test_unchanged_objects_in_a_listed_bucket_are_not_taken_for_replaced(s3, numbered):
    assert list(samples(s3.upload(numbered)).map(number)) == list(range(23))


def test_a_program_ends_although_a_stream_of_compressed_shards_is_left_open(tmp_path, spool):
    for shard in range(3):
        (tmp_path / f"{shard}.tgz").write_bytes(gzip.compress(tar_bytes([("a.cls", b"1"), ("b.cls", b"2")])))
    code = """
        import gc, sys, support
        gc.disable()  # so the cycle below is collected only as the interpreter ends
        cycle = [iter(support.samples(sys.argv[1], interleave=2).map(support.number))]
        cycle.append(cycle)
        print(next(cycle[0]))
        del cycle
    """
    assert run_script(code, tmp_path) == "1\n"


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_file_that_is_shorter_than_its_index_says_is_an_error(tmp_path, name):
    (path := tmp_path / name).write_text("{}\n" * 100)
    assert command("index", tmp_path).returncode == 0
    path.write_text("{}\n" * 60)
    with pytest.raises(sp.ShardError, match="shardpipes index"):
        list(sp.graph("samples", tmp_path))
    assert command("index", tmp_path).returncode == 0
    assert len(list(sp.graph("samples", tmp_path))) == 60


def test_damage_that_counting_has_found_is_reported_in_every_run(tmp_path):
    data = numbered_shards(tmp_path, [9, 9])
    os.truncate(data / "001.tar", 9000)
    for _ in range(2):  # the second time, the counts are stored
        with pytest.raises(sp.ShardError, match=r"001\.tar"):
            list(samples(sp.mix([{"shard_path": data, "repeat": 2}])))
        with pytest.raises(sp.ShardError, match=r"001\.tar"):
            sp.open_dataset(data)


def test_a_remote_file_that_has_changed_but_kept_its_size_is_noticed_on_resume(web, tmp_path):
    def rows():
        return sp.DataLoader2(sp.list_shards(f"{web.url}/a.txt").load_lines())

    (path := tmp_path / "a.txt").write_text("".join(f"{n:03d}\n" for n in range(100)))
    list(islice(first := rows(), 40))
    overwrite(path, b"".join(path.read_bytes().splitlines(keepends=True)[::-1]))
    (second := rows()).load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match="The data has changed"):
        next(iter(second))
