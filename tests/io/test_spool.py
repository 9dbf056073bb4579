import contextlib
import gc
import re
import subprocess

import pytest

import shardpipes as sp
from support import bulky_members, eventually, loader, number, samples, start_script, until_error, write_tar

BUDGET = 8 << 20


def held(spool):
    total = 0
    for path in list(spool.glob("*/*/*.part")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@pytest.fixture
def tight(spool, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", str(BUDGET))
    return spool


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("route", ["pipe", "http"])
def test_a_shard_larger_than_the_budget_is_read_within_it(web, tight, tmp_path, route, workers):
    shard = write_tar(tmp_path / "a.tar", bulky_members(range(900)))
    pipe = samples(f"pipe:cat {shard}" if route == "pipe" else f"{web.url}/a.tar").detshuffle(20).map(number)
    with loader(pipe, workers) as running:
        numbers, sizes = zip(*((n, held(tight)) for n in running), strict=True)
        assert sorted(numbers) == list(range(900))
        assert 0 < max(sizes) <= BUDGET < shard.stat().st_size / 3
        gc.collect()
        eventually(lambda: held(tight) == 0)


def test_a_working_set_that_cannot_fit_gives_both_numbers(web, tight, bulky):
    web.folder = bulky
    _, error = until_error(samples(f"{web.url}/s-{{0..2}}.tar", on_error="skip").detshuffle())
    needed = re.search(r"needs at least ([\d,]+) bytes.*the budget is 8,388,608", str(error))
    assert int(needed[1].replace(",", "")) > BUDGET


@pytest.mark.parametrize("workers", [0, 2])
def test_with_offsets_a_whole_shuffle_fits_any_budget(web, spool, bulky_indexed, monkeypatch, workers):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "1MB")
    web.folder = bulky_indexed
    with loader(samples(f"{web.url}/s-{{0..2}}.tar").detshuffle().map(number), workers) as running:
        numbers, sizes = zip(*((n, held(spool)) for n in running), strict=True)
    assert list(numbers) == list(samples(bulky_indexed).detshuffle().map(number))
    assert 0 < max(sizes) <= 1_000_000


def test_the_budget_is_the_nodes_and_a_dead_process_gives_its_part_back(tight, bulky, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "2")
    line = f"pipe:cat {bulky}/s-0.tar"
    code = """
        import sys, support
        references = iter(support.samples(sys.argv[1]).detshuffle())
        print(next(references)["__key__"], flush=True)
        sys.stdin.read()
    """
    with start_script(code, line, stdin=subprocess.PIPE) as other:
        assert other.stdout.readline()
        with pytest.raises(sp.ShardError, match="this node needs at least"):
            list(samples(line).detshuffle())
        other.kill()
    assert sorted(samples(line).detshuffle().map(number)) == list(range(200))


@pytest.mark.parametrize(("name", "value"), [("SPOOL_SIZE", "lots"), ("TIMEOUT", "0"), ("RETRIES", "-1")])
def test_a_wrong_setting_is_named(spool, monkeypatch, name, value):
    monkeypatch.setenv(f"SHARDPIPES_{name}", value)
    with pytest.raises(sp.PipeError, match=f"SHARDPIPES_{name} must be"):
        list(samples("pipe:false"))
