"""A function may edit its item, whatever else refers to it."""

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipes as sp
from support import epochs

ONE = sp.from_iterable([0])


def bump(sample):
    sample["n"] += 1
    return int(sample["n"].sum())


def refilling(inputs):
    sample = {"n": np.zeros(1)}
    for n in range(3):
        sample["n"][:] = 10 * n
        yield sample


def overlapping_windows(_):
    wave = torch.zeros(4)
    return [{"n": wave[start : start + 2]} for start in range(3)]


def fresh(_):
    return {"n": np.zeros(1)}


CASES = {
    "flatmap repeats an object": (ONE.map(fresh).flatmap(lambda sample: [sample] * 3), [1, 1, 1]),
    "flatmap shares a field": (
        ONE.map(fresh).flatmap(lambda s: [{**s, "i": i} for i in range(3)]),
        [1, 1, 1],
    ),
    "flatmap gives overlapping views": (ONE.flatmap(overlapping_windows), [2, 2, 2]),
    "flatmap refills an object": (ONE.flatmap(refilling), [1, 11, 21]),
    "compose refills an object": (ONE.compose(refilling).batch(3).unbatch(), [1, 11, 21]),
    "unbatch repeats an object": (ONE.map(lambda n: [fresh(n)] * 3).unbatch(), [1, 1, 1]),
    "resample repeats a batch": (ONE.map(fresh, on_error="skip").batch(1).resample(3).unbatch(), [1, 1, 1]),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("case", CASES)
def test_an_edit_changes_no_other_item(case, workers):
    pipe, expected = CASES[case]
    assert epochs(pipe.map(bump), 1, workers) == [expected]


def test_an_image_that_is_given_twice_is_two_images():
    def halve(image):
        image.thumbnail((image.width // 2,) * 2)
        return image.width

    assert list(ONE.flatmap(lambda _: [Image.new("L", (8, 8))] * 2).map(halve)) == [4, 4]


class SplitsByWorker(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        yield from range(20) if info is None else range(info.id, 20, info.num_workers)


def test_a_dataset_that_splits_itself_among_torchs_workers_is_not_split_twice():
    loader = torch.utils.data.DataLoader(sp.from_iterable(SplitsByWorker()), batch_size=None, num_workers=2)
    assert list(loader) == list(range(20))
