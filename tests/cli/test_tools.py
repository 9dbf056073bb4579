"""pack, index, check and inspect."""

import gzip
import json
import os
import pty
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from shardpipes._cli.app import app
from support import (
    bulky_members,
    command,
    contents,
    encoded,
    noise_image,
    numbered_shards,
    samples,
    write_tar,
)

JPEG = encoded(noise_image(0))


def report(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status
    return json.loads(result.stdout)


def files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def test_pack_groups_files_by_stem(tmp_path):
    names = [
        "a.JPG",
        "a.seg.png",
        "a.json.gz",
        "d/b.txt",
        "cat.1.jpg",
        "cat.2.jpg",
        "cat.2.txt",
        "LICENSE",
        ".DS_Store",
    ]
    result = report("pack", files(tmp_path / "in", names), tmp_path / "out/%d.tar", "--no-shuffle")
    assert (result["samples"], result["classes"], result["left_out"]) == (4, None, ["LICENSE"])
    assert contents(samples(result["shards"])) == [
        {"__key__": "a", "jpg": b"a.JPG", "json.gz": b"a.json.gz", "seg.png": b"a.seg.png"},
        {"__key__": "cat_1", "jpg": b"cat.1.jpg"},
        {"__key__": "cat_2", "jpg": b"cat.2.jpg", "txt": b"cat.2.txt"},
        {"__key__": "d/b", "txt": b"d/b.txt"},
    ]


def test_pack_numbers_class_folders_and_shuffles(s3, tmp_path):
    names = [f"{animal}/{n}.{kind}" for animal in ("dog", "cat") for n in range(5) for kind in ("jpg", "png")]
    result = report("pack", files(tmp_path, names), f"{s3.bucket}/train-%02d.tar", "--max-count", 8)
    assert result["classes"] == json.loads(s3.fs.cat(f"{s3.bucket}/classes-train.json")) == ["cat", "dog"]
    pipe = samples(s3.bucket).decode(None).to_tuple("jpg;png", "cls")
    assert (len(result["shards"]), len(pipe)) == (3, 20)
    expected = sorted((name.encode(), int(name.startswith("dog"))) for name in names)
    assert sorted(pipe) == expected != list(pipe)


def test_pack_does_not_overwrite_unless_asked(tmp_path):
    arguments = "pack", files(tmp_path, ["a.txt"]), tmp_path / "shards/%d.tar"
    report(*arguments)
    again = command(*arguments)
    assert (again.returncode, "it exists" in again.stderr) == (1, True)
    assert report(*arguments, "--overwrite")["samples"] == 1


@pytest.fixture
def broken(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.jpg", JPEG), ("b.jpg", JPEG[:99]), ("b.json", b"{"), ("c.pkl", b"?")])
    (tmp_path / "1.tar").write_bytes(b"<html>")
    write_tar(tmp_path / "2.tar", [("\x1b[2J.cls", b"one")])
    return tmp_path


def test_check_lists_every_damaged_shard_and_sample(broken):
    result = report("check", broken, "--workers", 2, status=1)
    assert [(os.path.basename(p["shard"]), p["key"], p["field"]) for p in result["problems"]] == [
        ("0.tar", "b", "jpg"),
        ("0.tar", "b", "json"),
        ("1.tar", None, None),
        ("2.tar", "\x1b[2J", "cls"),
    ]
    assert len(report("check", broken, "--no-decode", status=1)["problems"]) == 1
    text = command("check", broken).stdout
    assert "\x1b" not in text
    assert text.endswith("Checked 4 samples in 3 shards: 4 problems, 4 differences.\n")


def test_check_passes_clean_shards_and_finds_a_stale_index(s3, tmp_path):
    report("index", numbered_shards(tmp_path, [2, 3]))
    assert report("check", s3.upload(tmp_path)) == {
        "shards": 2,
        "samples": 5,
        "problems": [],
        "differences": [],
    }
    [problem] = report("check", numbered_shards(tmp_path, [2, 4]), status=1)["problems"]
    assert "does not match its index" in problem["problem"]


def test_index_leaves_out_a_damaged_shard_and_fails(broken):
    result = report("index", broken, status=1)
    assert (result["shards"], result["samples"], len(result["problems"])) == (2, 4, 1)
    assert len(samples(broken / "{0,2}.tar")) == 4


def test_index_names_the_option_for_data_that_cannot_be_written_to(web, numbered):
    web.folder = numbered
    result = command("index", f"{web.url}/000.tar")
    assert (result.returncode, "--out" in result.stderr) == (1, True)


@pytest.mark.parametrize("store", ["local", "s3"])
def test_inspect(s3, tmp_path, store):
    labels = [b"10", b"2\n", b"10"]
    write_tar(
        tmp_path / "0.tar", [("0.jpg", JPEG), *((f"{n}.label", label) for n, label in enumerate(labels))]
    )
    write_tar(tmp_path / "1.tar", [("x.txt", b"text")])
    report("index", tmp_path)
    urls = tmp_path if store == "local" else s3.upload(tmp_path)
    result = report("inspect", urls, "--first", 1)
    assert (result["shards"], result["samples"], result["bytes"], result["indexed"]) == (2, 4, 20480, True)
    assert result["fields"]["label"] == {"samples": 3, "bytes": 6}
    assert [(first["jpg"], first["label"]) for first in result["first"]] == [("RGB image, 40x30", "b'10'")]
    assert list(report("inspect", urls, "--count", "label")["counts"].items()) == [("2", 1), ("10", 2)]
    assert "The fields are" in report("inspect", urls, "--count", "cls", status=1)["problems"][0]["problem"]


def test_inspect_names_a_value_that_it_cannot_count(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.cls.gz", gzip.compress(b"7")), ("b.cls.gz", b"plain")])
    result = report("inspect", tmp_path, "--count", "cls.gz", status=1)
    assert (result["counts"], [problem["key"] for problem in result["problems"]]) == ({"7": 1}, ["b"])


def test_a_terminal_gets_a_progress_bar_and_standard_output_only_the_result(numbered):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "shardpipes", "inspect", numbered]
    result = subprocess.run(
        line, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True
    )
    assert b"1 of 5" in os.read(ours, 4096)
    assert result.stdout.startswith(b"23 samples in 5 shards (0 to 10 each), ")
    os.close(ours), os.close(theirs)


def test_pack_says_why_it_saw_no_classes(tmp_path):
    result = command(
        "pack", files(tmp_path, ["cat/a.jpg", "cat/notes.txt", "dog/a.jpg"]), tmp_path / "out/%d.tar"
    )
    assert "'cat/notes.txt' is no image. --classes" in result.stdout


def test_check_sees_a_downloaded_shard_as_training_will(tmp_path, web):
    members = [*bulky_members(range(160)), ("00000.txt", b"late"), *bulky_members(range(160, 180))]
    shard = write_tar(tmp_path / "a.tar", members)
    assert report("check", shard)["samples"] == report("check", f"pipe:cat {shard}")["samples"] == 180
    assert "whole_shards=True" in report("check", f"{web.url}/a.tar", status=1)["problems"][0]["problem"]


def test_check_passes_a_member_whose_header_ends_a_segment_of_the_spool(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", str(128 << 16))  # which makes segments of 64 KiB
    members = [("a.bin", bytes((64 << 10) - 1024)), ("b.bin", b"starts at byte 65,536")]
    shard = write_tar(tmp_path / "a.tar", members)
    assert report("check", f"pipe:cat {shard}", "--workers", 0) == {
        "shards": 1,
        "samples": 2,
        "problems": [],
        "differences": [],
    }


def test_pack_says_what_is_unusual_about_a_folder_of_classes(tmp_path):
    for name in ("cat/0.jpg", "cat/0.png", "cat/1.bmp", "cat/2.jpg", "dog/0.jpg", "dog/1.jpg", "dog/2.jpg"):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(0).save(path)
    assert 'image_field="bmp;jpg;png"' in command("pack", tmp_path / "photos", tmp_path / "a/%d.tar").stdout
    (tmp_path / "photos/cat/notes.txt").write_text("")
    assert (
        "since 'cat/notes.txt' is no image"
        in command("pack", tmp_path / "photos", tmp_path / "b/%d.tar").stdout
    )
