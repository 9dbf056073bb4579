"""A program that drops items runs on chunks, and gives what it would give item by item."""

import logging
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from support import epochs, loader, numbered_shards, ranked, samples

ANY_NUMBER = sp.Skip(share=1)
SERVICES = [None, sp.ThreadedReadingService(2), sp.MultiProcessingReadingService(2)]


def failing_on(numbers):
    return lambda n: 1 // (n not in numbers) * n


def steps(pipe, service=None):
    """Each batch with its stream's state and the skips so far, and then the error that ends them."""
    found = []
    with sp.DataLoader2(pipe, reading_service=service) as running:
        try:
            for batch in running:
                found.append((batch, running.state_dict()["places"], running.stats()["skipped"]))
        except sp.SampleError as error:
            found.append((error.stage, error.key))
    return found


numbers = st.sets(st.integers(0, 39), max_size=15)


@settings(max_examples=60)
@given(
    numbers,
    numbers,
    numbers,
    st.sets(st.integers(0, 99), max_size=2),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from(SERVICES),
)
def test_batches_states_skips_and_errors_are_those_of_single_items(
    first, dropped, second, fatal, size, drop_last, service
):
    items = (
        sp.from_iterable(range(40))
        .map(failing_on(first), on_error=ANY_NUMBER)
        .filter(lambda n: n not in dropped)
        .map(failing_on(fatal))
        .map(failing_on(second), on_error=sp.Skip(share=0, allowance=8))
    )
    one_by_one = items.with_length(0).batch(size, drop_last)  # a stage in between keeps the two from fusing
    assert "chunks" in items.batch(size).explain()
    assert "chunks" not in one_by_one.explain()
    logging.disable(logging.WARNING)
    try:
        assert steps(items.batch(size, drop_last), service) == steps(one_by_one)
    finally:
        logging.disable(logging.NOTSET)


