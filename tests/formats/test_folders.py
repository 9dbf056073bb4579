"""What a folder means."""

import ast
import re

import pytest

import shardpipes as sp
from cli.test_tools import files
from row_files import file_bytes, parquet_bytes
from support import command, number, numbered_shards, samples, write_tar


def make(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def listed(folder, urls=None, **options):
    return " ".join(url.removeprefix(f"{folder}/") for url in sp.list_shards(urls or folder, **options))


@pytest.mark.parametrize(
    ("data", "others"),
    [
        ("0.tar more/0.tar more/deep/0.tgz", ""),
        ("0.tar", ".hidden.tar ._0.tar .cache/1.tar _temporary/2.tar lost+found/3.tar"),
        ("00000.tar 00001.tar", "00000.parquet 00000_stats.json 00001.parquet 00001_stats.json"),
        ("train.json", "LICENSE.txt README.md dataset_infos.json"),
        ("part-0.parquet part-1.parquet", "_SUCCESS state.json SHA256SUMS.txt"),
        ("a.jsonl b.jsonl.gz", "requirements.txt"),
        ("contest.txt latest.txt", "TODO.txt"),
        ("a.json", "stats.json tokenizer_config.json"),
        ("2019.jsonl 2023.jsonl", ""),
        ("1.tar 2.tar", ""),
        ("train-00000-of-00002.parquet train-00001-of-00002.parquet", ""),
    ],
)
def test_it_is_its_data_files_at_any_depth(tmp_path, data, others):
    assert sorted(listed(make(tmp_path, f"{data} {others}")).split()) == sorted(data.split())


@pytest.mark.parametrize(
    ("names", "problem", "advised"),
    [
        ("test.jsonl train.jsonl", "several splits.*split='train'", "test.jsonl train.jsonl"),
        ("train/0.tar val/0.tar", "several splits", "train/0.tar val/0.tar"),
        ("data.jsonl test.jsonl", "several splits", "data.jsonl test.jsonl"),
        ("the_train_robbery.txt walden.txt", "Pass a list", "the_train_robbery.txt walden.txt"),
        ("a.parquet b.jsonl", "several formats", "a.parquet"),
        ("a.jsonl b.csv", "several formats", "a.jsonl"),
        ("a.jsonl a.jsonl.gz", "the same samples", "a.jsonl"),
        ("0.tar 0.tar.gz", "the same samples", "0.tar"),
        ("0.tar 1.tar 3.tar", "lacks the file number 2", "0.tar 1.tar 3.tar"),
        ("a-0-of-3.txt a-1-of-3.txt", "lacks the file number 2", "a-0-of-3.txt a-1-of-3.txt"),
        ("a-0-of-1.txt a-0-of-2.txt", "may be stale", "a-0-of-1.txt a-0-of-2.txt"),
    ],
)
def test_an_ambiguous_folder_shows_its_files_and_a_glob_that_works(tmp_path, names, problem, advised):
    folder = make(tmp_path / "my [data]", names)
    with pytest.raises(sp.ShardError, match=problem) as caught:
        sp.list_shards(folder)
    assert all(repr(name) in str(caught.value) for name in names.split())
    glob = ast.literal_eval(re.search(r"'[^']*\*[^']*'", str(caught.value))[0])
    assert listed(folder, glob) == advised


@pytest.mark.parametrize(
    ("split", "chosen", "others"),
    [
        ("train", "train.jsonl", "test.jsonl"),
        ("train", "data/train-0-of-1.parquet", "data/validation-0-of-1.parquet"),
        ("validation", "dev.txt", "train.txt"),
        ("val", "validation/0.tar", "train/0.tar"),
        ("train", "train2017/test-pattern.tar", "val2017/0.tar"),
        ("test_matched", "test_matched-0-of-1.jsonl", "test_other-0-of-1.jsonl train-0-of-1.jsonl"),
        ("train", "TrainData.txt trainset.txt", "TestData.txt testset.txt"),
        ("train", "a/c4-train.0-of-1.txt b/c4-train.0-of-1.txt", "a/c4-validation.0-of-1.txt"),
        ("extra", "extra/0.tar", "train/0.tar"),
        ("train", "0.tar 1.tar", ""),
    ],
)
def test_split_goes_by_the_names_of_files_and_subfolders(tmp_path, split, chosen, others):
    assert listed(make(tmp_path, f"{chosen} {others}"), split=split) == chosen


def test_the_folder_itself_may_be_the_split(tmp_path):
    assert listed(make(tmp_path / "val2017", "0.tar"), split="validation") == "0.tar"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "a (1).jsonl"], "the same samples"),
        (["0.parquet", "_delta_log/0.json"], "Delta table"),
        (["data-00000-of-00001.arrow", "state.json"], "load_from_disk"),
    ],
)
def test_folders_whose_files_are_not_simply_the_data(tmp_path, names, message):
    with pytest.raises(sp.ShardError, match=message):
        sp.list_shards(files(tmp_path, names))


