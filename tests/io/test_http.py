"""Redirects, statuses, ranges, TLS and proxies."""

import gzip
import os
import ssl
import urllib.request

import aiohttp
import pytest
import trustme

import shardpipes as sp
from fake_clock import FakeClock
from servers import WebServer
from support import epochs, number, samples, until_error


def numbers(url, options=None):
    return samples(sp.list_shards(url, storage_options=options)).map(number)


@pytest.fixture
def front(web, bulky):
    """Redirects to `web`, which accepts only the `signature` that is valid at the time."""
    with WebServer(bulky) as server:
        web.folder, server.signature = bulky, "first"
        server.fault = lambda request: (302, b"", {"Location": f"{web.url}{request.path}?{server.signature}"})
        web.fault = lambda request: None if request.target.endswith(server.signature) else 403
        yield server


def test_a_redirect_is_kept_until_it_expires(front, web):
    pipe = numbers(f"{front.url}/s-0.tar")
    front.requests.clear()
    assert list(pipe) == list(range(200))
    assert len(front.requests) == 1

    def expire(request):
        if request.size > 512:
            front.signature = "second"
        return check(request)

    check, web.fault = web.fault, expire
    assert list(pipe) == list(range(200))
    assert {request.target.partition("?")[2] for request in web.requests} == {"first", "second"}


def test_credentials_follow_a_redirect_only_within_their_server(front, web):
    elsewhere = front.fault
    front.fault = lambda request: (
        (307, b"", {"Location": "../s-1.tar"}) if request.path.startswith("/old") else elsewhere(request)
    )
    headers = {"authorization": "Bearer hunter2", "Cookie": "a=b", "X-Team": "vision"}
    shards = sp.list_shards(f"{front.url}/old/a.tar", index=False, storage_options={"headers": headers})
    assert list(samples(shards).map(number)) == list(range(200, 220))
    assert {tuple(seen[name] for name in headers) for seen in front.headers_seen} == {(*headers.values(),)}
    assert {tuple(seen[name] for name in headers) for seen in web.headers_seen} == {(None, None, "vision")}


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("/a.tar", "more than 10 times"),
        ("http://127.0.0.1:port/", "no valid URL"),
        ("file:///a", "no valid URL"),
    ],
)
def test_a_redirect_that_leads_nowhere(web, location, message):
    web.fault = lambda request: (302, b"", {"Location": location})
    with pytest.raises(sp.ShardError, match=message):
        sp.list_shards(f"{web.url}/a.tar")


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "refuses .*401"), (403, "refuses .*403"), (404, "no such object"), (503, "after 2 tries.*503")],
)
@pytest.mark.parametrize("pattern", ["URL/a.tar?token=hunter2", "URL/", "simplecache::URL/a.tar"])
def test_each_kind_of_pattern_reports_the_real_cause(web, monkeypatch, pattern, status, message):
    FakeClock(monkeypatch.setattr)
    monkeypatch.setenv("SHARDPIPES_RETRIES", "1")
    web.fault = lambda request: status
    with pytest.raises(sp.ShardError, match=message) as caught:
        sp.list_shards(pattern.replace("URL", web.url))
    assert "hunter2" not in str(caught.value)


def test_a_server_without_ranges_is_read_and_named(web, bulky):
    web.folder, web.ranges = bulky, False
    pipe = numbers(f"{web.url}/s-0.tar")
    assert list(pipe) == list(range(200))
    assert any("serves no ranges" in fallback for fallback in pipe.profile(1)["fallbacks"])


def test_headers_and_parameters_are_sent(web, bulky):
    web.folder = bulky
    options = {"params": {"v": "2"}, "headers": {"X-A": "a"}, "client_kwargs": {"headers": {"X-B": "b"}}}
    assert list(numbers(f"{web.url}/s-1.tar", options)) == list(range(200, 220))
    assert {(r.target[-4:], r.headers["X-A"], r.headers["X-B"]) for r in web.requests} == {("?v=2", "a", "b")}


def test_a_login_cookies_and_a_proxy_are_given_as_to_fsspec(web, bulky):
    login = aiohttp.BasicAuth("a", "b")
    with WebServer(bulky) as proxy:
        options = {"auth": login, "cookies": {"c": "d"}, "proxy": proxy.url, "proxy_auth": login}
        assert list(numbers(f"{web.url}/s-1.tar", options)) == list(range(200, 220))
    names = "Authorization", "Cookie", "Proxy-Authorization"
    assert {tuple(one.headers[name] for name in names) for one in proxy.requests} == {
        ("Basic YTpi", "c=d", "Basic YTpi")
    }
    assert web.requests == []


def test_an_unknown_option_is_named(web):
    with pytest.raises(sp.ShardError, match="HTTP has no storage option 'header'. Its options are headers"):
        sp.list_shards(f"{web.url}/a.tar", storage_options={"header": {}})


@pytest.mark.parametrize(("name", "expected"), [("s-1.tar", range(200, 220)), ("s-0.tar", range(200))])
def test_a_range_may_be_answered_with_the_whole_object(web, bulky, monkeypatch, name, expected):
    """The smaller shard is asked for in one range, and the larger one in two."""
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "1GB")
    monkeypatch.setenv("SHARDPIPES_RETRIES", "0")
    web.folder = bulky
    whole = 200, (bulky / name).read_bytes(), {"etag": f'"{(bulky / name).stat().st_mtime_ns}"'}
    web.fault = lambda request: whole if request.size > 512 else None
    assert list(numbers(f"{web.url}/{name}")) == list(expected)


def test_a_page_in_place_of_a_range_is_never_taken_for_data(web, bulky):
    web.folder = bulky
    web.fault = lambda request: (200, b"<html>Sign in</html>") if request.size > 512 else None
    assert "changed while it was being read" in str(until_error(numbers(f"{web.url}/s-1.tar"))[1])


def test_a_server_with_a_private_authority(bulky, spool, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with WebServer(bulky, tls=tls) as server:
        with pytest.raises(sp.ShardError, match="REQUESTS_CA_BUNDLE names other authorities"):
            sp.list_shards(f"{server.url}/s-0.tar")
        for trust in False, ssl.create_default_context(cafile=tmp_path / "authority.pem"):
            assert list(numbers(f"{server.url}/s-1.tar", {"ssl": trust})) == list(range(200, 220))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        assert list(numbers(f"{server.url}/s-0.tar")) == list(range(200))


def test_an_answer_that_is_compressed_and_sent_in_chunks(web, bulky):
    def write(stream, head, body):
        stream.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n")
        stream.write(b"Connection: close\r\n\r\n")
        for piece in (packed[:100], packed[100:], b""):
            stream.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    packed = gzip.compress((bulky / "s-1.tar").read_bytes(), 1)
    web.fault = lambda request: write if request.path == "/a.tar" else None
    assert list(numbers(f"{web.url}/a.tar")) == list(range(200, 220))


def test_a_forked_planner_uses_the_systems_proxy_without_asking_for_it(web, bulky, monkeypatch):
    """As on macOS, where that question is not safe after a fork."""
    trainer = os.getpid()

    def system(answer):
        assert os.getpid() == trainer
        return answer

    with WebServer(bulky) as proxy:
        monkeypatch.setattr(urllib.request, "getproxies", lambda: system({"http": proxy.url}))
        monkeypatch.setattr(urllib.request, "proxy_bypass", lambda host: system(False))
        pipe = sp.from_iterable([f"{web.url}/s-1.tar"]).load_tar().group_by_key().map(number)
        assert epochs(pipe, 1, 1, "fork") == [list(range(200, 220))]
    assert web.requests == []
    assert "http_proxy" not in os.environ
