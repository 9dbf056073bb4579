"""`shardpipes state`."""

import argparse
import json
from itertools import islice

import pytest
import torch
from typer.testing import CliRunner

import shardpipes as sp
from shardpipes._cli.app import app
from support import ROOT, numbered_shards, ranked


def output(*arguments, status=0):
    result = CliRunner().invoke(app, ["state", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def files(numbered, tmp_path):
    """One rank's state is in a checkpoint of torch, and the other's in a file of JSON."""
    loaders = [
        ranked(sp.graph("embeddings", numbered, fields="cls", batch_size=3), rank, 2, seed=7)
        for rank in range(2)
    ]
    for loader in loaders:
        loader.set_epoch(4)
        list(islice(loader, 2))
    torch.save(
        {
            "model": torch.ones(3),
            "options": argparse.Namespace(lr=1),
            "loops": [{"loader": loaders[0].state_dict()}],
        },
        tmp_path / "0.pt",
    )
    (tmp_path / "1.json").write_text(json.dumps(loaders[1].state_dict()))
    return tmp_path / "0.pt", tmp_path / "1.json"


def test_it_shows_the_epoch_the_progress_the_ranks_and_the_shards(files):
    assert output(*files).splitlines()[:3] == [
        "Epoch 4 of seed 7 is under way, after 2 steps.",
        "It was saved on 2 ranks.",
        "It reads 5 shards ('000.tar' to '004.tar') with no index.",
    ]
    assert "batch(n=3, drop_last=False)" in output(*files)
    assert "The state has the positions of only 1, so name" in output(files[0])


def test_it_shows_what_differs_from_a_graph(files, numbered):
    graph = "--graph", "embeddings", "-o", "fields=cls", "--shards"
    assert output(*files, *graph, numbered, "--batch-size", 3).endswith(
        "The graph is the same as the state's.\n"
    )
    changed = output(*files, *graph, numbered / "00{0..3}.tar", "--batch-size", 2)
    for words in "1 shard was removed ('004.tar')", "batch's n changed from 3 to 2", 'on_change="continue"':
        assert words in changed
    assert "cannot go on with it, because stages may not" in output(
        *files, *graph, numbered, "-o", "train=false", status=1
    )


def test_no_code_in_a_checkpoint_runs(files, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return numbered_shards, (tmp_path / "made", [1])

    torch.save([MakesAFolder(), json.loads(files[1].read_text())], tmp_path / "code.pt")
    assert "Epoch 4" in output(tmp_path / "code.pt")
    assert not (tmp_path / "made").exists()


def test_it_reads_a_state_of_the_first_release(tmp_path):
    golden = json.loads((ROOT / "tests/golden/state-v1.json").read_text())
    (tmp_path / "old.json").write_text(json.dumps(golden["state after 3 steps"]))
    assert "is under way, after 3 steps" in output(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", "{}", "no loader state"),
        ("a.json", "{", "neither a .json file"),
        ("a.pt", "words", "neither a .json file"),
    ],
)
def test_another_file_gets_a_clear_error(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(sp.StateError, match=words):
        output(tmp_path / name)
