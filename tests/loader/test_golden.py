"""Saved states, and the orders that they rest on, for every stage that has a state of its own.

If one fails, the format needs a new version and a migration. Add entries, and change none.
"""

import json

import pytest

import shardpipes as sp
from support import ROOT, number, numbered_shards, ranked

GOLDEN = ROOT / "tests" / "golden" / "stages-v1.json"
N = sp.from_iterable(range(24)).sharding_filter()


def shards(data, **options):
    return sp.list_shards(data, **options).detshuffle().sharding_filter()


def numbers(shards):
    return shards.load_tar(interleave=3).group_by_key().detshuffle(2).map(number)


def tokens(row):
    return row["input_ids"].tolist()


GRAPHS = {
    "shards": lambda data: numbers(shards(data)),
    "counted shards": lambda data: numbers(shards(data, index=True)),
    "members": lambda data: shards(data).load_tar(interleave=2).map(lambda member: member["name"]),
    "resample": lambda data: numbers(sp.list_shards(data).resample()).with_epoch(30),
    "mix": lambda data: numbers(
        sp.mix(
            [{"shard_path": f"{data}/000.tar", "repeat": 2}, {"shard_path": data, "choose": 30}]
        ).sharding_filter()
    ),
    "flatmap, cycle, slice": lambda _: N.detshuffle().flatmap(lambda n: [n, -n]).cycle(2).slice(3, None, 3),
    "concat, mux, zip": lambda _: N.concat(N).mux(N).zip(N.cycle(2)).map(list),
    "compose": lambda _: N.compose(lambda items: (2 * n for n in items)),
    "best fit": lambda _: N.detshuffle().map(lambda n: [n] * (n % 7)).pack(4, window=3).map(tokens),
    "concatenated": lambda _: N.map(lambda n: [n] * (n % 7)).pack(4, method="concat").map(tokens),
    "sorted buckets": lambda _: N.detshuffle().bucket(abs, batch_size=2, buffer_size=6),
    "binned buckets": lambda _: N.detshuffle().bucket(abs, batch_size=2, boundaries=[5, 12]),
    "in_memory_cache": lambda _: N.in_memory_cache().detshuffle(3),
}


def resumed(pipe, states, world_size):
    loaders = [ranked(pipe, rank, world_size) for rank in range(world_size)]
    for loader in loaders:
        loader.load_state_dict(states)
    return loaders


@pytest.mark.parametrize("name", GRAPHS)
def test_a_saved_state_goes_on_in_the_same_order(name, tmp_path):
    golden = json.loads(GOLDEN.read_text())[name]
    pipe = GRAPHS[name](str(numbered_shards(tmp_path, [17, 1, 0, 20, 15, 9])))
    assert [list(ranked(pipe, rank, 2, seed=7)) for rank in range(2)] == golden["orders"]
    for loader, order, state in zip(
        resumed(pipe, golden["states"], 2), golden["orders"], golden["states"], strict=True
    ):
        assert list(loader) == order[state["step"] :] != []
    assert list(map(list, resumed(pipe, golden["resized"], 3))) == golden["rest"]
