"""`open_dataset`."""

import gzip
import pickle

import pytest
import torch

import shardpipes as sp
from row_files import numbered_files
from support import bulky_members, number, numbered_shards, samples, write_tar


def test_every_number_and_key_gives_the_sample_that_a_pipe_gives(tmp_path):
    folder = numbered_shards(tmp_path / "data", [300, 0, 1, 40])
    (folder / "003.tar.gz").write_bytes(gzip.compress((folder / "003.tar").read_bytes()))
    (folder / "003.tar").unlink()
    dataset, expected = sp.open_dataset(folder), list(samples(folder))
    assert len(dataset) == 341
    assert list(dataset) == expected
    assert [dataset[sample["__key__"]] for sample in expected[::7]] == expected[::7]
    assert dataset[-341] == dataset[torch.tensor(0)] == expected[0]
    assert pickle.loads(pickle.dumps(dataset))[300] == expected[300]


@pytest.mark.parametrize("extension", ["jsonl", "jsonl.gz", "txt", "parquet"])
def test_rows(tmp_path, extension):
    folder = numbered_files(tmp_path, extension, [5, 0, 9])
    dataset, expected = sp.open_dataset(folder), list(sp.graph("samples", folder, train=False))
    assert list(dataset) == [dataset[row["__key__"]] for row in expected] == expected
    with pytest.raises(KeyError):
        dataset[expected[0]["__key__"] + "5"]


def test_it_is_a_dataset_for_torch_and_for_a_pipe(numbered):
    dataset, everything = sp.open_dataset(numbered), sorted(map(number, samples(numbered)))
    dataset[0]
    loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=2)
    assert sorted(int(text) for batch in loader for text in batch["cls"]) == everything
    assert sorted(map(number, sp.graph("samples", sp.from_iterable(dataset)))) == everything


def test_one_sample_of_a_store_is_fetched_alone(tmp_path, web):
    write_tar(tmp_path / "0.tar", bulky_members(range(40), 100_000))
    dataset = sp.open_dataset(f"{web.url}/0.tar")
    web.requests.clear()
    assert dataset["00031"]["bin"] == list(samples(tmp_path / "0.tar"))[31]["bin"]
    assert 100_000 < web.downloaded() < 400_000


def test_samples_that_are_missing_or_not_unique(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", [("same.txt", b""), (f"{name}.txt", b"")])
    dataset = sp.open_dataset(tmp_path)
    with pytest.raises(KeyError, match=r"Several samples have the key 'same'.* 0 in .*a\.tar.* 2 in "):
        dataset["same"]
    with pytest.raises(KeyError, match="'c'"):
        dataset["c"]
    with pytest.raises(IndexError, match="no sample -5 among 4"):
        dataset[-5]
    with pytest.raises(sp.GraphError, match="needs an index"):
        sp.open_dataset(tmp_path, index=False)
    write_tar(tmp_path / "a.tar", [("other.txt", b"")])
    with pytest.raises(sp.ShardError, match=r"a\.tar"):
        dataset[0]


def test_in_looks_for_a_key(numbered):
    dataset = sp.open_dataset(numbered)
    assert ["00007" in dataset, "00099" in dataset, 7 in dataset] == [True, False, False]
