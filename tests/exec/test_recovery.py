"""Processes that die are replaced, and the stream does not show it."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import random
import signal
import time

import psutil
import pytest
import torch

import shardpipes as sp
from support import epochs, loader, number, samples, until_error

PIPE = (
    sp.from_iterable(range(120))
    .detshuffle(9)
    .filter(lambda n: n % 7)
    .map(lambda n: torch.full((20_000,), n + random.random()))
    .batch(2)
    .collate()
)


def process_tree(before):
    """Return the supervisor, and its children in the order in which they were started."""
    [supervisor] = set(psutil.Process().children()) - before
    return supervisor, sorted(supervisor.children(), key=lambda child: child.pid)


def shared_bytes():
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    files = [
        os.stat(link) for link in links if os.path.exists(link) and "memfd:shardpipes" in os.readlink(link)
    ]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_killing_workers_and_planners_at_random_changes_nothing(context, caplog):
    before, rng, seen = set(psutil.Process().children()), random.Random(0), [[], []]
    with loader(PIPE, 3, context) as running:
        for batches in seen:
            for batch in running:
                batches.append(batch)
                supervisor, children = process_tree(before)
                if len(batches) % 4 == 0 and children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        rng.choice(children).kill()
        assert supervisor == process_tree(before)[0]
    sp.testing.assert_same(seen, epochs(PIPE))
    assert "It has been replaced" in caplog.text


def test_a_dead_worker_is_replaced(caplog):
    killed = multiprocessing.RawArray("b", 99)

    def killing(n):
        if n in (15, 40) and not killed[n]:
            killed[n] = 1
            os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(9999)
        return n

    assert epochs(sp.from_iterable(range(99)).map(killing), 1, workers=2) == [list(range(99))]
    assert caplog.text.count("and its work is done again") == 2


@pytest.mark.parametrize("victim", ["planner", "supervisor"])
def test_a_dead_planner_is_replaced(victim, caplog):
    killed = multiprocessing.RawArray("b", 99)

    def killing(items):
        for position, item in enumerate(items):
            if position in (15, 40) and not killed[position]:
                killed[position] = 1
                os.kill(os.getppid() if victim == "supervisor" else os.getpid(), signal.SIGKILL)
                time.sleep(9999)
            yield item

    sp.testing.assert_same(epochs(PIPE.compose(killing), 1, workers=2), [list(PIPE)])
    assert caplog.text.count("The planner process") == 2


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("crash", "ending"),
    [(lambda: os._exit(3), "exited with status 3"), (lambda: ctypes.string_at(0), "signal 11")],
)
def test_a_sample_that_keeps_killing_its_worker_is_named(numbered, crash, ending, batched):
    def fragile(n):
        faulthandler.disable()
        return crash() if n == 14 else n

    pipe = samples(numbered).map(number).map(fragile).map(int)
    with loader(pipe.batch(4) if batched else pipe, 2) as running:
        items, error = until_error(running, sp.WorkerError)
    assert items == (list(pipe.header(12).batch(4)) if batched else list(range(14)))
    assert (error.stage, error.url, error.key) == ("map(fragile)", str(numbered / "003.tar"), "00014")
    assert ending in str(error)


def test_a_planner_that_keeps_dying_is_an_error():
    pipe = sp.from_iterable(range(3)).compose(lambda items: os._exit(7))
    with loader(pipe, 1) as running, pytest.raises(sp.WorkerError, match="3 planner processes .* status 7"):
        list(running)


def test_a_stall_names_the_stage_and_the_sample(numbered):
    def sticky(n):
        return time.sleep(9999) if n == 9 else n

    service = sp.MultiProcessingReadingService(2, stall_timeout=3)
    with sp.DataLoader2(
        samples(numbered).map(number).map(sticky).batch(4), reading_service=service
    ) as running:
        items, error = until_error(running, sp.WorkerError)
    assert (len(items), error.stage, error.key) == (2, "map(sticky)", "00009")
    assert "stall_timeout=3" in str(error)


@pytest.mark.parametrize("deaf", [False, True])
def test_a_stall_in_the_planner_names_the_stage_and_the_sample(numbered, deaf, monkeypatch):
    def sticky(items):
        if deaf:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for sample in items:
            yield time.sleep(9999) if number(sample) == 9 else number(sample)

    if deaf:
        monkeypatch.setattr("shardpipes._exec.processes.watchdog._CHECKS_BEFORE_GIVING_UP", 1)
    service = sp.MultiProcessingReadingService(1, stall_timeout=2)
    with sp.DataLoader2(samples(numbered).compose(sticky).map(int), reading_service=service) as running:
        items, error = until_error(running, sp.WorkerError)
    # A planner that cannot be interrupted is killed, and may take finished items with it.
    assert items == (list(range(9))[: len(items)] if deaf else list(range(9)))
    assert (error.stage, error.key) == ("compose(sticky)", "00009")


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="reads /proc")
def test_a_dead_workers_shared_memory_is_given_back():
    deaths = multiprocessing.RawArray("b", 400)

    def large(n):
        if n % 10 == 9 and not deaths[n]:
            deaths[n] = 1
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full((1 << 20,), n, dtype=torch.int16)

    before = shared_bytes()
    with sp.DataLoader2(
        sp.from_iterable(range(400)).map(large),
        reading_service=sp.MultiProcessingReadingService(1, None, 2, 2),
    ) as running:
        assert [tensor[-1].item() for tensor in running] == list(range(400))
        assert shared_bytes() - before < 60 << 20  # each of the 40 workers used about 10 MB
