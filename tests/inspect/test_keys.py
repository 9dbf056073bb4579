"""`keys_at`, and the command for it."""

import json
from operator import itemgetter

import pytest
from typer.testing import CliRunner

import shardpipes as sp
from shardpipes._cli.app import app
from support import number, numbered_shards, ranked


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), [14, 9, 17])


def documents_of(batch):
    return [token - 1 for token in batch["input_ids"].flatten().tolist() if token > 0]


def unless_a_third(sample):
    return number(sample) + 0 // (number(sample) % 3)


GRAPHS = {
    "plain": lambda pipe: pipe.map(number).batch(4).collate().map(lambda batch: batch.tolist()),
    "filter": lambda pipe: pipe.filter(lambda sample: number(sample) % 3).map(number).batch(4),
    "skipping": lambda pipe: pipe.map(unless_a_third, on_error=sp.Skip(share=1)).batch(4),
    "exclude": lambda pipe: pipe.map(number).batch(4).exclude(["00003", "00020"]),
    "bucket": lambda pipe: pipe.map(number).bucket(int, batch_size=3, buffer_size=6),
    "pack": lambda pipe: pipe.map(lambda s: [number(s) + 1, -1]).pack(6).batch(2).collate().map(documents_of),
    "zip": lambda pipe: pipe.map(number).zip(pipe.map(number)).batch(2).map(lambda pairs: [*sum(pairs, ())]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_keys_are_those_of_the_batch_that_a_loader_gives(data, name):
    pipe = GRAPHS[name](sp.graph("samples", data, shuffle_buffer=5))
    loader = ranked(pipe, 1, 2, seed=7)
    loader.set_epoch(3)
    expected = [[f"{n:05d}" for n in batch] for batch in loader]
    where = {"epoch": 3, "seed": 7, "rank": 1, "world_size": 2}
    assert [pipe.keys_at(step, **where) for step in range(len(expected))] == expected != []
    with pytest.raises(sp.GraphError, match=f"rank 1 has {len(expected)} steps"):
        pipe.keys_at(len(expected), **where)


def test_no_sample_is_read(data, monkeypatch):
    pipe = sp.graph("embeddings", data, fields="cls", batch_size=4)
    expected = [f"{n:05d}" for n in list(pipe)[5][0].tolist()]
    monkeypatch.setattr("shardpipes._io.stores.LocalFile.read_fields", None)
    monkeypatch.setattr("shardpipes._model.references.read_small", None)
    assert pipe.keys_at(5) == expected
    with pytest.raises(TypeError):
        pipe.peek()


@pytest.mark.parametrize("later", [lambda pipe: pipe.compose(iter), lambda pipe: pipe.batch(3).unbatch()])
def test_behind_a_stage_that_hides_origins_the_items_must_keep_their_keys(data, later):
    pipe = later(sp.graph("samples", data, train=False))
    assert pipe.batch(2).collate().keys_at(1) == ["00002", "00003"]
    with pytest.raises(sp.GraphError, match="Keep that field"):
        pipe.map(itemgetter("cls")).batch(2).keys_at(1)


def test_the_command_gives_the_keys_of_every_rank(data):
    arguments = ["keys", "embeddings", str(data), "-o", "fields=cls", "--batch-size", "3", "--step", "2"]
    arguments += ["--epoch", "1", "--seed", "5", "--world-size", "2"]
    pipe = sp.graph("embeddings", data, fields="cls", batch_size=3)
    expected = [pipe.keys_at(2, epoch=1, seed=5, rank=rank, world_size=2) for rank in range(2)]
    assert CliRunner().invoke(app, arguments).output.split() == expected[0] + expected[1]
    assert json.loads(CliRunner().invoke(app, [*arguments, "--rank", "1", "--json"]).output) == {
        "1": expected[1]
    }


def test_the_command_names_the_ranks_that_only_pad(tmp_path):
    arguments = [
        "keys",
        "samples",
        str(numbered_shards(tmp_path, [2, 2])),
        "-o",
        "train=false",
        "--world-size",
        "3",
    ]
    result = CliRunner().invoke(app, [*arguments, "--step", "1"])
    assert (result.exit_code, len(result.stdout.split())) == (0, 1)
    assert result.stderr.count("later steps are padding") == 2
    assert CliRunner().invoke(app, [*arguments, "--step", "2"]).exit_code == 1
