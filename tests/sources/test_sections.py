"""Where files are large and few, their sections are shuffled and split as shards are."""

import json
from itertools import islice

import pytest

import shardpipes as sp
from changes.runs import flat, run
from row_files import numbered_files, parquet_bytes, row_number
from support import ROOT, command, ranked, shrink_sections, write_tar

COUNT = 60_000


def number(sample):
    return int(sample["__key__"].rpartition("/")[2])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The same numbers in one file of each format, of which only the tar has an index."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in ("jsonl", "parquet", "tar")}
    numbered_files(folders["jsonl"], "jsonl", [COUNT], lambda n: f"{n:050d}")
    numbered_files(folders["parquet"], "parquet", [COUNT], row_group_size=500)
    with sp.ShardWriter(f"{folders['tar']}/%d.tar", max_count=COUNT) as writer:
        for n in range(COUNT):
            writer.write({"__key__": f"{n:05d}", "txt": str(n)})
    return folders


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def numbers(urls, size=500, **options):
    samples = sp.graph("samples", urls, **{"shuffle_buffer": 500} | options)
    return samples.map(number, seed=False).batch(size)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "tar"])
def test_one_sorted_file_is_mixed_from_the_start_and_each_rank_gets_some_of_all_of_it(large, kind):
    loader = sp.DataLoader2(numbers(large[kind]))
    first, second = (next(iter(loader)) for epoch in (0, 1) if not loader.set_epoch(epoch))
    assert min(len({n // 1000 for n in batch}) for batch in (first, second)) > 24
    assert {n // 1000 for n in first} != {n // 1000 for n in second}
    by_rank = [flat(ranked(numbers(large[kind]), rank, 3)) for rank in range(3)]
    assert min(max(own) - min(own) for own in by_rank) > 0.7 * COUNT
    assert sorted(flat(by_rank)) == list(range(COUNT))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "tar"])
def test_every_sample_comes_once_through_changes_that_cut_the_file_in_other_ways(large, kind, monkeypatch):
    seen, states = [], None
    for world_size, least, steps in (2, 1024, 9), (2, 1024, 3), (3, 5000, 7), (1, 10**6, 5), (2, 2000, None):
        monkeypatch.setattr("shardpipes._formats.sections.LEAST_SECTION", least)
        found, states = run(numbers(large[kind]), world_size, states, steps, lag=1 if steps else 0)
        seen += flat(found)
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "tar"])
@pytest.mark.parametrize("cache_size", [None, "1GB", "1KB"])
def test_a_store_gives_the_same_order_with_or_without_a_cache(large, kind, web, tmp_path, cache_size):
    web.folder, [path] = large[kind], large[kind].glob(f"*.{kind}")
    options = {"cache_dir": tmp_path / "shards", "cache_size": cache_size} if cache_size else {}
    pipe = numbers(f"{web.url}/{path.name}", interleave=4, **options)
    assert list(islice(pipe, 16)) == list(islice(numbers(path, interleave=4), 16))
    assert len(list((tmp_path / "shards").glob("*.*"))) >= (cache_size == "1GB")


def test_the_order_does_not_depend_on_a_cache_or_an_index_of_a_text(large, tmp_path, monkeypatch):
    [path], expected = large["jsonl"].glob("*.jsonl"), list(islice(numbers(large["jsonl"]), 3))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert list(islice(numbers(path), 3)) == expected
    (tmp_path / path.name).write_bytes(path.read_bytes())
    assert command("index", tmp_path / path.name).returncode == 0
    assert list(islice(numbers(tmp_path / path.name), 3)) == expected


def test_a_sample_draws_the_same_numbers_whether_or_not_its_file_is_cut(large):
    def draws(shards):
        rows = shards.load_parquet().map(lambda row, rng: (number(row), rng.integers(10**9)))
        return dict(rows.header(1500))

    whole, cut = draws(shards := sp.list_shards(large["parquet"])), {}
    for seed in range(100):
        if both := whole.keys() & (cut := draws(shards.detshuffle(seed=seed))).keys():
            break
    assert [whole[n] for n in both] == [cut[n] for n in both] != []


