"""`mux(weights=)`."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from changes.runs import flat, run
from support import loader

weights_of_three = st.lists(st.sampled_from([0, 0.1, 1, 2.5, 7]), min_size=3, max_size=3).filter(any)


def sources(*sizes):
    return [
        sp.from_iterable([(number, n) for n in range(size)]).sharding_filter()
        for number, size in enumerate(sizes)
    ]


@settings(max_examples=30)
@given(weights_of_three)
def test_every_stretch_from_the_start_keeps_the_proportions(weights):
    first, *others = (source.cycle() for source in sources(3, 5, 2))
    pipe, counts = first.mux(*others, weights=weights), Counter()
    for total, (number, _) in enumerate(pipe.header(200), 1):
        counts[number] += 1
        assert all(
            abs(counts[at] - total * weight / sum(weights)) <= 1.5 for at, weight in enumerate(weights)
        )


def test_pipes_that_end_are_read_to_their_ends_unless_their_weight_is_0():
    first, second, third = sources(2, 9, 4)
    pipe = first.mux(second, third.cycle(), weights=[5, 1, 0])
    assert (len(pipe), sorted(pipe)) == (11, [*first, *second])
    assert [number for number, _ in first.mux(second, weights=[1, 2], shortest=True)] == [1, 0, 1, 1, 0, 1, 1]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(weights_of_three, st.integers(1, 3), st.integers(1, 4), st.integers(0, 1)), max_size=3)
)
def test_the_weights_and_the_ranks_may_change_on_resume(legs):
    def pipe(weights):
        first, *others = sources(40, 9, 25)
        return first.mux(*others, weights=weights).detshuffle(3).batch(2)

    seen, states = [], None
    for weights, world_size, steps, lag in [*legs, ([1, 1, 1], 2, None, 0)]:
        found, states = run(pipe(weights), world_size, states, steps, lag=lag)
        seen += flat(found)
        if all(state["finished"] for state in states) and steps:
            return
    assert sorted(seen) == flat(sources(40, 9, 25))


def test_packed_rows_count_by_their_tokens_and_the_statistics_outlast_a_resume():
    full, half_empty = (
        sp.from_iterable([[token] * size] * 5).pack(10).cycle() for token, size in [(1, 10), (2, 6)]
    )
    pipe = full.mux(half_empty, weights={"full": 1, "half empty": 1}).batch(4).collate()
    first, states = run(pipe, 1, steps=10)
    with loader(pipe, 1) as resumed:
        resumed.load_state_dict(states)
        batches = first + [batch for _, batch in zip(range(10), resumed, strict=False)]
        assert resumed.stats()["sources"] == {
            "full": {"items": 30, "tokens": 300, "repeats": 5},
            "half empty": {"items": 50, "tokens": 300, "repeats": 9},
        }
    assert Counter(t for batch in batches for t in batch["input_ids"].flatten().tolist()) == {
        1: 300,
        2: 300,
        0: 200,
    }


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, "2"], [1, float("nan")], 3, "12"])
def test_wrong_weights_are_refused(weights):
    first, second = sources(1, 1)
    with pytest.raises(sp.GraphError, match="weights must have a number"):
        first.mux(second, weights=weights)


def test_a_function_may_count_the_tokens_of_any_items():
    short, long = (sp.from_iterable([text]).cycle() for text in ("ab", "cdefghijkl"))
    pipe = short.mux(long, weights={"short": 1, "long": 2}, tokens=len).header(70)
    with loader(pipe) as running:
        assert Counter(map(len, running)) == {2: 50, 10: 20}
        assert [source["tokens"] for source in running.stats()["sources"].values()] == [100, 200]
    sp.testing.assert_resumable(pipe.header(9))
    with pytest.raises(sp.SampleError, match=r"stage mux.*TypeError"):
        short.mux(long, weights=[1, 1], tokens=str).peek()
    with pytest.raises(sp.GraphError, match="weights must have"):
        short.mux(long, tokens=len)
