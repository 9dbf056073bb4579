"""Token files: each layout, what is wrong with them, and what reading them costs."""

import gzip
import json
import random
import struct
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import shardpipes as sp
from changes.runs import flat, run
from row_files import file_bytes, write_megatron
from support import command, loader, ranked

DOCUMENTS = [[5, 6, 7, 0], [35615, 8, 0], [0], [9, 10, 11, 12, 13, 0], [14]]
TOKENS = flat(DOCUMENTS)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def documents(source, *arguments, **options):
    return [one["input_ids"].tolist() for one in sp.list_shards(source).load_tokens(*arguments, **options)]


def tokens_of(batches):
    return [token for one in batches for token in one["input_ids"][one["document_ids"] > 0].tolist()]


def write_corpus(folder, files, per_file, first=1, longest=40):
    """No two tokens are alike. Return them all."""
    rng, start = random.Random(first), first
    for number in range(files):
        lengths = [rng.randrange(longest) for _ in range(per_file)]
        write_megatron(folder / f"{number}.bin", [range(first, first := first + n) for n in lengths])
    return list(range(start, first))


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
def test_megatrons_documents_may_have_any_number_of_sequences(tmp_path, dtype):
    write_megatron(tmp_path / "a.bin", [([1, 2], [3]), (), [4], ([], [5, 6]), ()], dtype)
    (tmp_path / "tokenizer.json").write_text("{}")
    for source in tmp_path, tmp_path / "a.*", tmp_path / "a.bin", tmp_path / "a":
        assert documents(source) == [[1, 2, 3], [], [4], [5, 6], []]
    pipe = sp.list_shards(tmp_path).load_tokens()
    assert len(pipe) == 5
    assert (pipe.peek()[0]["__key__"], pipe.peek()[0]["input_ids"].dtype) == ("a/0", np.int64)
    assert sp.open_dataset(tmp_path)["a/3"]["input_ids"].tolist() == [5, 6]


def write_flat(path, kind):
    tokens = np.array(TOKENS, np.uint16)
    if kind == "array":
        np.save(path := path.with_suffix(".npy"), tokens)
        return path
    header = struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") if kind == "llm.c" else b""
    (path := path.with_suffix(".npy" if kind == "bare npy" else ".bin")).write_bytes(
        header + tokens.tobytes()
    )
    return path


@pytest.mark.parametrize("kind", ["bare", "bare npy", "array", "llm.c"])
def test_a_flat_file_is_divided_at_its_end_tokens_or_into_pieces(tmp_path, kind, caplog):
    path, dtype = write_flat(tmp_path / "a", kind), "uint16" if "bare" in kind else None
    assert documents(path, dtype, piece_length=4) == [TOKENS[at : at + 4] for at in range(0, len(TOKENS), 4)]
    assert documents(path, dtype, eos_id=0) == documents(tmp_path, dtype, eos_id=0) == DOCUMENTS
    assert caplog.text.count("Finding the documents") == 1
    assert len(sp.list_shards(path).load_tokens(dtype, 0)) == 5
    rows = sp.graph("text_packed", tmp_path, dtype=dtype, eos_id=0, length=8, train=False, method="concat")
    assert rows.peek()[0]["position_ids"][0].tolist() == [0, 1, 2, 3, 0, 1, 2, 0]


def test_tokens_that_look_like_the_start_of_a_gzip_file_are_tokens(tmp_path):
    np.array(tokens := [0x8B1F, 8, 0, 0, 3], np.uint16).tofile(tmp_path / "a.bin")
    assert documents(tmp_path, np.uint16) == [tokens]


def test_each_row_of_an_array_is_a_document(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6, dtype=np.uint32).reshape(2, 3))
    assert documents(tmp_path, eos_id=1) == [[0, 1, 2], [3, 4, 5]]


