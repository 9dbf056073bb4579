"""References travel as the rows of an array, and nothing shows it."""

import gzip
import os
import random
import tarfile
from itertools import islice

import pytest

import shardpipes as sp
from support import epochs, loader, number, numbered_shards, ranked, samples, until_error, write_tar

ODD_KEYS = ["café/猫", "not utf-8 \udcff\udcfe", "long " * 80, "a b\tc"]


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    """Plain shards, a compressed one, and one with odd keys and changing fields."""
    folder = numbered_shards(tmp_path_factory.mktemp("assorted"), [40, 1500, 0, 9])
    (folder / "000.tar").write_bytes(gzip.compress((folder / "000.tar").read_bytes()))
    fields = ["cls", "txt", "seg.png", "é"]
    members = [(f"{key}.{field}", b"7") for n, key in enumerate(ODD_KEYS, 1) for field in fields[:n]]
    write_tar(folder / "004.tar", members, format=tarfile.PAX_FORMAT)
    return folder


def drawn(sample):
    return sample, random.random()


GRAPHS = {
    "in order": lambda folder: samples(folder).batch(16),
    "indexed": lambda folder: samples(sp.list_shards(folder, index=True)).detshuffle(50).map(drawn).batch(16),
    "interleaved": lambda folder: samples(folder, interleave=4).detshuffle().map(drawn).batch(16).map(drawn),
    "cut": lambda folder: samples(folder).slice(30, 900, 7).with_length(125).batch(8).batch(2).map(drawn),
    "read in the planner": lambda folder: samples(folder).batch(16).detshuffle(3).compose(iter),
    "cached": lambda folder: samples(folder).batch(16).in_memory_cache().unbatch().map(drawn).batch(50),
    "mixed": lambda folder: (
        sp.mix([{"shard_path": folder / "003.tar", "repeat": 2}, {"shard_path": folder / "004.tar"}])
        .load_tar()
        .group_by_key()
        .map(drawn)
        .batch(5)
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_samples_labels_and_seeds_are_those_of_the_notebook(assorted, name):
    pipe = GRAPHS[name](assorted)
    assert epochs(pipe, workers=1) == epochs(pipe)


def test_a_resize_deals_the_same_samples(assorted):
    pipe = samples(assorted).sharding_filter().detshuffle(20).map(drawn).batch(16)
    states = []
    for rank in range(2):
        with ranked(pipe, rank, 2) as old:
            list(islice(old, 5))
            states.append(old.state_dict())
    rests = []
    for workers in (0, 1):
        with ranked(pipe, 1, 3, workers) as new:
            new.load_state_dict(states)
            rests.append(list(new))
    assert rests[0] == rests[1] != []


def test_an_error_names_its_sample(assorted):
    for pipe, key in [
        (samples(assorted / "001.tar").map(lambda sample: 1 / (number(sample) - 61)).batch(16), "00061"),
        (samples(assorted / "001.tar").batch(16).map(lambda batch: 1 / (number(batch[0]) - 56)), "00056"),
        (samples(assorted / "004.tar").batch(16).collate(), ODD_KEYS[1]),
    ]:
        with loader(pipe, 1) as running:
            error = until_error(running, sp.SampleError)[1]
        assert (error.key, str(error)) == (key, str(until_error(pipe, sp.SampleError)[1]))


@pytest.mark.parametrize(("whole", "key"), [(False, "00061"), (True, "00056")])
def test_a_death_names_its_sample(assorted, whole, key):
    def deadly(sample):
        return os._exit(3) if number(sample) == 61 else sample

    pipe = samples(assorted / "001.tar")
    pipe = pipe.batch(16).map(lambda batch: list(map(deadly, batch))) if whole else pipe.map(deadly).batch(16)
    with loader(pipe, 1) as running:
        batches, error = until_error(running, sp.WorkerError)
    assert (len(batches), error.url, error.key) == (1, str(assorted / "001.tar"), key)
