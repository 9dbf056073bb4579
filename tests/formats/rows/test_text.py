"""JSONL and text files as people save them."""

import gzip
import json
import math
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes._io.compression import zstd_module
from support import contents, epochs, loader, ranked, until_error

ROWS = [
    {"text": "café\u2028two", "n": 1},
    {"text": 'a "quoted" {brace}\\', "n": [2]},
    {"text": "\x85", "n": None},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
BOM = b"\xef\xbb\xbf"


def saved(lines, ending="\n"):
    return "".join(line + ending for line in lines).encode()


def with_long_window(data):
    zstd = zstd_module()
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


WAYS = {
    "clean": saved,
    "a byte order mark": lambda lines: BOM + saved(lines),
    "a byte order mark on a line of its own": lambda lines: BOM + b"\r\n" + saved(lines),
    "CRLF": lambda lines: saved(lines, "\r\n"),
    "carriage returns": lambda lines: saved(lines, "\r"),
    "carriage returns, blank lines and gzip": lambda lines: gzip.compress(saved(lines, "\r \r")[:-3]),
    "zstd with a long window": lambda lines: with_long_window(saved(lines)),
    "blank lines": lambda lines: b"\n" + saved(lines, "\n\n \t\r\n") + b"  ",
    "no final newline": lambda lines: saved(lines)[:-1],
    "gzip": lambda lines: gzip.compress(saved(lines)),
    "gzip files joined": lambda lines: b"".join(gzip.compress(BOM + saved([line])) for line in lines),
}


def rows_of(path, data, stage="load_jsonl", **options):
    path.write_bytes(data)
    return getattr(sp.list_shards(path), stage)(**options)


def keyed(rows, name="a"):
    return [{"__key__": f"{name}/{number}", **row} for number, row in enumerate(rows)]


@pytest.mark.parametrize("way", WAYS)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, way):
    pipe = rows_of(tmp_path / "a.jsonl", WAYS[way](LINES))
    assert contents(pipe) == contents(next(iter(pipe.batch(9)))) == keyed(ROWS)
    chosen = rows_of(tmp_path / "a.jsonl", WAYS[way](LINES), columns="missing;n")
    assert contents(chosen) == contents(next(iter(chosen.batch(9)))) == keyed({"n": row["n"]} for row in ROWS)
    texts = ["  indented\u2028", "é\x0c", "last"]
    lines = rows_of(tmp_path / "a.txt", WAYS[way](texts), "load_lines")
    assert contents(lines) == keyed({"text": text} for text in texts)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_the_encoding_can_be_named(tmp_path, encoding):
    data = '{"text": "é"}\r\n{"text": "b"}\r\n'.encode(encoding)
    assert contents(rows_of(tmp_path / "a.jsonl", data, encoding=encoding)) == keyed(
        [{"text": "é"}, {"text": "b"}]
    )
    if encoding != "utf-8-sig":
        with pytest.raises(sp.PipeError, match="encoding="):
            list(rows_of(tmp_path / "a.jsonl", data))


def test_all_that_pythons_json_writes_is_read(tmp_path):
    values = [float("nan"), float("inf"), 2**70, "\ud800", None]
    pipe = rows_of(tmp_path / "a.jsonl", saved(json.dumps({"x": value}) for value in values))
    [nan, *others] = (row["x"] for row in next(iter(pipe.batch(9))))
    assert math.isnan(nan)
    assert others == values[1:]


def test_a_rows_own_key_and_url_are_kept_under_other_names(tmp_path):
    [row] = rows_of(tmp_path / "a.jsonl", b'{"__key__": "k", "__url__": "u"}')
    assert row == {
        "__key__": "a/0",
        "__url__": str(tmp_path / "a.jsonl"),
        "__row_key__": "k",
        "__row_url__": "u",
    }


