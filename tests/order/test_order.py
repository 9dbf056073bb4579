"""Properties of shuffling, resampling and interleaving."""

import json
from collections import Counter
from itertools import islice, permutations

from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from support import epochs, number, numbered_shards, ranked, samples

seeds = st.integers(0, 2**64)

STEPS = st.one_of(
    st.tuples(st.just("detshuffle"), st.none() | st.integers(1, 9)),
    st.tuples(st.just("header"), st.integers(0, 60)),
    st.tuples(st.just("cycle"), st.integers(0, 2)),
    st.tuples(st.just("batch"), st.integers(1, 4)),
    st.tuples(st.just("map"), st.just(lambda x, rng: [x, rng.integers(99).item()])),
    st.tuples(st.just("filter"), st.just(lambda x, rng: rng.random() < 0.8)),
    st.tuples(st.just("flatmap"), st.just(lambda x, rng: [x] * rng.integers(3))),
    st.tuples(st.sampled_from(["mux", "concat", "zip"]), st.just(sp.from_iterable("abcdefg").detshuffle(2))),
)


@given(st.integers(0, 300), st.none() | st.integers(1, 40), seeds)
def test_a_shuffle_is_a_permutation(count, size, seed):
    [order] = epochs(sp.from_iterable(range(count)).detshuffle(size), 1, seed=seed)
    assert sorted(order) == list(range(count))


@given(st.lists(STEPS, max_size=5), st.integers(0, 90), seeds, st.data())
def test_any_graph_resumes_anywhere(steps, count, seed, data):
    pipe = sp.from_iterable(range(count))
    for name, argument in steps:
        pipe = getattr(pipe, name)(argument)
    whole, following = epochs(pipe, seed=seed)
    stop = data.draw(st.integers(0, len(whole)))
    first, second = sp.DataLoader2(pipe, seed=seed), sp.DataLoader2(pipe)
    head = list(islice(first, stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + list(second) == whole
    assert list(second) == following


@settings(max_examples=40)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=6), st.integers(1, 7), st.integers(1, 9), seeds)
def test_an_epoch_of_shards_is_every_sample_once(tmp_path_factory, sizes, interleave, buffer, seed):
    shards = sp.list_shards(numbered_shards(tmp_path_factory.mktemp("s"), sizes)).detshuffle()
    pipe = (
        shards.sharding_filter().load_tar(interleave=interleave).group_by_key().detshuffle(buffer).map(number)
    )
    assert [sorted(epoch) for epoch in epochs(pipe, seed=seed)] == [list(range(sum(sizes)))] * 2


def test_a_buffer_as_large_as_the_stream_gives_uniform_permutations():
    counts = Counter(map(tuple, epochs(sp.from_iterable(range(4)).detshuffle(4), 2400)))
    # Chi-squared with 23 degrees of freedom passes 50 once in a thousand times.
    assert sum((counts[order] - 100) ** 2 / 100 for order in permutations(range(4))) < 50


def test_resume_reads_a_few_buffers_again_not_the_epoch():
    read = []
    pipe = sp.from_iterable(range(20_000)).map(lambda x: read.append(x) or x, seed=False).detshuffle(100)
    running = sp.DataLoader2(pipe)
    items = iter(running)
    list(islice(items, 18_000))
    state, expected = running.state_dict(), next(items)
    read.clear()
    running.load_state_dict(state)
    assert next(iter(running)) == expected
    assert len(read) < 500


def test_interleave_takes_a_sample_from_each_open_shard_in_turn(tmp_path):
    numbered_shards(tmp_path, [3, 1, 2])
    assert list(samples(tmp_path, interleave=2).map(number)) == [0, 3, 1, 4, 2, 5]


def test_resample_draws_evenly_with_replacement():
    first, second = epochs(sp.from_iterable("abc").resample(3000))
    assert first != second
    assert all(900 < first.count(letter) < 1100 for letter in "abc")


def test_each_lap_of_a_cycle_has_its_own_order():
    laps = list(sp.from_iterable(range(20)).detshuffle().cycle(2).batch(20))
    assert laps[0] != laps[1]
    assert sorted(laps[0]) == sorted(laps[1]) == list(range(20))


def test_a_whole_shuffle_of_samples_is_a_uniform_permutation_of_the_ranks_share(tmp_path):
    shards = sp.list_shards(numbered_shards(tmp_path, [2, 2, 2, 2])).sharding_filter()
    running = ranked(shards.load_tar().group_by_key().detshuffle().map(number, seed=False), 1, 2)
    counts = Counter(tuple(running) for _ in range(1200))
    assert sum((counts[order] - 50) ** 2 / 50 for order in permutations(range(4, 8))) < 50
