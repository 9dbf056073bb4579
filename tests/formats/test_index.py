import gzip
import json
import os
import shutil

import pytest

import shardpipes as sp
from support import ROOT, command, contents, number, numbered_shards, samples, write_tar

GOLDEN = ROOT / "tests/golden/index-v1"


def counted(urls, **options):
    return sp.list_shards(urls, **options).load_tar().group_by_key().map(number)


def write(path, numbers):
    with sp.TarWriter(path, overwrite=True) as writer:
        for n in numbers:
            writer.write({"__key__": f"{n:05d}", "cls": n})


def test_with_counts_the_length_is_exact_and_the_order_the_same(bulky, bulky_indexed):
    def graph(urls, **options):
        shards = sp.list_shards(urls, **options).detshuffle().sharding_filter()
        return shards.load_tar().group_by_key().detshuffle(9).map(number).batch(7)

    assert len(graph(bulky_indexed)) == 58
    assert list(graph(bulky_indexed)) == list(graph(bulky))
    for unknown in (graph(bulky), graph(bulky_indexed, index=False)):
        with pytest.raises(TypeError, match="shardpipes index"):
            len(unknown)


def test_an_index_is_not_advised_for_shards_that_have_one(bulky_indexed):
    pipe = sp.list_shards(bulky_indexed).sharding_filter().load_tar().group_by_key().decode(on_error="skip")
    loader = sp.DataLoader2(pipe, reading_service=sp.DistributedReadingService(rank=0, world_size=2))
    for ask, kind in ((len, TypeError), (list, sp.GraphError)):
        with pytest.raises(kind, match='on_error="skip"') as caught:
            ask(loader)
        assert "index" not in str(caught.value).lower()


def test_the_length_follows_stages_on_shards(bulky_indexed):
    shards = sp.list_shards(bulky_indexed)
    for some in (shards.resample(4), shards.detshuffle().header(2), shards.filter(lambda url: "s-1" in url)):
        pipe = some.load_tar().group_by_key()
        assert len(pipe) == sum(1 for _ in pipe)


@pytest.mark.parametrize("route", ["local", "pipe", "s3", "http query"])
def test_index_true_scans_once_and_writes_nothing_beside_the_data(s3, web, tmp_path, caplog, route):
    web.folder = folder = numbered_shards(tmp_path / "data", [3, 0, 4])
    names = "00{0..2}.tar"
    urls = {"local": folder, "pipe": f"pipe:cat {folder}/{names}", "http query": f"{web.url}/{names}?sig=1"}
    urls = urls.get(route) or s3.upload(folder)
    for _ in range(2):
        pipe = counted(urls, index=True)
        assert (len(pipe), list(pipe)) == (7, list(range(7)))
    assert caplog.text.count("Counting the samples of 3 shard") == 1
    assert len(list(folder.iterdir())) == 3


def test_an_index_may_live_in_another_place(s3, tmp_path, caplog):
    folders = [numbered_shards(tmp_path / "a", [3]), numbered_shards(tmp_path / "b", [4])]
    for place in (tmp_path / "place", f"{s3.bucket}/place"):
        assert command("index", *folders, "--out", place).returncode == 0
        assert len(counted(folders, index=place)) == 7
    assert "Counting" not in caplog.text


def test_a_scanned_shard_that_changes_is_scanned_again(tmp_path):
    assert len(counted(numbered_shards(tmp_path, [2]), index=True)) == 2
    assert len(counted(numbered_shards(tmp_path, [3]), index=True)) == 3


def test_a_shard_of_another_size_loses_its_count_with_a_warning(tmp_path, caplog):
    write(tmp_path / "000.tar", range(2))
    pipe = counted(numbered_shards(tmp_path, [9]))
    assert list(pipe) == list(range(9))
    assert "grown since they were indexed" in caplog.text


def test_indexing_again_forgets_a_shard_that_has_been_cut(tmp_path, caplog):
    for name in ("a.tar", "b.tar"):
        write(tmp_path / name, range(4))
    os.truncate(tmp_path / "b.tar", 2100)
    assert command("index", tmp_path).returncode == 1
    assert list(json.loads((tmp_path / "shardpipes-index/counts.json").read_text())["shards"]) == ["a.tar"]
    with pytest.raises(sp.ShardError, match="b.tar"):
        list(counted(tmp_path))
    assert "changed since" not in caplog.text


@pytest.mark.parametrize("route", ["local", "http"])
@pytest.mark.parametrize("names", ["abc", "a", "ba", "ax"])
def test_a_replacement_of_the_same_size_is_noticed(web, tmp_path, route, names):
    shard = write_tar(tmp_path / "a.tar", [(f"{name}.cls", b"1") for name in "ab"])
    size = shard.stat().st_size
    assert command("index", shard).returncode == 0
    assert write_tar(shard, [(f"{name}.cls", b"1") for name in names]).stat().st_size == size
    with pytest.raises(sp.ShardError, match="does not match its index"):
        list(samples(shard if route == "local" else f"{web.url}/a.tar").filter(lambda sample: False))


