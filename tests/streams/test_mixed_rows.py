"""The rows of a long document are shuffled among those of others."""

from collections import Counter
from itertools import islice

import pytest

import shardpipes as sp
from changes.runs import run
from row_files import numbered_files, row_number

METHODS = pytest.mark.parametrize("method", ["best_fit", "concat"])


@METHODS
def test_a_batch_of_books_has_rows_of_many(tmp_path, method):
    books = numbered_files(tmp_path, "jsonl", [90], lambda n: chr(33 + n) * 64 * 32)

    def books_in_a_batch(**options):
        batches = sp.graph("text_packed", books, length=32, batch_size=16, method=method, **options)
        return sum(len(batch["input_ids"][:, 0].unique()) for batch in islice(batches, 20)) / 20

    assert books_in_a_batch() > 8 > 4 > books_in_a_batch(train=False)


def tokens(row):
    n = row_number(row)
    return [1000 * n + at + 1 for at in range(43 if n % 17 == 3 else 1 + n % 9)]


def rows(folder, length=4, excluded=(), **options):
    samples = sp.graph("samples", folder, shuffle_buffer=3, exclude=[f"000/{n}" for n in excluded])
    return samples.map(tokens).pack(length, window=2, **options).map(lambda row: row["input_ids"].tolist())


@METHODS
def test_every_state_resumes(tmp_path, method):
    numbered_files(tmp_path, "jsonl", [24])
    sp.testing.assert_resumable(rows(tmp_path, method=method, mix=True), epochs=1)


def test_concatenated_rows_are_the_same_in_another_order_and_short_documents_keep_theirs(tmp_path):
    numbered_files(tmp_path, "jsonl", [200])
    mixed, plain = (list(rows(tmp_path, method="concat", mix=mix)) for mix in (True, False))
    assert sorted(mixed) == sorted(plain)
    assert mixed != plain
    assert list(rows(tmp_path, 11, method="concat", mix=True)) == list(rows(tmp_path, 11, method="concat"))


@METHODS
def test_every_token_comes_once_through_changes_and_exclusions(tmp_path, method):
    numbered_files(tmp_path, "jsonl", [200])
    seen, states, later = Counter(), None, range(0, 200, 5)
    for world_size, length, excluded in (
        (2, 4, []),
        (2, 4, later),
        (3, 4, later),
        (3, 5, later),
        (1, 4, later),
    ):
        pipe = rows(tmp_path, length, excluded, method=method, mix=True)
        found, states = run(pipe, world_size, states, 11 if world_size > 1 else None, lag=world_size // 3)
        assert not {token // 1000 for row in found for token in row if token} & set(excluded)
        seen.update(token for row in found for token in row if token)
    assert max(seen.values()) == 1
    assert seen.keys() >= {token for n in range(200) if n % 5 for token in tokens({"text": str(n)})}
