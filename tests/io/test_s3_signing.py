"""Regions, S3 Express, and reading without signed URLs."""

import json
from urllib.parse import unquote

import pytest

import shardpipes as sp
from servers import WebServer
from support import epochs, loader, number, samples


@pytest.fixture
def bucket(web, numbered, monkeypatch):
    """An imitation of S3 that checks no signature. Its bucket is the folder `numbered`."""
    web.folder = numbered.parent
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    return f"s3://{numbered.name}"


@pytest.mark.parametrize("region", ["us-east-1", "eu-central-1"])
def test_urls_are_signed_with_version_4(bucket, web, monkeypatch, region):
    monkeypatch.setenv("AWS_DEFAULT_REGION", region)
    options = {"client_kwargs": {"region_name": region}}
    assert list(samples(sp.list_shards(f"{bucket}/000.tar", storage_options=options)).map(number)) == [
        *range(7)
    ]
    assert all("X-Amz-Algorithm=AWS4-HMAC-SHA256" in request.target for request in web.requests)


def test_an_anonymous_bucket_gets_no_signature(bucket, web):
    shards = sp.list_shards(f"{bucket}/000.tar", storage_options={"anon": True})
    assert list(samples(shards).map(number)) == list(range(7))
    assert not any("?" in request.target for request in web.requests)


@pytest.mark.parametrize(
    "refusal",
    [
        (301, b"<Error><Code>PermanentRedirect</Code></Error>", {"x-amz-bucket-region": "eu-west-3"}),
        (307, b"", {"x-amz-bucket-region": "eu-west-3", "Location": "/elsewhere"}),
        (400, b"<Error><Code>AuthorizationQueryParametersError</Code><Region>eu-west-3</Region></Error>"),
    ],
    ids=lambda refusal: refusal[0],
)
def test_a_bucket_in_another_region_gets_urls_that_are_signed_for_it(bucket, web, refusal):
    web.fault = lambda request: None if "/eu-west-3/s3/" in unquote(request.target) else refusal
    with loader(samples(f"{bucket}/{{000..004}}.tar").map(number), 1) as running:
        assert list(running) == list(range(23))
        assert running.stats()["fallbacks"] == []
    assert [request.path for request in web.requests if web.fault(request)] == [web.requests[0].path]


@pytest.mark.parametrize(
    ("options", "reason", "workers"),
    [(None, "refuses signed URLs (AccessDenied)", 1), ({"requester_pays": False}, "its storage_options", 0)],
    ids=["policy", "options"],
)
def test_stats_name_a_fallback_to_s3fs(bucket, web, options, reason, workers):
    refusal = 403, b"<Error><Code>AccessDenied</Code></Error>", {"x-amz-bucket-region": "us-east-1"}
    web.fault = lambda request: refusal if "X-Amz-Signature" in request.target else None
    shards = sp.list_shards(f"{bucket}/000.tar", index=False, storage_options=options)
    with loader(samples(shards).map(number), workers) as running:
        assert list(running) == list(range(7))
        stats = running.stats()
    [fallback] = json.loads(json.dumps(stats))["fallbacks"]
    assert fallback.startswith(f"{bucket} is read through s3fs")
    assert reason in fallback
    assert fallback in repr(stats)
    assert fallback in stats._repr_html_()


class ExpressServer(WebServer):
    """A directory bucket, which accepts only the credentials of a session that it has created."""

    def answer(self, handler):
        target = unquote(handler.path)
        if target.endswith("?session"):
            keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
            session = "<SessionToken>granted</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
            body = f"<CreateSessionResult><Credentials>{keys}{session}</Credentials></CreateSessionResult>"
            return 200, {}, body.encode()
        if handler.headers["x-amz-s3session-token"] != "granted" and "S3session-Token=granted" not in target:
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        if "list-type" in target:
            entry = f"<Key>000.tar</Key><Size>{(self.folder / '000.tar').stat().st_size}</Size>"
            return 200, {}, f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>".encode()
        return handler.served(self.folder / target.partition("?")[0].split("/", 2)[2])


def test_an_s3_express_bucket_is_listed_and_read_with_its_session(numbered, spool, monkeypatch):
    with ExpressServer(numbered) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert epochs(samples("s3://data--use1-az4--x-s3/").map(number), 1) == [list(range(7))]
    reads = [request.target for request in server.requests if request.path.endswith(".tar")]
    assert {"X-Amz-S3session-Token=granted" in target for target in reads} == {True}
