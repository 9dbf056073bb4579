"""The format that the architecture page adds gets everything that tars have, with no other change."""

import gzip
import json
import re
import shutil

import pytest
from typer.testing import CliRunner

import shardpipes as sp
from shardpipes._cli.app import app
from shardpipes._formats.registry import FORMATS
from shardpipes._sources.readers.read_shards import read_shards
from support import ROOT, epochs, numbered_shards, ranked

TEXTS = [f"record {n} " * (n % 7) for n in range(90)]


@pytest.fixture(autouse=True)
def load_records():
    page = (ROOT / "docs" / "architecture.md").read_text()
    [code] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class RecordFormat" in code
    ]
    exec(code, names := {"__name__": __name__})
    FORMATS.append(names["RecordFormat"]())
    yield (
        lambda shards, **options: read_shards(shards, FORMATS[-1], **options).decode().map(lambda s: s["txt"])
    )
    FORMATS.pop()


@pytest.fixture
def folder(tmp_path):
    for number, texts in enumerate([TEXTS[:50], [], TEXTS[50:]]):
        data = b"".join(len(text).to_bytes(4) + text.encode() for text in texts)
        (tmp_path / f"{number}.rec").write_bytes(data)
    return tmp_path


def run(*arguments):
    return json.loads(
        CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout
    )


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("route", ["local", "gzip", "http", "s3"])
def test_every_route_gives_the_samples(load_records, folder, web, s3, route, indexed):
    for path in folder.glob("*.rec") if route == "gzip" else ():
        path.with_suffix(".rec.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    if indexed:
        assert run("index", folder) == {"shards": 3, "samples": 90, "problems": []}
    urls = f"{web.url}/{{0..2}}.rec" if route == "http" else s3.upload(folder) if route == "s3" else folder
    pipe = load_records(sp.list_shards(urls))
    assert list(pipe) == TEXTS
    assert epochs(pipe.batch(32), 1, workers=1) == [[TEXTS[:32], TEXTS[32:64], TEXTS[64:]]]
    assert not indexed or len(pipe) == 90


def test_ranks_share_the_samples_and_resume(load_records, folder):
    pipe = load_records(sp.list_shards(folder, index=True).detshuffle().sharding_filter()).detshuffle(5)
    shares = [list(ranked(pipe, rank, 4)) for rank in range(4)]
    assert (sorted(sum(shares, [])), list(map(len, shares))) == (sorted(TEXTS), [23, 23, 22, 22])
    sp.testing.assert_resumable(pipe.batch(16), epochs=1)


def test_damage_is_named_or_skipped(load_records, folder):
    (folder / "0.rec").write_bytes((folder / "0.rec").read_bytes()[:30])
    with pytest.raises(sp.ShardError, match="stage load_records, shard .*0.rec'.*record 2 is cut short"):
        list(load_records(sp.list_shards(folder)))
    assert list(load_records(sp.list_shards(folder), on_error="skip")) == TEXTS[:2] + TEXTS[50:]
    assert [problem["problem"] for problem in run("check", folder, "--workers", 0)["problems"]] == [
        "record 2 is cut short. Copy the file again."
    ]


def test_a_shard_that_has_changed_under_its_index_is_refused(load_records, folder):
    run("index", folder)
    (folder / "2.rec").write_bytes((folder / "2.rec").read_bytes().replace(b"record 60", b"RECORD 60"))
    with pytest.raises(sp.ShardError, match="stage load_records, .*does not match its index"):
        list(load_records(sp.list_shards(folder)))


def test_a_folder_that_also_has_tars_lists_those_alone(folder, tmp_path_factory):
    shutil.copy(numbered_shards(tmp_path_factory.mktemp("tars"), [1]) / "000.tar", folder)
    assert list(sp.list_shards(folder)) == [str(folder / "000.tar")]
