"""Resizes must not add up."""

from collections import Counter

import pytest

import shardpipes as sp
from loader.changes.runs import batches, flat, run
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

    pipe, states, sizes, given = ENDLESS[name](sp.list_shards(data), read).batch(5), None, [], []
    for resizes in range(11):
        found, states = run(pipe, 2 if resizes % 2 else 4, states, 12)
        given += flat(found)
        sizes.append(len(str(states[0])))
    assert work(states) < 1.2 * work(None)
    assert max(sizes[6:]) < 1.3 * max(sizes[:6]) < 4000
    counts = Counter(given)
    assert name == "resample" or (len(counts) == 400 and set(counts.values()) <= {4, 5, 6})


@pytest.mark.parametrize("index", [False, True])
def test_a_finite_job_keeps_one_record_of_all_its_resizes(data, index):
    pipe, states, sizes, given = batches(sp.list_shards(data, index=index), 2), None, [], []
    for resizes in range(15):
        found, states = run(pipe, (4, 2, 3)[resizes % 3], states, 3, lag=resizes % 2, on_change="raise")
        given += flat(found)
        sizes.append(len(str(states[0])))
    assert max(sizes[8:]) < 1.3 * max(sizes[:8])
    for rank in range(3):  # each rank's own state is still enough
        loader = ranked(pipe, rank, 3)
        loader.load_state_dict(states[rank])
        given += flat(loader)
    assert sorted(given) == list(range(400))


def test_shards_that_have_been_begun_are_finished_before_more_are_opened(tmp_path):
    pipe, states, given = batches(numbered_shards(tmp_path, [30] * 60), 1, interleave=2, buffer=1), None, []
    for resizes in range(12):
        found, states = run(pipe, 2 - resizes % 2, states, 4)
        given += flat(found)
    assert len(given) == 72
    assert len({n // 30 for n in given}) <= 10


def test_a_resampled_job_does_not_make_the_same_draws_again():
    pipe, states, given = sp.from_iterable(range(10**6)).header(20_000).resample(), None, []
    for world_size in 2, 1, 3, 2:
        found, states = run(pipe, world_size, states, 3)
        given += found
    assert len(set(given)) == len(given) == 24
