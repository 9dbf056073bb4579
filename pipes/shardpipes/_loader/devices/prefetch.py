"""Getting the next batch onto its device while the trainer works on the one before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import threadpoolctl
import torch

from shardpipes._loader.devices.containers import map_tensors
from shardpipes._loader.devices.decode import DeviceDecoder
from shardpipes._loader.epoch import Steps
from shardpipes._model.columns import is_plain_tensor
from shardpipes._model.state import RankPosition
from shardpipes._model.stream_info import DeviceStage


class _Prepared(NamedTuple):
    value: Any
    made: list[torch.Tensor]
    """The value's tensors that were allocated on the side stream."""


@dataclass
class DevicePrefetcher:
    """Decodes and copies the batches of one pass in a thread of its own, which on a GPU has a side stream.

    The batches are still read in the trainer's thread, since reading may run the user's functions, wait for
    other ranks, or be interrupted.
    """

    device_stages: Collection[DeviceStage]
    gpu: torch.device | None
    """The GPU that the work is for, if any."""
    copies: bool
    """Whether all tensors should be copied to that GPU."""
    reads_ahead: bool
    decoder: DeviceDecoder = field(default_factory=DeviceDecoder)
    seconds: float = 0
    """How long the thread has worked."""
    waited: float = 0
    """The seconds that the trainer has waited for the thread, after the first batch."""

    @property
    def label(self) -> str:
        """How the statistics name this work."""
        return ", ".join(stage.label for stage in sorted(self.device_stages)) or f"(copying to {self.gpu})"

    def __call__(self, steps: Steps) -> Steps:
        with ThreadPoolExecutor(1, "shardpipes device", _use_one_core) as thread:
            started = _started(steps, lambda value: thread.submit(self._prepare, value))
            step, is_first = next(started, None), True
            while step is not None:
                future, is_padding, position = step
                requested_at = perf_counter()
                value = self._take(future.result())
                self.waited += 0 if is_first else perf_counter() - requested_at
                # The first batch is given before any other is read, so that one rank can peek at it alone.
                if is_first or not self.reads_ahead:
                    yield value, is_padding, position
                    step = next(started, None)
                else:
                    step = next(started, None)
                    yield value, is_padding, position
                is_first = False

    def _prepare(self, value: Any) -> _Prepared:
        """Do the work for one batch, and return once the device has finished it."""
        started = perf_counter()
        prepared = _Prepared(self.decoder(value), []) if self.gpu is None else self._prepare_on_gpu(value)
        self.seconds += perf_counter() - started
        return prepared

    def _prepare_on_gpu(self, value: Any) -> _Prepared:
        torch.cuda.set_device(self.gpu)  # or this thread would start CUDA on GPU 0 too, on every rank
        stream = _side_stream(self.gpu)
        made: list[torch.Tensor] = []

        def place(tensor: torch.Tensor) -> torch.Tensor:
            # Any other kind of tensor is left to `Placement`.
            if self.copies and type(tensor) is torch.Tensor and is_plain_tensor(tensor):
                # torch keeps the pinned buffer once it is freed, and hands it out again after the copy.
                staged = (
                    tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
                )
                made.append(tensor := staged.to(self.gpu, non_blocking=True))
            return tensor

        with torch.cuda.stream(stream):
            value = self.decoder(value, made.append) if self.device_stages else value
            # An object with a `to` method is left to `Placement`, because it hides its tensors.
            value = map_tensors(value, place, "to", lambda to: None)
        stream.synchronize()
        return _Prepared(value, [tensor for tensor in made if tensor.device == self.gpu])

    def _take(self, prepared: _Prepared) -> Any:
        """Keep the batch's memory from being reused until the trainer's stream has finished with it."""
        for tensor in prepared.made:
            tensor.record_stream(torch.cuda.current_stream(self.gpu))
        return prepared.value


def prefetcher_for(
    device: torch.device | None, device_stages: Collection[DeviceStage], *, reads_ahead: bool
) -> DevicePrefetcher | None:
    """Return the prefetcher for a pass whose batches go to `device`, or `None` if it would have no work."""
    devices = [device, *sorted((torch.device(stage.device) for stage in device_stages), key=str)]
    gpu = next((one for one in devices if one is not None and one.type == "cuda"), None)
    if gpu is None and not device_stages:
        return None
    copies = gpu is not None and gpu is device
    if gpu is not None and gpu.index is None:  # each thread has a current GPU of its own
        gpu = torch.device("cuda", torch.cuda.current_device())
    return DevicePrefetcher(device_stages, gpu, copies, reads_ahead)


@functools.cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Return the stream that all passes of this process use on a GPU.

    torch's allocator keeps freed memory for the stream that took it, so a new stream for each pass would
    strand a few batches of memory each time. The high priority lets the short kernels of this stream in
    between those of the training step.
    """
    return torch.cuda.Stream(gpu, priority=-1)


def _use_one_core() -> None:
    """Keep the copies of this thread from taking cores from the workers.

    `torch.set_num_threads` would also limit every thread that uses torch for the first time after it.
    """
    torch.get_num_threads()  # torch sets a thread's limit when it is first used there, which would undo ours
    threadpoolctl.threadpool_limits(1, "openmp")


def _started(
    steps: Steps, start: Callable[[Any], Future[_Prepared]]
) -> Iterator[tuple[Future[_Prepared], bool, RankPosition]]:
    """Start the work for each step. An error in reading becomes a last step, to be raised in its turn."""
    try:
        for value, is_padding, position in steps:
            yield start(value), is_padding, position
    except Exception as error:
        failed: Future[_Prepared] = Future()
        failed.set_exception(error)
        yield failed, False, RankPosition()
