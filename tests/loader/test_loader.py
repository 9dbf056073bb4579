from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

import shardpipes as sp
from support import epochs, loader

PIPE = sp.from_iterable(range(12)).detshuffle()
Pair = namedtuple("Pair", "tensor text")


@dataclass(frozen=True)
class Box:
    tensor: torch.Tensor


def test_it_is_a_torch_data_loader_with_the_pipes_length():
    running = sp.DataLoader2(PIPE.batch(5))
    assert isinstance(running, torch.utils.data.DataLoader)
    assert len(running) == 3
    assert list(running) == [list(PIPE)[start : start + 5] for start in (0, 5, 10)]


@pytest.mark.parametrize("workers", [0, 2])
def test_which_epoch_a_pass_gives(workers):
    expected = epochs(PIPE, 4)
    assert len(set(map(tuple, expected))) == 4
    with loader(PIPE, workers) as running:
        assert next(iter(running)) == expected[0][0]  # a look is no pass
        assert list(running) == expected[0]
        for step, _ in enumerate(running):
            if step == 3:
                break
        assert list(running) == expected[2]
        late = iter(running)
        running.set_epoch(1)  # as Lightning does, after iter()
        assert list(late) == expected[1]
        running.seed(0)
        assert list(running) == expected[0]


def test_an_ended_iterator_raises_instead_of_looking_finished():
    running = loader(PIPE)
    old = iter(running)
    next(old)
    iter(running)
    with pytest.raises(RuntimeError, match="newer one"):
        next(old)
    running.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        iter(running)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_reaches_every_tensor_and_leaves_the_rest(workers):
    ones = torch.ones(2)
    pipe = sp.from_iterable([{"list": [ones], "pair": Pair(ones, "text"), "box": Box(ones), "n": 3}])
    [[batch]] = epochs(pipe, 1, workers, "fork", device="meta")
    assert [t.device.type for t in (batch["list"][0], batch["pair"].tensor, batch["box"].tensor)] == [
        "meta"
    ] * 3
    assert (batch["pair"].text, batch["n"]) == ("text", 3)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_pin_memory_without_an_accelerator_warns_and_goes_on():
    with pytest.warns(UserWarning, match="no accelerator"):
        running = loader(PIPE.batch(12).collate(), pin_memory=True)
    assert next(iter(running)).tolist() == list(PIPE)


def test_adapters_and_a_service_of_ones_own_are_called_in_order():
    calls = []

    class Doubling(sp.ReadingServiceInterface):
        def initialize(self, datapipe):
            calls.append("initialize")
            return datapipe.map(lambda x: 2 * x)

        def initialize_iteration(self, seed_generator, iter_reset_fn=None):
            calls.append("start")

        def finalize_iteration(self):
            calls.append("end")

        def finalize(self):
            calls.append("finalize")

    with sp.DataLoader2(sp.from_iterable([1, 2, 3]), lambda pipe: pipe.header(2), Doubling()) as running:
        assert [list(running), list(running)] == [[2, 4], [2, 4]]
    assert calls == ["initialize", "start", "end", "start", "end", "finalize"]


def test_the_least_prefetch_bytes_still_give_everything():
    service = sp.MultiProcessingReadingService(2, prefetch_bytes=1)
    assert list(sp.DataLoader2(PIPE.map(abs), reading_service=service)) == list(PIPE)


def test_only_one_service_has_workers():
    with pytest.raises(sp.GraphError, match="only one service can have workers"):
        sp.SequentialReadingService(sp.MultiProcessingReadingService(1), sp.ThreadedReadingService(1))