def test_a_folder_with_other_data_keeps_its_meaning(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n')
    write_megatron(tmp_path / "a_text_document.bin", DOCUMENTS)
    assert tokens_of(sp.graph("text_packed", tmp_path)) == [97, 98]
    with pytest.raises(sp.GraphError, match="dtype is for token files"):
        sp.graph("text_packed", tmp_path, dtype="uint16")
    with pytest.raises(sp.GraphError, match="cannot be read together"):
        sp.graph("text_packed", tmp_path / "a*")
    sources = {"weights": [1, 1], "urls": [tmp_path / "*.bin", tmp_path / "a.jsonl"], "length": 16}
    with pytest.raises(sp.GraphError, match="Pass the tokenizer for their text"):
        sp.graph("text_packed", **sources)
    assert set(tokens_of(sp.graph("text_packed", tokenizer=lambda _: [77], **sources).peek())) == {
        *TOKENS,
        77,
    }


def test_an_index_that_has_lost_its_tokens_is_an_error(tmp_path):
    write_megatron(tmp_path / "a.bin", DOCUMENTS)
    write_megatron(tmp_path / "b.bin", DOCUMENTS).unlink()
    for source, problem in (tmp_path, r"lacks 'b\.bin'"), (tmp_path / "*", "it is an index"):
        with pytest.raises(sp.ShardError, match=problem):
            documents(source)


def cut(path, count=1):
    path.write_bytes(path.read_bytes()[:-count])


FAULTS = {
    "no .idx beside it": lambda path: path.with_suffix(".idx").unlink(),
    "cut short, or the two files are not a pair": cut,
    r"its .idx has \d+ bytes": lambda path: cut(path.with_suffix(".idx")),
    "not one of Megatron's": lambda path: path.with_suffix(".idx").write_text("<html>" * 9),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_damaged_pair_is_named_before_anything_is_read(tmp_path, problem):
    write_megatron(tmp_path / "a.bin", DOCUMENTS)
    FAULTS[problem](write_megatron(tmp_path / "b.bin", DOCUMENTS))
    with pytest.raises(sp.ShardError, match=rf"b\.bin.*{problem}"):
        sp.graph("text_packed", tmp_path, dtype="uint8")
    assert command("check", tmp_path).returncode == 1
    assert documents(tmp_path, "uint8", on_error=sp.Skip(share=1)) == DOCUMENTS


@pytest.mark.parametrize(
    ("array", "options", "problem"),
    [
        (np.zeros((2, 2, 2), np.int32), {}, r"shape \(2, 2, 2\)"),
        (np.zeros(4, np.float32), {}, "array of float32"),
        (np.zeros((2, 3), np.int32).T, {}, "Fortran"),
        (np.arange(9), {"eos_id": 77}, "77 does not divide"),
    ],
)
def test_an_array_that_is_not_of_tokens_is_refused(tmp_path, array, options, problem):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(sp.ShardError, match=problem):
        documents(tmp_path, **options)


def test_a_compressed_file_and_a_wrong_type_are_refused(tmp_path):
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress(b"12"))
    (tmp_path / "b.bin").write_bytes(b"123")
    with pytest.raises(sp.ShardError, match="Unpack"):
        documents(tmp_path / "a.bin.gz", "uint16")
    with pytest.raises(sp.ShardError, match="3 bytes do not divide into uint16"):
        documents(tmp_path / "b.bin", "uint16")
    with pytest.raises(sp.GraphError, match="whole numbers"):
        documents(tmp_path / "b.bin", "float16")


@pytest.mark.parametrize("method", ["best_fit", "concat"])
@pytest.mark.parametrize("extension", ["jsonl", "parquet", "tar"])
def test_a_field_of_ids_gives_the_rows_of_token_files(tmp_path, method, extension):
    write_megatron(tmp_path / "a.bin", DOCUMENTS)
    if extension == "tar":
        with sp.TarWriter(tmp_path / "a.tar") as writer:
            for key, tokens in enumerate(DOCUMENTS):
                writer.write({"__key__": str(key), "input_ids.npy": np.array(tokens)})
    else:
        rows = [{"input_ids": tokens, "text": "not this"} for tokens in DOCUMENTS]
        (tmp_path / f"a.{extension}").write_bytes(file_bytes(extension, rows))
    options = {"length": 4, "train": False, "method": method, "labels": True}
    [ours], [theirs] = (
        sp.graph("text_packed", tmp_path / f"a.{one}", **options) for one in (extension, "bin")
    )
    assert sorted(tokens_of([ours])) == sorted(TOKENS)
    assert {name: str(value) for name, value in ours.items()} == {k: str(v) for k, v in theirs.items()}


def test_stored_labels_are_kept(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}))
    [batch] = sp.graph("text_packed", tmp_path, length=5, labels=True, eos_id=9)
    assert batch["labels"].tolist() == [[-100, -100, 6, 9, -100]]
    (tmp_path / "a.jsonl").write_text('{"input_ids": []}\n{"input_ids": "[1, 2]"}')
    with pytest.raises(sp.SampleError, match="key 'a/1', field 'input_ids': it must be a list of tokens"):
        list(sp.graph("text_packed", tmp_path, train=False))
    assert tokens_of(sp.graph("text_packed", tmp_path, labels=True, eos_id=9, on_error=sp.Skip(share=1))) == [
        9
    ]


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_the_length_is_that_of_the_epoch_on_every_rank(tmp_path, method):
    write_corpus(tmp_path, 3, 50)
    pipe = sp.graph("text_packed", tmp_path, length=16, batch_size=2, method=method)
    assert len(pipe) == sum(1 for _ in pipe)
    own = [sum(1 for _ in ranked(pipe, rank, 4)) for rank in range(4)]
    assert len(set(own)) > 1
    assert [len(ranked(pipe, rank, 4)) for rank in range(4)] == own
    assert {len(ranked(pipe, rank, 4, uneven="pad")) for rank in range(4)} == {max(own)}


