"""The global generators are seeded for each function that could draw from them, and for no other."""

import random
from functools import partial

import numpy as np
import pytest
import torch

import shardpipes as sp
from shardpipes._tasks import step_calls

LIMIT = 3
DRAWS = {"draw": random.random}


class Unsteady:
    def __add__(self, other):
        return random.random()

    def get(self):
        return random.random()


def imports(n):
    from random import random

    return random()


def through(draw):
    return lambda n: draw()


UNSTEADY = Unsteady()
MAY_DRAW = {
    "a module": (0, lambda n: random.random()),
    "NumPy": (0, lambda n: np.random.rand()),
    "an import": (0, imports),
    "a closure": (0, through(random.random)),
    "a default": (0, lambda n, draw=random.random: draw()),
    "a partial": (0, partial(lambda draw, n: draw(), random.random)),
    "a dict": (0, lambda n: DRAWS["draw"]()),
    "a comprehension": (0, lambda n: [random.random() for _ in "a"]),
    "a global's operator": (0, lambda n: UNSTEADY + n),
    "an argument's operator": (UNSTEADY, lambda value: value + 1),
    "an argument's method": ({"a": [UNSTEADY]}, lambda sample: sample["a"][0].get()),
    "a tensor's method": (torch.zeros(1), lambda tensor: tensor.clone().uniform_().item()),
    "an array of objects": (np.array([UNSTEADY]), lambda array: array[0] + 1),
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("way", MAY_DRAW)
def test_a_function_that_draws_is_seeded(way, batched):
    value, fn = MAY_DRAW[way]
    pipe = sp.from_iterable([value] * 8).map(fn)
    pipe, passes = pipe.batch(8).unbatch() if batched else pipe, []
    for _ in range(2):
        random.random(), np.random.rand(), torch.rand(1)
        passes.append(list(pipe))
    assert passes[0] == passes[1]
    assert passes[0][0] != passes[0][1]


@pytest.mark.parametrize(
    "fn", [lambda s: s["n"] % 2, lambda s: s["n"] < LIMIT, lambda s: len(s.get("text", "").split()) > s["n"]]
)
def test_a_function_that_only_computes_is_not(monkeypatch, fn):
    monkeypatch.setattr(step_calls, "seed_globals", None)
    samples = [{"n": n, "text": "a b"} for n in range(8)]
    assert list(sp.from_iterable(samples).filter(fn).batch(8)) == [list(filter(fn, samples))]
