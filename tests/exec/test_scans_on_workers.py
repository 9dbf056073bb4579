"""An idle worker scans a local tar for the planner, which does so itself if that fails."""

import multiprocessing
import os
import signal

import pytest

import shardpipes as sp
from shardpipes._formats import local_scanner
from shardpipes._formats.tar import tar_format
from support import epochs, number, numbered_shards, samples, until_error

SIZES = [5, 0, 300, 7, 2, 40]
EVERYTHING = list(range(sum(SIZES)))


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    monkeypatch.setattr(local_scanner, "_MANY_SAMPLES", 0)
    return samples(sp.list_shards(numbered_shards(tmp_path, SIZES), index=False)).map(number)


@pytest.fixture
def scanners(tmp_path, monkeypatch):
    """It gives the kinds of process that have begun a scan. Workers are forked, so they inherit it."""
    scan, log = tar_format.vectorised_scan, tmp_path / ".scans"

    def noted(read):
        with log.open("a") as file:
            print(kind := multiprocessing.current_process().name.split()[1], file=file)
        if kind == "worker":
            found.on_a_worker()
        return scan(read)

    def found():
        return log.read_text().split()

    found.on_a_worker = lambda: None
    monkeypatch.setattr(tar_format, "vectorised_scan", noted)
    return found


def test_each_shard_is_scanned_once_and_the_first_by_a_worker(pipe, scanners):
    assert epochs(pipe, 1, workers=2) == [EVERYTHING]
    assert len(scanners()) == len(SIZES)
    assert "worker" in scanners()


def test_small_shards_stay_with_the_planner(pipe, scanners, monkeypatch):
    monkeypatch.setattr(local_scanner, "_MANY_SAMPLES", max(SIZES) + 1)
    assert epochs(pipe, 1, workers=2) == [EVERYTHING]
    assert set(scanners()) == {"planner"}


def test_a_single_worker_is_left_to_its_tasks(pipe, scanners):
    assert epochs(pipe, 1, workers=1) == [EVERYTHING]
    assert set(scanners()) == {"planner"}


def test_a_worker_may_die_in_a_scan(pipe, scanners, caplog):
    scanners.on_a_worker = lambda: os.kill(os.getpid(), signal.SIGKILL)
    assert epochs(pipe, 1, workers=2) == [EVERYTHING]
    assert "It has been replaced" in caplog.text
    assert sorted(scanners()) == ["planner"] * len(SIZES) + ["worker"]


def test_a_slow_disk_is_left_to_the_planners_threads(pipe, scanners, monkeypatch):
    monkeypatch.setattr(local_scanner, "_PATIENCE_SECONDS", -1)
    monkeypatch.setattr(local_scanner.time, "thread_time", lambda: 0.0)
    assert epochs(pipe, 1, workers=2) == [EVERYTHING]
    assert sorted(scanners()) == ["planner"] * len(SIZES) + ["worker"]


def test_damage_that_a_worker_finds_is_raised_in_its_place(pipe, tmp_path):
    os.truncate(tmp_path / "000.tar", 3700)
    pipe = samples(sp.list_shards(tmp_path, index=False)).map(number)
    with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2)) as running:
        (given, error), (expected, same) = until_error(running), until_error(pipe)
    assert (given, str(error).splitlines()[0]) == (expected, str(same).splitlines()[0])
