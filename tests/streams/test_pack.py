import traceback
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes._exec.processes import shared_values
from support import epochs, loader, ranked, until_error

LENGTHS = st.lists(st.integers(0, 20), max_size=14)


def documents(lengths):
    return [[100 * number + at for at in range(length)] for number, length in enumerate(lengths, 1)]


def pieces(row):
    numbers = row["document_ids"]
    return [row["input_ids"][numbers == number].tolist() for number in range(1, int(numbers.max()) + 1)]


def test_a_row_marks_its_documents_and_its_padding():
    [row] = sp.from_iterable([[1, 2], {"input_ids": torch.tensor([3, 4, 5])}]).pack(6, pad_id=-1)
    assert {name: value.tolist() for name, value in row.items()} == {
        "input_ids": [3, 4, 5, 1, 2, -1],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "document_ids": [1, 1, 1, 2, 2, 0],
    }


@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 9), st.integers(1, 4))
def test_best_fit_cuts_only_what_is_longer_than_a_row(lengths, size, window):
    pipe = sp.from_iterable(documents(lengths)).pack(size, window=window)
    wanted = [text[at : at + size] for text in documents(lengths) for at in range(0, len(text), size)]
    assert sorted(piece for row in pipe for piece in pieces(row)) == sorted(wanted)
    sp.testing.assert_resumable(pipe.header(12), epochs=1)


@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 9))
def test_concat_keeps_the_order_and_pads_the_last_row_alone(lengths, size):
    pipe = sp.from_iterable(documents(lengths)).pack(size, method="concat")
    tokens = sum(documents(lengths), [])
    assert [token for row in pipe for token in row["input_ids"].tolist()] == tokens + [0] * (
        -len(tokens) % size
    )
    sp.testing.assert_resumable(pipe.header(12), epochs=1)


def test_ranks_share_the_tokens_whatever_their_workers():
    pipe = sp.from_iterable(documents(range(30))).detshuffle().sharding_filter().map(list).pack(16, window=3)
    rows = [row for rank in range(3) for row in ranked(pipe, rank, 3, workers=rank)]
    found = Counter(token for row in rows for piece in pieces(row) for token in piece)
    assert found == Counter(sum(documents(range(30)), []))
    sp.testing.assert_same(epochs(pipe, workers=2), epochs(pipe))


@pytest.mark.parametrize("bad", ["text", [0.5], [[1], [2]]])
def test_what_is_no_sequence_of_tokens_is_named(bad):
    with pytest.raises(sp.SampleError, match=r"stage pack, key '1'.*Tokenize first"):
        list(sp.from_iterable([[1], bad]).pack(4))


@pytest.mark.parametrize("fields", [None, {}, {"weight": 0.0}])
def test_labels_are_carried_without_being_named(fields):
    samples = [
        {"input_ids": [1, 2, 3], "labels": [-100, -100, 3], "weight": [1, 1, 1]},
        {"input_ids": [4, 5], "labels": [4, 5], "weight": [1, 1]},
    ]
    [batch] = sp.from_iterable(samples).pack(6, fields=fields).batch(1).collate()
    assert batch["labels"].tolist() == [[-100, -100, 3, -100, 5, -100]]
    assert ("cu_seqlens" in batch) == (fields is not None)


@pytest.mark.parametrize(
    ("other", "words"), [({"input_ids": [3]}, "others have none"), ({"input_ids": [3], "labels": 1}, "shape")]
)
def test_labels_that_cannot_be_carried_are_an_error(other, words):
    with pytest.raises(sp.SampleError, match=f"stage pack.*field 'labels'.*{words}"):
        list(sp.from_iterable([{"input_ids": [1, 2], "labels": [1, 2]}, other]).pack(4))


def test_labels_and_other_fields_go_with_their_tokens():
    first = {"input_ids": [1, 2, 3], "labels": [1, -100, 3], "weight": [0.5, 1, 2]}
    second = {"input_ids": [4, 5], "labels": torch.tensor([[4, 5]]), "weight": [3, 4]}
    [row] = sp.from_iterable([first, second]).pack(6, fields={"labels": -100, "weight": 0.0})
    assert {name: value.tolist() for name, value in row.items()} == {
        "input_ids": [1, 2, 3, 4, 5, 0],
        "position_ids": [0, 1, 2, 0, 1, 0],
        "document_ids": [1, 1, 1, 2, 2, 0],
        "labels": [-100, -100, 3, -100, 5, -100],
        "weight": [0.5, 1, 2, 3, 4, 0],
        "cu_seqlens": [0, 3, 5, 6],
    }
    assert [row[name].dtype for name in ("labels", "weight", "cu_seqlens")] == [
        torch.int64,
        torch.float32,
        torch.int32,
    ]