def test_the_configurations_of_a_dataset_card_are_not_read_together(tmp_path):
    make(tmp_path, "data/2024/0.parquet sample/10BT/0.parquet")
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/*/*\n"
        "- config_name: '2024'\n  data_files: data/2024/*\n"
        "- config_name: sample-10BT\n  data_files: [sample/10BT/*]\n---\n# A corpus\n"
    )
    with pytest.raises(sp.ShardError, match="several configurations.*sample-10BT: 'sample/10BT/0.parquet'"):
        sp.list_shards(tmp_path)
    (tmp_path / "sample/10BT/0.parquet").unlink()
    assert listed(tmp_path) == "data/2024/0.parquet"


def test_a_graph_joins_the_same_split_of_another_folder(tmp_path):
    for split, count in ("train", 3), ("test", 2):
        numbered_shards(tmp_path / "a" / split, [count]), numbered_shards(tmp_path / "b" / split, [count])
    for join in "b", "b/test":
        assert (
            len(list(sp.graph("samples", tmp_path / "a", split="test", join=tmp_path / join, prefix="b.")))
            == 2
        )


def test_a_split_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(sp.ShardError, match="has no split 'test'.*'0.tar'"):
        sp.list_shards(make(tmp_path, "0.tar"), split="test")


def test_everything_that_lists_takes_a_split(tmp_path, s3):
    numbered_shards(tmp_path / "train", [3, 2]), numbered_shards(tmp_path / "test", [1])
    for folder in tmp_path, s3.upload(tmp_path):
        assert len(list(sp.graph("samples", folder, split="train"))) == 5
        assert len(list(samples(sp.mix([{"shard_path": folder, "split": "test", "repeat": 2}])))) == 2
        assert len(sp.open_dataset(folder, split="train")) == 5
    assert command("index", tmp_path).returncode == command("check", tmp_path, "--split=test").returncode == 0
    assert len(sp.graph("samples", tmp_path, split="test")) == 1


def test_a_link_to_a_folder_that_is_listed_adds_nothing(tmp_path):
    make(tmp_path, "b/0.tar")
    (tmp_path / "a").symlink_to(tmp_path / "b")
    (tmp_path / "b/up").symlink_to(tmp_path)
    assert listed(tmp_path) == "b/0.tar"


def test_a_remote_subfolder_that_cannot_be_listed_is_an_error(tmp_path):
    from fsspec import AbstractFileSystem, register_implementation

    class HalfOpen(AbstractFileSystem):
        protocol = "halfopen"

        def ls(self, path, detail=True):
            if path == "data/closed":
                raise PermissionError(path)
            return [
                {"name": "data/0.tar", "type": "file", "size": 0},
                {"name": "data/closed", "type": "directory"},
            ]

    register_implementation("halfopen", HalfOpen)
    with pytest.raises(sp.ShardError, match="closed"):
        sp.list_shards("halfopen://data/")


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
def test_hive_partitions_are_columns(tmp_path, extension):
    for folder in "lang=de/year=2020", "lang=pt%2FBR/year=__HIVE_DEFAULT_PARTITION__":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"part-0.{extension}").write_bytes(file_bytes(extension, [{"text": "a"}]))
    rows = sp.graph("samples", tmp_path, train=False).to_tuple("lang", "year", "text")
    assert list(rows) == [("de", 2020, "a"), ("pt/BR", None, "a")]


def test_a_partition_may_be_chosen_as_a_column_and_yields_to_the_files_own(tmp_path):
    (folder := tmp_path / "lang=de/year=1").mkdir(parents=True)
    (folder / "0.parquet").write_bytes(parquet_bytes([{"text": "a", "year": 2}]))
    [row] = sp.list_shards(tmp_path).load_parquet(columns=["lang", "year"])
    assert {name: value for name, value in row.items() if name[0] != "_"} == {"lang": "de", "year": 2}


def test_files_with_no_extension_in_a_tar_are_not_lost_unseen(tmp_path):
    write_tar(shard := tmp_path / "a.tar", [("README", b""), ("0.cls", b"0")])
    assert list(samples(shard).map(number)) == [0]
    write_tar(shard, [("image", b""), ("0.cls", b"0")])
    with pytest.raises(sp.ShardError, match="no extension, such as 'image'"):
        list(samples(shard))
    assert command("check", shard).returncode == 1
    by_own_rule = sp.list_shards(shard).load_tar().group_by_key(lambda name: (name, "data"))
    assert [sample["__key__"] for sample in by_own_rule] == ["image", "0.cls"]
