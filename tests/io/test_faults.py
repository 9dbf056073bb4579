"""Passing faults cost nothing. Lasting ones end in an error that holds no secret."""

import itertools
import os
import random
import traceback

import psutil
import pytest

import shardpipes as sp
from servers import HAS_MINIO, KEY, SECRET, free_port
from support import (
    bulky_members,
    epochs,
    eventually,
    fingerprints,
    number,
    run_script,
    samples,
    start_script,
    until_error,
    write_tar,
)


def shuffled(urls, storage_options=None, **options):
    shards = sp.list_shards(urls, storage_options=storage_options).detshuffle()
    return fingerprints(shards.load_tar(interleave=2, **options).group_by_key().detshuffle(30))


def shown(error):
    return "".join(traceback.format_exception(error, limit=0))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "2")


@pytest.mark.parametrize("fault", ["drop", 503, "stall"])
@pytest.mark.parametrize("route", ["s3", "s3 indexed", "s3fs alone", "http", "http no ranges", "curl"])
def test_passing_faults_change_nothing(s3, web, bulky, bulky_indexed, monkeypatch, route, fault):
    web.folder, web.ranges = bulky, route == "http"
    server, urls = web, f"{web.url}/s-{{0..2}}.tar"
    if route.startswith("s3"):
        server, urls = s3, s3.upload(bulky_indexed if "indexed" in route else bulky)
    elif route == "curl":
        urls = f"pipe:curl --silent --show-error --fail {urls}"
    if fault == "stall":
        monkeypatch.setenv("SHARDPIPES_TIMEOUT", "2")
    rng, injected = random.Random(0), []

    def sometimes(request):
        large = request.size > 10_000 or fault == 503
        if large and len(injected) < 3 and (not injected or rng.random() < 0.5):
            injected.append(request)
            return fault

    server.fault = sometimes
    options = {"requester_pays": False} if route == "s3fs alone" else None
    assert epochs(shuffled(urls, options), 1, workers=2) == epochs(shuffled(bulky), 1)
    assert injected


def test_a_server_that_does_not_tell_the_size(web, bulky):
    web.folder, web.totals = bulky, False
    assert epochs(shuffled(f"{web.url}/s-{{0..2}}.tar"), 1) == epochs(shuffled(bulky), 1)


@pytest.mark.parametrize("code", ["RequestTimeout", "InvalidRequest"])
def test_of_the_answers_with_status_400_a_timeout_alone_is_tried_again(web, bulky, code):
    web.folder, faults = bulky, [(400, f"<Error><Code>{code}</Code></Error>".encode())]
    web.fault = lambda request: faults.pop() if faults and request.size > 10_000 else None
    pipe = samples(f"{web.url}/s-0.tar").map(number)
    if code == "RequestTimeout":
        assert (list(pipe), faults) == (list(range(200)), [])
    else:
        assert "HTTP 400 InvalidRequest" in str(until_error(pipe)[1])


def test_a_retry_goes_on_from_the_byte_that_it_had_reached(web, bulky, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "1GB")
    web.folder, faults = bulky, iter(["drop"])
    web.fault = lambda request: next(faults, None) if request.size == 4 << 20 else None
    assert list(samples(f"{web.url}/s-0.tar").map(number)) == list(range(200))
    assert f"bytes={2 << 20}-{(4 << 20) - 1}" in [headers["Range"] for headers in web.headers_seen]


