from pathlib import Path

import pytest

import shardpipes as sp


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
