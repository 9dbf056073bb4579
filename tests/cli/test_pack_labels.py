"""`pack` keeps a folder's labels, and numbers the classes of all its splits alike."""

import json

import pytest

from cli.test_tools import files, report
from support import command, number, samples


def classes(folder):
    return {sample["__key__"].partition("/")[0]: number(sample) for sample in samples(folder)}


@pytest.fixture
def photos(tmp_path):
    return files(tmp_path / "photos", [f"train/{name}/0.jpg" for name in ("ant", "bee", "cat")])


@pytest.mark.parametrize("present", [["ant", "cat"], ["cat"]])
def test_a_validation_folder_is_numbered_as_the_training_folder_beside_it(photos, tmp_path, present):
    files(photos, [f"val/{name}/0.jpg" for name in present])
    report("pack", photos / "val", tmp_path / "out/%d.tar")
    assert classes(tmp_path / "out") == {name: {"ant": 0, "cat": 2}[name] for name in present}


@pytest.mark.parametrize("source", ["photos/train", "train/classes-t.json"])
def test_classes_may_come_from_elsewhere(photos, tmp_path, source):
    report("pack", photos / "train", tmp_path / "train/t-%d.tar")
    held_out = files(tmp_path / "held out", ["cat/0.jpg"])
    report("pack", held_out, tmp_path / "out/%d.tar", "--classes-from", tmp_path / source)
    assert classes(tmp_path / "out") == {"cat": 2}


def test_a_class_that_training_lacks_is_an_error(photos, tmp_path):
    files(photos, ["val/ant/0.jpg", "val/dog/0.jpg"])
    result = command("pack", photos / "val", tmp_path / "out/%d.tar")
    assert (result.returncode, "'dog'" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "\ufefffile_name,label\r\na.jpg,3\r\nsub/b.jpg,1\r\n"),
        ("metadata.csv", "file_name, label\na.jpg, 3.0\n,\nsub/b.jpg, 1.0\n  \n"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "label": 3}\n{"file_name": "sub/b.jpg", "label": 1}\n'),
    ],
)
def test_a_table_of_metadata_labels_the_files(tmp_path, name, table):
    folder = files(tmp_path / "data", ["a.jpg", "sub/b.jpg"])
    (folder / name).write_text(table, "utf-8")
    report("pack", folder, tmp_path / "out/%d.tar")
    found = {json.loads(one["json"])["file_name"]: number(one) for one in samples(tmp_path / "out")}
    assert found == {"a.jpg": 3, "sub/b.jpg": 1}
    files(folder, ["c.jpg"])
    assert "c.jpg' has no row" in command("pack", folder, tmp_path / "again/%d.tar").stderr


def test_a_table_with_semicolons_shows_the_column_that_it_seems_to_have(tmp_path):
    (files(tmp_path, ["a.jpg"]) / "metadata.csv").write_text("file_name;label\na.jpg;3\n")
    assert "but ['file_name;label']" in command("pack", tmp_path, tmp_path / "out/%d.tar").stderr


@pytest.mark.parametrize("layout", ["seg_{0}/seg_{0}", "{0}/images"])
def test_the_training_folder_may_be_further_away(tmp_path, layout):
    train, test = (tmp_path / layout.format(split) for split in ("train", "test"))
    files(train, ["ant/0.jpg", "cat/0.jpg"]), files(test, ["cat/0.jpg"])
    report("pack", test, tmp_path / "out/%d.tar")
    assert classes(tmp_path / "out") == {"cat": 1}


def test_splits_are_not_taken_for_classes(photos, tmp_path):
    files(photos, ["val/ant/0.jpg"])
    assert "are splits (train, val)" in command("pack", photos, tmp_path / "out/%d.tar").stderr
