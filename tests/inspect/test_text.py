import numpy as np
import pytest
import torch
from PIL import Image

import shardpipes as sp


def test_a_pipe_prints_its_stages_and_where_they_run():
    numbers = sp.from_iterable(range(4))
    assert repr(numbers.detshuffle(3).zip(numbers.map(abs)).batch(2, drop_last=True)).splitlines() == [
        "from_iterable(range)         # planner",
        "  .detshuffle(3)             # planner",
        "  .zip(                      # planner",
        "    from_iterable(range)     # planner",
        "      .map(abs)              # workers",
        "  )",
        "  .batch(2, drop_last=True)  # planner",
    ]


def test_it_prints_no_secret_and_nothing_that_a_terminal_acts_on():
    pipe = sp.list_shards("pipe:get --token hunter2 \x1b[2J").load_tar()
    for text in (repr(pipe), pipe._repr_html_()):
        assert "--token ***" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    "value",
    [
        None,
        Image.new("RGB", (0, 0)),
        {},
        b"\xff\xd8\xff cut",
        "\udcff",
        torch.zeros(0, 3, 3),
        torch.full((3, 4, 4), torch.nan),
        torch.zeros(3, 4, 4, dtype=torch.bfloat16, requires_grad=True),
        torch.zeros(3, 4, 4, device="meta"),
        np.array(["a"]),
        np.zeros((4, 4, 1), bool),
        (1, [2, {3: 4}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_value_can_be_shown_alone_and_in_a_batch(value):
    pipe = sp.from_iterable([0]).map(lambda _: value)
    for shown in (pipe, pipe.batch(1), pipe.batch(1).collate(lambda items: items[0])):
        assert shown.peek()._repr_html_().encode().startswith(b'<div class="shardpipes')


def test_long_bytes_are_cut_in_print_alone():
    items = sp.from_iterable([{"a": b"x" * 5000, "b": b"y"}]).peek()
    assert repr(items) == "[{'a': b'" + "x" * 80 + "…', 'b': b'y'}]"
    assert len(items[0]["a"]) == 5000
