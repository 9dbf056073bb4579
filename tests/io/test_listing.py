import gzip
import re
import shutil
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
    (folder / "empty").mkdir()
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
        ("empty", "holds no file that ends in"),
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


def test_a_remote_name_with_brackets_is_a_glob_only_if_nothing_has_that_name(s3):
    names = ["a[1].tar", "a1.tar", "b1.tar", "why?.tar", "whyx.tar", "set[2]/c.tar"]
    s3.fs.pipe({f"{s3.bucket}/{name}": b"" for name in names})
    typed = ["a[1].tar", "b[1].tar", "why?.tar", "b?.tar", "set[2]", "set[2]/", "set[2]/c.tar"]
    found = ["a[1].tar", "b1.tar", "why?.tar", "b1.tar", *["set[2]/c.tar"] * 3]
    listed = sp.list_shards([f"{s3.bucket}/{name}" for name in typed])
    assert list(listed) == [f"{s3.bucket}/{name}" for name in found]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("DATA/000.tar\r\n\r\nDATA/001.tar\r\n", "utf-8"),
        ("DATA/000.tar\nDATA/001.tar", "utf-8-sig"),
        ("DATA/000.tar\r\nDATA/001.tar\r\n", "utf-16"),
        ("# Entraînement\n" * 50 + "DATA/{000..001}.tar\n", "utf-8"),
        ("URL/000.tar?v=1\nURL/001.tar?v=1\n", "utf-8"),
        ("pipe:cat DATA/000.tar\npipe:cat DATA/001.tar\n", "utf-8"),
    ],
    ids=["blank lines", "bom", "utf-16", "comments", "urls", "commands"],
)
def test_a_list_of_shards_is_an_error_whose_example_works(numbered, web, tmp_path, text, encoding):
    file, web.folder = tmp_path / "train.list", numbered
    file.write_bytes(text.replace("DATA", str(numbered)).replace("URL", web.url).encode(encoding))
    with pytest.raises(sp.ShardError, match=r"train\.list.*looks like a list of shards") as caught:
        samples(sp.list_shards(str(file), index=True), on_error="skip")
    names = {"sp": sp, "Path": Path, "file": file}
    exec(str(caught.value).partition("for example: ")[2], names)
    assert list(samples(names["shards"]).map(number)) == list(range(8))


def test_a_list_of_shards_is_recognised_wherever_it_is(web, tmp_path):
    text = "name,samples\n" + "".join(f"train {n}.tar.gz,1000\n" for n in range(900))
    (tmp_path / "train.csv").write_text(text)
    (tmp_path / "train.gz").write_bytes(gzip.compress(text.encode()))
    for urls in (f"{web.url}/train.csv", f"pipe:cat {tmp_path}/train.csv", tmp_path / "train.gz"):
        with pytest.raises(sp.ShardError, match="list of shards"):
            list(samples(urls))


def test_other_files_are_not_taken_for_a_list_of_shards(tmp_path):
    write_tar(tmp_path / "shard", [("inner.tar", b"a.tar\n"), ("inner.cls", b"1")])
    (tmp_path / "notes").write_text("These are the shards.\nSee a.tar for the first.\n")
    assert list(samples(tmp_path / "shard").map(number)) == [1]
    with pytest.raises(sp.ShardError, match="starts with the text 'These are"):
        list(samples(tmp_path / "notes"))


def test_a_list_that_a_glob_has_matched_may_still_be_skipped(numbered, tmp_path):
    folder = shutil.copytree(numbered, tmp_path / "data")
    (folder / "shards.txt").write_text("000.tar\n")
    assert list(samples(f"{folder}/*", on_error="skip").map(number)) == list(range(23))


@pytest.mark.parametrize(
    ("urls", "names"),
    [
        ("${DATA}/a-{00..01}.tar", "a-00.tar a-01.tar"),
        ("${DATA}/a-${RANGE}.tar::${NESTED}", "a-00.tar a-01.tar b-0.tgz"),
        (["${DATA}/a-1*.tar", "${NESTED}"], "a-10.tar b-0.tgz"),
        ("${LITERAL}.tar", "${LITERAL}.tar"),
    ],
    ids=str,
)
def test_variables_are_filled_in_as_webdataset_does(folder, monkeypatch, urls, names):
    (folder / "${LITERAL}.tar").touch()
    for name, value in {"DATA": str(folder), "RANGE": "{00..01}", "NESTED": "${DATA}/b-0.tgz"}.items():
        monkeypatch.setenv(f"WDS_{name}", value)
    assert [Path(url).name for url in sp.list_shards(urls)] == names.split()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, r"\$\{SHARDS\} in .* variable WDS_SHARDS, which is not set\.$"),
        ({"SHARDS": "."}, "SHARDS is set, but the name needs that prefix"),
        ({"WDS_SHARDS": "${SHARDS}/more"}, "refer to each other"),
    ],
    ids=["unset", "no prefix", "endless"],
)
def test_a_variable_that_cannot_be_filled_in(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(sp.ShardError, match=message):
        sp.list_shards("${SHARDS}/a.tar")


def test_a_command_leaves_the_shells_own_variables_to_the_shell(numbered, spool, monkeypatch):
    for name, value in {"WDS_DATA": str(numbered), "TOKEN": "hunter2", "WDS_TOKEN": "another"}.items():
        monkeypatch.setenv(name, value)
    line = "pipe:test ${TOKEN}${UNSET} = hunter2 && tool=cat && ${tool} ${DATA}/000.tar"
    assert list(sp.list_shards(line)) == [line.replace("${DATA}", str(numbered))]
    assert list(samples(line).map(number)) == list(range(7))


def test_a_mixtures_paths_may_hold_variables(numbered, web, tmp_path, monkeypatch):
    web.folder = numbered
    monkeypatch.setenv("WDS_DATA", str(numbered))
    monkeypatch.setenv("WDS_SERVER", web.url)
    text = "datasets:\n- shard_path: ${DATA}/000.tar\n- shard_path: ${SERVER}/001.tar\n"
    (tmp_path / "mix.yaml").write_text(text)
    monkeypatch.setenv("WDS_MIXTURES", str(tmp_path))
    assert sorted(samples("${MIXTURES}/mix.yaml").map(number)) == list(range(8))
    monkeypatch.setenv("WDS_SERVER", "pipe:cat ")
    with pytest.raises(sp.GraphError, match="allow_commands"):
        sp.mix(tmp_path / "mix.yaml")
