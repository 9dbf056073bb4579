"""Workers last as long as their loader, and leave nothing behind."""

import contextlib
import gc
import gzip
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

import shardpipes as sp
from children import kill_all
from support import eventually, loader, start_script, tar_bytes

LARGE = sp.from_iterable(range(40)).map(lambda n: torch.full((100_000,), n)).batch(2).collate()

TRAINER = """
    import sys, torch, support
    folder, context, ending = sys.argv[1:]
    pipe = support.samples(folder).cycle().map(lambda sample: torch.zeros(100_000)).batch(2).collate()
    loader = support.loader(pipe, 2, context)
    for step, batch in enumerate(loader):
        if step == 5:
            print("running", flush=True)
            sys.stdin.readline()
            if ending == "break":
                break
            if ending == "exit":
                sys.exit()
            if ending == "exception":
                raise ValueError
            raise SystemExit("the signal has not ended the trainer")
"""


def children():
    return set(psutil.Process().children(recursive=True))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_files():
    paths = list(Path("/proc/self/fd").iterdir())
    return {(path.name, os.readlink(path)) for path in paths if path.is_symlink()}


def shared_memory():
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:shardpipes" in line]


def test_the_same_workers_serve_every_epoch():
    with loader(sp.from_iterable(range(50)).map(lambda _: os.getpid()), 2) as running:
        pids = {pid for _ in range(3) for pid in running}
        assert len(pids) == 2
        assert pids <= {process.pid for process in children()}


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
@pytest.mark.parametrize("ending", ["shutdown", "collection"])
def test_after_a_break_nothing_outlives_the_loader(ending, request):
    gc.collect()
    before, files_before = (children(), shared_memory()), open_files()
    running = loader(LARGE, 2)
    for batch in running:  # noqa: B007
        break
    started = children() - before[0]
    request.addfinalizer(lambda: kill_all(started))
    assert len(started) == 4
    assert len(shared_memory()) > len(before[1])
    if ending == "shutdown":
        running.shutdown()
    del running, batch
    gc.collect()
    assert (children(), shared_memory()) == before
    assert open_files() - files_before == set()  # other tests' connections may have closed meanwhile


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("ending", ["break", "exit", "exception", "Ctrl-C", "SIGKILL"])
def test_however_the_trainer_ends_nothing_is_left(tmp_path, context, ending, request):
    (temporary := tmp_path / "tmp").mkdir()
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_bytes([(f"{n}.txt", b"text") for n in range(9999)])))
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with start_script(
        TRAINER, tmp_path, context, ending, env={"TMPDIR": str(temporary)}, **options
    ) as trainer:
        assert trainer.stdout.readline() == "running\n"
        started = psutil.Process(trainer.pid).children(recursive=True)
        request.addfinalizer(lambda: kill_all(started))  # they may have outlived the trainer
        assert len(started) == 4
        assert list(temporary.glob("shardpipes*/*/*.part"))
        assert not [m.path for p in started for m in p.memory_maps() if m.path.startswith("/dev/shm")]
        if ending == "Ctrl-C":
            os.killpg(trainer.pid, signal.SIGINT)
        elif ending == "SIGKILL":
            trainer.kill()
        errors = trainer.communicate("\n")[1]
    eventually(lambda: all(map(is_gone, started)))
    assert not list(temporary.glob("shardpipes*/process*"))
    assert errors.count("Traceback") == (ending in ("exception", "Ctrl-C"))
    status = {"exception": 1, "Ctrl-C": -signal.SIGINT, "SIGKILL": -signal.SIGKILL}
    assert trainer.returncode == status.get(ending, 0)


def test_a_test_that_fails_kills_its_script_and_the_scripts_children():
    code = """
        import os, signal
        if child := os.fork():
            print(child, flush=True)
        signal.pause()
    """
    with contextlib.suppress(ZeroDivisionError), start_script(code) as script:
        child = psutil.Process(int(script.stdout.readline()))
        raise ZeroDivisionError
    assert script.returncode == -signal.SIGKILL
    eventually(lambda: is_gone(child))


def test_a_loader_works_again_after_an_interrupt():
    interrupted = []

    def interrupt_once(n, trainer=os.getpid()):  # noqa: B008
        if n == 3 and os.read(token, 1):
            os.kill(trainer, signal.SIGINT)
        return n

    token, filler = os.pipe()
    os.write(filler, b"x")
    os.close(filler)
    with loader(sp.from_iterable(range(6)).map(interrupt_once), 1) as running:
        with pytest.raises(KeyboardInterrupt):
            interrupted.extend(running)
        assert list(running) == list(range(6))
    os.close(token)
