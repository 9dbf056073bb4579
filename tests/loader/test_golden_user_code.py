"""States of ported pipes, of users' own objects and of excluded keys go on as when they were saved."""

import json
from types import SimpleNamespace

import pytest

import shardpipes as sp
from ported_programs import PROGRAMS, plain, write_data
from shardpipes import datapipes
from support import ROOT, number, samples

GOLDEN = ROOT / "tests/golden/user-code-v2.json"
PORTED = [
    "SampleMultiplexer",
    "bucketbatch",
    "demux",
    "enumerate",
    "groupby",
    "list_files",
    "load_from_tar",
    "mux",
    "parse_csv_as_dict",
    "random_split",
    "shuffle__tars",
    "webdataset__decoded",
    "zip_longest",
    "zip_with_iter",
]


class CountsEpochs:
    def __init__(self):
        self.epochs = 0

    def __iter__(self):
        yield from range(10 * self.epochs, 10 * self.epochs + 6)
        self.epochs += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def graph(name, folder, numbered):
    if name in PORTED:
        return PROGRAMS[name](datapipes, SimpleNamespace(local=str(folder)))
    if name == "lasting state":
        return sp.from_iterable(CountsEpochs()).detshuffle(3).batch(2)
    kept = samples(numbered).exclude(["00002", "00011"]).detshuffle(4)
    return kept.scan(lambda total, sample: (total + number(sample), [total, -total]), 0)


def described(items, folder):
    return [repr(plain(item)).replace(str(folder), "") for item in items]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("golden"))
    return folder


@pytest.mark.parametrize("name", [*PORTED, "lasting state", "scan and exclude"])
def test_a_saved_state_goes_on_in_the_same_order(name, folder, numbered):
    """Each state was saved after the first item of epoch 1."""
    golden = json.loads(GOLDEN.read_text())[name]
    loader = sp.DataLoader2(graph(name, folder, numbered))
    loader.load_state_dict(golden["state"])
    assert described(loader, folder) == golden["rest"] != []