@pytest.mark.parametrize(
    "graph",
    [
        lambda shards: shards.load_parquet(),
        lambda shards: shards.detshuffle().header(1).load_parquet(),
        lambda shards: shards.detshuffle().map(str).load_parquet(),
        lambda shards: (rows := shards.detshuffle().load_parquet()).zip(rows).map(lambda pair: pair[0]),
    ],
)
def test_a_file_stays_whole_unless_its_list_is_only_shuffled_and_split(large, graph):
    assert graph(sp.list_shards(large["parquet"])).map(number).peek(3) == [0, 1, 2]


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
def test_a_table_that_is_saved_as_one_group_or_on_one_line_is_mixed_too(tmp_path, name):
    rows = [{"text": str(n)} for n in range(COUNT)]
    (tmp_path / name).write_bytes(parquet_bytes(rows) if name == "a.parquet" else json.dumps(rows).encode())
    batches = list(numbers(tmp_path / name))
    assert len({n // 1000 for n in batches[0]}) > 16
    assert sorted(flat(batches)) == list(range(COUNT))


def test_enough_files_stay_whole(tmp_path, monkeypatch):
    shrink_sections(monkeypatch, tmp_path)
    paths = numbered_files(tmp_path, "parquet", [20] * 32)
    assert ["sections(" in numbers(some).explain() for some in (paths, paths[1:])] == [False, True]


def test_an_epoch_that_began_with_whole_files_ends_with_them(tmp_path, monkeypatch):
    folder = tmp_path / "data"
    folder.mkdir()
    write_tar(folder / "0.tar", [(f"{n}.txt", b"") for n in range(1500)])
    shrink_sections(monkeypatch, tmp_path)
    expected, (first, states) = run(numbers(folder, 10), 1)[0], run(numbers(folder, 10), 1, None, 4)
    assert command("index", folder).returncode == 0
    second, states = run(numbers(folder, 10), 1, states, 4, on_change="raise")
    rest, states = run(numbers(folder, 10), 1, states, on_change="raise")
    assert first + second + rest == expected
    assert max(run(numbers(folder, 10), 1, states, 1, on_change="raise")[0][0]) > 600


def test_a_stored_run_finishes_in_its_own_order(tmp_path, monkeypatch):
    golden = json.loads((ROOT / "tests/golden/rows-v2.json").read_text())["jsonl"]
    shrink_sections(monkeypatch, tmp_path)
    shards = sp.list_shards(numbered_files(tmp_path, "jsonl", [14, 9, 11])).detshuffle().sharding_filter()
    rows = shards.load_by_extension(interleave=2).detshuffle(4)
    pipe = rows.map(lambda row, rng: [row["__key__"], int(rng.integers(99))])
    assert "sections(" in pipe.explain()
    assert run(pipe, 2, golden["states"], on_change="raise")[0] == golden["rest"]


def test_a_text_that_is_too_large_to_count_asks_for_an_index(large, monkeypatch, caplog):
    monkeypatch.setattr("shardpipes._formats.sections._MOST_BYTES_TO_COUNT", 1000)
    assert max(next(iter(numbers(large["jsonl"])))) < 1000
    assert "Run `shardpipes index` on them" in caplog.text


def test_a_damaged_large_file_is_reported_by_its_reader(large, tmp_path):
    [path] = large["jsonl"].glob("*.jsonl")
    (tmp_path / "a.json").write_bytes(b"[" + path.read_bytes().replace(b"\n", b",\n") + b"{")
    with pytest.raises(sp.ShardError, match="a.json.*cut short"):
        list(numbers(tmp_path / "a.json"))
    assert len(flat(numbers(tmp_path / "a.json", on_error=sp.Skip(share=1)))) == COUNT


def test_a_dry_run_says_how_well_a_file_is_mixed_within(large):
    shards = sp.list_shards(large["parquet"])
    whole, cut = (
        one.load_parquet(interleave=32).detshuffle(500).map(row_number).batch(64).dry_run()
        for one in (shards, shards.detshuffle())
    )
    assert whole.mixing_within < 4 < 20 < cut.mixing_within < cut.best_mixing_within
    assert ["To mix more" in repr(one) for one in (whole, cut)] == [True, False]
    assert "stretches of 1,000 samples" in repr(cut)
