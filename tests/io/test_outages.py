"""How long a failing store is tried, and when a slow download counts as stalled."""

import email.utils
import itertools
import re
import time

import pytest

import shardpipes as sp
from fake_clock import FakeClock
from servers import KEY, SECRET, free_port
from support import epochs, number, samples, until_error

S3FS = {"requester_pays": False}


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch.setattr)


@pytest.fixture(params=["http", "s3", "s3fs"])
def route(request, numbered, bulky, tmp_path):
    """A server with `small.tar`, of the samples 0 to 6, and `large.tar`. `numbers(name)` reads either."""
    (tmp_path / "small.tar").write_bytes((numbered / "000.tar").read_bytes())
    (tmp_path / "large.tar").write_bytes((bulky / "s-1.tar").read_bytes())
    server = request.getfixturevalue("s3" if request.param.startswith("s3") else "web")
    folder = server.upload(tmp_path) if request.param.startswith("s3") else server.url
    options = S3FS if request.param == "s3fs" else None
    server.numbers = lambda name="small.tar": samples(
        sp.list_shards(f"{folder}/{name}", storage_options=options)
    ).map(number)
    return server


def test_a_store_that_has_worked_may_be_down_for_nine_minutes(route, clock, caplog):
    pipe = route.numbers()
    route.fault = lambda request: 502 if clock.passed < 540 else None
    assert list(pipe) == list(range(7))
    assert 540 <= clock.passed <= 550
    assert re.search(r"WARNING.*try 4 failed.*Trying again for up to \d+ s", caplog.text)


@pytest.mark.parametrize(("setting", "seconds"), [("", 600), ("90", 90)])
def test_a_store_that_stays_down_is_given_up_on(web, numbered, clock, monkeypatch, setting, seconds):
    monkeypatch.setenv("SHARDPIPES_OUTAGE_TIMEOUT", setting)
    web.folder = numbered
    pipe, started = samples(f"{web.url}/000.tar"), time.monotonic()
    web.fault = lambda request: 503
    assert re.search("HTTP 503.*Raise SHARDPIPES_OUTAGE_TIMEOUT", str(until_error(pipe)[1]))
    assert seconds - (time.monotonic() - started) <= clock.passed <= seconds + 10


def test_a_store_that_never_answered_and_a_command_fail_within_seconds(clock, spool):
    unique = {"headers": {"X-Test": "never answered"}}  # an earlier test's server may have had this port
    with pytest.raises(sp.ShardError, match="gave up after 9 tries"):
        sp.list_shards(f"http://127.0.0.1:{free_port()}/a.tar", storage_options=unique)
    assert "gave up after 7 tries" in str(until_error(samples("pipe:exit 1"))[1])
    assert clock.passed < 30


def test_a_spawned_planner_knows_that_the_store_has_worked(web, numbered, clock):
    web.folder, faults = numbered, iter([503] * 20)
    shards = sp.list_shards(f"{web.url}/000.tar").filter(lambda url: clock is not None)  # to send the clock
    web.fault = lambda request: next(faults, None)
    assert epochs(samples(shards).map(number), 1, 1, "spawn") == [list(range(7))]
    assert list(faults) == []


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": "45"}, 45),
        (429, {"RateLimit": '"pages";r=7;t=20, "resolvers";r=0;t=280'}, 280),
        (429, {"RateLimit": "limit=10, remaining=0, reset=50"}, 50),
        (429, {"RateLimit-Reset": "70"}, 70),
        (503, {"RateLimit": '"resolvers";r=2999;t=280'}, 0),
        (503, {"Retry-After": "soon"}, 0),
        (503, {"Retry-After": "-5"}, 0),
        (503, {"Retry-After": "86400"}, 0),
    ],
    ids=str,
)
def test_the_pause_is_as_long_as_the_server_asks(web, numbered, clock, caplog, status, headers, seconds):
    web.folder, faults = numbered, iter([(status, b"", headers)])
    web.fault = lambda request: next(faults, None)
    assert list(samples(f"{web.url}/000.tar").map(number)) == list(range(7))
    assert [int(pause) for pause in clock.pauses] == [seconds]
    assert (f"asks for a pause of {seconds} s" in caplog.text) == bool(seconds)


def test_every_route_waits_until_the_date_that_the_server_names(route, clock):
    pipe, started = route.numbers(), time.time()
    faults = iter([(429, b"", {"Retry-After": email.utils.formatdate(started + 300, usegmt=True)})])
    route.fault = lambda request: next(faults, None)
    assert list(pipe) == list(range(7))
    assert 299 - (time.time() - started) <= clock.passed <= 301


@pytest.mark.parametrize(("retries", "tries"), [("", 3), ("0", 1), ("1", 2), ("50", 3)])
def test_a_server_that_always_asks_for_a_pause_is_given_up_on(web, clock, monkeypatch, retries, tries):
    monkeypatch.setenv("SHARDPIPES_RETRIES", retries)
    web.fault = lambda request: (429, b"", {"Retry-After": "300"})
    with pytest.raises(sp.ShardError, match=f"gave up after {tries} tries.*asks for a pause of 300 s"):
        sp.list_shards(f"{web.url}/a.tar")


