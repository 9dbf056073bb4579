"""Galleries show keys, and draw masks and boxes over their images."""

import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipes as sp
from support import encoded

BLACK = Image.new("RGB", (200, 100))
MASK = np.zeros((100, 200), np.uint8)
MASK[20:60, 40:120] = 1


def drawn_area(item):
    """The left, top, right and bottom of what the last picture has on its black ground."""
    [*_, data] = re.findall(r'base64,([^"]*)', sp.from_iterable([item]).peek()._repr_html_())
    return (
        Image.open(io.BytesIO(base64.b64decode(data))).convert("L").point(lambda value: value > 25).getbbox()
    )


@pytest.mark.parametrize(
    "item",
    [
        {"jpg": BLACK, "mask": MASK},
        {"seg.png": encoded(Image.fromarray(MASK), "PNG"), "jpg": encoded(BLACK)},
        {"seg.png": Image.fromarray(MASK).convert("RGB"), "jpg": BLACK},
        {"jpg": BLACK, "mask": MASK * 255},
        {"jpg": BLACK, "mask": np.where(MASK, 3, 255)},
        (torch.zeros(3, 100, 200), torch.from_numpy(MASK).long()),
        (torch.zeros(3, 100, 200), {"masks": torch.from_numpy(np.stack([MASK, MASK])).bool()}),
        (torch.zeros(3, 100, 200), {"boxes": torch.tensor([[40.0, 20, 120, 60]])}),
        {"jpg": BLACK, "json": {"boxes": [[0.2, 0.2, 0.6, 0.6]]}},
        {"jpg": encoded(BLACK), "json": json.dumps({"annotations": [{"bbox": [40, 20, 80, 40]}]}).encode()},
    ],
)
def test_masks_and_boxes_are_drawn_in_their_place(item):
    assert drawn_area(item) == pytest.approx((40, 20, 120, 60), abs=2)


@pytest.mark.parametrize(
    "other",
    [
        {"depth": MASK},
        {"mask": MASK[:50]},
        {"boxes": "none"},
        {"boxes": [[1, 2], [3]]},
        {"bbox": [np.nan] * 4},
        {"label": 3},
    ],
)
def test_other_fields_are_not_drawn(other):
    assert drawn_area({"jpg": BLACK, **other}) is None


@pytest.mark.parametrize("batch_size", [None, 3])
def test_items_that_have_lost_their_keys_show_them(pictures, batch_size):
    pipe = sp.graph("samples", pictures)
    keys = [sample["__key__"] for sample in pipe.peek(3)]
    pipe = pipe.decode_center_crop(8).to_tuple("jpg;png")
    shown = pipe.batch(batch_size).collate().peek() if batch_size else pipe.peek(3)
    assert re.findall(r"__key__ </span>([^<]*)", shown._repr_html_()) == keys