def test_the_rows_of_too_many_documents_are_not_counted(tmp_path, monkeypatch):
    write_corpus(tmp_path, 1, 50)
    monkeypatch.setattr("shardpipes._streams.pack.MOST_DOCUMENTS_TO_COUNT", 49)
    with pytest.raises(TypeError, match="counted for up to"):
        len(sp.graph("text_packed", tmp_path))


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_no_token_is_lost_through_changes_of_ranks_length_and_files(tmp_path, method):
    tokens = write_corpus(tmp_path, 4, 60)
    files = sorted(tmp_path.glob("*.bin"))
    found, states = [], None
    for world_size, length, count, steps in (2, 16, 3, 5), (3, 24, 3, 4), (1, 8, 4, 7), (2, 8, 4, None):
        pipe = sp.graph(
            "text_packed", files[:count], length=length, batch_size=2, method=method, multiple_of=4
        )
        batches, states = run(pipe, world_size, states, steps)
        found += tokens_of(batches)
    assert sorted(found) == tokens


def test_weighted_sources_give_the_same_global_batches_on_any_ranks_and_name_each_rows_source(tmp_path):
    write_corpus(tmp_path / "web", 2, 200)
    write_corpus(tmp_path / "code", 1, 90, first=10**6)
    sources = {name: tmp_path / name for name in ("code", "web")}
    pipe = lambda size: sp.graph(  # noqa: E731
        "text_packed", sources, weights={"web": 3, "code": 1}, length=32, batch_size=size, lanes=4
    )
    alone = list(islice(loader(pipe(4), 2), 50))
    for batch, *halves in zip(alone, *(ranked(pipe(2), rank, 2) for rank in range(2)), strict=False):
        assert sorted(tokens_of([batch])) == sorted(tokens_of(halves))
        assert batch["source_ids"].tolist() == (batch["input_ids"][:, 0] >= 10**6).tolist()
    assert sum(token >= 10**6 for token in tokens_of(alone)) / len(tokens_of(alone)) == pytest.approx(
        0.25, 0.1
    )
    sp.testing.assert_resumable(pipe(4).header(9), resume_service=sp.MultiProcessingReadingService(1))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_store_gives_the_same_batches_and_is_read_once(tmp_path, s3, workers):
    write_corpus(tmp_path / "data", 3, 3000, longest=400)
    np.array(TOKENS, np.uint16).tofile(tmp_path / "data" / "flat.npy")
    url, options = s3.upload(tmp_path / "data"), {"dtype": "uint16", "eos_id": 0, "length": 512}
    local = tokens_of(loader(sp.graph("text_packed", tmp_path / "data", **options)))
    with loader(sp.graph("text_packed", url, **options), workers) as remote:
        assert tokens_of(batch for batch in remote) == local
    assert s3.downloaded(".bin") < 1.1 * 4 * len(local)
    cached = sp.graph("text_packed", url, cache_dir=tmp_path / "cache", **options)
    assert tokens_of(batch for batch in loader(cached)) == local

    def some(source):
        return sp.list_shards(source).load_tokens("uint16").filter(lambda one: len(one["input_ids"]) > 390)

    assert [one["input_ids"].tolist() for one in loader(some(url).detshuffle(9), workers)] == [
        one["input_ids"].tolist() for one in some(tmp_path / "data").detshuffle(9)
    ]
    assert "9,000 samples" in command("check", f"{url}/[012].bin").stdout


