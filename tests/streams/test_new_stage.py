"""The stage that the architecture page adds resumes, resizes and takes exclusions, with no other code."""

import re
import sys
from dataclasses import dataclass

import pytest

import shardpipes as sp
from changes.runs import flat, run
from shardpipes._graph import registry
from shardpipes._graph.pipe import add_stage
from shardpipes._streams.stateful import StatefulStage
from support import ROOT, samples, write_tar


@pytest.fixture(autouse=True)
def longest_of():
    page = (ROOT / "docs" / "architecture.md").read_text()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "_LongestOf" in code]
    exec(code, vars(sys.modules.setdefault("example", type(sys)("example"))))
    yield
    del sp.Pipe.longest_of, registry._owners["longest_of"], sys.modules["example"]


@pytest.fixture
def graph(tmp_path):
    """The first sample of every three has the longest text."""
    for shard in range(4):
        numbers = range(12 * shard, 12 * shard + 12)
        write_tar(tmp_path / f"{shard}.tar", [(f"{n}.txt", b"x" * (3 - n % 3)) for n in numbers])

    def graph(n=3, excluded=()):
        read = samples(sp.list_shards(tmp_path, index=True).sharding_filter()).exclude(excluded)
        return read.longest_of(n).map(lambda sample: int(sample["__key__"])).batch(1)

    return graph


def test_it_resumes_at_every_step(graph):
    assert flat(graph()) == list(range(0, 48, 3))
    sp.testing.assert_resumable(graph())


@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 4, 2), (4, 1, 3)])
def test_it_goes_through_resizes(graph, sizes):
    first, states = run(graph(), sizes[0], steps=1)
    second, states = run(graph(), sizes[1], states, steps=1)
    assert sorted(flat(first, second, run(graph(), sizes[2], states)[0])) == list(range(0, 48, 3))


def test_it_takes_exclusions_on_resume(graph):
    first, states = run(graph(), 2, steps=2)
    rest, _ = run(graph(excluded=["9", "10", "11"]), 3, states)
    assert sorted(flat(first, rest)) == [n for n in range(0, 48, 3) if n != 9]


def test_other_options_are_refused(graph):
    _, states = run(graph(), 1, steps=2)
    with pytest.raises(sp.StateError, match="longest_of's n changed from 3 to 4"):
        run(graph(n=4), 1, states)


@dataclass(frozen=True)
class WithOption(StatefulStage):
    option: object
    name = "with_option"

    def start(self):
        return 0

    def step(self, count, value):
        return count + 1, [count]


@pytest.mark.parametrize("option", [("a", "b"), {1: 2}])
def test_an_option_may_be_one_that_json_changes(option):
    pipe = add_stage(sp.from_iterable("abc"), WithOption(option))
    assert list(pipe) == [0, 1, 2]
    sp.testing.assert_resumable(pipe)


@pytest.mark.parametrize("option", [len, float("nan")])
def test_an_option_that_json_cannot_hold_is_refused(option):
    with pytest.raises(sp.GraphError, match="with_option: JSON cannot hold one of its options"):
        list(sp.DataLoader2(add_stage(sp.from_iterable("abc"), WithOption(option))))
