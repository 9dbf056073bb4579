"""Files of rows have all that tars have."""

import json
import os
from collections import Counter

import pytest
from typer.testing import CliRunner

import shardpipes as sp
from changes.runs import flat, run
from row_files import READERS, numbered_files, read, row_number
from shardpipes._cli.app import app
from support import epochs, loader, ranked, write_tar

SIZES = [23, 0, 9, 31]
EVERY = list(range(sum(SIZES)))


@pytest.fixture(params=READERS)
def extension(request):
    return request.param


@pytest.fixture
def files(extension, tmp_path):
    return numbered_files(tmp_path / "data", extension, SIZES)


def training(extension, shards, size=4, buffer=6, parse=row_number, **options):
    shards = sp.list_shards(shards).detshuffle().sharding_filter()
    return read(extension, shards, interleave=2, **options).detshuffle(buffer).map(parse).batch(size)


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_every_row_comes_once_in_the_same_order_on_any_service_and_resumes(extension, files):
    pipe = training(extension, files)
    first, second = epochs(pipe)
    assert sorted(flat(first)) == sorted(flat(second)) == EVERY
    assert first != second
    assert epochs(pipe, workers=2) == [first, second]
    sp.testing.assert_resumable(pipe, epochs=1)


def test_rows_are_parsed_in_the_workers(extension, files, monkeypatch, tmp_path):
    stage = type(read(extension, files)._info.shard_format)
    parse = stage.read_rows

    def noting(*arguments):
        (tmp_path / f"parsed by {os.getpid()}").touch()
        return parse(*arguments)

    monkeypatch.setattr(stage, "read_rows", noting)
    [batches] = epochs(training(extension, files, parse=lambda row: os.getpid()), 1, 2, "fork")
    assert {path.name for path in tmp_path.glob("parsed by *")} == {
        f"parsed by {pid}" for pid in flat(batches)
    }


@pytest.mark.parametrize("index", [False, True])
def test_ranks_share_a_single_file_and_take_equal_steps(extension, tmp_path, index):
    shards = sp.list_shards(numbered_files(tmp_path, extension, [100]), index=index and tmp_path / "index")
    pipe = training(extension, shards, 3)
    parts = [flat(ranked(pipe, rank, 3)) for rank in range(3)]
    assert sorted(sum(parts, [])) == list(range(100))
    assert sorted(map(len, parts)) == [33, 33, 34]
    if index:
        loaders = [ranked(pipe, rank, 3, uneven="pad") for rank in range(3)]
        assert [(len(one), len(list(one))) for one in loaders] == [(12, 12)] * 3


@pytest.mark.parametrize("index", [False, True])
def test_resizes_changes_and_exclusions(extension, files, tmp_path, index):
    def shards(paths):
        return sp.list_shards(paths, index=index and tmp_path / "index")

    first, states = run(training(extension, shards(files)), 2, steps=2, lag=1)
    second, states = run(training(extension, shards(files)), 3, states, 1)
    changed = training(extension, shards(files[1:]), 3, 4).exclude([f"003/{n}" for n in range(0, 31, 2)])
    rest, _ = run(changed, 2, states, workers=1)
    assert sorted(flat(rest)) == sorted(set(EVERY[23:]) - set(EVERY[32::2]) - set(flat(first, second)))


def test_a_skip_parses_no_row(extension, files):
    parsed = []
    skipping = sp.DataLoader2(
        training(extension, files, parse=lambda row: parsed.append(row) or row_number(row))
    )
    skipping.skip(14)
    assert list(skipping) == list(training(extension, files))[14:]
    assert len(parsed) == len(EVERY) - 14 * 4


