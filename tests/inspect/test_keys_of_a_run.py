"""`keys_at(state=)` names the samples of any step of a run that has really been made."""

import json

import pytest

import shardpipes as sp
from changes.runs import run
from shardpipes._sources.readers.shard_reader import ShardReader
from support import command, numbered_shards


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = numbered_shards(tmp_path_factory.mktemp("data"), [37, 50, 41, 62] * 5)
    assert command("index", folder).returncode == 0
    return folder


def keys(data, size, buffer=6, **options):
    samples = sp.graph("samples", data, shuffle_buffer=buffer, interleave=3, **options)
    return samples.map(lambda sample: sample["__key__"]).batch(size)


@pytest.mark.parametrize(
    ("world_size", "size", "buffer"), [(4, 2, 6), (2, 4, 6), (3, 2, 6), (2, 3, 9)], ids=str
)
def test_the_steps_before_and_after_a_state_are_those_since_the_latest_change(data, world_size, size, buffer):
    _, earlier = run(keys(data, 2), 4, None, 5, seed=3, lag=1)
    pipe = keys(data, size, buffer)
    given, states = run(pipe, world_size, earlier, 30)[0], run(pipe, world_size, earlier, 12, lag=2)[1]
    for rank in range(world_size):
        for step in 5, 6, 15, 17, 34:
            assert pipe.keys_at(step, state=states, rank=rank) == given[30 * rank + step - 5]
    if world_size == 4:
        assert pipe.keys_at(0, state=states[1], rank=1) == pipe.keys_at(0, seed=3, rank=1, world_size=4)
    else:
        with pytest.raises(sp.StateError, match="changed at step 5.*For step 4, use a state from before"):
            pipe.keys_at(4, state=states)


@pytest.mark.parametrize("lanes", [None, 3])
def test_a_late_step_opens_no_more_shards_than_an_early_one(data, monkeypatch, lanes):
    pipe, opened, real = keys(data, 4, lanes=lanes).with_epoch(5000), [], ShardReader.start
    expected = list(pipe)
    monkeypatch.setattr(ShardReader, "start", lambda *arguments: opened.append(1) or real(*arguments))
    for step in 30, 4000, 4999:
        opened.clear()
        assert pipe.keys_at(step) == expected[step]
        assert 0 < len(opened) <= 20


def test_behind_pack_it_starts_from_the_state(data):
    packed = []
    samples = sp.graph("samples", data, shuffle_buffer=6)
    pipe = samples.map(lambda sample: packed.append(1) or [1, 2, 3]).pack(6, window=2).batch(2)
    expected, (_, states) = pipe.keys_at(201), run(pipe, 1, None, 200)
    packed.clear()
    assert pipe.keys_at(201, state=states) == expected
    assert len(packed) < 20


def test_a_state_that_does_not_fit_is_refused(data):
    _, states = run(keys(data, 2), 2, None, 3)
    with pytest.raises(sp.StateError, match="batch's n changed from 2 to 3"):
        keys(data, 3).keys_at(0, state=states)
    with pytest.raises(sp.GraphError, match="leave those out"):
        keys(data, 2).keys_at(0, state=states, seed=1)
    with pytest.raises(sp.GraphError, match="world_size"):
        keys(data, 2).keys_at(0, state=states, rank=2)
    with pytest.raises(sp.StateError, match="not a shardpipes state"):
        keys(data, 2).keys_at(0, state={"model": 1})


def test_the_command_takes_a_checkpoint(pictures, tmp_path):
    def pipe(size):
        return sp.graph("image_classification", pictures, batch_size=size, image_size=8)

    _, states = run(pipe(4), 1, run(pipe(2), 2, None, 2)[1], 1)
    (tmp_path / "checkpoint.json").write_text(json.dumps({"loader": states}))
    arguments = "--batch-size", 4, "--step", 3, "--state", tmp_path / "checkpoint.json"
    [(_, labels)], _ = run(pipe(4), 1, states, 1)
    assert command("keys", "image_classification", pictures, *arguments).stdout.split() == list(
        map(str, labels.tolist())
    )


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_a_state_from_before_the_first_step_on_other_ranks_has_their_keys(world_size):
    pipe = sp.from_iterable(range(100)).sharding_filter().detshuffle(5).batch(2)
    _, states = run(pipe, 2, None, 3)
    _, unmoved = run(pipe, world_size, states, 0)
    batches, _ = run(pipe, world_size, states, 1)
    assert [pipe.keys_at(3, state=unmoved, rank=rank) for rank in range(world_size)] == batches