@pytest.mark.parametrize("options", [None, S3FS], ids=["signed", "s3fs"])
@pytest.mark.parametrize("profile", ["", "team"])
def test_credentials_may_be_missing_for_a_while(s3, numbered, clock, tmp_path, monkeypatch, options, profile):
    """Without a profile they are missing from the start. A profile must have been there once."""

    class Pauses(list):
        def append(self, seconds):
            super().append(seconds)
            if len(self) == 2:
                file.write_text(text)

    url, file, clock.pauses = f"{s3.upload(numbered)}/000.tar", tmp_path / "keys", Pauses()
    text = f"[{profile or 'default'}]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
        file.write_text(text)
    pipe = samples(sp.list_shards(url, storage_options=options)).map(number)
    if profile:
        file.unlink()
        faults = iter([403])  # which makes the library look for credentials again
        s3.fault = lambda request: next(faults, None)
    assert list(pipe) == list(range(7))
    assert len(clock.pauses) == 2


def test_credentials_that_never_appear_are_named(s3, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(sp.ShardError, match=r"after 2 tries: there are no valid credentials.*Check the cred"):
        sp.list_shards(f"{s3.bucket}/a.tar")


def test_a_token_that_has_expired_may_be_renewed_late(s3, numbered, clock):
    pipe = samples(f"{s3.upload(numbered)}/000.tar").map(number)
    s3.fault = lambda request: None if clock.pauses else (400, b"<Error><Code>ExpiredToken</Code></Error>")
    assert list(pipe) == list(range(7))


def slowly(size, seconds, *, headers_too=False):
    """A fault that sends `size` bytes at a time."""

    def write(stream, head, body):
        stream.write(b"" if headers_too else head)
        rest = head + body if headers_too else body
        for start in range(0, len(rest), size):
            stream.write(rest[start : start + size])
            time.sleep(seconds)

    return write


@pytest.mark.parametrize("headers_too", [False, True])
def test_an_answer_that_trickles_counts_as_stalled(route, monkeypatch, headers_too):
    pipe = route.numbers()
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "0.3")
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    route.fault = lambda request: slowly(1, 0.05, headers_too=headers_too) if request.size > 512 else None
    assert re.search("(stalled|nothing arrived).*SHARDPIPES_TIMEOUT", str(until_error(pipe)[1]))


def test_a_command_that_trickles_counts_as_stalled(spool, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "0.3")
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    error = until_error(samples("pipe:while printf x; do sleep 0.05; done"))[1]
    assert re.search("(stalled|nothing arrived).*SHARDPIPES_TIMEOUT", str(error))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_few_bytes_on_each_try_are_no_progress(web, bulky, clock, monkeypatch, ranges):
    def few_more(stream, head, body):
        stream.write(head + body[: 10 if ranges else 600 + 10 * next(tries)])

    monkeypatch.setenv("SHARDPIPES_RETRIES", "3")
    web.folder, web.ranges, tries = bulky, ranges, itertools.count()
    pipe = samples(f"{web.url}/s-1.tar")
    web.fault = lambda request: few_more if request.size > 512 else None
    assert re.search("gave up after 4 tries.*only 10 new bytes", str(until_error(pipe)[1]))


def test_a_few_more_bytes_on_each_run_of_a_command_are_no_progress(bulky, spool, clock, tmp_path):
    line = (
        f"pipe:echo 123456789 >> {tmp_path}/runs; head -c $(wc -c < {tmp_path}/runs) {bulky}/s-1.tar; exit 1"
    )
    assert re.search("gave up after 7 tries.*only 10 new bytes", str(until_error(samples(line))[1]))


def test_a_connection_that_always_drops_after_some_progress_gets_there(web, bulky, clock, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    web.folder = bulky
    web.fault = lambda request: lambda stream, head, body: stream.write(head + body[:20_000])
    assert list(samples(f"{web.url}/s-1.tar").map(number)) == list(range(200, 220))


def test_a_slow_link_is_no_stall(web, tmp_path, bulky, monkeypatch):
    """The one answer takes longer than the timeout, and brings far more than the least progress."""
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "2")
    web.folder, web.ranges = bulky, False
    pipe = samples(f"{web.url}/s-1.tar").map(number)
    web.fault = lambda request: slowly(20_000, 0.07)
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    assert list(pipe) == list(range(200, 220))


def test_fsspec_asks_for_less_at_a_time_over_a_slow_link(s3, bulky, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "1GB")
    pipe = samples(sp.list_shards(f"{s3.upload(bulky)}/s-1.tar", storage_options=S3FS)).map(number)
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "1")
    monkeypatch.setenv("SHARDPIPES_OUTAGE_TIMEOUT", "0")
    s3.fault = lambda request: slowly(20_000, 0.1) if request.size > 500_000 else None
    assert list(pipe) == list(range(200, 220))


def test_time_in_which_nothing_is_read_is_no_stall(web, bulky, tmp_path, monkeypatch):
    """The shard is longer than what is read ahead, so both downloads wait for their reader."""
    (tmp_path / "long.tar").write_bytes((bulky / "s-0.tar").read_bytes() * 4)
    web.ranges = False
    pipes = [samples(url).map(number) for url in (f"{web.url}/long.tar", f"pipe:cat {tmp_path}/long.tar")]
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "2")
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    readers = [iter(pipe) for pipe in pipes]
    assert [next(reader) for reader in readers] == [0, 0]
    time.sleep(2.1)
    assert [[0, *reader] for reader in readers] == [list(range(200)) * 4] * 2