@pytest.mark.parametrize("route", ["s3", "s3fs alone", "http", "http no ranges"])
def test_an_object_that_is_replaced_under_the_reader_is_an_error(s3, web, tmp_path, route):
    shard, web.ranges = write_tar(tmp_path / "a.tar", bulky_members(range(200))), route == "http"
    server, url = (
        (s3, f"{s3.upload(tmp_path)}/a.tar") if route.startswith("s3") else (web, f"{web.url}/a.tar")
    )
    options = {"requester_pays": False} if route == "s3fs alone" else None
    pipe = sp.list_shards(url, storage_options=options).load_tar(on_error="skip").group_by_key()
    large = itertools.count()

    def replace(request):
        # The server without ranges also sends a large answer to the first look at the object.
        if request.size > 10_000 and next(large) == (route == "http no ranges"):
            shard.write_bytes(shard.read_bytes().replace(b"\x01\x02", b"\x02\x01"))
            s3.upload(tmp_path)
            return "drop"

    server.fault = replace
    assert "changed while it was being read" in str(until_error(pipe)[1])


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_store_that_stays_down_is_never_skipped(s3, bulky, bulky_indexed, impatient, indexed, workers):
    pipe = shuffled(s3.upload(bulky_indexed if indexed else bulky), on_error="skip")
    s3.fault = lambda request: 503 if request.size > 20_000 else None
    with pytest.raises(
        sp.ShardError, match=r"stage load_tar, shard 's3://.*gave up after 3 tries.*503"
    ) as caught:
        epochs(pipe, 1, workers)
    assert not any(secret in shown(caught.value) for secret in (KEY, SECRET, "X-Amz"))


@pytest.mark.parametrize(
    "url", ["s3://bucket/a.tar", "s3://bucket/", "http://127.0.0.1:PORT/a.tar?token=hunter2"]
)
def test_a_store_that_does_not_answer(impatient, monkeypatch, url):
    port = str(free_port())
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    with pytest.raises(sp.ShardError, match="gave up after 3 tries") as caught:
        sp.list_shards(url.replace("PORT", port))
    assert not any(secret in shown(caught.value) for secret in (KEY, SECRET, "hunter2"))


def test_a_server_that_always_stalls(web, bulky, impatient, monkeypatch):
    web.folder = bulky
    pipe = samples(f"{web.url}/s-1.tar")
    monkeypatch.setenv("SHARDPIPES_TIMEOUT", "0.2")
    web.fault = lambda request: "stall"
    assert "nothing arrived for 0.2 s" in str(until_error(pipe)[1])


def test_a_missing_object_is_an_error_at_once(s3, web, bulky):
    folder = s3.upload(bulky)
    with pytest.raises(sp.ShardError, match=r"s-3\.tar': there is no such object.*It comes from"):
        sp.list_shards(f"{folder}/s-{{0..3}}.tar")
    with pytest.raises(sp.ShardError, match="no such object"):
        sp.list_shards(f"{web.url}/a.tar")
    assert len(web.requests) == 1
    pipe = samples(folder, on_error="skip").map(number)
    s3.fs.rm(f"{folder}/s-1.tar")
    numbers, error = until_error(pipe)
    assert (numbers, error.url) == (list(range(200)), f"{folder}/s-1.tar")


@pytest.mark.skipif(not HAS_MINIO, reason="moto accepts any credentials")
@pytest.mark.parametrize("path", ["", "/s-0.tar", "/*.tar"])
def test_wrong_credentials_are_an_error_at_once(s3, bulky, path):
    options = {"key": KEY, "secret": "not-the-secret"}
    with pytest.raises(sp.ShardError, match="Check the credentials") as caught:
        sp.list_shards(s3.upload(bulky) + path, storage_options=options)
    assert not any(secret in shown(caught.value) for secret in (KEY, "not-the-secret"))
    assert len(s3.requests) < 8


@pytest.mark.skipif(not HAS_MINIO, reason="moto accepts any credentials")
def test_expired_credentials_are_looked_up_again(s3, bulky, tmp_path, monkeypatch):
    def store(secret):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n"
        )

    folder = s3.upload(bulky)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    store("expired")
    s3.fault = lambda request: store(SECRET)  # renewed once the first client has been refused
    assert list(samples(f"{folder}/s-1.tar").map(number)) == list(range(200, 220))
    assert all("X-Amz-Signature" in request.target for request in s3.requests)


def test_a_bucket_that_refuses_signed_urls_is_read_by_s3fs(s3, bulky):
    s3.fault = lambda request: 403 if "X-Amz-Signature" in request.target else None
    assert list(shuffled(f"{s3.upload(bulky)}/s-{{0..2}}.tar")) == list(shuffled(bulky))


