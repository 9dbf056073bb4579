"""The ranges that are requested for an indexed sample cover its fields, wherever those lie."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardpipes._io import remote_samples
from shardpipes._io.stores import CHECKED_BYTES

PLACES = st.tuples(st.integers(0, 12_000), st.integers(0, 2000))


def covered(ranges):
    return set().union(*(range(start, stop) for start, stop in ranges))


@given(st.lists(st.lists(PLACES, max_size=4), min_size=1, max_size=5).filter(any))
def test_each_sample_gets_its_own_fields_and_their_headers_and_little_else(samples):
    places = np.array([(offset, size, 0) for fields in samples for offset, size in fields])
    first_rows = np.cumsum([0, *map(len, samples)])
    for fields, ranges in zip(samples, remote_samples._ranges(places, first_rows), strict=True):
        needed = covered((max(offset - CHECKED_BYTES, 0), offset + size) for offset, size in fields)
        assert needed <= covered(ranges)
        assert len(covered(ranges) - needed) <= len(fields) * remote_samples._MAX_GAP
        assert all(0 <= start < stop for start, stop in ranges)


def test_small_gaps_are_bridged_unless_they_have_been_requested_already():
    members = [(0, 1000), (20_000, 21_000), (40_000, 41_000), (900_000, 901_000)]
    assert remote_samples.merge_ranges(members, []) == [(0, 41_000), (900_000, 901_000)]
    assert remote_samples.merge_ranges(members, [30_000]) == [(0, 21_000), *members[2:]]
