"""A stage's state is a named type, which checks itself when it is loaded."""

import json

import pytest

import shardpipes as sp
from support import samples

NUMBERS = sp.from_iterable(range(20))
GRAPHS = {
    "from_iterable": lambda shards: NUMBERS,
    "detshuffle": lambda shards: NUMBERS.detshuffle(3),
    "header": lambda shards: NUMBERS.header(9),
    "cycle": lambda shards: NUMBERS.cycle(2),
    "resample": lambda shards: NUMBERS.resample(9),
    "sharding_filter": lambda shards: NUMBERS.sharding_filter(),
    "concat": lambda shards: NUMBERS.concat(NUMBERS),
    "mux": lambda shards: NUMBERS.mux(NUMBERS),
    "zip": lambda shards: NUMBERS.zip(NUMBERS),
    "flatmap": lambda shards: NUMBERS.flatmap(range),
    "compose": lambda shards: NUMBERS.compose(iter),
    "in_memory_cache": lambda shards: NUMBERS.in_memory_cache(),
    "bucket": lambda shards: NUMBERS.bucket(float, batch_size=2, boundaries=[5]),
    "pack": lambda shards: NUMBERS.map(range).pack(8),
    "load_tar": samples,
    "load_tar of members": lambda shards: sp.list_shards(shards).load_tar(),
    "load_tar of a mixture": lambda shards: sp.mix([{"shard_path": str(shards)}]).load_tar().group_by_key(),
}


def resumed(pipe, change):
    """An iterator's state has no checksum, so a damaged position reaches the stage."""
    running = iter(pipe)
    next(running)
    state = running.state_dict()
    position = json.loads(state["stream"])
    while isinstance(position, dict):
        position = position["state"]
    running.load_state_dict({**state, "stream": json.dumps(change(position))})
    return next(running)


@pytest.mark.parametrize("damaged", ["text", -1, [], [-1, -1], [0] * 9], ids=str)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_damaged_state_is_refused_by_its_stage(numbered, name, damaged):
    stage = "from_iterable" if (name, damaged) == ("zip", [-1, -1]) else name.split()[0]
    with pytest.raises(sp.StateError) as refusal:
        resumed(GRAPHS[name](numbered), lambda position: damaged)
    assert refusal.value.stage.startswith(stage)


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("detshuffle", lambda state: [state[0], ["x", None], 4], r"ShuffleState \(Expected `int`, got `str`"),
        ("concat", lambda state: [2, state[1]], "ConcatState .*contradict"),
        ("mux", lambda state: [*state[:2], state[2][:1]], "MuxState .*contradict"),
        ("load_tar", lambda state: [[*state[0][:3], [], 0], 1], "InterleaveState .*contradict"),
    ],
)
def test_the_error_names_the_type_and_the_fault(numbered, name, change, problem):
    with pytest.raises(sp.StateError, match=problem):
        resumed(GRAPHS[name](numbered), change)