@pytest.mark.parametrize("store", ["s3", "cached", "command"])
def test_remote_files_give_what_local_ones_do(extension, files, s3, tmp_path, store):
    folder = s3.upload(tmp_path / "data")
    names = [f"pipe:cat {path}" if store == "command" else f"{folder}/{path.name}" for path in files]
    options = {"cache_dir": tmp_path / "cache"} if store == "cached" else {}
    pipe = training(extension, sp.list_shards(names, index=tmp_path / "index"), **options)
    local = training(extension, sp.list_shards(files, index=tmp_path / "index"))
    first, states = run(pipe, 2, steps=3, workers=1)
    assert first + run(pipe, 2, states)[0] == [
        *run(local, 2, steps=3)[0],
        *run(local, 2, run(local, 2, steps=3)[1])[0],
    ]
    if store == "cached":
        with loader(pipe) as again:
            assert sorted(flat(again)) == EVERY
            assert again.stats()["bytes_downloaded"] < 100


@pytest.mark.parametrize("extension", ["jsonl", "json", "parquet"])
def test_a_resume_with_an_index_downloads_only_the_rest_of_a_file(extension, web):
    numbered_files(
        web.folder, extension, [4000], lambda n: f"{n} {os.urandom(1000).hex()}", row_group_size=100
    )
    command("index", web.folder / f"000.{extension}")
    pipe = read(extension, f"{web.url}/000.{extension}").map(row_number).batch(100)
    with loader(pipe) as resumed:
        resumed.load_state_dict(run(pipe, 1, steps=36)[1])
        assert flat(resumed) == list(range(3600, 4000))
        assert 800_000 < resumed.stats()["bytes_downloaded"] < 1_500_000


def test_a_file_that_was_changed_after_it_was_indexed_is_noticed(tmp_path):
    [path] = numbered_files(tmp_path, "txt", [3000], lambda n: f"{n:04d} " + "a" * 500)
    command("index", path)
    _, states = run(read("txt", path), 1, steps=2500)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[::-1]))
    with pytest.raises(sp.StateError, match="The data has changed"):
        run(read("txt", path), 1, states)
    with pytest.raises(sp.ShardError, match="does not match its index"):
        list(ranked(read("txt", sp.list_shards(path).sharding_filter()), 1, 2))
    assert "does not match its index" in command("check", path, "--workers", 0, status=1)


def test_the_commands_and_the_gallery(extension, files):
    assert "Indexed 63 samples in 4 shards" in command("index", *files)
    assert len(read(extension, files)) == 63
    assert "63 samples in 4 shards: no problems" in command("check", *files, "--workers", 0)
    report = json.loads(command("inspect", *files, "--json", "--count", "text"))
    assert (report["samples"], report["indexed"], report["counts"]) == (63, True, {str(n): 1 for n in EVERY})
    assert report["first"][1] == {"__key__": "000/1", "__url__": str(files[0]), "text": "'1'"}
    assert "000/2" in read(extension, files).peek(3)._repr_html_()


def test_the_commands_list_broken_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"n": 1}\nbroken\n\n[]\n')
    for arguments in ("check", "--workers", 0), ("inspect",):
        output = command(*arguments, tmp_path, status=1)
        assert "line 2 cannot" in output
        assert "line 4 cannot" in output


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mixture_may_have_sources_of_all_formats(tmp_path, workers):
    for number, extension in enumerate(["jsonl.gz", "jsonl", "parquet", "txt"]):
        numbered_files(tmp_path / extension, extension, [6, 4], lambda n, first=10 * number: str(first + n))
    write_tar(tmp_path / "0.tar", [(f"{n}.text", b"%d" % n) for n in range(40, 50)])
    amounts = {
        "jsonl.gz": {"repeat": 2},
        "jsonl": {"choose": 3},
        "parquet": {"choose": 7},
        "txt": {},
        "0.tar": {},
    }
    mixture = sp.mix(
        [{"shard_path": tmp_path / name, "name": name, **amount} for name, amount in amounts.items()]
    )
    pipe = sp.graph("samples", mixture).map(lambda row: (row["__source__"], row_number(row))).batch(4)
    first, states = run(pipe, 2, steps=2, workers=workers)
    counts = Counter(flat(first, run(pipe, 3, states)[0]))
    assert Counter(name for name, _ in counts) == {
        "jsonl.gz": 10,
        "jsonl": 3,
        "parquet": 7,
        "txt": 10,
        "0.tar": 10,
    }
    assert all(times == 1 + (name == "jsonl.gz") for (name, _), times in counts.items())
