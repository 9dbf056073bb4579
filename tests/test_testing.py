import itertools

import numpy as np
import pytest
import torch

import shardpipes as sp
from support import noise_image


def test_a_stage_with_hidden_state_is_not_resumable():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="Restored in epoch 0 at step 0"):
        sp.testing.assert_resumable(sp.from_iterable(range(3)).map(lambda _: next(counter)))


def test_a_stage_that_remembers_its_last_input_is_not_resumable():
    last = [None]

    def follows_the_last(value):
        follows, last[0] = value == 0 or last[0] == value - 1, value
        return follows

    with pytest.raises(AssertionError, match="at step 1"):
        sp.testing.assert_resumable(sp.from_iterable(range(3)).map(follows_the_last))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1], [1, 2]),
        ([1], (1,)),
        ({"a": 1}, {"b": 1}),
        (torch.zeros(2), torch.ones(2)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (np.zeros((1, 2)), np.zeros((2, 1))),
        (noise_image(0), noise_image(1)),
        (float("nan"), 0.0),
    ],
)
def test_assert_same_tells_values_apart(one, other):
    sp.testing.assert_same(one, one)
    with pytest.raises(AssertionError):
        sp.testing.assert_same(one, other)
