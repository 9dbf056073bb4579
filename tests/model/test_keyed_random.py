"""A permutation is the order of the draws, which is part of the stored format."""

import numpy as np
import pytest

from shardpipes._model.keyed_random import draws, permutation


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 257, 100_000])
@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_it_sorts_the_numbers_by_their_draws(count, seed):
    assert permutation(count, seed).tolist() == draws(seed, 0, count).argsort().tolist()


def test_draws_that_differ_only_in_their_lowest_bits_are_told_apart():
    order = (all_draws := draws(1, 0, 2**23)).argsort()
    assert (np.diff(all_draws[order] >> np.uint64(24)) == 0).any()
    assert np.array_equal(permutation(2**23, 1), order)
