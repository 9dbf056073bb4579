"""Batches depend on the graph, the data, the seed and the epoch, and on nothing else."""

import pickle
import random

import numpy as np
import pytest
import torch
from torchvision import transforms

import shardpipes as sp
from support import epochs, run_script


def augmented(folder):
    crop = transforms.Compose(
        [transforms.RandomResizedCrop(64), transforms.ColorJitter(0.4), transforms.ToTensor()]
    )
    return (
        sp.list_shards(folder)
        .detshuffle()
        .sharding_filter()
        .load_tar()
        .group_by_key()
        .detshuffle(8)
        .decode("pil")
        .to_tuple("jpg;png", "cls")
        .map_tuple(crop, None)
        .map(lambda pair, rng: (*pair, random.random(), np.random.rand(), torch.rand(()), rng.random()))
        .batch(4)
        .collate()
    )


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("workers", [1, 2, 7])
def test_workers_change_nothing(pictures, workers, context):
    pipe = augmented(pictures)
    sp.testing.assert_same(epochs(pipe, 2, workers, context, seed=5), epochs(pipe, 2, seed=5))


def test_epochs_and_seeds_differ_in_order_and_in_every_draw(pictures):
    runs = [*epochs(augmented(pictures), 2, seed=0), *epochs(augmented(pictures), 2, seed=1)]
    orders = [torch.cat([batch[1] for batch in run]).tolist() for run in runs]
    assert [sorted(order) for order in orders] == [list(range(30))] * 4
    assert len(set(map(tuple, orders))) == 4
    for column in (0, 2, 3, 4, 5):
        assert len(torch.cat([batch[column] for run in runs for batch in run]).unique(dim=0)) == 120


def test_a_new_interpreter_repeats_a_seed_and_epoch(pictures, tmp_path):
    code = """
        import pickle, runpy, sys, support
        pipe = runpy.run_path(sys.argv[1])["augmented"](sys.argv[2])
        loader = support.loader(pipe, 2, seed=5)
        loader.set_epoch(1)
        pickle.dump(list(loader), open(sys.argv[3], "wb"))
    """
    run_script(code, __file__, pictures, tmp_path / "batches", env={"PYTHONHASHSEED": "123"})
    sp.testing.assert_same(
        pickle.loads((tmp_path / "batches").read_bytes()), epochs(augmented(pictures), seed=5)[1]
    )