@pytest.mark.parametrize(
    "secret",
    [
        "-H 'Authorization: Bearer hunter2'",
        "-H Authorization:hunter2",
        "-u me:hunter2",
        "https://me:hunter2@127.0.0.1/a",
        "'https://127.0.0.1/a?X-Amz-Signature=hunter2'",
        "AWS_SECRET_ACCESS_KEY=hunter2",
        "--token hunter2",
    ],
)
def test_a_commands_secrets_stay_out_of_errors_and_logs(spool, secret, caplog, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    caplog.set_level("INFO", "shardpipes")
    _, error = until_error(samples(f'pipe:f() {{ echo failed "$@" >&2; exit 9; }}; f {secret}'))
    assert "status 9. It said: 'failed" in str(error)
    assert "try 1 failed" in caplog.text
    assert "hunter2" not in shown(error) + caplog.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cat SHARD; exec >&-; echo bad checksum >&2; exit 3", "status 3. It said: 'bad checksum'"),
        ("head -c 99999 SHARD; exit 1", "status 1"),
        ("no-such-tool SHARD", "status 127.*not found"),
        ("echo 'Completed 1 MiB/6 MiB'; cat SHARD", "starts with the text 'Completed 1 MiB.*standard error"),
        ("head -c 70000 SHARD; echo 50% done; tail -c +70001 SHARD", "mixed into the tar.*standard error"),
        ("cat SHARD; echo download: done", "Text stands in its place"),
        ("true", "zero bytes"),
    ],
)
@pytest.mark.parametrize("shard", ["s-0.tar", "s-1.tar"])
def test_a_command_that_fails_or_prints_into_its_output(bulky, spool, monkeypatch, shard, line, message):
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    line = "pipe:" + line.replace("SHARD", str(bulky / shard))
    with pytest.raises(sp.ShardError, match=message):
        list(samples(line, on_error="skip" if "status" in message else "raise"))


def test_a_command_that_gives_other_bytes_when_run_again(bulky, spool, tmp_path):
    line = (
        f"pipe:if mkdir {tmp_path}/once; then head -c 9999 {bulky}/s-0.tar; exit 1; fi; cat {bulky}/s-2.tar"
    )
    assert "second try gave other bytes" in str(until_error(samples(line))[1])


@pytest.mark.parametrize("ending", ["break", "SIGKILL"])
def test_a_command_ends_with_its_reader(bulky, spool, tmp_path, ending):
    line = f"pipe:sleep 999 & echo $! > {tmp_path}/pid; head -c 5000000 {bulky}/s-0.tar; wait"
    code = """
        import sys, time, support
        for sample in support.samples(sys.argv[1], whole_shards=False):
            print("reading", flush=True)
            if sys.argv[2] == "break":
                break
            time.sleep(999)
        time.sleep(999)
    """
    with start_script(code, line, ending, env={"SHARDPIPES_TIMEOUT": "999"}) as reader:
        try:
            reader.stdout.readline()
            pid = int((tmp_path / "pid").read_text())
            if ending == "SIGKILL":
                reader.kill()
            eventually(
                lambda: not any(p.pid == pid and p.info["cmdline"] for p in psutil.process_iter(["cmdline"]))
            )
            assert (reader.poll() is None) or ending == "SIGKILL"
        finally:
            reader.kill()


def test_a_full_disk(bulky, spool, tmp_path):
    """A limit on the size of files fails a write as a full disk does."""
    code = """
        import logging, os, resource, sys, support, shardpipes as sp
        logging.basicConfig(stream=sys.stdout)
        line, folder = sys.argv[1:]
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        print("cache:", len(list(support.samples(line, cache_dir=folder + "/cache"))))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        print(support.until_error(support.samples(line, on_error="skip"))[1])
        try:
            with sp.TarWriter(folder + "/out/a.tar") as writer:
                writer.write({"__key__": "a", "bin": bytes(200_000)})
        except sp.ShardError as error:
            print(error)
    """
    output = run_script(code, f"pipe:cat {bulky}/s-0.tar", tmp_path)
    assert "reading goes on without it: File too large" in output
    assert "cache: 200" in output
    assert "cannot be written: File too large. Make room" in output
    assert "a.tar': cannot be written: File too large" in output
    assert os.listdir(tmp_path / "out") == list((tmp_path / "cache").glob("*.shard")) == []
