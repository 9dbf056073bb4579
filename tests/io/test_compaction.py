"""A stage that drops most samples does not multiply the spool that a later shuffle needs."""

import gzip

import pytest

import shardpipes as sp
from shardpipes._io.compaction import Compactor
from support import fingerprints, number, ranked, samples, tar_bytes, write_tar

SAMPLES = 6400


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """16 MB of samples as plain and as compressed shards, and captions for every twentieth."""
    root = tmp_path_factory.mktemp("sparse")
    for name in ("plain", "gzip", "captions"):
        (root / name).mkdir()
    for shard in range(2):
        numbers = range(shard * SAMPLES // 2, (shard + 1) * SAMPLES // 2)
        fields = {n: {"cls": b"%d" % n, "bin": n.to_bytes(4) * 250} for n in numbers}
        data = tar_bytes([(f"{n:05d}.{name}", value) for n in numbers for name, value in fields[n].items()])
        (root / "plain" / f"{shard}.tar").write_bytes(data)
        (root / "gzip" / f"{shard}.tar").write_bytes(gzip.compress(data, 0))
        write_tar(root / "captions" / f"{shard}.tar", [(f"{n:05d}.txt", b"words") for n in numbers[::20]])
    return root


@pytest.fixture
def tight(spool, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_SPOOL_SIZE", "8MB")


def twentieth(sample):
    return number(sample) % 20 == 0


THINNED = {
    "filter": lambda shards, root: (samples(shards).filter(twentieth), 1),
    "filter of members": lambda shards, root: (
        shards.load_tar().filter(lambda member: int(member["name"][:5]) % 20 == 0).group_by_key(),
        1,
    ),
    "slice": lambda shards, root: (samples(shards).slice(0, None, 20), 1),
    "join": lambda shards, root: (samples(shards).join(root / "captions", missing="skip"), 1),
    "late split": lambda shards, root: (samples(shards).sharding_filter(), 20),
    "shared shards": lambda shards, root: (samples(shards.sharding_filter()).cycle(2), 40),
}


@pytest.mark.parametrize(("kind", "workers"), [*((kind, 0) for kind in THINNED), ("filter", 2)])
def test_the_survivors_of_compressed_shards_fit_a_small_spool(folders, tight, kind, workers, caplog):
    caplog.set_level("ERROR", "shardpipes")
    found = []
    for name in ("plain", "gzip"):
        pipe, world_size = THINNED[kind](sp.list_shards(folders / name), folders)
        with ranked(fingerprints(pipe.detshuffle()), 0, world_size, workers) as running:
            found.append(list(running))
    assert found[0] == found[1]
    assert len(found[0]) >= SAMPLES // 40


@pytest.fixture
def copies(monkeypatch):
    """Has an entry for each sample that has been copied."""
    made, copy = [], Compactor._copy
    monkeypatch.setattr(Compactor, "_copy", lambda *arguments: made.append(1) or copy(*arguments))
    return made


def test_the_survivors_of_indexed_remote_shards_are_copied_too(web, bulky_indexed, copies):
    web.folder = bulky_indexed
    remote, local = (
        fingerprints(samples(urls).filter(twentieth).detshuffle())
        for urls in (f"{web.url}/s-{{0..2}}.tar", bulky_indexed)
    )
    assert list(remote) == list(local)
    assert len(copies) > 10


def test_samples_are_hardly_copied_when_most_are_kept(folders, tight, copies):
    kept = samples(folders / "gzip").filter(lambda s: s["__key__"][-2:] != "00", seed=False)
    assert len(list(kept)) == SAMPLES * 99 // 100
    assert len(copies) < SAMPLES // 100
