"""With the same lanes, the number of ranks does not change the global batches."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

import shardpipes as sp
from changes.runs import flat, run
from row_files import numbered_files, row_number
from support import epochs, number, numbered_shards, ranked

SIZE = 12
"""The size of a global batch."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), [40, 33, 47, 40, 21, 59])


def samples(data, lanes, **options):
    return sp.graph("samples", data, lanes=lanes, shuffle_buffer=7, interleave=2, **options)


def drawn(sample, rng):
    return number(sample), int(rng.integers(1000))


def tokens(sample):
    return [number(sample) + 1] * (1 + number(sample) % 5)


def as_tuple(row):
    return tuple(row["input_ids"].tolist())


def fail_on_some(sample, rng):
    return drawn(sample, rng)[0 // (number(sample) % 9) :]


def weighted(data, lanes, weights):
    halves = f"{data}/00{{0..2}}.tar", f"{data}/00{{3..5}}.tar"
    first, second = (samples(urls, lanes).map(tokens).pack(6, window=3).cycle() for urls in halves)
    return first.mux(second, weights=weights).map(as_tuple)


GRAPHS = {
    "augmented": lambda data, lanes: samples(data, lanes).map(drawn),
    "filter": lambda data, lanes: samples(data, lanes).map(drawn).filter(lambda pair: pair[0] % 4),
    "skip": lambda data, lanes: samples(data, lanes).map(fail_on_some, on_error=sp.Skip(share=1)),
    "exclude": lambda data, lanes: samples(data, lanes, exclude=["00003", "00100"]).map(drawn),
    "pack": lambda data, lanes: samples(data, lanes).map(tokens).pack(6, window=3).map(as_tuple),
    "bucket": lambda data, lanes: samples(data, lanes).map(number).bucket(abs, batch_size=2).map(tuple),
    "weights": lambda data, lanes: weighted(data, lanes, [3, 1]),
    "schedule": lambda data, lanes: weighted(data, lanes, sp.Schedule({0: [1, 0], 29: [1, 2]})),
    "compose": lambda data, lanes: samples(data, lanes).compose(iter).map(drawn),
}


def global_batches(graph, legs, **options):
    """Run legs of `(world size, steps, lag)`, and return the global batches with the last states."""
    batches, states = [], None
    for world_size, steps, lag in legs:
        found, states = run(graph(SIZE // world_size), world_size, states, steps, lag=lag, **options)
        batches += [Counter(flat(found[step::steps])) for step in range(steps)]
    return batches, states


@pytest.mark.parametrize("name", GRAPHS)
def test_named_lanes_give_the_same_global_batches_on_any_ranks(data, name):
    graph = GRAPHS[name](data, 4).batch
    expected, _ = global_batches(graph, [(4, 7, 0)])
    assert {batch.total() for batch in expected} == {SIZE}
    for world_size in 1, 3, 12:
        assert global_batches(graph, [(world_size, 7, 0)])[0] == expected
    assert global_batches(graph, [(3, 2, 1), (2, 2, 1), (6, 2, 1), (4, 1, 0)])[0] == expected


@pytest.mark.parametrize("name", GRAPHS)
def test_a_run_keeps_its_batches_on_ranks_that_divide_its_first_ones(data, name):
    graph = GRAPHS[name](data, None).batch
    expected, _ = global_batches(graph, [(4, 7, 0)])
    assert global_batches(graph, [(4, 2, 1), (2, 2, 1), (1, 2, 1), (4, 1, 0)])[0] == expected


def test_a_run_keeps_its_lanes_in_later_epochs_and_its_length_follows(data):
    graph = samples(sp.list_shards(data, index=True), None).map(drawn).batch

    def two_epochs(world_size, states):
        by_rank = []
        for rank in range(world_size):
            loader = ranked(graph(SIZE // world_size), rank, world_size, uneven="pad", on_change="continue")
            loader.load_state_dict(states)
            by_rank.append([*loader, *loader])
            assert len(loader) == 20
        return [Counter(flat(step)) for step in zip(*by_rank, strict=True)]

    for steps in 5, None:
        _, states = run(graph(3), 4, None, steps, uneven="pad")
        assert two_epochs(2, states) == two_epochs(4, states)
        assert len(two_epochs(1, states)) == (35 if steps else 40)


@pytest.mark.parametrize("carry", [False, True])
def test_with_epoch_after_the_last_batch_counts_steps(data, carry):
    def graph(size):
        return samples(data, 4).map(drawn).batch(size).with_epoch(25, carry=carry)

    expected, states = global_batches(graph, [(1, 25, 0)])
    found, resized = global_batches(graph, [(2, 18, 2), (3, 4, 1), (4, 3, 0)], uneven="pad")
    assert found == expected
    rest, resized = run(graph(2), 6, resized, uneven="pad")
    assert rest == []
    states = run(graph(12), 1, states)[1]
    assert Counter(flat(run(graph(4), 3, resized, 2)[0])) == Counter(flat(run(graph(12), 1, states, 2)[0]))


@pytest.mark.parametrize("workers", [0, 2])
def test_one_rank_reads_all_lanes_and_resumes_anywhere(data, workers):
    pipe = GRAPHS["skip"](data / "000.tar", 3).batch(8)
    sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(workers), epochs=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_that_workers_have_stacked_are_collated_in_the_order_of_the_lanes(data, workers):
    def row(sample):
        n = fail_on_some(sample, np.random.default_rng())[0]
        return {"array": np.full(3, n), "tensor": torch.full((2,), n), "key": sample["__key__"]}

    rows = samples(data, 3).map(row, on_error=sp.Skip(share=1))
    expected = rows.detshuffle(1).batch(16).collate(list).map(torch.utils.data.default_collate)
    sp.testing.assert_same(epochs(rows.batch(16).collate(), 1, workers)[0], list(expected))


@pytest.mark.parametrize("index", [False, True])
def test_every_sample_comes_once_through_changes_of_the_lanes_and_of_the_keys(data, index):
    seen, states, excluded = [], None, []
    for lanes, world_size in (None, 4), (None, 2), (None, 3), (5, 3), (5, 2), (5, 5), (2, 4), (None, 3):
        pipe = samples(sp.list_shards(data, index=index), lanes, exclude=excluded).map(number).batch(2)
        found, states = run(pipe, world_size, states, 3, lag=1)
        seen += flat(found)
        excluded = [*excluded, f"{seen[-1]:05d}"]
    assert sorted(seen + flat(run(pipe, 3, states)[0])) == list(range(240))


def test_a_rank_reads_no_lane_but_its_own_when_it_resumes(data):
    looked_at = set()

    def graph(size):
        rows = samples(data, None).map(lambda sample: looked_at.add(number(sample)) or tokens(sample))
        return rows.pack(6, window=2).map(as_tuple).batch(size)

    list(ranked(graph(1), 1, 6)), list(ranked(graph(1), 4, 6))
    own, (_, states) = set(looked_at), run(graph(2), 6, None, 3, lag=1)
    looked_at.clear()
    loader = ranked(graph(4), 1, 3, on_change="continue")
    loader.load_state_dict(states)
    assert list(loader)
    assert set() < looked_at <= own


@pytest.mark.parametrize("lag", [0, 2])
def test_new_weights_hold_at_once_and_a_rank_reads_only_its_own_lanes_for_them(lag):
    looked_at = set()

    def graph(weights):
        low, high = (
            sp.from_iterable(range(start, start + 4000))
            .sharding_filter()
            .map(lambda n: looked_at.add(n) or n)
            for start in (0, 4000)
        )
        return low.detshuffle(5).cycle().mux(high.detshuffle(5).cycle(), weights=weights).batch(4)

    seen, states = [], None
    for world_size, weights, share in (4, [1, 0], 1), (4, [1, 3], 0.25), (2, [1, 1], 0.5), (4, [0, 1], 0):
        found, states = run(graph(weights), world_size, states, 6, lag=lag)
        assert sum(n < 4000 for n in flat(found)) == share * len(flat(found))
        seen += flat(found)
    assert len(set(seen)) == len(seen)
    assert set(seen) >= {*range(60), *range(4000, 4100)}
    looked_at.clear()
    loader = ranked(graph([1, 1]), 3, 4, on_change="continue")
    loader.load_state_dict(states)
    next(iter(loader))
    assert {n % 4 for n in looked_at} == {3}


def test_states_do_not_grow_when_a_job_is_resized_again_and_again_without_a_step(data):
    pipe, sizes = samples(data, 6).batch(2), []
    _, states = run(pipe, 6, None, 2)
    for world_size in [2, 3] * 4:
        loaders = [ranked(pipe, rank, world_size) for rank in range(world_size)]
        for loader in loaders:
            loader.load_state_dict(states)
            loader.skip(0), iter(loader), loader._loader.steps_left()
            loader._loader.schedule.restore(loader._loader._on_todays_ranks(loader._loader.schedule.upcoming))
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]
        sizes.append(len(str(states)))
    assert sizes[-1] == sizes[1]
    assert len(flat(run(pipe, 1, states)[0])) == 240 - 24


def test_the_statistics_add_up_the_sources_of_all_lanes(data):
    loader = sp.DataLoader2(weighted(data, 4, {"a": 3, "b": 1}))
    list(islice(loader, 64))
    sources = loader.stats()["sources"]
    assert sources["a"]["items"] + sources["b"]["items"] == 64
    assert sources["a"]["tokens"] == pytest.approx(3 * sources["b"]["tokens"], rel=0.2)


@pytest.mark.parametrize("index", [False, True])
def test_a_source_may_have_fewer_samples_than_there_are_lanes(tmp_path, index):
    shards = sp.list_shards(numbered_files(tmp_path, "jsonl", [3]), index=index)
    graph = sp.graph("samples", shards, lanes=6).map(row_number).cycle().batch
    expected, _ = global_batches(graph, [(1, 20, 0)])
    assert global_batches(graph, [(6, 9, 1), (2, 11, 0)])[0] == expected
    counts = sum(expected, Counter())
    assert counts.keys() == {0, 1, 2}
    assert max(counts.values()) < 1.2 * min(counts.values())


@pytest.mark.parametrize("lanes", [0, -1, 2.5, "4", True, 10**6])
def test_a_bad_number_of_lanes_is_refused(lanes):
    with pytest.raises(sp.GraphError, match="lanes"):
        sp.from_iterable([1]).sharding_filter(lanes=lanes)


def test_lanes_that_cannot_apply_are_refused(data):
    two, three = (sp.from_iterable(range(6)).sharding_filter(lanes=lanes) for lanes in (2, 3))
    with pytest.raises(sp.GraphError, match=r"one number of lanes, and its splits name \[2, 3\]"):
        list(two.concat(three))
    with pytest.raises(sp.GraphError, match="split already, so pass lanes to its sharding_filter"):
        sp.graph("samples", samples(data, None), lanes=2)
    for before, after in (2, None), (None, 2):
        with pytest.raises(sp.StateError, match=f"lanes changed from {before} to {after}"):
            run(samples(data, after), 1, run(samples(data, before), 1, None, 1)[1], on_change="raise")


@pytest.mark.parametrize(
    "follow",
    [lambda pipe: pipe.cycle(2), lambda pipe: pipe.detshuffle(4), lambda pipe: pipe.collate().compose(iter)],
)
def test_a_stage_that_would_keep_the_batches_within_their_lanes_is_refused(follow):
    with pytest.raises(sp.GraphError, match="follows the last batch.*Put it ahead of the batch"):
        list(follow(sp.from_iterable(range(48)).sharding_filter(lanes=4).batch(8)))


def test_a_filter_of_batches_leaves_the_global_batches_alone_and_loses_nothing_in_a_resize(data):
    def graph(size):
        return samples(data, 4).map(number).batch(size).filter(bool)

    assert global_batches(graph, [(1, 3, 0), (2, 3, 0)])[0] == global_batches(graph, [(4, 6, 0)])[0]
    dropped = []
    pipe = graph(2).filter(lambda batch: batch[0] % 3 or dropped.extend(batch))
    first, states = run(pipe, 2, None, 9, lag=4)
    rest = flat(first, run(pipe, 3, states)[0])
    assert len(set(rest)) == len(rest)
    assert {*rest, *dropped} == set(range(240))


def test_a_small_source_is_used_evenly_from_the_start(tmp_path):
    rows = sp.graph("samples", numbered_files(tmp_path, "jsonl", [28]), lanes=64).map(row_number).cycle()
    counts = Counter(rows.peek(3 * 64))
    assert len(counts) == 28
    assert max(counts.values()) <= 3 * min(counts.values())


def test_explain_shows_where_the_lanes_end(data):
    lines = [
        line.split()[2] for line in samples(data, 4).batch(2).explain().splitlines() if line[0].isdigit()
    ]
    assert lines[-3:] == ["lanes(4)", "batch(n=2)", "your"]
