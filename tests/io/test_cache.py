import os
import shutil
import socket
import subprocess
import time

import pytest

import shardpipes as sp
from shardpipes._formats.tar.tar_format import TarFormat
from support import bulky_members, epochs, eventually, number, samples, start_script, tar_bytes, write_tar


@pytest.fixture
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def entries(cache):
    return sorted(path.read_bytes() for path in cache.glob("*.shard"))


def write(folder, name, first, count=10):
    (folder / name).parent.mkdir(exist_ok=True)
    return write_tar(folder / name, bulky_members(range(first, first + count))).read_bytes()


def read(url, cache, **options):
    return list(samples(url, cache_dir=cache, **options).map(number))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_second_epoch_downloads_no_sample(s3, bulky, bulky_indexed, cache, indexed):
    pipe = samples(s3.upload(bulky_indexed if indexed else bulky), cache_dir=cache).map(number)
    assert list(pipe) == list(range(400))
    s3.requests.clear()
    assert epochs(pipe, 1, workers=2) == [list(range(400))]
    assert s3.downloaded() == 3 * 512  # the look that shows each object to be the same


def test_namesakes_and_replaced_objects_have_entries_of_their_own(web, tmp_path, cache):
    write(tmp_path, "a/0.tar", 0), write(tmp_path, "b/0.tar", 10)
    pipe = samples(f"{web.url}/{{a,b}}/0.tar", cache_dir=cache).map(number)
    assert list(pipe) == list(pipe) == list(range(20))
    size = (tmp_path / "a/0.tar").stat().st_size
    assert len(write(tmp_path, "a/0.tar", 20)) == size
    pipe = samples(f"{web.url}/{{a,b}}/0.tar", cache_dir=cache).map(number)
    assert list(pipe) == [*range(20, 30), *range(10, 20)]


def test_the_least_recently_used_entry_goes_first(web, tmp_path, cache):
    a, b, c = (write(tmp_path, f"{name}.tar", 10 * n) for n, name in enumerate("abc"))
    (cache / "notes.txt").write_text("not ours")
    for name in "abac":
        read(f"{web.url}/{name}.tar", cache, cache_size=int(2.5 * len(b)))
    assert entries(cache) == sorted([a, c])
    assert (cache / "notes.txt").exists()


def test_a_shard_larger_than_the_cache_is_read_without_it(bulky, spool, cache):
    assert read(f"pipe:cat {bulky}/s-0.tar", cache, cache_size="1MB") == list(range(200))
    assert entries(cache) == []


def test_an_entry_that_is_being_read_stays(web, tmp_path, cache):
    a, _ = write(tmp_path, "a.tar", 0), write(tmp_path, "b.tar", 10)
    read(f"{web.url}/a.tar", cache)
    reading = iter(samples(f"{web.url}/a.tar", cache_dir=cache).map(number))
    assert next(reading) == 0
    assert read(f"{web.url}/b.tar", cache, cache_size=len(a) + 999) == list(range(10, 20))
    assert list(reading) == list(range(1, 10))
    assert entries(cache) == [a]


def test_an_error_page_is_not_kept(spool, cache):
    with pytest.raises(sp.ShardError, match="HTML"):
        read("pipe:echo '<html>Sign in</html>'", cache)
    assert entries(cache) == []


def test_a_kill_leaves_no_half_written_entry(bulky, spool, cache, tmp_path):
    shard, gate = bulky / "s-0.tar", tmp_path / "gate"
    line = f"pipe:head -c 5000000 {shard}; until [ -e {gate} ]; do sleep 0.05; done; tail -c +5000001 {shard}"
    with start_script(
        "import sys, support; list(support.samples(sys.argv[1], cache_dir=sys.argv[2]))", line, cache
    ) as job:
        eventually(lambda: any(path.stat().st_size > 4e6 for path in cache.glob("*/*.draft")))
        job.kill()
    assert entries(cache) == []
    gate.touch()
    assert read(line, cache) == list(range(200))
    assert entries(cache) == [shard.read_bytes()]
    assert not list(cache.glob("*/*.draft"))


def test_jobs_share_a_cache_that_is_too_small_for_them(web, tmp_path, cache):
    shards = [write(tmp_path, f"{n}.tar", 10 * n) for n in range(12)]
    limit = 5 * len(shards[0])
    code = """
        import sys, support, shardpipes as sp
        urls, cache, limit, seed = sys.argv[1:]
        shards = sp.list_shards(urls).detshuffle().load_tar(interleave=2, cache_dir=cache, cache_size=limit)
        print(flush=True), sys.stdin.read()
        for epoch in support.epochs(shards.group_by_key().map(support.number), 6, 1, seed=int(seed)):
            assert sorted(epoch) == list(range(120))
    """
    jobs = [
        start_script(code, f"{web.url}/{{0..11}}.tar", cache, limit, n, stdin=subprocess.PIPE)
        for n in range(3)
    ]
    assert [job.stdout.readline() for job in jobs] == ["\n"] * 3
    for job in jobs:
        job.stdin.close()
    for job in jobs:
        with job:
            assert job.wait() == 0
    assert 0 < sum(map(len, entries(cache))) <= limit
    assert set(entries(cache)) <= set(shards)


