"""Members that were appended to a remote or compressed tar reach their samples, and orderly tars stream."""

import gzip
import threading
from itertools import islice

import pytest

import shardpipes as sp
from support import bulky_members, fingerprints, loader, number, samples, tar_bytes, until_error

ORDERLY = bulky_members(range(200))


def late(fields, numbers=range(200), size=9):
    return [(f"{n:05d}.{field}", bytes(size)) for n in numbers for field in fields]


APPENDED = {
    "a caption for each": late(["txt"]),
    "two members for each": late(["txt", "json"]),
    "one caption": late(["txt"], [100]),
    "large members": late(["npy", "json"], [70, 80], size=700_000),
    "captions and then new samples": late(["txt"]) + late(["cls", "bin", "txt"], range(200, 400)),
    "captions and then one more sample": late(["txt"]) + bulky_members([200]),
}


@pytest.fixture(params=["ranges", "no ranges", "command", "gzip", "remote gzip"])
def published(request, web, tmp_path):
    """A function from members to the name of their tar on this route, and the samples of a local copy."""

    def publish(members):
        (local := tmp_path / "a.tar").write_bytes(tar_bytes(members))
        (tmp_path / "a.tgz").write_bytes(gzip.compress(local.read_bytes(), 0))
        web.ranges = request.param != "no ranges"
        names = {
            "command": f"pipe:cat {local}",
            "gzip": tmp_path / "a.tgz",
            "remote gzip": f"{web.url}/a.tgz",
        }
        return names.get(request.param, f"{web.url}/a.tar"), list(fingerprints(samples(local)))

    publish.has_an_end = request.param == "ranges"
    return publish


@pytest.mark.parametrize("layout", APPENDED)
def test_appended_members_give_the_samples_of_a_local_file(published, layout):
    name, expected = published(ORDERLY + APPENDED[layout])
    assert list(fingerprints(samples(name))) == expected


def test_members_that_lie_between_two_orderly_parts(published):
    """Neither end shows them, so a shard that is judged by its ends raises when they arrive."""
    name, expected = published(ORDERLY + late(["txt"]) + bulky_members(range(200, 220)))
    if published.has_an_end:
        _, error = until_error(samples(name, on_error="skip"))
        assert (error.key, "whole_shards=True" in str(error)) == ("00000", True)
    assert list(fingerprints(samples(name, whole_shards=published.has_an_end or None))) == expected


@pytest.mark.parametrize("size", [30_000, 400_000])
def test_an_orderly_shard_gives_samples_while_its_middle_is_held_back(web, tmp_path, size):
    count, gate = 24_000_000 // size, threading.Event()
    (tmp_path / "a.tar").write_bytes(tar_bytes(bulky_members(range(count), size)))

    def hold_back(request):
        start, stop = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if start <= 12_000_000 <= stop:
            gate.wait()

    web.fault = hold_back
    try:
        numbers = iter(samples(f"{web.url}/a.tar").map(number))
        assert list(islice(numbers, 5)) == list(range(5))
    finally:
        gate.set()
    assert list(numbers) == list(range(5, count))
    assert web.downloaded() == (tmp_path / "a.tar").stat().st_size + 2 * 512


@pytest.mark.parametrize(("budget", "runs"), [("32MiB", 1), ("8MiB", 2)])
def test_a_stream_is_read_twice_only_if_the_spool_cannot_hold_it(tmp_path, spool, monkeypatch, budget, runs):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", budget)
    (tmp_path / "a.tar").write_bytes(tar_bytes(bulky_members(range(400))))
    running = loader(samples(f"pipe:echo >> {tmp_path}/runs; cat {tmp_path}/a.tar").map(number))
    assert list(running) == list(range(400))
    assert (tmp_path / "runs").read_text() == "\n" * runs
    assert ["read twice" in text for text in running.stats()["fallbacks"]] == [True] * (runs - 1)


@pytest.mark.parametrize("fault", ["appended", "cut", "checksum"])
def test_a_spool_that_is_too_small_to_hold_a_stream_changes_no_sample(tmp_path, spool, monkeypatch, fault):
    data = gzip.compress(tar_bytes(ORDERLY + late(["txt"]) * (fault == "appended")), 0)
    data = {"cut": data[:-300_000], "checksum": data[:-8] + bytes(4) + data[-4:]}.get(fault, data)
    (tmp_path / "a.tgz").write_bytes(data)
    pipe = fingerprints(samples(tmp_path / "a.tgz", on_error=sp.Skip(share=1)))
    expected = list(pipe)
    assert len(expected) == {"appended": 200, "cut": 190, "checksum": 0}[fault]
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "8MiB")
    running = loader(pipe)
    assert list(running) == expected
    assert "read twice" in running.stats()["fallbacks"][0]


def test_appended_members_that_the_spool_cannot_hold_are_refused_before_any_sample(published, monkeypatch):
    name, _ = published(ORDERLY + late(["txt"]))
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "5MiB")
    given, error = until_error(samples(name))
    assert (given, "Raise SHARDPIPES_SPOOL_SIZE" in str(error)) == ([], True)
