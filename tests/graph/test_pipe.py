import pickle
import random

import numpy as np
import pytest
import torch

import shardpipes as sp
from support import epochs, number, samples


def draw(_):
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_a_bare_pipe_stays_on_its_epoch_and_equals_a_loader_with_seed_0():
    pipe = sp.from_iterable(range(20)).detshuffle().map(lambda x: (x, draw(x)))
    first, second = epochs(pipe)
    assert list(pipe) == list(pipe) == first
    pipe.set_epoch(1)
    assert list(pipe) == second != first


def test_a_stage_leaves_its_input_pipe_as_it_was():
    def edit(sample):
        sample["tokens"].append(0)
        sample["array"] += 1
        return sample.pop("tokens"), sample["array"].item()

    source = sp.from_iterable([{"tokens": [1], "array": np.zeros(1)}])
    assert epochs(source.map(edit)) == [[([1, 0], 1)]] * 2
    assert list(source.map(dict).resample(2).map(edit)) == [([1, 0], 1)] * 2


def test_reading_leaves_the_callers_generators_alone():
    def seeded_draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return [draw(item) for item in between]

    assert seeded_draws(sp.from_iterable(range(3)).map(draw)) == seeded_draws(range(3))


def test_items_stages_and_generators_all_draw_differently():
    pipe = sp.from_iterable([0, 0]).map(draw).map(lambda first, rng: (*first, *draw(0), rng.random()))
    drawn = [value for row in pipe for value in row]
    assert len(set(drawn)) == len(drawn) == 14


def test_seed_false_leaves_the_global_generators_unseeded():
    pipe = sp.from_iterable([0]).map(draw, seed=False)
    assert list(pipe) != list(pipe)


@pytest.mark.parametrize("other", [lambda item: item, lambda item: (item, draw(item))[0]])
def test_an_unseeded_function_draws_anew_for_each_item_beside_a_seeded_one(other):
    source = sp.from_iterable(range(3))
    for pipe in source.map(draw, seed=False).map(other), source.map(other).map(draw, seed=False):
        assert len({value for row in pipe for value in row}) == 9


def test_a_samples_draws_do_not_depend_on_its_neighbours(numbered):
    def augmented(pipe):
        return dict(pipe.map(lambda sample: (number(sample), draw(sample))))

    some = augmented(samples(numbered).filter(lambda sample: number(sample) % 2).detshuffle())
    assert len(some) == 11
    assert some.items() <= augmented(samples(numbered)).items()


def test_an_unknown_length_says_how_to_get_one():
    with pytest.raises(TypeError, match="with_length"):
        len(sp.from_iterable("ab").filter(bool))
    with pytest.raises(TypeError, match="with_epoch"):
        len(sp.from_iterable("ab").cycle())


def test_a_pipe_pickles(numbered):
    pipe = samples(numbered).detshuffle(4).decode().to_tuple("cls", "txt").batch(3)
    assert list(pickle.loads(pickle.dumps(pipe))) == list(pipe)


def test_webdatasets_names_point_to_ours():
    with pytest.raises(AttributeError, match=r"use \.filter\(fn\)"):
        sp.from_iterable([1]).select(bool)
