"""A batch is put on its device ahead of time, and that shows neither in the batches nor in the states."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shardpipes as sp
from shardpipes._loader.devices import decode, prefetch
from shardpipes._loader.devices.prefetch import DevicePrefetcher
from support import ROOT, epochs, eventually, loader, plain_torchrun, until_error

BLOCKS = sp.from_iterable(range(40)).map(lambda n: torch.full((1_000_000,), n)).batch(2).collate()


def pairs(pictures, device):
    return sp.graph("image_classification", pictures, batch_size=2, image_size=16, decode_device=device)


def test_the_next_batch_is_decoded_while_the_trainer_works_except_after_a_peek(pictures, device, monkeypatch):
    threads, real = [], decode.decode_jpegs
    monkeypatch.setattr(
        decode, "decode_jpegs", lambda *a: threads.append(threading.current_thread()) or real(*a)
    )
    running = sp.DataLoader2(pairs(pictures, device))
    next(iter(running))
    assert len(threads) == 1
    iterator = iter(running)
    next(iterator), next(iterator)
    eventually(lambda: len(threads) == 1 + 3)
    assert running.state_dict()["step"] == 2
    running.shutdown()
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_of_the_device_is_raised_in_its_place_and_loses_nothing(pictures, device, monkeypatch):
    expected = [labels.tolist() for _, labels in pairs(pictures, None)]
    calls, real = [], decode.decode_jpegs

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(decode, "decode_jpegs", failing)
    running = sp.DataLoader2(pairs(pictures, device))
    before, _ = until_error(running, torch.OutOfMemoryError)
    running.load_state_dict(running.state_dict())
    assert len(before) == 3
    assert [labels.tolist() for _, labels in [*before, *running]] == expected


def test_its_thread_uses_one_core_and_leaves_the_limit_of_other_threads_alone(pictures, monkeypatch):
    def limit_of_a_new_thread():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(torch.get_num_threads).result()

    limits, real, usual = [], decode.decode_jpegs, torch.get_num_threads()
    monkeypatch.setattr(decode, "decode_jpegs", lambda *a: limits.append(torch.get_num_threads()) or real(*a))
    torch.set_num_threads(2)
    try:
        next(iter(sp.DataLoader2(pairs(pictures, "cpu"))))
        assert (limits, torch.get_num_threads(), limit_of_a_new_thread()) == ([1], 2, 2)
    finally:
        torch.set_num_threads(usual)


def test_a_copy_is_pinned_and_finished_on_the_side_stream_before_the_trainer_is_given_it(monkeypatch):
    """With no GPU, the meta device and a mock of CUDA stand in for one. That shows the order of the calls."""
    cuda, meta, empty_like = MagicMock(), torch.device("meta"), torch.empty_like
    for name in "set_device", "Stream", "stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(
        torch, "empty_like", lambda like, pin_memory: cuda.pin(pin_memory) and empty_like(like)
    )
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: cuda.record_stream(stream))
    monkeypatch.setattr(prefetch, "_side_stream", functools.cache(prefetch._side_stream.__wrapped__))
    steps = [({"plain": torch.ones(2), "packed": pack_sequence([torch.ones(2)])}, False, None)]
    [(batch, _, _)] = DevicePrefetcher((), meta, copies=True, reads_ahead=True)(iter(steps))
    assert (batch["plain"].is_meta, batch["packed"].data.is_cpu) == (True, True)
    assert [name for name, _, _ in cuda.mock_calls if not name.endswith("__bool__")] == [
        *("set_device", "Stream", "stream", "stream().__enter__", "pin", "stream().__exit__"),
        *("Stream().synchronize", "current_stream", "record_stream"),
    ]
    cuda.pin.assert_called_once_with(True)
    list(DevicePrefetcher((), meta, copies=True, reads_ahead=True)(iter(steps)))
    assert (cuda.stream.call_count, cuda.Stream.call_count) == (2, 1)  # a second pass makes no new stream


def keep_busy():
    """Queue some 50 ms of work on the trainer's stream, as a training step does."""
    square = torch.ones(4096, 4096, device="cuda")
    for _ in range(20):
        square @ square


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_that_are_kept_stay_valid(workers, pin_memory):
    [kept] = epochs(BLOCKS, 1, workers, device="cuda", pin_memory=pin_memory)
    assert all(batch.is_cuda for batch in kept)
    sp.testing.assert_same([batch.cpu() for batch in kept], list(BLOCKS))


