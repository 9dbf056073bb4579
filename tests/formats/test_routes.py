"""Where the shards are changes no batch."""

import gzip
import json
import random
import zlib
from itertools import islice

import fsspec
import pytest

import shardpipes as sp
from support import contents, epochs, fingerprints, loader, number, samples

NAMES = "s-{0..2}.tar"


def training(urls, storage_options=None, **options):
    return (
        sp.list_shards(urls, storage_options=storage_options)
        .detshuffle()
        .sharding_filter()
        .load_tar(interleave=2, **options)
        .group_by_key()
        .detshuffle(40)
        .map(lambda sample: (number(sample), zlib.crc32(sample["bin"]), random.random()))
        .batch(16)
    )


@pytest.fixture(
    params=["s3", "s3 options", "http", "http no ranges", "http options", "pipe", "gzip", "chain", "memory"]
)
def route(request, s3, web, tmp_path):
    """A function from a folder of shards to the arguments of `list_shards`."""

    def publish(folder):
        kind, web.folder = request.param, folder
        web.ranges = kind != "http no ranges"
        if kind == "gzip":
            web.folder = tmp_path
            for shard in folder.glob("*.tar"):
                (tmp_path / shard.name).write_bytes(gzip.compress(shard.read_bytes(), 0))
        if kind == "memory":
            fsspec.filesystem("memory").put(f"{folder}/", f"/{tmp_path.name}", recursive=True)
            return f"memory://{tmp_path.name}/{NAMES}", None
        if kind == "pipe":
            return f"pipe:cat {folder}/{NAMES}", None
        if kind == "chain":
            return f"simplecache::{s3.upload(folder)}/{NAMES}", {
                "simplecache": {"cache_storage": str(tmp_path)}
            }
        if kind.startswith("s3"):
            return f"{s3.upload(folder)}/{NAMES}", {"requester_pays": False} if "options" in kind else None
        return f"{web.url}/{NAMES}", {"client_kwargs": {"trust_env": False}} if "options" in kind else None

    return publish


@pytest.mark.parametrize("indexed", [False, True])
def test_every_route_gives_the_local_batches(route, bulky, bulky_indexed, indexed):
    expected = epochs(training(bulky))
    assert sorted(item[0] for batch in expected[0] for item in batch) == list(range(400))
    pipe = training(*route(bulky_indexed if indexed else bulky))
    assert epochs(pipe, 1) == expected[:1]
    assert epochs(pipe, 2, workers=2) == expected


def test_a_cold_and_a_warm_cache_give_the_local_batches(route, bulky, tmp_path):
    pipe = training(*route(bulky), cache_dir=tmp_path / "cache")
    assert epochs(pipe, 2, workers=2) == epochs(training(bulky))
    assert len(list((tmp_path / "cache").glob("*.shard"))) == 3


def test_spawned_workers_read_s3(s3, bulky):
    assert epochs(training(s3.upload(bulky)), 1, 2, "spawn") == epochs(training(bulky), 1)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_state_from_local_files_resumes_on_s3(s3, bulky, bulky_indexed, indexed):
    local = loader(training(bulky))
    list(islice(local, 20))
    with loader(training(s3.upload(bulky_indexed if indexed else bulky)), 2) as remote:
        remote.load_state_dict(json.loads(json.dumps(local.state_dict())))
        assert list(remote) == list(training(bulky))[20:]
    if indexed:
        assert s3.downloaded() < 90 * 33_000


@pytest.mark.parametrize("indexed", [False, True])
def test_an_epoch_downloads_the_data_once(s3, bulky, bulky_indexed, indexed):
    epochs(training(s3.upload(bulky_indexed if indexed else bulky)), 1, workers=2)
    assert 0.97 < s3.downloaded() / sum(shard.stat().st_size for shard in bulky.iterdir()) < 1.01


@pytest.mark.parametrize("workers", [0, 2])
def test_with_offsets_a_selection_by_key_downloads_little_else(s3, bulky_indexed, workers):
    chosen = samples(s3.upload(bulky_indexed)).filter(lambda sample: sample["__key__"].endswith("07"))
    assert sorted(epochs(chosen.detshuffle(9).map(number), 1, workers)[0]) == [7, 107, 207, 307]
    assert s3.downloaded() < 0.05 * 400 * 30_000


@pytest.mark.parametrize("workers", [0, 2])
def test_with_offsets_a_filter_may_still_read_fields(s3, bulky_indexed, workers):
    def wanted(sample):
        try:
            return sample["__key__"] < "00030" or number(sample) % 50 == 0
        except Exception:
            return False

    pipe = samples(s3.upload(bulky_indexed)).filter(wanted).map(number)
    assert epochs(pipe, 1, workers) == [[*range(30), *range(50, 400, 50)]]


def test_the_first_batch_of_indexed_shards_takes_few_requests(s3, tmp_path):
    with sp.ShardWriter(f"{tmp_path}/data/%d.tar", max_count=2000) as writer:
        for n in range(8000):
            writer.write({"__key__": str(n), "cls": n})
    shards = sp.list_shards(s3.upload(tmp_path / "data"))
    s3.requests.clear()
    next(iter(shards.load_tar(interleave=4).group_by_key().detshuffle(8000).batch(8)))
    paths = [request.path for request in s3.requests]
    assert sum(path.endswith(".offsets") for path in paths) == 4
    assert sum(path.endswith(".tar") for path in paths) <= 4 * 3 + 8


def test_references_to_ranges_survive_any_stage(web, bulky_indexed):
    def graph(urls):
        some = samples(urls).slice(195, 207)
        return (
            some.header(5).detshuffle().zip(some.resample(5)).batch(2).compose(iter).unbatch().flatmap(list)
        )

    web.folder = bulky_indexed
    assert contents(graph(f"{web.url}/{NAMES}")) == contents(graph(bulky_indexed))
    sp.testing.assert_resumable(fingerprints(graph(f"{web.url}/{NAMES}")), epochs=1)


def test_the_first_sample_comes_before_the_shard_has_arrived(tmp_path, bulky, spool):
    """The command cannot end before the test lets it."""
    shard, gate = bulky / "s-0.tar", tmp_path / "gate"
    line = f"pipe:head -c 5000000 {shard}; until [ -e {gate} ]; do sleep 0.05; done; tail -c +5000001 {shard}"
    numbers = iter(samples(line, whole_shards=False).map(number))
    assert list(islice(numbers, 100)) == list(range(100))
    gate.touch()
    assert list(numbers) == list(range(100, 200))


def test_http_takes_headers_and_a_login(web, bulky):
    web.folder = bulky
    url = web.url.replace("//", "//me:p%40ss@") + "/s-1.tar?version=2"
    shards = sp.list_shards(url, storage_options={"headers": {"X-Team": "vision"}})
    assert list(shards.load_tar().group_by_key().map(number)) == list(range(200, 220))
    assert {(h["Authorization"], h["X-Team"]) for h in web.headers_seen} == {("Basic bWU6cEBzcw==", "vision")}
