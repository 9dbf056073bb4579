"""Short epochs that go on where the one before has stopped."""

from collections import Counter
from itertools import islice

import pytest

import shardpipes as sp
from changes.runs import batches, flat, run, shuffled
from support import epochs, loader, number, numbered_shards

SIZES = [14, 9, 17, 20]
EVERY = list(range(sum(SIZES)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), SIZES)


@pytest.mark.parametrize("workers", [0, 2])
def test_short_epochs_cover_the_data_before_any_sample_repeats(data, workers):
    given = flat(*epochs(batches(data).with_epoch(8, carry=True), 5, workers))
    assert [sorted(given[:60]), sorted(given[60:])] == [EVERY, EVERY]
    assert given[:60] != given[60:]
    assert len(set(flat(*epochs(batches(data).with_epoch(5), 4)))) < 60


def test_an_epoch_is_the_same_however_it_is_reached(data):
    pipe = (
        shuffled(data)
        .map(lambda s, rng: (number(s), rng.random()))
        .filter(lambda pair, epoch: pair[0] % 3 != epoch % 3)
    )
    pipe = pipe.with_epoch(14, carry=True).batch(4)
    whole, running, states = epochs(pipe, 4), sp.DataLoader2(pipe), []
    for epoch in range(3):
        running.set_epoch(epoch)
        states.append((running.state_dict(), epoch, 0))
        next(iter(running))
        running.set_epoch(epoch)
        states += [(running.state_dict(), epoch, step) for step, _ in enumerate(running, 1)]
        states.append((running.state_dict(), epoch + 1, 0))
    for state, epoch, step in states:
        resumed = sp.DataLoader2(pipe)
        resumed.load_state_dict(state)
        assert [list(resumed), list(resumed)][: 4 - epoch] == [
            whole[epoch][step:],
            *whole[epoch + 1 : epoch + 2],
        ]
    for epoch in 3, 1:
        running.set_epoch(epoch)
        assert list(running) == whole[epoch]
    assert all(n % 3 != epoch % 3 for epoch in range(4) for n, _ in flat(whole[epoch]))


def test_a_later_epoch_does_not_read_the_earlier_ones_again():
    seen = []
    pipe = sp.from_iterable(range(100)).filter(lambda n: seen.append(n) or True).with_epoch(5, carry=True)
    running = sp.DataLoader2(pipe)
    assert flat([list(running), list(running)]) == list(range(10))
    resumed = sp.DataLoader2(pipe)
    resumed.load_state_dict(running.state_dict())
    assert list(resumed) == list(range(10, 15))
    assert seen == list(range(15))


def test_it_carries_through_changes_within_and_between_epochs(data):
    shards, given, states = sp.list_shards(data, index=True), [], None
    legs = [
        (2, 2, 3, None),
        (3, 1, 2, None),
        (3, 1, 4, 1),
        (2, 1, 4, None),
        (1, 1, 13, None),
        (2, 1, 17, None),
    ]
    for world_size, size, length, steps in legs:
        found, states = run(batches(shards, size).with_epoch(length, carry=True), world_size, states, steps)
        given += flat(found)
    assert len(given) == 12 + 6 + 3 + 6 + 13 + 34
    assert sorted(Counter(given).values()) == [1] * 46 + [2] * 14


def test_a_stage_with_a_state_may_not_follow(data):
    with pytest.raises(sp.GraphError, match=r"follows with_epoch\(carry=True\)"):
        list(batches(data).with_epoch(3, carry=True).detshuffle(2))
    with pytest.raises(sp.GraphError, match="carry must be True or False"):
        batches(data).with_epoch(3, carry="false")


def mixture(data, carry=True, first=7):
    entries = [
        {"shard_path": f"{data}/00{{0,1}}.tar", "proportion": first},
        {"shard_path": f"{data}/00{{2,3}}.tar", "proportion": 3},
    ]
    return sp.mix(entries, epoch_size=10, carry=carry)


def assert_uses_each_source_up(passes):
    for source, each in (range(23), 7), (range(23, 60), 3):
        counts = Counter(dict.fromkeys(source, 0))
        for one in passes:
            counts.update(own := [n for n in one if n in source])
            assert len(own) == each
            assert max(counts.values()) - min(counts.values()) <= 1


def test_a_mixture_uses_each_source_up_over_epochs_and_ranks(data):
    pipe, states, passes = batches(mixture(data), 2), None, []
    for epoch in range(14):
        found, states = run(pipe, 1 + epoch % 3, states, uneven="pad")
        passes.append(flat(found))
    assert_uses_each_source_up(passes)
    with pytest.raises(AssertionError):
        assert_uses_each_source_up([flat(one) for one in epochs(batches(mixture(data, False)), 14)])


@pytest.mark.parametrize("laps", [None, 7])
def test_a_mixture_uses_each_source_up_over_the_laps_of_a_cycle(data, laps):
    running = loader(shuffled(mixture(data)).map(number).cycle(laps))
    given = list(islice(running, 140)) if laps is None else [*running, *running]
    assert_uses_each_source_up([given[at : at + 10] for at in range(0, 140, 10)])


def test_a_mixture_that_carries_takes_other_changes_but_none_of_its_own(data):
    def pipe(buffer, **options):
        return shuffled(mixture(data, **options), buffer=buffer).map(number).cycle()

    first, states = run(pipe(8), 1, steps=44)
    given = first + run(pipe(3), 1, states, 96)[0]
    assert_uses_each_source_up([given[at : at + 10] for at in range(0, 140, 10)])
    with pytest.raises(sp.StateError, match="a mixture with carry=True may not change"):
        run(pipe(8, first=3), 1, states)
