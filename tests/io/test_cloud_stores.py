"""hf://, gs:// and az://, with their real clients and imitations of their services."""

import shutil

import pytest

import shardpipes as sp
from fake_clock import FakeClock
from mock_stores import MockAzure, MockGcs, MockHub, allow_only_loopback
from support import epochs, fingerprints, number, samples, until_error


@pytest.fixture(scope="module")
def root(bulky, tmp_path_factory):
    return shutil.copytree(bulky, tmp_path_factory.mktemp("store") / "data").parent


@pytest.fixture(autouse=True)
def _stay_with_the_mocks(monkeypatch, spool):
    allow_only_loopback(monkeypatch)
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")  # or gcsfs may ask the metadata server what it runs on
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)


@pytest.fixture
def hub(root, web, monkeypatch, tmp_path):
    from huggingface_hub import constants  # it has read the environment, perhaps for another test

    web.folder = root
    with MockHub(root, downloads=web) as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        for name in ("HF_OIDC_RESOURCE", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_TOKEN", server.token)
        server.data, server.options = "hf://datasets/team/set/data", {"endpoint": server.url}
        yield server


@pytest.fixture
def gcs(root):
    with MockGcs(root) as server:
        server.data, server.options = "gs://bucket/data", {"token": "anon", "endpoint_url": server.url}
        yield server


@pytest.fixture
def azure(root):
    with MockAzure(root) as server:
        server.data, server.options = "az://box/data", {"connection_string": server.connection_string}
        yield server


@pytest.fixture(params=["hub", "gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


def shards(store, name="", **options):
    return sp.list_shards(store.data + name, storage_options=store.options | options)


def resolved(hub):
    return [request.path.rpartition("/")[2] for request in hub.requests if "/resolve/" in request.path]


def test_a_store_gives_the_local_samples_here_and_in_forked_workers(store, bulky):
    pipe = fingerprints(samples(shards(store, "/s-{0..1}.tar")))
    expected = list(fingerprints(samples(f"{bulky}/s-{{0..1}}.tar")))
    assert list(pipe) == expected
    assert epochs(pipe, 1, workers=2, context="fork") == [expected]


def test_a_store_is_listed_by_braces_globs_and_folders(store):
    for name in ("/s-{0..2}.tar", "/*.tar", "/s-[0-2].tar", "/"):
        assert list(shards(store, name)) == [f"{store.data}/s-{n}.tar" for n in range(3)]
    with pytest.raises(sp.ShardError, match=r"s-3\.tar': there is no such object"):
        shards(store, "/s-{2..3}.tar")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_an_error_with_no_pause(store, status, monkeypatch):
    clock = FakeClock(monkeypatch.setattr)
    store.fault = lambda request: status
    with pytest.raises(sp.ShardError, match=r"the store refuses .* Check the credentials"):
        shards(store, "/s-1.tar")
    assert clock.pauses == []


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_gcs_is_read_without_the_client_that_uses_grpc(gcs, chain, monkeypatch, tmp_path):
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    def refuse(*arguments, **options):
        raise ValueError("gRPC does not survive a fork")

    monkeypatch.setattr(ExtendedGcsFileSystem, "__init__", refuse)
    options = {"gs": gcs.options, "simplecache": {"cache_storage": str(tmp_path)}} if chain else gcs.options
    listed = sp.list_shards(f"{chain}{gcs.data}/s-1.tar", storage_options=options)
    assert list(samples(listed).map(number)) == list(range(200, 220))
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "true")  # as users of zonal buckets do
    with pytest.raises(sp.ShardError, match="gRPC"):
        shards(gcs, project="another client")


def test_the_hub_is_asked_once_for_each_shard_and_alone_sees_the_token(hub, web):
    pipe = samples(shards(hub, "/s-{0..2}.tar")).map(number)
    assert len([request for request in hub.requests if "/tree/" in request.path]) == 1
    hub.requests.clear()
    assert list(pipe) == list(range(400))
    assert sorted(resolved(hub)) == ["s-0.tar", "s-1.tar", "s-2.tar"]
    assert len(hub.requests) == 3 < len(web.requests) / 2
    assert {headers["Authorization"] for headers in web.headers_seen} == {None}


def test_an_https_url_of_the_hub_is_resolved_once_to_list_it_and_once_to_read_it(hub):
    url = f"{hub.url}/datasets/team/set/resolve/main/data/s-0.tar"
    options = {"headers": {"Authorization": f"Bearer {hub.token}"}}
    pipe = samples(sp.list_shards(url, index=False, storage_options=options)).map(number)
    assert epochs(pipe, 1, workers=1) == [list(range(200))]
    assert resolved(hub) == ["s-0.tar"] * 2


def test_a_url_like_the_hubs_that_is_not_redirected_is_still_read_in_ranges(web, bulky, tmp_path):
    shutil.copytree(bulky, tmp_path / "resolve")
    assert list(samples(f"{web.url}/resolve/s-0.tar").map(number)) == list(range(200))
    ranges = [request.headers["Range"] for request in web.requests if request.path.endswith(".tar")]
    assert ranges.count(None) == 2 < len(ranges) / 3


def test_a_gated_dataset_needs_a_token_from_any_of_the_usual_places(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in str(until_error(samples(shards(hub, "/s-1.tar")))[1])
    assert list(samples(shards(hub, "/s-1.tar", token=hub.token)).map(number)) == list(range(200, 220))
    (tmp_path / "token").write_text(hub.token)  # as `hf auth login` does
    assert list(samples(shards(hub, "/s-1.tar")).map(number)) == list(range(200, 220))


def test_the_hubs_rate_limits_are_waited_out(hub, monkeypatch):
    clock, limited = FakeClock(monkeypatch.setattr), {"/api/": 200, "/datasets/": 290}

    def limit(request):
        if seconds := limited.pop("/api/" if request.path.startswith("/api/") else "/datasets/", 0):
            return 429, b"", {"RateLimit": f'"api";r=0;t={seconds}'}

    hub.fault = limit
    assert list(samples(shards(hub, "/s-1.tar")).map(number)) == list(range(200, 220))
    assert [int(pause) for pause in clock.pauses] == [200, 290]