json_values = st.recursive(
    st.none() | st.integers() | st.text('ab{}[]",\\\n é', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('k{"\\', max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=60)
@given(
    st.lists(st.dictionaries(st.sampled_from("xyz"), json_values), max_size=12),
    st.sampled_from(["\n", "\r", None, 0, 2]),
    st.integers(1, 40),
    st.integers(1, 3),
)
def test_rows_are_found_wherever_the_stretches_end(tmp_path_factory, rows, indent, stretch, world_size):
    folder = tmp_path_factory.mktemp("stretches")
    text = indent.join(map(json.dumps, rows)) if type(indent) is str else json.dumps(rows, indent=indent)
    (folder / "a.json").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardpipes._formats.rows.text.CHUNK_BYTES", stretch)
        patch.setattr("shardpipes._formats.rows.text.CHECKED_BYTES", 1)
        patch.setattr("shardpipes._formats.rows.splitters._STEP", 7)
        pipe = sp.list_shards(folder / "a.json", index=folder / "index").sharding_filter().load_jsonl()
        found = [row for rank in range(world_size) for row in ranked(pipe, rank, world_size)]
    assert contents(found) == keyed(rows)


BROKEN = {
    "cut short": (b'{"text": "unfini', "not JSON .Unterminated string"),
    "two objects": (b'{"text": "a"}{"text": "b"}', "Extra data"),
    "several lines": (b"{", "goes on over several lines"),
    "no object": (b'["a"]', "a list, and not a JSON object"),
    "wrong bytes": (b'{"text": "\xe9"}', "byte 10 is not utf-8"),
    "too deep": (b'{"text": ' + b"[" * 100_000, "limit of 200 levels"),
}


@pytest.mark.parametrize("columns", [None, "text"])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_line_raises_with_its_number_or_is_skipped_and_counted(tmp_path, fault, columns):
    data = b'{"text": "a"}\n\n' + BROKEN[fault][0] + b'\n{"text": "b"}\n'
    given, error = until_error(rows_of(tmp_path / "a.jsonl", data, columns=columns), sp.SampleError)
    assert (len(given), error.url, error.key) == (1, str(tmp_path / "a.jsonl"), "a/1")
    assert re.search(f"line 3 cannot be read: .*{BROKEN[fault][1]}", str(error))
    pipe = rows_of(tmp_path / "a.jsonl", data, columns=columns, on_error="skip").to_tuple("text").batch(5)
    with loader(pipe) as skipping:
        assert list(skipping) == [[("a",), ("b",)]]
        assert skipping.stats()["skipped"] == {"load_jsonl": 1}


def test_a_row_that_lacks_a_chosen_field_is_broken(tmp_path):
    with pytest.raises(sp.SampleError, match=r"line 2 .* no field 'text'. Did you mean 'Text'"):
        list(rows_of(tmp_path / "a.jsonl", b'{"text": 1}\n{"Text": 2}', columns="text").batch(2))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("filtered", [False, True])
def test_a_run_that_a_broken_line_has_stopped_goes_on_with_skipping(tmp_path, workers, filtered):
    data = saved("broken" if n in (40, 44, 51) else json.dumps({"n": n}) for n in range(90))

    def pipe(on_error):
        rows = rows_of(tmp_path / "a.jsonl", data, on_error=on_error).sharding_filter()
        rows = rows.filter(lambda row: row["n"] >= 0) if filtered else rows
        return rows.detshuffle(20).map(lambda row: row["n"]).batch(4)

    with loader(pipe("raise"), workers) as stopped:
        first, _ = until_error(stopped, sp.SampleError)
        state = stopped.state_dict()
    with loader(pipe("skip"), workers) as skipping:
        skipping.load_state_dict(state)
        assert first + list(skipping) == epochs(pipe("skip"), 1)[0]
    assert first
    assert sorted(sum(pipe("skip"), [])) == sorted(set(range(90)) - {40, 44, 51})


CUT = {
    "a.jsonl.gz": (gzip.compress(saved(LINES), 0)[:-20], 2, "at line 3, the gzip data is cut short"),
    "a.json": (json.dumps(ROWS, indent=0).encode()[:-9], 2, "at line 11, .* cut short"),
    "b.json": (b'[{"n": 1},\n 2, {"n": 3}]', 1, "at line 1, .* something other than objects"),
    "empty.jsonl.gz": (b"", 0, "it is empty"),
    "lfs.jsonl": (b"version https://git-lfs.github.com/spec/v1\n", 0, "a Git LFS pointer"),
    "wide.jsonl": ('{"n": 1}\n{"n": 2}\n'.encode("utf-16"), 0, "encoding='utf-16'"),
    "two.json": (b'[{"n": 1}]\n[{"n": 2}]', 1, "another array"),
}


@pytest.mark.parametrize("name", CUT)
def test_a_damaged_file_raises_after_its_whole_rows_or_is_skipped_and_counted(tmp_path, name):
    data, whole, words = CUT[name]
    given, error = until_error(rows_of(tmp_path / name, data))
    assert (len(given), error.url) == (whole, str(tmp_path / name))
    assert re.search(words, str(error))
    (tmp_path / "good.jsonl").write_text("{}")
    with loader(
        sp.list_shards([tmp_path / name, tmp_path / "good.jsonl"]).load_jsonl(on_error="skip")
    ) as skipping:
        assert list(skipping)[:-1] == given
        assert skipping.stats()["skipped"] == {"load_jsonl": 1}


def test_a_line_over_the_limit_is_refused_without_reading_to_its_end(tmp_path):
    with open(tmp_path / "a.jsonl", "wb") as file:
        file.write(b'{"n": 1}\n{"text": "' + b"a" * 1000)
        file.truncate(64 << 30)  # the rest of the line is a hole in the file
    given, error = until_error(sp.list_shards(tmp_path / "a.jsonl").load_jsonl())
    assert len(given) == 1
    assert "at line 2, a row is longer than the limit of 64 MiB" in str(error)


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(lines):
        pipe = rows_of(tmp_path / "a.txt", (b"a" * 99 + b"\n") * lines, "load_lines")
        tracemalloc.start()
        try:
            assert sum(map(len, pipe.batch(500))) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(150_000) < 1.1 * peak(15_000)


@pytest.mark.parametrize("stretch", [3, 1000])
def test_a_nul_or_a_stray_carriage_return_stays_in_its_line(tmp_path, monkeypatch, stretch):
    monkeypatch.setattr("shardpipes._formats.rows.text.CHUNK_BYTES", stretch)
    texts = ["\0a\rb\rc, which ends after the first stretch", "d\0", "e\rf"]
    pipe = rows_of(tmp_path / "a.txt", saved(texts)[:-1], "load_lines")
    assert contents(pipe) == keyed({"text": text} for text in texts)


def test_lines_that_end_in_carriage_returns_are_numbered_in_errors(tmp_path):
    with pytest.raises(sp.SampleError, match="key 'a/1': line 3 cannot be read"):
        list(rows_of(tmp_path / "a.jsonl", b"{}\r\rbroken\r"))


def test_a_list_of_web_pages_is_text_and_a_list_of_shards_is_not(tmp_path):
    assert (
        len(list(rows_of(tmp_path / "a.txt", b"https://a.example/1\nhttps://b.example\n", "load_lines"))) == 2
    )
    with pytest.raises(sp.ShardError, match="list of shards"):
        rows_of(tmp_path / "a.txt", b"s3://bucket/0.parquet\ns3://bucket/1.parquet\n", "load_lines")


@pytest.mark.parametrize("columns", [None, "x"])
def test_lists_become_arrays_only_where_no_number_changes(tmp_path, columns):
    arrays = {"int64": [[1, -2], [3, 2**62]], "uint64": [2**63 + 1, 5], "float64": [1, 0.5]}
    lists = [[2**63, -1], [2**64], [2**53 + 1, 0.5], [1, None], [[1], [2, 3]], [True], []]
    data = saved(json.dumps({"x": value}) for value in [*arrays.values(), *lists])
    [rows] = rows_of(tmp_path / "a.jsonl", data, columns=columns, arrays=True).batch(20)
    assert {row["x"].dtype.name: row["x"].tolist() for row in rows[:3]} == arrays
    assert [(type(row["x"]), row["x"]) for row in rows[3:]] == [(list, value) for value in lists]


def nested(depth):
    return '{"k":[' * (depth // 2) + "[]" * (depth % 2) + "]}" * (depth // 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("columns", [None, ["depth", "x"]])
def test_the_limit_on_nesting_is_the_same_with_workers(tmp_path, workers, columns):
    data = saved(f'{{"depth": {n}, "x": {nested(n)}}}' for n in (2, 200, 201, 600, 960, 5000, 199))
    [rows] = epochs(rows_of(tmp_path / "a.jsonl", data, columns=columns, on_error="skip"), 1, workers)
    assert [(row["depth"], row["x"]) for row in rows] == [(n, json.loads(nested(n))) for n in (2, 200, 199)]


def test_a_deep_field_that_is_left_out_does_not_depend_on_the_callers_stack(tmp_path):
    pipe = rows_of(tmp_path / "a.jsonl", saved([f'{{"n": 1, "x": {nested(800)}}}']), columns="n")

    def read_from_depth(calls):
        return read_from_depth(calls - 1) if calls else contents(pipe)

    assert read_from_depth(0) == read_from_depth(500) == keyed([{"n": 1}])


def test_an_object_over_the_limit_is_refused_in_a_few_times_that_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipes._formats.rows.text.LONGEST_ROW", 16 << 20)
    pipe = rows_of(tmp_path / "a.json", gzip.compress(b"[" + b"{" * (40 << 20), 1))
    tracemalloc.start()
    try:
        with pytest.raises(sp.ShardError, match="limit of 16 MiB"):
            list(pipe)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_wrong_arguments(tmp_path):
    for options, words in [({"encoding": "utf-9"}, "known encoding"), ({"columns": []}, "list of names")]:
        with pytest.raises(sp.GraphError, match=words):
            rows_of(tmp_path / "a.jsonl", b"{}", **options)
    (tmp_path / "a.data").write_text("{}")
    assert len(list(sp.list_shards(tmp_path / "a.data").load_jsonl())) == 1
    with pytest.raises(sp.GraphError, match="was counted for load_tar"):
        sp.list_shards(tmp_path / "a.data", index=tmp_path / "index").load_jsonl()


@pytest.mark.parametrize("extension", ["txt", "jsonl"])
def test_a_file_that_a_crash_has_left_full_of_zeros_is_no_row(tmp_path, extension):
    (tmp_path / f"a.{extension}").write_bytes(bytes(2048))
    with pytest.raises(sp.ShardError, match="block of zeros"):
        list(sp.graph("samples", tmp_path))
