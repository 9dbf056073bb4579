"""Resizes must not add up."""

from collections import Counter
from itertools import islice
from operator import itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

import shardpipes as sp
from changes.runs import batches, flat, run, shuffled
from support import number, numbered_shards, ranked


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), [25] * 16)


ENDLESS = {
    "cycle of samples": lambda shards, read: read(shards.detshuffle().sharding_filter()).cycle(),
    "cycle of shards": lambda shards, read: read(shards.detshuffle().cycle().sharding_filter()),
    "resample": lambda shards, read: read(shards.resample()),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_job_returns_to_the_work_and_the_state_of_a_fresh_one(data, name):
    looked_at = []

    def read(shards):
        samples = (
            shards.load_tar(interleave=2)
            .group_by_key()
            .filter(lambda s: looked_at.append(1) or True, seed=False)
        )
        return samples.detshuffle(4).map(number)

    def work(states):
        looked_at.clear()
        run(pipe, 4, states, 40)
        return len(looked_at)

    pipe, states, sizes, seen = ENDLESS[name](sp.list_shards(data), read).batch(5), None, [], []
    for resizes in range(11):
        found, states = run(pipe, 2 if resizes % 2 else 4, states, 12)
        seen += flat(found)
        sizes.append(len(str(states[0])))
    assert work(states) < 1.2 * work(None)
    assert max(sizes[6:]) < 1.3 * max(sizes[:6]) < 4000
    counts = Counter(seen)
    assert name == "resample" or (len(counts) == 400 and set(counts.values()) <= {4, 5, 6})


@pytest.mark.parametrize("index", [False, True])
def test_a_finite_job_keeps_one_record_of_all_its_resizes(data, index):
    pipe, states, sizes, seen = batches(sp.list_shards(data, index=index), 2), None, [], []
    for resizes in range(15):
        found, states = run(pipe, (4, 2, 3)[resizes % 3], states, 3, lag=resizes % 2, on_change="raise")
        seen += flat(found)
        sizes.append(len(str(states[0])))
    assert max(sizes[8:]) < 1.3 * max(sizes[:8])
    for rank in range(3):  # each rank's own state is still enough
        loader = ranked(pipe, rank, 3)
        loader.load_state_dict(states[rank])
        seen += flat(loader)
    assert sorted(seen) == list(range(400))


def test_shards_that_have_been_begun_are_finished_before_more_are_opened(tmp_path):
    pipe, states, seen = batches(numbered_shards(tmp_path, [30] * 60), 1, interleave=2, buffer=1), None, []
    for resizes in range(12):
        found, states = run(pipe, 2 - resizes % 2, states, 4)
        seen += flat(found)
    assert len(seen) == 72
    assert len({n // 30 for n in seen}) <= 10


def test_a_resampled_job_does_not_make_the_same_draws_again():
    pipe, states, seen = sp.from_iterable(range(10**6)).header(20_000).resample(), None, []
    for world_size in 2, 1, 3, 2:
        found, states = run(pipe, world_size, states, 3)
        seen += found
    assert len(set(seen)) == len(seen) == 24


def pairs(items):
    """A stage of the user's that holds an item, so nobody else can tell which samples have been given."""
    items = iter(items)
    for first in items:
        yield from [*islice(items, 1), first]


OPAQUE = {
    "compose": lambda pipe: pipe.compose(pairs),
    "scan": lambda pipe: pipe.scan(lambda total, n: (total + 1, [n]), 0),
    "slice": lambda pipe: pipe.slice(0, None),
    "zip": lambda pipe: pipe.zip(sp.from_iterable([0]).cycle().sharding_filter()).map(itemgetter(0)),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_resizes_do_not_add_up_in_an_endless_job_that_cannot_be_surveyed(name):
    looked_at = []
    numbers = sp.from_iterable(range(10**6)).cycle().sharding_filter()
    pipe = OPAQUE[name](numbers.map(lambda n: looked_at.append(n) or n, seed=False)).batch(5)

    def work(states, world_size=4):
        """The calls that 50 more steps take, beyond those of the resume itself."""
        counts = []
        for steps in 2, 52:
            looked_at.clear()
            run(pipe, world_size, states, steps)
            counts.append(len(looked_at))
        return counts[1] - counts[0]

    states, sizes, seen = None, [], []
    for resizes in range(13):
        found, states = run(pipe, (4, 2, 3)[resizes % 3], states, 6, lag=resizes % 2)
        seen += flat(found)
        sizes.append(len(str(states[0])))
    assert work(states) <= 1.02 * work(None)
    # Three ranks must share some of the four streams, but that costs no more after many resizes.
    assert work(states, 3) <= 1.02 * work(run(pipe, 4, steps=1)[1], 3)
    assert max(sizes[7:]) < 1.2 * max(sizes[:7])
    assert len(set(seen)) == len(seen)
    assert set(seen) >= set(range(len(seen) - 100))


@settings(max_examples=40)
@given(
    st.sampled_from([*OPAQUE, "header"]),
    st.lists(
        st.tuples(st.integers(1, 5), st.integers(0, 5), st.integers(0, 2), st.integers(1, 4)), max_size=7
    ),
    st.integers(1, 5),
)
def test_any_resizes_of_a_job_that_cannot_be_surveyed_give_each_sample_once(name, legs, last_world_size):
    """The graph with `header` has a length, so its ranks also pad by arithmetic alone."""
    numbers = sp.from_iterable(range(300)).sharding_filter()
    pipe = numbers.header(300) if name == "header" else OPAQUE[name](numbers)
    uneven, states, seen = "pad" if name == "header" else "allow", None, []
    for world_size, steps, lag, batch_size in [*legs, (last_world_size, None, 0, 3)]:
        found, states = run(pipe.batch(batch_size), world_size, states, steps, lag=lag, uneven=uneven)
        seen += flat(found)
        if all(state["finished"] for state in states):
            break
    assert sorted(seen) == list(range(300))


class Cursor:
    """A source whose position is in the object, where two streams that read it would both move it."""

    def __init__(self, length, made):
        self.length, self.made, self.given, self.start = length, made, 0, 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < self.length:
            self.given += 1
            self.made.append(1)
            yield self.given - 1

    def state_dict(self):
        return self.given

    def load_state_dict(self, state):
        self.start = state


class Node(nodes.BaseNode):
    def __init__(self, length, made):
        super().__init__()
        self.length, self.made = length, made

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.given = initial_state["given"] if initial_state else 0

    def next(self):
        if self.given == self.length:
            raise StopIteration
        self.given += 1
        self.made.append(1)
        return self.given - 1

    def get_state(self):
        return {"given": self.given}


def datapipe(length, made):
    return IterableWrapper(range(length)).map(lambda n: made.append(1) or n)


@pytest.mark.filterwarnings("ignore:.*Lambda function", "ignore:.*Local function")
@pytest.mark.parametrize(
    ("source", "is_endless"),
    [(Cursor, False), (Cursor, True), (Node, False), (Node, True), (datapipe, False)],
)
def test_resizes_do_not_add_up_over_an_object_that_has_one_position(source, is_endless, monkeypatch):
    monkeypatch.setattr("shardpipes._changes.base_streams._LONG_TURN", 8)
    monkeypatch.setattr("shardpipes._runtime.deal._CHECKED_ITEMS", 8)
    made = []
    numbers = sp.from_iterable(source(1200, made))
    pipe = (numbers.cycle() if is_endless else numbers).sharding_filter().batch(5)
    states, sizes, seen, work = None, [], [], []
    for resizes in range(13):
        made.clear()
        found, states = run(pipe, (4, 2, 3)[resizes % 3], states, 3, lag=resizes % 2, uneven="allow")
        seen += flat(found)
        sizes.append(len(str(states[0])))
        work.append(len(made))
    assert max(sizes[7:]) < 1.2 * max(sizes[:7])
    assert work[12] < (3 if source is datapipe else 1.3) * work[6]  # a datapipe is read from its start
    seen += flat(run(pipe, 1, states, 100 if is_endless else None)[0])
    assert len(set(seen)) == len(seen)
    assert set(seen) >= set(range(len(seen) - 40 * is_endless))
    assert is_endless or len(seen) == 1200


def test_a_change_may_follow_any_resizes(data):
    def pipe(buffer):
        return (
            shuffled(data).filter(lambda sample: number(sample) % 7).detshuffle(buffer).map(number).batch(2)
        )

    states, seen = None, []
    for world_size, buffer, steps in (4, 5, 4), (2, 5, 4), (3, 5, 4), (1, 5, 4), (5, 5, 4), (3, 3, None):
        found, states = run(pipe(buffer), world_size, states, steps, lag=1 if steps else 0)
        seen += flat(found)
    assert sorted(seen) == [n for n in range(400) if n % 7]
