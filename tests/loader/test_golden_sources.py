"""Each state format finishes its epoch, also where today's rules for the data or the graph are others.

`python tests/loader/test_golden_sources.py` writes the file of the installed library's format.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch

import shardpipes as sp
from support import ROOT, number, numbered_shards, samples, write_tar

GOLDEN = ROOT / "tests/golden"
FORMATS = 1, 2, 3


class GoesOn:
    position = 0

    def __iter__(self):
        for _ in range(12):
            self.position += 1
            yield self.position

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = state


class StartsAfresh:
    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 12:
            self.position += 1
            yield self.position

    def state_dict(self):
        return self.position

    def load_state_dict(self, state):
        self.position = self.start = state


class IndexedAndIterable(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return f"photos/{index % 3}/{index}.jpg"

    def __iter__(self):
        return map(self.__getitem__, range(12))


def write_data(folder):
    numbered_shards(folder / "tars", [6, 7])
    numbered_shards(folder / "tars/more", [3])
    for language in "de", "en":
        (folder / "rows" / language).mkdir(parents=True)
        (folder / "rows" / language / "train.txt").write_text("".join(f"{language} {n}\n" for n in range(9)))
    write_tar(folder / "strays.tar", [("stray", b""), *((f"{n}.cls", b"%d" % n) for n in range(9))])
    return folder


def table():
    return datasets.Dataset.from_dict({"n": list(range(12))})


def lines(folder):
    return sp.list_shards(f"{folder}/rows/*/train.txt").load_lines()


def text(row):
    return row["text"]


def resampled():
    return sp.from_iterable(range(1000)).resample(9)


GRAPHS = {
    "an object that goes on": lambda _: sp.from_iterable(GoesOn()).detshuffle(3),
    "an object that starts afresh": lambda _: sp.from_iterable(StartsAfresh()).detshuffle(3),
    "an object in compose": lambda _: sp.from_iterable(range(12)).compose(iter).detshuffle(3),
    "a dataset with __iter__": lambda _: sp.from_iterable(IndexedAndIterable()).detshuffle(3),
    "paths": lambda _: sp.from_iterable(list(IndexedAndIterable())).detshuffle(3),
    "a table of datasets": lambda _: sp.from_iterable(table()).detshuffle(3),
    "a stream of datasets": lambda _: sp.from_iterable(table().to_iterable_dataset(3)).detshuffle(3),
    "a shuffled stream of datasets": lambda _: sp.from_iterable(
        table().to_iterable_dataset(3).shuffle(seed=1, buffer_size=4)
    ),
    "files of one name": lambda folder: lines(folder).detshuffle(5).map(text),
    "two resamples with one seed": lambda _: resampled().zip(resampled()).map(list),
    "tars above a subfolder": lambda folder: samples(folder / "tars/*.tar").detshuffle(4).map(number),
}
EARLIER_GRAPHS = {
    "tars above a subfolder": lambda folder: samples(folder / "tars").detshuffle(4).map(number),
    "a file with no extension": lambda folder: samples(folder / "strays.tar").detshuffle(4).map(number),
    "parts by key": lambda folder: lines(folder).split_by_key(a=0.7, b=0.3)["a"].detshuffle(3).map(text),
}
"""Programs from before format 3 could say this. Today they mean something else, or are refused."""
UPGRADED_GRAPHS = GRAPHS | {
    "a file with no extension": EARLIER_GRAPHS["a file with no extension"],
    "parts by key": lambda folder: (
        lines(folder).split_by_key(by="__key__", a=0.7, b=0.3)["a"].detshuffle(3).map(text)
    ),
}


def golden(version):
    return json.loads((GOLDEN / f"sources-v{version}.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("saves_again", [False, True])
@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_run_finishes_its_epoch_with_the_samples_that_it_had_left(version, saves_again, folder):
    for name, run in golden(version).items():
        assert run["state"]["version"] == version
        loader, rest = sp.DataLoader2(UPGRADED_GRAPHS[name](folder)), []
        loader.load_state_dict(run["state"])
        if saves_again:
            rest += islice(loader, 2)
            state = json.loads(json.dumps(loader.state_dict()))
            loader = sp.DataLoader2(UPGRADED_GRAPHS[name](folder))
            loader.load_state_dict(state)
        assert [*rest, *loader] == run["rest"] != [], name
        if "datasets" in name:  # a stream that has loaded a state would start its later passes there
            assert len(list(loader)) == 12


@pytest.mark.parametrize("version", [1, 2])
def test_the_error_for_a_folder_that_means_more_now_gives_the_glob(version, folder):
    name = "tars above a subfolder"
    with pytest.raises(sp.StateError, match=r"\*\.tar"):
        sp.DataLoader2(EARLIER_GRAPHS[name](folder)).load_state_dict(golden(version)[name]["state"])


def test_the_newest_format_has_a_golden_file():
    assert sp.DataLoader2(resampled()).state_dict()["version"] == FORMATS[-1]


def write_golden(folder):
    version, runs = sp.DataLoader2(resampled()).state_dict()["version"], {}
    for name, graph in (GRAPHS | (EARLIER_GRAPHS if version < 3 else {})).items():
        # Format 1 is from before rows could be read, and did not hold the states of objects.
        if version == 1 and name in ("files of one name", "parts by key", "an object that goes on"):
            continue
        loader = sp.DataLoader2(graph(folder), seed=3)
        list(loader)
        items = iter(loader)
        list(islice(items, 4))
        runs[name] = {"state": loader.state_dict(), "rest": list(items)}
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    (GOLDEN / f"sources-v{version}.json").write_text(f"{{\n{entries}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_golden(write_data(Path(temporary)))
