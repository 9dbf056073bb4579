"""A `Schedule` changes the weights of a mux at counts of items over all ranks."""

from collections import Counter
from itertools import islice

import pytest

import shardpipes as sp
from changes.runs import run

WARM_UP = sp.Schedule({0: {"a": 1}, 40: {"a": 3, "b": 1}, 120: {"b": 1, "c": 1}})


def mixed(weights, buffer=4):
    first, *others = (
        sp.from_iterable([f"{name}{n}" for n in range(300)]).sharding_filter().detshuffle(buffer).cycle()
        for name in "abc"
    )
    return first.mux(*others, weights=weights)


def sources(items):
    return Counter(item[0] for item in items)


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_the_weights_change_at_counts_over_all_ranks(world_size):
    states = None
    for count, expected in (40, {"a": 40}), (80, {"a": 60, "b": 20}), (40, {"b": 20, "c": 20}):
        found, states = run(mixed(WARM_UP), world_size, states, count // world_size)
        assert sources(found) == expected


def test_every_state_resumes():
    pipe = mixed(sp.Schedule({0: [1, 0, 0], 5: [1, 2, 0], 6: [0, 1, 0], 14: [1, 1, 1]})).detshuffle(3)
    sp.testing.assert_resumable(pipe.header(30), epochs=1)


def test_the_count_goes_on_through_changes_and_a_schedule_may_be_added():
    first, states = run(mixed({"a": 1, "b": 0, "c": 0}), 2, None, 14, lag=2)
    second, states = run(mixed(WARM_UP), 3, states, 4)
    third, states = run(mixed(WARM_UP, buffer=9), 2, states, 40)
    fourth, states = run(mixed(WARM_UP), 1, states, 12)
    assert list(map(sources, [first + second, third, fourth])) == [
        {"a": 40},
        {"a": 60, "b": 20},
        {"b": 6, "c": 6},
    ]
    assert max(Counter(first + second + third + fourth).values()) == 1


def test_finite_sources_all_come_to_their_ends():
    pipe = sp.from_iterable("aa").mux(sp.from_iterable("bbb"), weights=sp.Schedule({0: [1, 0], 4: [1, 1]}))
    assert ("".join(pipe), len(pipe)) == ("aabbb", 5)
    sp.testing.assert_resumable(pipe)


def test_short_epochs_must_carry_the_schedule_on():
    with pytest.raises(sp.GraphError, match="so would the Schedule ahead of it. Pass carry=True"):
        list(mixed(WARM_UP).with_epoch(40))
    loader = sp.DataLoader2(mixed(WARM_UP).with_epoch(40, carry=True))
    assert [sources(loader) for _ in range(2)] == [{"a": 40}, {"a": 30, "b": 10}]


def test_a_named_graph_takes_a_schedule(tmp_path):
    urls = {name: tmp_path / f"{name}.txt" for name in "cba"}
    for name, path in urls.items():
        path.write_text(f"{name * 8}\n" * 50)
    rows = sp.graph("text_packed", urls, weights=WARM_UP, length=8, batch_size=40)
    found = [sources(map(chr, batch["input_ids"][:, 0])) for batch in islice(rows, 4)]
    assert found == [{"a": 40}, {"a": 30, "b": 10}, {"a": 30, "b": 10}, {"b": 20, "c": 20}]


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([[1, 1, 1]], "a dict from counts of items to weights"),
        ({5: [1, 1, 1]}, "with the count 0 among them"),
        ({0: [1, 1, 1], "5": [1, 1, 1]}, "a count must be"),
        ({0: [1, 1, 1], -5: [1, 1, 1]}, "a count must be"),
        ({0: [1, 1, 1], 5: {"a": 1}}, "all lists, or all dicts"),
        ({0: [1, 1, 1], 5: [1, 1]}, "for each of the 3 pipes"),
        ({0: [1, 1, 1], 5: [0, 0, 0]}, "one above 0"),
        ({0: {"a": 1, "b": 1, "c": 1}, 5: {"aa": 1}}, "for each of the 3 pipes"),
    ],
)
def test_a_bad_schedule_is_refused(phases, message):
    with pytest.raises(sp.GraphError, match=message):
        mixed(sp.Schedule(phases))
