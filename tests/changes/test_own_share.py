"""Changes after which each lane goes on by itself, and reads nothing of the others."""

import os
import random
from itertools import islice

import pytest

import shardpipes as sp
from changes.runs import flat, run
from row_files import numbered_files, row_number
from support import ranked, shrink_sections

CHAINS = max(int(os.environ.get("SHARDPIPES_FUZZ_GRAPHS", 0)) // 10, 6)
ROWS, FILES = 20, 8
SOURCE = 1000
"""The rows of each source are numbered from a multiple of this."""
LAP = 1_000_000
"""Tokens can have a multiple of this, which is drawn anew in each lap."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        name: numbered_files(folder / name, "jsonl", [ROWS] * FILES, lambda n, at=at: str(at * SOURCE + n))
        for at, name in enumerate("abcd")
    }


def tokens(number):
    return [100 * number + at + 1 for at in range(1 + number * 7 % 13 + 40 * (number % 23 == 0))]


def packed(shards, length=8, lanes=4, excluded=(), seen=None, buffer=5, marks_laps=False, **options):
    def document(row, rng):
        (seen if seen is not None else set()).add(row_number(row))
        lap = int(rng.integers(2**40)) if marks_laps else 0
        return [lap * LAP + token for token in tokens(row_number(row))]

    rows = sp.graph("samples", shards, lanes=lanes, shuffle_buffer=buffer, interleave=2, exclude=excluded)
    return rows.map(document).pack(length, **{"window": 3, "mix": True} | options)


def batched(rows, size=2):
    return rows.map(lambda row: [token for token in row["input_ids"].tolist() if token]).batch(size)


def weighted(sources, weights, size=2, after=lambda rows: rows, **options):
    first, *others = (packed(sources[name], **options).cycle() for name in weights)
    return batched(after(first.mux(*others, weights=weights)), size)


def all_tokens(name, files=range(FILES)):
    first = "abcd".index(name) * SOURCE
    return {token for file in files for row in range(ROWS) for token in tokens(first + file * ROWS + row)}


def tokens_in(batches):
    return flat(flat(batches))


def without(sources, name, *numbers):
    return sources | {name: [one for at, one in enumerate(sources[name]) if at not in numbers]}


EVEN = {"a": 1, "b": 1, "c": 1}
CHANGES = {
    "batch size": lambda files: {"size": 3},
    "weights": lambda files: {"weights": {"a": 1, "b": 2, "c": 5}},
    "row length": lambda files: {"length": 11},
    "shuffle": lambda files: {"buffer": 3},
    "removed shard": lambda files: {"sources": without(files, "b", 0, 5)},
    "added shard": lambda files: {"sources": files},
    "added source": lambda files: {"weights": {"d": 1} | EVEN},
    "removed source": lambda files: {"weights": {"b": 1, "c": 1}},
}


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("name", CHANGES)
def test_a_rank_reads_no_document_of_another_lane(files, name, lanes, lag):
    options = {"sources": without(files, "b", 5), "weights": EVEN, "lanes": lanes, "seen": (seen := set())}
    if (name, lag) == ("removed source", 1):
        options["weights"] = EVEN | {"a": 0}
    for source in "abc":
        list(ranked(packed(options["sources"][source], lanes=lanes, seen=seen), 1, 4, uneven="allow"))
    own, (_, states) = set(seen), run(weighted(**options), 4, None, 3, lag=lag)
    seen.clear()
    loader = ranked(weighted(**options | CHANGES[name](files)), 1, 4, on_change="continue")
    loader.load_state_dict(states)
    loader.state_dict(), list(islice(loader, 3)), loader.state_dict()
    new = {*range(SOURCE + 5 * ROWS, SOURCE + 6 * ROWS), *range(3 * SOURCE, 4 * SOURCE)}
    assert set() < seen - new <= own


@pytest.mark.parametrize("method", ["best_fit", "concat"])
@pytest.mark.parametrize("seed", range(CHAINS))
def test_each_token_comes_once_a_lap_through_any_chain_of_changes(files, seed, method, monkeypatch, tmp_path):
    draw, given, states = random.Random(seed), [], None
    if seed % 3 == 0:
        shrink_sections(monkeypatch, tmp_path)
    sources, lanes = without(without(files, "a", 6, 7), "b", 7), draw.choice([None, 4])
    options = {"weights": {"a": 1, "b": 1}, "method": method, "lanes": lanes, "marks_laps": True}
    changes = [
        lambda: {"length": draw.choice([4, 6, 11, 16]), "window": draw.choice([2, 3, 6])},
        lambda: {"length": draw.choice([5, 9]), "size": draw.choice([1, 3])},
        lambda: {"buffer": draw.choice([2, 7])},
        lambda: {"weights": {name: draw.choice([1, 2]) for name in draw.sample("ab", 2)} | {"c": 1}},
        lambda: {"sources": without(files, "a", draw.choice([6, 7]), 1)},
        lambda: {"sources": without(files, "b", 2)},
        lambda: {"lanes": lanes and draw.choice([2, 4])},
    ]
    options["sources"] = sources
    for _ in range(6):
        steps, world_size = draw.choice([0, 1, 2, 3, 20][not states :]), draw.choice([1, 2, 4, 4, 4, 3])
        batches, states = run(weighted(**options), world_size, states, steps, lag=draw.choice([0, 1]))
        given += tokens_in(batches)
        for change in draw.sample(changes, draw.choice([1, 2])):
            options |= change()
    given += tokens_in(run(weighted(**options | {"length": 32, "size": 16}), 4, states, 8)[0])
    assert len(set(given)) == len(given)
    always_listed = all_tokens("a", [0, 2, 3, 4, 5]) | all_tokens("b", [0, 1, 3, 4, 5, 6])
    a, b = (packed(sources[name], marks_laps=True) for name in "ab")
    first_lap = tokens_in(batched(a.mux(b, weights=[1, 1])))
    assert set(given) > {token for token in first_lap if token % LAP in always_listed}


@pytest.mark.parametrize("method", ["best_fit", "concat"])
@pytest.mark.parametrize("seed", range(CHAINS))
def test_an_epoch_is_each_token_once_through_any_chain_of_changes(files, seed, method, monkeypatch, tmp_path):
    monkeypatch.setattr("shardpipes._loader.resuming.handover._MOST_PADDING", 1)
    draw, given, states = random.Random(seed), [], None
    if seed % 3 == 0:
        shrink_sections(monkeypatch, tmp_path)
    lanes, listed = draw.choice([None, 4]), {0, 1, 2, 3, 4}
    options = {"method": method, "lanes": lanes, "excluded": []}
    changes = [
        lambda: {"length": draw.choice([4, 6, 11, 16]), "window": draw.choice([2, 3, 6])},
        lambda: {"length": draw.choice([5, 9])},
        lambda: {"buffer": draw.choice([2, 7])},
        lambda: listed.add(draw.randrange(FILES)) or {},
        lambda: listed.discard(draw.randrange(2, FILES)) or {},
        lambda: {"lanes": lanes and draw.choice([2, 4])},
        lambda: {"excluded": [*options["excluded"], f"{files['a'][0].stem}/{draw.randrange(ROWS)}"]},
    ]
    for leg in range(8):
        listed = listed if leg < 7 else set(range(FILES))
        pipe = batched(packed([files["a"][at] for at in sorted(listed)], **options))
        steps, world_size = draw.choice([0, 1, 2, 3]) if leg < 7 else None, draw.choice([1, 2, 4, 4, 4, 3])
        lag = draw.choice([0, 1]) * (leg < 7)
        batches, states = run(pipe, world_size, states, steps, lag=lag, uneven="allow")
        given += tokens_in(batches)
        assert {token // 100 // ROWS for token in tokens_in(batches)} <= listed
        if all(state["finished"] for state in states):
            break
        for change in draw.sample(changes, draw.choice([1, 2])):
            options |= change()
    excluded = {token for key in options["excluded"] for token in tokens(int(key.split("/")[1]))}
    assert len(set(given)) == len(given)
    assert set(given) | excluded >= all_tokens("a", listed)


def test_a_renamed_source_goes_on_even_if_it_loses_a_shard(files):
    first, states = run(weighted(files, {"a": 1, "b": 1}), 4, None, 4)
    renamed = {"a": files["a"], "x": files["b"][1:]}
    given = tokens_in(first + run(weighted(renamed, {"x": 1, "a": 1}), 4, states, 8)[0])
    assert len(set(given)) == len(given)


def test_a_source_is_removed_only_where_it_is_not_needed_to_tell_what_was_given(files):
    first, behind = run(weighted(files, EVEN), 4, None, 4, lag=3)
    with pytest.raises(sp.StateError, match=r"the source 'a' has been removed.*with the weight 0"):
        run(weighted(files, {"b": 1, "c": 1}), 4, behind, 1)
    second, behind = run(weighted(files, EVEN | {"a": 0}), 4, behind, 4, lag=3)
    third = run(weighted(files, {"b": 1, "c": 1}), 4, behind, 4)[0]
    given = tokens_in(first + second + third)
    assert len(set(given)) == len(given)
    assert set(tokens_in(second + third)) <= all_tokens("b") | all_tokens("c")


def test_a_source_may_be_added_ahead_of_a_shuffle(files):
    def graph(weights):
        return weighted(files, weights, after=lambda rows: rows.detshuffle(6))

    first, states = run(graph({"b": 1, "c": 1}), 4, None, 4)
    given = tokens_in(first + run(graph(EVEN), 4, states, 10)[0])
    assert len(set(given)) == len(given)
    assert set(given) & all_tokens("a")


def test_a_schedule_goes_on_counting_the_items_of_a_removed_source(files):
    def graph(phases):
        first, *others = (packed(files[name]).cycle() for name in sp.Schedule(phases).phases[0])
        return batched(first.mux(*others, weights=sp.Schedule(phases)))

    _, states = run(graph({0: {"a": 1, "b": 1}, 40: {"c": 1}}), 4, None, 3)
    rest, _ = run(graph({0: {"b": 1}, 40: {"c": 1}}), 4, states, 4)
    assert [{token // 100 // SOURCE for token in flat(batch)} for batch in rest] == [{1}, {1}, {2}, {2}] * 4


def test_a_small_removal_from_an_epoch_is_left_to_the_lanes_and_a_large_one_is_evened_out(tmp_path):
    paths, seen = numbered_files(tmp_path, "jsonl", [4] * 100), set()
    _, states = run(batched(packed(paths)), 4, None, 2)
    list(ranked(packed(paths, seen=seen), 1, 4))
    own = set(seen)
    for removed, stays_in_its_lane in (1, True), (30, False):
        seen.clear()
        loader = ranked(batched(packed(paths[:-removed], seen=seen)), 1, 4, on_change="continue")
        loader.load_state_dict(states)
        assert list(loader)
        assert (seen <= own) == stays_in_its_lane
