from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import shardpipes as sp
from support import epochs, noise_image

Point = namedtuple("Point", "x y")


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_agrees_with_torch(workers):
    items = [
        {
            "int": n,
            "float": n / 2,
            "bool": n > 0,
            "text": str(n),
            "scalar": np.float32(n),
            "array": np.full((200, 100), n, np.int16),
            "tensor": torch.full((3, 90, 90), n, dtype=torch.bfloat16),
            "list": [n, -n],
            "point": Point(n, np.zeros(0)),
        }
        for n in range(3)
    ]
    [[batch]] = epochs(sp.from_iterable(items).batch(3).collate(), 1, workers)
    expected = default_collate(items)
    sp.testing.assert_same(batch, expected | {"list": tuple(expected["list"])})


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([np.zeros(2), np.zeros(2), np.zeros(3)], r"key '2'.*differs in shape.*\(3,\) against \(2,\)"),
        ([np.zeros(3), np.zeros(2), np.zeros(2)], r"key '0'.*differs in shape.*\(3,\) against \(2,\)"),
        ([{"a": {"b": 1}}, {"a": {"b": None}}], "key '1', field 'a':"),
        ([({"a": 1},), ({"a": None},)], "key '1':"),
        ([{"a": 1}, {"b": 1}], "key '1'.*differs in fields"),
        ([1, 2**70], "key '1'.*too large"),
        ([None, 1, 2], "key '0'.*differs in type"),
        (["3", 4, 5], "key '0'.*differs in type"),
        ([0.5, 2**53 + 1], "key '1'.*float64 cannot hold"),
        ([np.ones(1, "f2"), np.array([4097])], "key '1'.*float16 cannot hold"),
        ([np.ones(1, "u8"), np.array([-1])], "key '1'.*uint64 cannot hold"),
        ([1, None], "key '1'.*differs in type"),
        ([(noise_image(0),)], r"item\[0\] is a Image, which cannot be stacked"),
    ],
)
def test_an_item_that_does_not_fit_is_named(items, message):
    with pytest.raises(sp.SampleError, match=message):
        list(sp.from_iterable(items).batch(3).collate())


def test_hashes_keep_their_digits_beside_smaller_numbers():
    [batch] = sp.from_iterable([np.array([5]), np.array([2**63 + 1], "u8")]).batch(2).collate()
    assert batch.tolist() == [[5], [2**63 + 1]]


def test_unbatch_undoes_collate():
    items = [(torch.tensor([n, n]), {"name": str(n)}) for n in range(5)]
    sp.testing.assert_same(list(sp.from_iterable(items).batch(2).collate().unbatch()), items)


def test_lists_within_samples_stay_with_their_sample_through_unbatch():
    items = [{"captions": ["a", "b"]}, {"captions": ["c", "d"]}]
    assert list(sp.from_iterable(items).batch(2).collate().unbatch()) == [
        {"captions": ("a", "b")},
        {"captions": ("c", "d")},
    ]


@pytest.mark.parametrize("kinds", ["f4 i4", "i8 f2", "f2 f4", "u1 i2"])
def test_arrays_of_mixed_types_are_promoted_as_by_torch(kinds):
    arrays = [np.ones(2, kind) for kind in kinds.split()]
    sp.testing.assert_same(
        sp.from_iterable(arrays).batch(2).collate().peek()[0], torch.utils.data.default_collate(arrays)
    )