def test_counts_that_one_writer_overwrote_are_found_again(tmp_path):
    write(tmp_path / "a.tar", range(2))
    counts = (tmp_path / "shardpipes-index/counts.json").read_bytes()
    write(tmp_path / "b.tar", range(2, 5))
    (tmp_path / "shardpipes-index/counts.json").write_bytes(counts)
    assert len(counted(tmp_path)) == 5


@pytest.mark.parametrize("name", ["counts.json", "a.tar.offsets"])
def test_a_damaged_index_is_ignored_with_a_warning(tmp_path, caplog, name):
    write(tmp_path / "a.tar", range(5))
    file = tmp_path / "shardpipes-index" / name
    file.write_bytes(file.read_bytes()[:-3])
    assert list(counted(tmp_path)) == list(range(5))
    assert "is damaged" in caplog.text


def test_an_index_of_a_later_version_says_so(tmp_path):
    write(tmp_path / "a.tar", range(5))
    counts = tmp_path / "shardpipes-index/counts.json"
    counts.write_text(json.dumps(json.loads(counts.read_text()) | {"version": 2}))
    with pytest.raises(sp.ShardError, match="version 2.*Upgrade"):
        counted(tmp_path)


def test_compressed_shards_get_counts(tmp_path, spool):
    shard = numbered_shards(tmp_path, [5]) / "000.tar"
    shard.write_bytes(gzip.compress(shard.read_bytes()))
    assert command("index", shard).returncode == 0
    assert (len(counted(shard)), list(counted(shard))) == (5, list(range(5)))


def test_another_key_rule_does_not_use_the_index(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.1.cls", b"1"), ("a.2.cls", b"2")])
    shards = sp.list_shards(shard, index=True).load_tar()
    assert (len(shards.group_by_key()), list(shards.group_by_key("last_dot").map(number))) == (1, [1, 2])


def test_an_img2dataset_folder(s3, tmp_path):
    for name, count in {"00000": 3, "00001": 0, "00007": 2}.items():
        write_tar(tmp_path / f"{name}.tar", [(f"{name}{n}.cls", b"%d" % n) for n in range(count)])
        (tmp_path / f"{name}.parquet").write_bytes(b"PAR1")
        (tmp_path / f"{name}_stats.json").write_text(json.dumps({"count": 9, "successes": count}))
    for folder in (tmp_path, s3.upload(tmp_path)):
        assert (len(counted(folder)), list(counted(folder))) == (5, [0, 1, 2, 0, 1])
    (tmp_path / "00007_stats.json").write_text('{"successes": 1}')
    with pytest.raises(sp.ShardError, match="it has 2 samples, but .*_stats.json says 1"):
        list(counted(tmp_path))


def test_the_golden_index_with_a_compressed_page_still_opens(tmp_path, caplog):
    with sp.TarWriter(tmp_path / "long.tar", index=False) as writer:
        for n in range(300):
            writer.write({"__key__": f"{n:03d}", "cls": n})
    shutil.copytree(GOLDEN.with_name("index-v1-long"), tmp_path / "shardpipes-index")
    assert list(samples(tmp_path).decode().to_tuple("cls")) == [(n,) for n in range(300)]
    assert not caplog.text
    (tmp_path / "long.tar").write_bytes((tmp_path / "long.tar").read_bytes().replace(b"100.cls", b"010.cls"))
    with pytest.raises(sp.ShardError, match="does not match its index"):
        list(samples(tmp_path))


def test_the_golden_shard_and_index_still_open(tmp_path, caplog):
    """Users have these on disk. If this fails, the index needs a new version and a migration."""
    pipe = samples(GOLDEN)
    assert len(pipe) == 2
    assert contents(pipe.decode()) == [{"__key__": "a", "cls": 1, "txt": "one"}, {"__key__": "é/b", "cls": 2}]
    assert not caplog.text
    assert pipe.save(tmp_path / "golden-%d.tar")
    assert (tmp_path / "golden-0.tar").read_bytes() == (GOLDEN / "golden-0.tar").read_bytes()
    moved = shutil.copytree(GOLDEN, tmp_path / "moved")
    (moved / "golden-0.tar").write_bytes((GOLDEN / "golden-0.tar").read_bytes().replace(b"a.txt", b"b.txs"))
    with pytest.raises(sp.ShardError, match="does not match its index"):  # so the offsets are in use
        list(samples(moved))
