from bisect import bisect_left

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes._streams import bucket


def length(item):
    return item[1]


@settings(max_examples=120)
@given(
    st.lists(st.integers(0, 12), max_size=16),
    st.sampled_from([(3, None), (None, 10), (2, 14), (1, None)]),
    st.sampled_from([None, [], [4], [2, 5, 9]]),
    st.integers(3, 9),
)
def test_each_item_comes_once_within_the_limits_and_resumes(lengths, limits, boundaries, buffer_size):
    items, (size, tokens) = list(enumerate(lengths)), limits
    pipe = sp.from_iterable(items).bucket(
        length, batch_size=size, max_tokens=tokens, boundaries=boundaries, buffer_size=buffer_size
    )
    batches = list(pipe)
    assert sorted(sum(batches, [])) == items
    for batch in batches:
        assert 1 <= len(batch) <= (size or len(items))
        assert tokens is None or len(batch) == 1 or len(batch) * max(map(length, batch)) <= tokens
        assert len({bisect_left(boundaries or [], length(item)) for item in batch}) == 1
    sp.testing.assert_resumable(pipe, epochs=1)


def test_without_boundaries_neighbours_in_length_share_a_batch():
    pipe = sp.from_iterable(range(23)).detshuffle().bucket(abs, batch_size=4)
    assert sorted(pipe) == [list(range(start, min(start + 4, 23))) for start in range(0, 23, 4)]
    assert list(pipe) != sorted(pipe)
    assert len(pipe) == 6


def test_a_rare_bucket_does_not_wait_for_ever():
    pipe = sp.from_iterable([9] + [1] * 99).bucket(abs, batch_size=2, boundaries=[5], buffer_size=6)
    assert [9] in pipe.peek(4)


def test_a_key_that_is_no_number_is_named():
    with pytest.raises(sp.SampleError, match="stage bucket, key '0': key must give a number"):
        list(sp.from_iterable(["7"]).bucket(str, batch_size=2))


@pytest.mark.parametrize("options", [{}, {"max_tokens": 0}, {"batch_size": 2, "boundaries": [3, 1]}])
def test_limits_that_cannot_be_right(options):
    with pytest.raises(sp.GraphError, match="stage bucket"):
        sp.from_iterable([1]).bucket(abs, **options)


def test_the_work_for_an_item_does_not_grow_with_the_number_that_wait(monkeypatch):
    offers, offer = [], bucket.NextList.offer
    monkeypatch.setattr(bucket.NextList, "offer", lambda *arguments: offers.append(1) or offer(*arguments))
    pipe = sp.from_iterable([3, 9] * 2000).bucket(float, max_tokens=3000, boundaries=[5], buffer_size=4096)
    assert sorted(map(len, pipe)) == [2, *[333] * 6, 1000, 1000]
    assert 4000 <= len(offers) < 4100