def test_a_command_in_another_directory_is_another_shard(tmp_path, spool, cache, monkeypatch):
    for name, count in (("a", 2), ("b", 3)):
        write(tmp_path, f"{name}/0.tar", 0, count)
        monkeypatch.chdir(tmp_path / name)
        assert read(sp.list_shards("pipe:cat 0.tar", index=True), cache) == list(range(count))


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date=DAY&X-Amz-Credential=DAY&X-Amz-Signature=DAY",
        "versionId=7&AWSAccessKeyId=a&Expires=DAY&Signature=DAY",
        "X-Goog-Date=DAY&X-Goog-Signature=DAY",
        "sv=2024&st=DAY&se=DAY&skt=DAY&sig=DAY",
        "Policy=DAY&Key-Pair-Id=k&Signature=DAY",
        "token=DAY",
    ],
)
def test_a_url_that_is_signed_anew_finds_its_entry(web, tmp_path, cache, query):
    shard = write(tmp_path, "a.tar", 0)
    for day in ("monday", "tuesday"):
        web.requests.clear()
        assert read(f"{web.url}/a.tar?{query.replace('DAY', day)}", cache) == list(range(10))
    assert {request.size for request in web.requests} == {512}
    assert entries(cache) == [shard]


@pytest.mark.parametrize("query", ["id=NAME&Signature=x", "token=NAME"])
def test_objects_that_differ_only_in_their_query_have_entries_of_their_own(web, tmp_path, cache, query):
    shards = {"one": write(tmp_path, "a.tar", 0), "two": write(tmp_path, "a.tar", 10)}
    assert len(shards["one"]) == len(shards["two"])
    web.fault = lambda request: (200, shards["one" if "one" in request.target else "two"], {"etag": "same"})
    urls = [f"{web.url}/a.tar?{query.replace('NAME', name)}" for name in shards]
    assert [read(url, cache) for url in urls] == [list(range(10)), list(range(10, 20))]


def test_another_hosts_folder_stays_though_its_lock_looks_free(web, tmp_path, cache, monkeypatch):
    """A copy of a live folder has a free lock, as that folder has where each host's locks are its own."""
    a, _ = write(tmp_path, "a.tar", 0), write(tmp_path, "b.tar", 10)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        read(f"{web.url}/a.tar", cache)
        reading = iter(samples(f"{web.url}/a.tar", cache_dir=cache))
        next(reading)
    shared = shutil.copytree(cache, tmp_path / "shared")
    [theirs] = shared.glob("process-*")
    assert read(f"{web.url}/b.tar", shared, cache_size=len(a) + 999) == list(range(10, 20))
    assert (theirs.exists(), entries(shared)) == (True, [a])
    for path in [theirs, *theirs.iterdir()]:
        os.utime(path, (time.time() - 25 * 3600,) * 2)
    read(f"{web.url}/b.tar", shared, cache_size=len(a) + 999)
    assert (theirs.exists(), entries(shared)) == (False, [(tmp_path / "b.tar").read_bytes()])


def test_another_job_may_use_an_entry_while_this_one_scans_it(web, tmp_path, cache, monkeypatch):
    write(tmp_path, "a.tar", 0)
    assert read(f"{web.url}/a.tar", cache) == list(range(10))
    [entry], scan = cache.glob("*.shard"), TarFormat.scan

    def scan_while_it_is_used(*arguments):
        os.utime(entry, ns=(1, 1))  # as a job does to mark it as recently used
        return scan(*arguments)

    monkeypatch.setattr(TarFormat, "scan", scan_while_it_is_used)
    assert read(f"{web.url}/a.tar", cache) == list(range(10))
    assert entry.stat().st_mtime_ns == 1


@pytest.mark.parametrize(
    "line", ["cat $SPLIT/0.tar", "sh ./fetch", "cat $(cat chosen)/0.tar", "cat latest/0.tar"]
)
def test_a_command_whose_meaning_changes_gets_an_entry_for_each(tmp_path, spool, cache, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "a/0.tar", 0), write(tmp_path, "b/0.tar", 10)
    (tmp_path / "fetch").write_text("cat $SPLIT/0.tar")
    for split, first in [("a", 0), ("b", 10), ("a", 0)]:
        monkeypatch.setenv("SPLIT", split)
        (tmp_path / "chosen").write_text(split)
        shutil.copytree(split, "latest", dirs_exist_ok=True)
        assert read(f"pipe:{line}", cache) == list(range(first, first + 10))
    assert len(entries(cache)) == 2


def test_a_variable_tells_apart_outputs_that_start_alike(tmp_path, spool, cache, monkeypatch):
    for count in (50, 60):
        write(tmp_path, f"{count}.tar", 0, count)
        monkeypatch.setenv("COUNT", str(count))
        assert read(f"pipe:cat {tmp_path}/$COUNT.tar", cache) == list(range(count))


def test_a_cached_command_is_stopped_after_its_first_bytes(bulky, tmp_path, spool, cache, monkeypatch):
    line = f"pipe:cat {bulky}/s-0.tar && echo >> {tmp_path}/finished"
    for job in ("1", "2"):
        monkeypatch.setenv("JOB", job)
        assert read(line, cache) == list(range(200))
    assert (tmp_path / "finished").read_text() == "\n"


@pytest.mark.parametrize("differs", ["header", "time"])
def test_objects_that_a_servers_version_cannot_tell_apart(web, cache, differs):
    """They also have the same size and the same first header."""
    for text in (b"one", b"two"):
        answer = 200, tar_bytes([("a.txt", text)]), {"etag": "same"} if differs == "header" else {}
        web.fault = lambda request, answer=answer: answer
        options = {"headers": {"X-Team": text.decode()}} if differs == "header" else None
        shards = sp.list_shards(f"{web.url}/a.tar", index=False, storage_options=options)
        assert [sample["txt"] for sample in samples(shards, cache_dir=cache)] == [text]