def test_a_resume_and_the_keys_of_a_step_read_no_token(tmp_path, web):
    write_corpus(tmp_path, 2, 20_000, longest=600)
    local, remote = (sp.graph("text_packed", f"{at}/{{0,1}}.bin", length=256) for at in (tmp_path, web.url))
    batches = iter(running := loader(local))
    for _ in range(2000):
        next(batches)
    state, following = running.state_dict(), next(batches)
    keys = remote.keys_at(2000, state=state)
    assert web.downloaded(".bin") < 20_000  # the first bytes of a file show whether it has changed
    stored = sp.open_dataset(tmp_path)
    assert set(tokens_of([following])) <= set(flat(stored[key]["input_ids"].tolist() for key in keys))
    resumed = loader(local)
    resumed.load_state_dict(state)
    assert tokens_of(islice(resumed, 1)) == tokens_of([following])
    assert resumed.stats()["bytes_read"] == 4 * len(tokens_of([following]))


def test_an_index_of_a_billion_documents_is_not_held_in_memory(tmp_path, web):
    """The server makes up both files. Document `n` is two tokens, which are `n` and `-n`."""
    count = 10**9
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
    tables = {
        "a.bin": [(0, 8, count, lambda n: np.stack([n, -n], 1).astype("<i4"))],
        "a.idx": [
            (0, 34, 1, lambda _: np.frombuffer(header, np.uint8)),
            (34, 4, count, lambda n: np.full(len(n), 2, "<i4")),
            (34 + 4 * count, 8, count, lambda n: 8 * n),
            (34 + 12 * count, 8, count + 1, lambda n: n),
        ],
    }

    def answer(handler):
        if handler.path[1:] not in tables:
            return 404, {}, b""
        parts, data = tables[handler.path[1:]], b""
        size = parts[-1][0] + parts[-1][1] * parts[-1][2]
        if handler.command == "HEAD" or "Range" not in handler.headers:
            return 200, {"content-length": size, "accept-ranges": "bytes"}, b""
        start, last = map(int, handler.headers["Range"].removeprefix("bytes=").split("-"))
        for offset, width, length, values in parts:
            if (first := max(start - offset, 0)) < (stop := min(last + 1 - offset, width * length)):
                whole = values(np.arange(first // width, -(-stop // width))).tobytes()
                data += whole[first % width :][: stop - first]
        return 206, {"content-range": f"bytes {start}-{start + len(data) - 1}/{size}", "etag": '"1"'}, data

    web.answer = answer
    tracemalloc.start()
    try:
        pipe = sp.graph("text_packed", f"{web.url}/a.bin", length=64, method="concat")
        pairs = np.reshape(tokens_of(islice(ranked(pipe, 5, 8), 3)), (-1, 2))
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
    assert (pairs.sum(1) == 0).all()
    assert len(set(pairs[:, 0] // 10**7)) > 10
    assert web.downloaded(".idx") < 20 << 20
