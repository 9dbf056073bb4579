"""By default, evaluation counts each sample once, and training takes equal steps."""

import contextlib

import pytest
import torch

import shardpipes as sp
from support import number, numbered_shards, ranked, samples


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sp.list_shards(numbered_shards(tmp_path_factory.mktemp("data"), [12, 5]), index=True)


def steps(pipe, context=contextlib.nullcontext, uneven=None, **options):
    with context():
        return [list(ranked(pipe.map(number), rank, 2, uneven=uneven, **options)) for rank in range(2)]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad])
def test_a_graph_for_evaluation_is_not_padded(data, context):
    assert sorted(sum(steps(sp.graph("samples", data, train=False), context), [])) == list(range(17))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nor_is_an_unshuffled_pipe_that_is_read_without_gradients(data, context):
    assert sorted(sum(steps(samples(data).sharding_filter(), context), [])) == list(range(17))


@pytest.mark.filterwarnings("ignore:.*padding")
def test_training_is_padded_and_so_is_evaluation_that_asks_for_it(data):
    training, evaluation = sp.graph("samples", data), sp.graph("samples", data, train=False)
    for found in steps(training), steps(training, torch.no_grad), steps(evaluation, uneven="pad"):
        assert list(map(len, found)) == [9, 9]
    marked = steps(evaluation, mark_padding=True)
    assert list(map(len, marked)) == [9, 9]
    assert sorted(n for own in marked for n, is_padding in own if not is_padding) == list(range(17))


def test_a_mixture_for_evaluation_is_the_same_in_every_epoch(numbered):
    mixture = sp.mix([{"shard_path": numbered, "choose": 8}])
    for train in True, False:
        loader = sp.DataLoader2(sp.graph("samples", mixture, train=train).map(number))
        assert (set(loader) == set(loader)) is not train