@pytest.mark.gpu
def test_a_dropped_batch_is_not_overwritten_before_the_trainers_stream_has_used_it(pictures):
    for pipe in BLOCKS, pairs(pictures, "cuda").map(lambda pair: pair[0]):
        sums = []
        for batch in loader(pipe, 2, device="cuda"):
            keep_busy()
            sums.append(batch.sum())
        assert torch.stack(sums).tolist() == [batch.sum().item() for batch in pipe]


@pytest.mark.gpu
def test_copies_use_a_side_stream_and_a_few_pinned_buffers():
    epochs(BLOCKS, 1, 2, device="cuda")
    allocations = torch.cuda.host_memory_stats()["num_host_alloc"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for batch in loader(BLOCKS, 2, device="cuda"):
            batch.sum()
        torch.cuda.synchronize()
    copies = [event for event in profiler.events() if "Memcpy HtoD" in event.name]
    sums = [event for event in profiler.events() if "reduce_kernel" in event.name]
    assert ["Pinned" in event.name for event in copies] == [True] * 20
    assert len(sums) == 20
    assert not {event.device_resource_id for event in copies} & {event.device_resource_id for event in sums}
    assert torch.cuda.host_memory_stats()["num_host_alloc"] == allocations > 0


@pytest.mark.gpu
def test_many_passes_take_the_memory_of_a_few():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(32):
        for batch in sp.DataLoader2(BLOCKS.header(3), device="cuda"):
            batch.sum().item()
    assert torch.cuda.memory_reserved() - before < 16 * batch.nbytes


@pytest.mark.gpu
def test_pinning_alone_leaves_batches_on_the_cpu():
    assert {(one.is_cpu, one.is_pinned()) for one in epochs(BLOCKS, 1, 2, pin_memory=True)[0]} == {
        (True, True)
    }


@pytest.mark.gpu
def test_unusual_tensors_and_objects_that_move_themselves_arrive():
    ramp = torch.arange(24.0).view(1, 2, 3, 4)
    tensors = [ramp.permute(0, 2, 3, 1), ramp[..., ::2], ramp.expand(3, 2, 3, 4), ramp[:0], ramp.sum()]
    tensors += [ramp.bfloat16(), ramp.to_sparse(), ramp.clone().requires_grad_()]
    pipe = sp.from_iterable(range(3)).map(lambda _: (tensors, pack_sequence([ramp[0, 0]])))
    for moved, packed in sp.DataLoader2(pipe, device="cuda"):
        assert all(tensor.is_cuda for tensor in [*moved, packed.data])
        assert packed.batch_sizes.is_cpu
        sp.testing.assert_same([one.cpu().to_dense() for one in moved], [one.to_dense() for one in tensors])


def test_ranks_take_equal_steps_and_resume(pictures, device, tmp_path):
    """On GPUs this uses NCCL, which needs one for each rank."""
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    result = plain_torchrun(ranks, ROOT / "tests/loader/devices/job.py", device, pictures, tmp_path)
    assert result.returncode == 0, result.stderr
    for rank in range(ranks):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["backend"] == ("gloo" if device == "cpu" else "nccl")
        for uneven in "pad", "drop":
            assert report[f"{uneven} on the device"] == report[uneven]
            assert report[f"{uneven} resumed"] == report[uneven][3:] != []