VALUES = {
    "arrays and labels": lambda n: (np.full((2, 3), n, "f2"), n),
    "large tensors": lambda n: {"image": torch.full((3, 90, 90), n, dtype=torch.uint8), "text": str(n)},
    "one float among whole numbers": lambda n: (
        np.full(2, n, "f4" if n == 7 else "i4"),
        n / 2 if n == 13 else n,
    ),
    "tensors and arrays in turn": lambda n: (torch.ones(2) if n < 10 else np.ones(2, "f4"),),
    "nested": lambda n: {"json": {"box": [n, n + 1]}, "x": (np.ones(9000),)},
    "another byte order": lambda n: (np.full(2, n, ">f4"),),
    "no dimensions": lambda n: (np.array(n), torch.tensor(n), np.float32(n), np.zeros((0, 2))),
    "text arrays": lambda n: (np.array([str(n)] * 9000),),
    "keys in another order": lambda n: {"a": n, "b": -n} if n % 5 else {"b": -n, "a": n},
    "bare": lambda n: np.full(3, n),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("value", VALUES)
def test_collating_chunks_gives_what_collating_the_items_gives(value, workers):
    items = sp.from_iterable(range(23)).map(failing_on({2, 3, 11}), on_error="skip").map(VALUES[value])
    expected = list(items.with_length(0).batch(4).collate())
    sp.testing.assert_same(epochs(items.batch(4).collate(), 1, workers), [expected])
    sp.testing.assert_same(epochs(items.batch(4).collate().map(lambda x: x), 1, workers), [expected])


@pytest.mark.parametrize("workers", [0, 2])
def test_shapes_may_change_between_batches_that_share_a_chunk(workers):
    def rows(first_long):
        kept = sp.from_iterable(range(9)).map(abs).filter(bool)
        return kept.map(lambda n: (np.zeros(1 + (n >= first_long)),)).batch(4).collate()

    assert [batch.shape for (batch,) in epochs(rows(5), 1, workers)[0]] == [(4, 1), (4, 2)]
    with pytest.raises(sp.SampleError, match=r"stage collate, key '4': item\[0\] differs in shape"):
        epochs(rows(4), 1, workers)


def test_a_batch_that_is_kept_stays_valid_and_one_that_is_drawn_twice_may_be_edited():
    items = sp.from_iterable(range(60)).map(lambda n: (np.full(9000, n),)).filter(lambda row: row[0][0] % 7)
    kept = epochs(items.batch(4).collate(), 1, workers=2)[0]
    assert torch.cat([batch[:, -1] for (batch,) in kept]).tolist() == [n for n in range(60) if n % 7]

    def edit(batch):
        batch[0][0][:] += 100
        return int(batch[0][0][0])

    assert list(items.batch(4).header(1).resample(3).map(edit)) == [101] * 3


@pytest.mark.parametrize("service", SERVICES)
def test_a_damaged_shard_is_reported_in_its_place(tmp_path, service):
    shard = numbered_shards(tmp_path, [5, 4, 6]) / "001.tar"
    shard.write_bytes(shard.read_bytes()[:5000])

    def labels(on_error):
        return samples(tmp_path, on_error=on_error).decode(on_error="skip").to_tuple("cls")

    assert steps(labels(ANY_NUMBER).batch(3), service) == steps(labels(ANY_NUMBER).with_length(0).batch(3))
    with sp.DataLoader2(labels("raise").batch(3), reading_service=service) as running:
        batches = iter(running)
        assert list(islice(batches, 2)) == [[(0,), (1,), (2,)], [(3,), (4,), (5,)]]
        with pytest.raises(sp.ShardError, match="cut short"):
            next(batches)


def test_a_resize_gives_every_remaining_survivor_once(numbered):
    labels = samples(sp.list_shards(numbered).sharding_filter()).decode().to_tuple("cls")
    pipe = labels.filter(lambda row: row[0] % 4).batch(2).collate()
    before = [ranked(pipe, rank, 2, workers=1) for rank in range(2)]
    seen = [batch for running in before for batch in islice(running, 2)]
    for rank in range(3):
        running = ranked(pipe, rank, 3)
        running.load_state_dict([old.state_dict() for old in before])
        seen += running
    assert sorted(torch.cat([batch for (batch,) in seen]).tolist()) == [n for n in range(23) if n % 4]


@pytest.mark.parametrize("workers", [0, 2])
def test_map_batches_gets_lists_and_keeps_the_place_of_a_map(workers):
    source = sp.from_iterable(range(10)).detshuffle(3)
    sizes = source.map_batches(lambda items: [len(items)] * len(items), 4)
    assert epochs(sizes, 1, workers) == [[4] * 8 + [2] * 2]
    assert epochs(sizes.batch(5), 1, workers) == [[[4, 4, 4, 4, 1]] * 2]
    first, second = (
        loader(source.map(str)),
        loader(source.map_batches(lambda items: map(str, items), 4), workers),
    )
    seen = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == list(source.map(str))


@pytest.mark.parametrize("workers", [0, 2])
def test_map_batches_names_or_skips_the_item_at_fault(workers):
    def inverses(items):
        return [1 / (n - 6) for n in items]

    with pytest.raises(sp.SampleError, match=r"stage map_batches\(inverses\), key '6': ZeroDivisionError"):
        epochs(sp.from_iterable(range(9)).map_batches(inverses, 4), 1, workers)
    skipping = sp.from_iterable(range(9)).map_batches(inverses, 4, on_error="skip")
    assert epochs(skipping, 1, workers) == [inverses([0, 1, 2, 3, 4, 5, 7, 8])]


@pytest.mark.parametrize(
    ("fn", "found"),
    [
        (lambda xs: xs[:1], "1 value for 2 items"),
        (lambda xs: {"ids": xs, "mask": xs}, "an object of type dict"),
        (len, "an object of type int"),
    ],
)
def test_map_batches_refuses_a_result_that_is_not_one_value_for_each_item(fn, found):
    with pytest.raises(sp.GraphError, match=f"stage map_batches.*it has returned {found}"):
        list(sp.from_iterable(range(4)).map_batches(fn, 2, on_error="skip"))


@pytest.mark.parametrize("workers", [0, 1])
def test_map_batches_tries_each_item_again_as_it_was_before_the_failed_call(workers):
    def edit_in_place(samples):
        for sample in samples:
            sample["n"] += 100
            sample["inverse"] = 1 / (sample["n"] - 103)
        return samples

    source = sp.from_iterable([{"n": n} for n in range(8)])
    [kept] = epochs(source.map_batches(edit_in_place, 8, on_error="skip"), 1, workers)
    assert [sample["n"] for sample in kept] == [100, 101, 102, 104, 105, 106, 107]
    with pytest.raises(sp.SampleError, match="key '3'.*ZeroDivisionError"):
        epochs(source.map_batches(edit_in_place, 8), 1, workers)


@pytest.mark.parametrize("service", SERVICES)
def test_the_results_of_map_batches_may_be_batched_further_on(service):
    lists = sp.from_iterable(range(5)).map_batches(list, 2)
    with sp.DataLoader2(lists.concat(lists).map(str).batch(4), reading_service=service) as running:
        assert list(running) == [list("0123"), list("4012"), list("34")]
