"""Changes through `pack` and `bucket`, which hold samples and cut them up."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from changes.runs import flat, run, shuffled
from support import number, numbered_shards

SIZES = [14, 9, 17, 6]
legs = st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(0, 2))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("data"), SIZES)


def tokens(n):
    """No two tokens are alike, and those of a document count upwards."""
    return [100 * n + place + 1 for place in range(n * 7 % 23)]


def documents_in(row):
    pairs = list(zip(row["input_ids"].tolist(), row["position_ids"].tolist(), strict=True))
    real = [(token, position) for token, position in pairs if token]
    assert all(position == 0 or token == real[at - 1][0] + 1 for at, (token, position) in enumerate(real))
    return [token for token, _ in real]


packings = st.tuples(
    st.integers(2, 30), st.sampled_from(["best_fit", "concat"]), st.integers(1, 4), st.integers(1, 6)
)


@settings(max_examples=50)
@given(st.lists(st.tuples(packings, legs), min_size=1, max_size=3), packings, st.booleans(), st.booleans())
def test_no_token_is_lost_or_repeated(data, earlier, last, in_halves, shuffles_rows):
    def pipe(length, method, window, buffer):
        documents = shuffled(data, buffer=buffer).map_batches(
            lambda some: [tokens(number(s)) for s in some], 4
        )
        documents = documents.flatmap(lambda one: [one[:9], one[9:]]) if in_halves else documents
        rows = documents.pack(length, method=method, window=window)
        return (rows.detshuffle(3) if shuffles_rows else rows).map(documents_in).batch(2)

    found, states = [], None
    for packing, (world_size, steps, lag) in [*earlier, (last, (2, None, 0))]:
        rows, states = run(pipe(*packing), world_size, states, steps, lag=lag)
        found += flat(flat(rows))
        if all(state["finished"] for state in states):
            break
    assert sorted(found) == flat(map(tokens, range(sum(SIZES))))


bucketings = st.tuples(st.integers(1, 4), st.sampled_from([None, [2], [1, 4]]), st.integers(4, 12))


@settings(max_examples=40)
@given(st.lists(st.tuples(bucketings, legs), min_size=1, max_size=3), bucketings)
def test_no_sample_of_a_bucket_is_lost_or_repeated(data, earlier, last):
    def pipe(batch_size, boundaries, buffer_size):
        numbers = shuffled(data).map(number)
        return numbers.bucket(
            lambda n: n % 6, batch_size=batch_size, boundaries=boundaries, buffer_size=buffer_size
        )

    found, states = [], None
    for bucketing, (world_size, steps, lag) in [*earlier, (last, (2, None, 0))]:
        lists, states = run(pipe(*bucketing), world_size, states, steps, lag=lag)
        found += flat(lists)
        if all(state["finished"] for state in states):
            break
    assert sorted(found) == list(range(sum(SIZES)))


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_text_packed_changes_its_row_length_and_its_sources(tmp_path, method):
    letters = {"web": "abcdefgh", "books": "ijklmnop", "code": "qrstuvwx"}
    for name, own in letters.items():
        with sp.ShardWriter(f"{tmp_path}/{name}/%03d.tar", max_count=3) as writer:
            for letter in own:
                writer.write({"__key__": letter, "txt": letter * 25})

    def letters_in(names, length, world_size, states=None, steps=None):
        shards = sp.mix([{"shard_path": tmp_path / name} for name in names])
        pipe = sp.graph("text_packed", shards, length=length, batch_size=2, method=method)
        rows, states = run(pipe, world_size, states, steps)
        return Counter(
            chr(token) for batch in rows for token in batch["input_ids"].flatten() if token
        ), states

    first, states = letters_in(["web", "books"], 8, 2, steps=3)
    rest, _ = letters_in(["web", "code"], 12, 1, states)
    assert rest.keys().isdisjoint(letters["books"])
    assert {letter: (first + rest)[letter] for letter in letters["web"] + letters["code"]} == dict.fromkeys(
        letters["web"] + letters["code"], 25
    )
