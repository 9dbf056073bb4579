import re
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import shardpipes as sp
from support import number, samples, write_tar


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "mes données"
    folder.mkdir()
    for name in ("a-00.tar", "a-01.tar", "a-10.tar", "b-0.tgz", "b-0.parquet", "._a-00.tar"):
        (folder / name).touch()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.mark.parametrize(
    ("urls", "names"),
    [
        ("a-{00..01}.tar", "a-00.tar a-01.tar"),
        (["b-0.tgz", "a-{10,00}.tar"], "b-0.tgz a-10.tar a-00.tar"),
        ("a-{01..00}.tar::b-{0..0}.tgz", "a-01.tar a-00.tar b-0.tgz"),
        ("a-*.tar", "a-00.tar a-01.tar a-10.tar"),
        ("../**/*1*.tar", "a-01.tar a-10.tar"),
        (".", "a-00.tar a-01.tar a-10.tar b-0.tgz"),
        (Path("a-10.tar"), "a-10.tar"),
        ("~/a-0?.tar", "a-00.tar a-01.tar"),
        ("file:a-00.tar", "a-00.tar"),
    ],
    ids=str,
)
def test_what_users_type(folder, urls, names):
    assert [Path(url).name for url in sp.list_shards(urls)] == names.split()


def test_a_file_url_may_be_percent_encoded(folder):
    assert list(sp.list_shards((folder / "a-00.tar").as_uri())) == [str(folder / "a-00.tar")]


@pytest.mark.parametrize(
    ("urls", "message"),
    [
        ("c-*.tar", r"no file matches 'c-\*\.tar'"),
        ("a-{00..02}.tar", r"a-02\.tar.*It comes from 'a-\{00\.\.02\}\.tar'"),
        ("a-{00..02.tar", "do not pair up"),
        ("..", "holds no file that ends in"),
        ([], "is empty"),
        ([7], "expected a path"),
    ],
    ids=str,
)
def test_a_list_that_finds_nothing_shows_the_pattern(folder, urls, message):
    with pytest.raises(sp.ShardError, match=message):
        sp.list_shards(urls)


def test_a_windows_path_is_taken_as_typed(folder):
    names = [rf"D:\data\a-{n:02d}.tar" for n in range(2)]
    for name in names:
        (folder / name).touch()  # here, a file name with backslashes
    assert list(sp.list_shards(r"D:\data\a-{00..01}.tar")) == names


@pytest.mark.parametrize("pattern", ["a-{0..99999999999}.tar", "{0..9999}/{x,y{0..999}}.tar"])
def test_expansion_is_capped(pattern):
    with pytest.raises(sp.ShardError, match="more than 10,000,000 names"):
        sp.list_shards(pattern)


@pytest.mark.parametrize(
    ("urls", "names"),
    [
        ("DATA", "a-00.tar a-01.tar a-10.tar b-0.tgz"),
        ("DATA/", "a-00.tar a-01.tar a-10.tar b-0.tgz"),
        ("DATA/a-0*.tar", "a-00.tar a-01.tar"),
        ("DATA/a-{10,00}.tar::DATA/b-0.tgz", "a-10.tar a-00.tar b-0.tgz"),
    ],
)
def test_remote_lists(folder, s3, web, urls, names):
    web.folder = folder
    roots = [s3.upload(folder), f"simplecache::{s3.upload(folder)}", *[web.url] * (urls != "DATA")]
    for root in roots:
        assert list(sp.list_shards(urls.replace("DATA", root))) == [
            f"{root}/{name}" for name in names.split()
        ]
        with pytest.raises(sp.ShardError, match=r"no file matches .*/c\*"):
            sp.list_shards(f"{root}/c*")


def test_many_remote_shards_take_a_listing_not_a_request_each(s3):
    s3.fs.pipe({f"{s3.bucket}/é {n:03d}.tar": b"" for n in range(100)})
    assert list(sp.list_shards(s3.bucket + "/é {000..099}.tar"))[99] == f"{s3.bucket}/é 099.tar"
    assert len(s3.requests) < 5


def test_one_command_for_each_shard():
    assert list(sp.list_shards("pipe:get a::b-{0..1}.tar -")) == [
        "pipe:get a::b-0.tar -",
        "pipe:get a::b-1.tar -",
    ]


def test_only_what_the_caller_typed_is_run(folder, spool):
    write_tar(folder / "pipe:touch ran.tar", [("a.cls", b"1")])
    for urls in ("p*.tar", Path("pipe:touch ran.tar")):
        assert list(samples(urls).map(number)) == [1]
    for shards in (sp.from_iterable(["pipe:touch ran.tar"]), sp.list_shards("p*").map(lambda url: url[2:])):
        with pytest.raises(sp.ShardError, match="only if it was passed to list_shards"):
            list(shards.load_tar())
    assert not (folder / "ran.tar").exists()


def test_a_relative_path_survives_a_change_of_directory(folder, monkeypatch):
    write_tar(folder / "c.tar", [("a.cls", b"1")])
    pipe = samples("c.tar")
    monkeypatch.chdir("..")
    assert list(pipe) == [{"__key__": "a", "__url__": "c.tar", "cls": b"1"}]


def test_a_store_whose_urls_name_an_account_besides_the_path(numbered):
    """As Azure's do."""

    class Accounts(MemoryFileSystem):
        protocol = "accounts"

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + re.sub(r"^accounts://|@[^/]*", "", path).strip("/")

    fsspec.register_implementation("accounts", Accounts, clobber=True)
    Accounts().pipe("/box/data/0.tar", (numbered / "001.tar").read_bytes())
    for name in ("data", "data/*.tar", "*/0.tar"):
        assert list(sp.list_shards(f"accounts://box@us/{name}")) == ["accounts://box@us/data/0.tar"]