@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 9), st.sampled_from(["best_fit", "concat"]), st.integers(1, 4))
def test_a_batch_says_where_each_document_is_and_none_is_the_target_of_another(lengths, size, method, rows):
    labelled = [{"input_ids": tokens, "labels": tokens} for tokens in documents(lengths)]
    pipe = sp.from_iterable(labelled).pack(size, method=method, fields={"labels": -100})
    for batch, plain in zip(pipe.batch(rows).collate(), pipe.batch(rows), strict=True):
        sizes = batch["cu_seqlens"].diff().tolist()
        parts = [part.tolist() for part in batch["input_ids"].flatten().split(sizes)]
        assert [part for part in parts if part[0]] == [piece for row in plain for piece in pieces(row)]
        assert batch["max_seqlen"] == max(sizes) >= min(sizes) > 0
        assert torch.equal(batch["labels"], batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100))
    sp.testing.assert_resumable(pipe.header(6), epochs=1)


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_a_document_that_is_longer_than_a_row(method):
    def rows(overlong):
        return sp.from_iterable(documents([4, 6, 4, 5])).pack(4, method=method, window=1, overlong=overlong)

    assert sorted(row["input_ids"].tolist() for row in rows("truncate")) == documents([4] * 4)
    with sp.DataLoader2(rows("raise")) as stopped:
        first, error = until_error(stopped, sp.SampleError)
        state = stopped.state_dict()
    assert "key '1': the document has 6 tokens, and a row holds 4" in str(error)
    with sp.DataLoader2(rows("drop")) as dropping:
        dropping.load_state_dict(state)
        assert [row["input_ids"].tolist() for row in (*first, *dropping)] == documents([4] * 4)[::2]
        assert dropping.stats()["skipped"] == {"pack": 2}


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"input_ids": [1]}, "no such field"),
        ({"input_ids": [1], "labels": [1, 2]}, r"the shape \(2,\), but there are 1 tokens"),
        ({"input_ids": [1], "labels": [0.5]}, "its padding value must be of that kind"),
    ],
)
def test_a_field_that_does_not_fit_its_tokens_is_named(sample, words):
    with pytest.raises(sp.SampleError, match=f"field 'labels'.*{words}"):
        list(sp.from_iterable([sample]).pack(4, fields={"labels": -100}))


@pytest.mark.parametrize(
    "options", [{"fields": ["labels"]}, {"fields": {"position_ids": 0}}, {"overlong": "cut"}]
)
def test_wrong_options_are_refused(options):
    with pytest.raises(sp.GraphError, match=next(iter(options))):
        sp.from_iterable([[1]]).pack(4, **options)


@pytest.mark.parametrize("as_batch", [False, True])
def test_labels_are_made_shifted_and_counted_in_documents_that_are_padded_to_a_multiple(as_batch):
    documents = sp.from_iterable([[1, 2, 3], [4, 5, 6, 7, 8, 9], [10]])
    rows = documents.pack(8, method="concat", pad_id=-1, shift_labels=True, multiple_of=4, source_id=3)
    rows = rows.batch(2) if as_batch else rows.map(dict).batch(2)
    [batch] = rows.collate()
    assert {name: torch.as_tensor(value).tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 2, 3, -1, 4, 5, 6, 7], [8, 9, -1, -1, 10, -1, -1, -1]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 2, 3]] * 2,
        "document_ids": [[1, 1, 1, 0, 2, 2, 2, 2], [1, 1, 0, 0, 2, 0, 0, 0]],
        "labels": [[-100, 2, 3, -100, -100, 5, 6, 7], [-100, 9, *[-100] * 6]],
        "shift_labels": [[2, 3, -100, -100, 5, 6, 7, -100], [9, *[-100] * 7]],
        "loss_tokens": [5, 1],
        "source_ids": [3, 3],
        "cu_seqlens": [0, 4, 8, 12, 16],
        "max_seqlen": 4,
    }
    with pytest.raises(sp.GraphError, match="multiple_of must divide"):
        documents.pack(10, multiple_of=4)


def test_the_planner_unpacks_no_tokens(monkeypatch):
    def only_in_workers(data, buffers, unpack=shared_values.unpack):
        assert "Planner.serve" not in [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)]
        return unpack(data, buffers)

    monkeypatch.setattr(shared_values, "unpack", only_in_workers)
    documents = sp.from_iterable(range(500)).map(lambda n: [n + 1] * (n % 70))
    with loader(documents.pack(64).batch(4).collate(), 2, "fork") as batches:
        assert sum(int(batch["input_ids"].count_nonzero()) for batch in batches) == sum(map(len, documents))
    with (
        loader(documents.flatmap(lambda one: [one]).pack(64), 2, "fork") as rows,
        pytest.raises(sp.PipeError),
    ):
        list(rows)  # these documents are measured one by one
