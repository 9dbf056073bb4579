"""Long chains of stages and many laps cost neither stack nor start-up time."""

import json
from collections import Counter
from itertools import islice

import pytest

import shardpipes as sp
from shardpipes._sources.list_shards import ListShards
from support import ROOT, epochs, loader, number, numbered_shards, ranked


def chain_of(count):
    pipe = sp.from_iterable([0, 0])
    for n in range(1, count):
        pipe = pipe.concat(sp.from_iterable([n, n]))
    return pipe


def test_a_thousand_chained_calls_of_concat():
    pipe, expected = chain_of(1000), [n // 2 for n in range(2000)]
    assert len(pipe) == 2000
    assert epochs(pipe, 1, workers=1) == [expected]
    first, second = loader(pipe), loader(pipe)
    seen = list(islice(first, 1001))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + list(second) == expected
    assert str(pipe).count("from_iterable") == 1000


def drawing_chain():
    return (
        chain_of(30)
        .concat(chain_of(2), chain_of(3))
        .detshuffle(5)
        .map(lambda n, rng: [n, int(rng.integers(999))])
    )


def test_a_long_chain_keeps_the_order_and_the_states_of_version_1():
    golden = json.loads((ROOT / "tests" / "golden" / "concat-chain-v1.json").read_text())
    assert list(drawing_chain()) == golden["order"]
    for state in golden["states"]:
        running = loader(drawing_chain())
        running.load_state_dict(state)
        assert list(running) == golden["order"][state["step"] :]


def test_two_thousand_chained_maps():
    pipe = sp.from_iterable([0])
    for _ in range(2000):
        pipe = pipe.map(lambda n: n + 1, seed=False)
    assert list(loader(pipe)) == [2000]


PLACES = {
    "samples": lambda shards, laps: shards.sharding_filter().load_tar().group_by_key().cycle(laps),
    "shards after the split": lambda shards, laps: (
        shards.sharding_filter().cycle(laps).load_tar().group_by_key()
    ),
    "shards ahead of the split": lambda shards, laps: (
        shards.cycle(laps).sharding_filter().load_tar().group_by_key()
    ),
}


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize("place", PLACES)
def test_the_first_batch_of_a_thousand_laps_lists_the_shards_a_few_times(
    numbered, place, world_size, monkeypatch
):
    listings, run = [], ListShards.run
    monkeypatch.setattr(ListShards, "run", lambda *arguments: listings.append(1) or run(*arguments))
    pipe = PLACES[place](sp.list_shards(numbered, index=True).detshuffle(), 1000)
    running = ranked(pipe, world_size - 1, world_size, uneven="pad")
    next(iter(running))
    assert len(running) == (
        23_000 if world_size == 1 else 5750 if place.endswith("ahead of the split") else 6000
    )
    assert 0 < len(listings) < 30


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("place", PLACES)
def test_laps_hold_every_sample_once_each_and_lengths_are_exact(tmp_path, place, index):
    shards = sp.list_shards(numbered_shards(tmp_path, [7, 0, 90, 3]), index=index).detshuffle()
    loaders = [ranked(PLACES[place](shards, 7).map(number), rank, 3) for rank in range(3)]
    lengths = list(map(len, loaders)) if index else None
    shares = list(map(list, loaders))
    assert Counter(sum(shares, [])) == dict.fromkeys(range(100), 7)
    assert lengths in (None, list(map(len, shares)))
