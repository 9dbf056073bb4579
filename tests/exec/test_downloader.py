"""The downloader process takes the moving of bytes from the planner, and its death or stall loses nothing."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

import shardpipes as sp
from shardpipes._exec.processes.channel import FileChannel
from shardpipes._exec.processes.downloader import DownloaderClient, Pulse, serve
from shardpipes._io.remote.routes import source_of
from shardpipes._io.urls import Shard
from support import eventually, fingerprints, loader, samples

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="it reads the I/O counters of processes")


@pytest.fixture(params=["indexed", "unindexed"])
def remote(request, s3, bulky, bulky_indexed):
    return fingerprints(samples(s3.upload(bulky_indexed if request.param == "indexed" else bulky)))


@pytest.fixture
def processes():
    """A function that gives the worker, the downloader and the planner of a loader that this test started."""
    earlier = set(psutil.Process().children())

    def find():
        [supervisor] = {child for child in psutil.Process().children() if child.children()} - earlier
        return sorted(supervisor.children(), key=lambda child: (child.create_time(), child.pid))

    return find


def test_the_downloader_writes_the_spool_and_the_planner_counts_it(remote, bulky, processes):
    size = sum(path.stat().st_size for path in bulky.iterdir())
    with loader(remote, 1) as running:
        assert list(running) == list(fingerprints(samples(bulky)))
        _, downloader, planner = processes()
        assert planner.io_counters().write_chars < size / 100
        assert 0.99 < downloader.io_counters().write_chars / size < 1.01
        assert 0.99 < running.stats()["bytes_downloaded"] / size < 1.01
        assert running.stats()["fallbacks"] == []


def test_a_local_graph_has_no_downloader(bulky, processes):
    with loader(samples(bulky), 1) as running:
        next(iter(running))
        assert len(processes()) == 2


def test_the_planner_takes_over_from_a_downloader_that_dies_in_a_request(remote, s3, bulky, processes):
    once = threading.Semaphore()

    def kill_half_way(stream, head, body):
        stream.write(head + body[: len(body) * 2 // 3])
        stream.flush()
        processes()[1].kill()

    s3.fault = lambda request: kill_half_way if request.size > 500_000 and once.acquire(False) else None
    with loader(remote, 1) as running:
        assert list(running) == list(fingerprints(samples(bulky)))
        [fallback] = running.stats()["fallbacks"]
    assert "the downloader process has failed" in fallback


@pytest.mark.parametrize("when", ["between requests", "in a request"])
def test_a_stopped_downloader_is_killed_and_the_planner_takes_over(web, bulky, processes, monkeypatch, when):
    """Nothing resumes the downloader, so the epoch can end only in this way."""
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "1")
    web.folder, expected, once = bulky, list(fingerprints(samples(bulky))), threading.Semaphore()
    with loader(fingerprints(samples(f"{web.url}/s-{{0..2}}.tar")), 1) as running:
        assert list(running) == expected
        _, downloader, _ = processes()
        if when == "between requests":
            downloader.suspend()
        else:
            web.fault = lambda request: (
                downloader.suspend() if request.size > 512 and once.acquire(False) else None
            )
        assert list(running) == expected
        eventually(lambda: downloader.status() == psutil.STATUS_ZOMBIE)
        [fallback] = running.stats()["fallbacks"]
    assert "the downloader process has failed or stalled" in fallback


def test_only_checks_in_a_row_that_find_no_beat_count_as_a_stall():
    pulse = Pulse(2)
    assert [pulse.has_stopped() for _ in range(2)] == [False, False]
    pulse.beat()
    assert [pulse.has_stopped() for _ in range(4)] == [False, False, False, True]


def test_its_retries_are_counted(remote, s3):
    once = threading.Semaphore()
    s3.fault = lambda request: 503 if request.size > 100_000 and once.acquire(False) else None
    with loader(remote, 1) as running:
        list(running)
        assert running.stats()["retries"] == 1


def test_cancelling_a_source_ends_its_retries_in_the_downloader(web, tmp_path):
    """Otherwise they would outlast their pass, for the ten minutes that an outage may take."""
    (tmp_path / "shard").write_bytes(bytes(100_000))
    source = source_of(Shard(f"{web.url}/shard"))
    assert source.stat.size == 100_000
    web.fault = lambda request: source.cancel.set() or 503
    planners_end, downloaders_end = FileChannel.pair()
    with closing(downloaders_end), ThreadPoolExecutor(1) as thread, closing(planners_end):
        thread.submit(serve, downloaders_end, Pulse(1))
        [written] = DownloaderClient(planners_end)(source, 0, [(str(tmp_path / "part"), 100_000)])
    assert (written.size, type(written.error)) == (0, CancelledError)


def test_an_error_of_the_downloader_names_the_shard(remote, s3):
    s3.fault = lambda request: 404 if request.size > 100_000 and request.path.endswith("s-2.tar") else None
    with loader(remote, 1) as running, pytest.raises(sp.ShardError, match="no such object") as caught:
        list(running)
    assert caught.value.url.endswith("s-2.tar")
