"""A function with a required parameter named `epoch` gets the epoch."""

from functools import partial

import pytest
import torch

import shardpipes as sp
from support import epochs

ONES = sp.from_iterable([1, 1, 1])


@sp.functional_datapipe("plus_epochs")
def plus_epochs(items, times, epoch):
    yield from (n + times * epoch for n in items)


class AddEpoch(torch.nn.Module):
    def forward(self, n, epoch):
        return n + epoch


PIPES = {
    "map": ONES.map(lambda n, epoch: n + epoch),
    "map with rng": ONES.map(lambda n, rng, *, epoch: n + epoch + int(rng.integers(1))),
    "map ahead of a batch": ONES.map(lambda n, epoch: n + epoch).batch(2).unbatch(),
    "map_batches": ONES.map_batches(lambda ns, epoch: [n + epoch for n in ns], 2),
    "flatmap": ONES.flatmap(lambda n, epoch: [n + epoch]),
    "filter": sp.from_iterable([1, 2, 3] * 3).filter(lambda n, epoch: n == epoch + 1),
    "map_dict": ONES.map(lambda n: {"n": n}).map_dict(n=lambda n, epoch: n + epoch).map(lambda one: one["n"]),
    "map_tuple": ONES.zip(ONES).map_tuple(lambda n, epoch: epoch).map(sum),
    "collate": ONES.batch(1).collate(lambda ns, epoch: ns[0] + epoch),
    "compose": ONES.compose(lambda ns, epoch: (n + epoch for n in ns)),
    "functional_datapipe": ONES.plus_epochs(1),
    "scan": ONES.scan(lambda own, n, epoch: (own, [n + epoch]), None),
    "flush": ONES.scan(lambda own, n: (own, []), None, flush=lambda own, epoch: [1 + epoch] * 3),
    "a module": ONES.map(AddEpoch()),
    "bucket": sp.from_iterable([1, 2, 3] * 3)
    .bucket(lambda n, epoch: n != epoch + 1, batch_size=3, boundaries=[0])
    .filter(lambda ns: len(set(ns)) == 1)
    .unbatch(),
    "a function that reads a pipe": ONES.map(lambda n: next(iter(ONES.map(abs)))).map(
        lambda n, epoch: n + epoch
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("case", PIPES)
def test_each_stage_passes_the_epoch(case, workers):
    assert epochs(PIPES[case], 3, workers) == [[1] * 3, [2] * 3, [3] * 3]


def test_threads_and_a_bare_pipe_pass_it_too():
    running = sp.DataLoader2(PIPES["map"], reading_service=sp.ThreadedReadingService(2))
    running.set_epoch(7)
    (bare := PIPES["map"].map(abs)).set_epoch(7)
    assert list(running) == list(bare) == [8] * 3


@pytest.mark.parametrize(
    "pipe",
    [
        ONES.map(lambda epoch: epoch + 5),
        ONES.map(lambda n, epoch=5: n + epoch),
        ONES.map(partial(lambda n, epoch: n + epoch, epoch=5)),
        ONES.plus_epochs(1, 5),
        ONES.plus_epochs(1, epoch=5),
    ],
)
def test_a_parameter_that_has_a_value_keeps_it(pipe):
    assert epochs(pipe) == [[6] * 3] * 2
