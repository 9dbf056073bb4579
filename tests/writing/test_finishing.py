"""A writer ends with all of its samples in place and nothing stale beside them, or it fails."""

import json
import subprocess

import pytest

import shardpipes as sp
from shardpipes._io import objects
from support import number, numbered_shards, samples, start_script, write_tar

HERE = sp.InProcessReadingService()
LEFT_OPEN = """
    import os, shutil, sys, shardpipes as sp
    writer = sp.ShardWriter(sys.argv[1] + "/out/%d.tar", max_count=2)
    for n in range(3):
        writer.write({"__key__": str(n), "cls": n})
    exec(sys.argv[2])
"""


def write(pattern, numbers, **options):
    with sp.ShardWriter(pattern, max_count=2, **options) as writer:
        for n in numbers:
            writer.write({"__key__": str(n), "cls": n})


@pytest.mark.parametrize(
    ("ending", "status", "written"),
    [("", 0, [0, 1, 2]), ("1 / 0", 1, [0, 1]), ("os.wait() if os.fork() else sys.exit()", 0, [0, 1, 2])],
)
def test_a_writer_that_is_left_open_ends_as_its_program_does(tmp_path, ending, status, written):
    with start_script(LEFT_OPEN, tmp_path, ending) as program:
        assert program.wait() == status
    assert list(samples(tmp_path).map(number)) == written
    assert len(samples(tmp_path)) == len(written)


def test_a_program_fails_if_its_open_writer_cannot_finish(tmp_path):
    ending = "shutil.rmtree(sys.argv[1]); open(sys.argv[1], 'w')"
    with start_script(LEFT_OPEN, tmp_path / "gone", ending, stderr=subprocess.PIPE) as program:
        assert "left open has failed" in program.communicate()[1]
    assert program.returncode == 1


def test_overwriting_leaves_the_series_of_another_writer_alone(tmp_path):
    write(tmp_path / "%d.tar", range(6)), write(tmp_path / "%d.tar", [8, 9], start_shard=3)
    write(tmp_path / "%d.tar", [7], overwrite=True)
    assert list(samples(tmp_path / "*.tar").map(number)) == [7, 8, 9]


def test_a_left_over_of_unknown_origin_is_an_error_and_is_kept(tmp_path):
    write_tar(tmp_path / "1.tar", [("a.cls", b"5")])
    with pytest.raises(sp.ShardError, match=r"1\.tar.*was there before"):
        write(tmp_path / "%d.tar", [0], overwrite=True)
    assert list(samples(tmp_path).map(number)) == [0, 5]


def test_the_bytes_of_counts_that_are_written_grow_with_the_shards(tmp_path, monkeypatch):
    written, write_object = [], objects.write

    def counting(url, options, data):
        written.append(len(data) * url.endswith("counts.json"))
        write_object(url, options, data)

    monkeypatch.setattr(objects, "write", counting)
    write(tmp_path / "%03d.tar", range(800))
    counts = tmp_path / "shardpipes-index/counts.json"
    assert len(json.loads(counts.read_text())["shards"]) == 400
    assert counts.stat().st_size <= sum(written) < 10 * counts.stat().st_size


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_tar_is_not_written_under_the_name_of_another_format(tmp_path, name):
    with pytest.raises(sp.PipeError, match=r"\.tar"):
        sp.TarWriter(tmp_path / name)


def test_each_rank_saves_its_part_with_no_padding_and_no_other_rank_running(tmp_path):
    pipe = sp.graph("samples", numbered_shards(tmp_path / "data", [12, 5]))
    for rank in range(2):
        service = sp.DistributedReadingService(rank=rank, world_size=2)
        names = pipe.save(tmp_path / "out/{rank}-%d.tar", reading_service=service)
        assert names == [f"{tmp_path}/out/0000{rank}-0.tar"]
    assert sorted(samples(tmp_path / "out/*.tar").map(number)) == list(range(17))


def test_a_continued_save_redoes_only_the_shards_whose_input_has_changed(tmp_path):
    data, made = numbered_shards(tmp_path / "data", [1, 1]), []

    def save():
        made.clear()
        pipe = sp.graph("samples", data, train=False)
        return pipe.map(lambda one: made.append(number(one)) or one).save(
            tmp_path / "out/{shard}.tar", reading_service=HERE
        )

    save()
    (data / "000.tar").write_bytes((data / "000.tar").read_bytes())  # as a copy does, this changes its time
    write_tar(data / "001.tar", [("00001.cls", b"7"), ("00001.txt", b"shard 1")])
    save()
    assert made == [7]
    assert list(samples(tmp_path / "out").map(number)) == [0, 7]
