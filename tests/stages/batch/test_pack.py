from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from support import epochs, ranked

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
