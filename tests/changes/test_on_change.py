"""`on_change="continue"`. The random graphs try chains of changes, and these tests the particular cases."""

import json
import logging
import shutil
from collections import Counter

import pytest

import shardpipes as sp
from changes.runs import batches, flat, run, shuffled
from support import ROOT, number, numbered_shards, ranked

SIZES = [20, 11, 0, 25, 16, 18]
EVERY = list(range(sum(SIZES)))


@pytest.fixture
def data(tmp_path):
    return numbered_shards(tmp_path / "data", SIZES)


def numbers_of(shard):
    return set(range(sum(SIZES[:shard]), sum(SIZES[: shard + 1])))


def test_the_error_lists_the_changes_and_names_the_option(data):
    _, states = run(batches(data), 1, steps=4)
    (data / "001.tar").unlink()
    with pytest.raises(sp.StateError) as caught:
        sp.DataLoader2(batches(data / "*.tar", 2, buffer=5)).load_state_dict(states)
    for words in (
        "1 shard was removed ('001.tar')",
        "buffer_size changed from 8 to 5",
        "n changed from 3 to 2",
    ):
        assert words in str(caught.value)
    assert 'pass on_change="continue"' in str(caught.value)


def test_the_option_of_a_load_takes_precedence_and_is_checked(data):
    first, states = run(batches(data), 1, steps=4)
    loader = sp.DataLoader2(batches(data, 2))
    loader.load_state_dict(states, on_change="continue")
    assert flat(first, loader) == flat(batches(data))  # another batch size keeps even the order
    with pytest.raises(sp.StateError, match="n changed"):
        sp.DataLoader2(batches(data, 2), on_change="continue").load_state_dict(states, on_change="raise")
    with pytest.raises(sp.GraphError, match="on_change must be"):
        loader.load_state_dict(states, on_change=True)
    with pytest.raises(sp.GraphError, match="on_change must be"):
        sp.DataLoader2(batches(data), on_change="ignore")


@pytest.mark.parametrize("change", [{"size": 2}, {"buffer": 3}])
def test_the_log_says_what_changed_and_how_many_samples_remain(data, caplog, change):
    shards = sp.list_shards(data, index=True)
    _, states = run(batches(shards), 2, steps=4)
    caplog.clear()
    with caplog.at_level(logging.WARNING, "shardpipes"):
        run(batches(shards, **change), 3, states, steps=1)
    [message] = caplog.messages
    assert f"changed from {3 if 'size' in change else 8} to" in message
    assert f"Of epoch 0, {len(EVERY) - 24} samples remain," in message


COUNTED_IN_THE_LOG = {
    "no index": lambda shards, size, buffer: batches(shards, size, buffer=buffer),
    "a filter": lambda shards, size, buffer: (
        shuffled(shards).filter(bool).detshuffle(buffer).map(number).batch(size)
    ),
    "pack": lambda shards, size, buffer: (
        shuffled(shards, buffer=buffer).map(lambda sample: [1]).pack(3, window=2).batch(size // 2)
    ),
}


@pytest.mark.parametrize("name", COUNTED_IN_THE_LOG)
@pytest.mark.parametrize("change", [(6, 8), (3, 5)], ids=["batch size", "buffer"])
def test_without_an_index_the_log_estimates_how_many_samples_remain(tmp_path, caplog, name, change):
    shards = numbered_shards(tmp_path, [100] * 12)
    _, states = run(COUNTED_IN_THE_LOG[name](shards, 3, 8), 2, steps=50)
    with caplog.at_level(logging.WARNING, "shardpipes"):
        run(COUNTED_IN_THE_LOG[name](shards, *change), 3, states, steps=1)
    assert "Of epoch 0, about 900 samples remain," in caplog.text


@pytest.mark.parametrize("name", ["compose", "scan"])
def test_behind_a_stage_of_the_users_the_log_counts_the_samples_that_it_has_not_taken(tmp_path, caplog, name):
    numbers = shuffled(numbered_shards(tmp_path, [100] * 12)).map(number)
    twice = {
        "compose": numbers.compose(lambda items: (n for n in items for _ in range(2))),
        "scan": numbers.scan(lambda _, n: (None, [n, n]), None),
    }[name]
    _, states = run(twice.batch(6), 2, steps=50)
    with caplog.at_level(logging.WARNING, "shardpipes"):
        run(twice.batch(3), 3, states, steps=1)
    assert "Of epoch 0, about 900 samples remain," in caplog.text


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (lambda pipe: pipe.cycle(), "Epoch 0 has no end"),
        (lambda pipe: pipe.with_epoch(10), "6 steps remain on each rank"),
    ],
)
def test_the_log_of_an_endless_stream(data, caplog, limit, words):
    _, states = run(limit(batches(data)), 2, steps=4)
    with caplog.at_level(logging.WARNING, "shardpipes"):
        run(limit(batches(data, buffer=3)), 2, states, steps=1)
    assert words in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_take_equal_steps_with_next_to_no_padding_and_the_next_epoch_is_whole(data, workers):
    listed = sorted(data.iterdir())
    first, states = run(batches(sp.list_shards(listed, index=True)), 3, steps=3, uneven="pad")
    pipe = batches(sp.list_shards(listed[1:], index=True), 1, interleave=2)
    loaders = [
        ranked(pipe, rank, 2, workers, "pad", mark_padding=True, on_change="continue") for rank in range(2)
    ]
    for loader in loaders:
        loader.load_state_dict(states)
    steps = [list(loader) for loader in loaders]
    rest = [batch[0] for own in steps for batch, is_padding in own if not is_padding]
    assert sorted(rest) == sorted(set(EVERY) - numbers_of(0) - set(flat(first)))
    assert list(map(len, steps)) == [-(-len(rest) // 2)] * 2
    fresh = ranked(pipe, 1, 2, uneven="pad", mark_padding=True)
    fresh.set_epoch(1)
    assert list(loaders[1]) == list(fresh)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("steps", [1, 5, 9, 13])
def test_any_shard_may_be_deleted_at_any_time(data, tmp_path, index, steps):
    first, states = run(batches(sp.list_shards(data, index=index), buffer=3), 2, steps=steps)
    for shard in range(len(SIZES)):
        (data / f"00{shard}.tar").rename(tmp_path / "away")
        rest, _ = run(batches(sp.list_shards(data / "*.tar", index=index)), 3, states)
        assert sorted(flat(rest)) == sorted(set(EVERY) - numbers_of(shard) - set(flat(first)))
        (tmp_path / "away").rename(data / f"00{shard}.tar")


def test_a_damaged_shard_is_removed_after_it_has_stopped_the_run(data):
    (data / "003.tar").write_bytes((data / "003.tar").read_bytes()[:30_000])
    loader, first = sp.DataLoader2(batches(data)), []
    with pytest.raises(sp.ShardError, match="003.tar"):
        first.extend(iter(loader))
    (data / "003.tar").unlink()
    rest, _ = run(batches(data / "*.tar"), 1, loader.state_dict())
    assert sorted(flat(rest)) == sorted(set(EVERY) - numbers_of(3) - set(flat(first)))


@pytest.mark.parametrize("index", [False, True])
def test_shards_in_a_store_may_change(data, s3, index):
    s3.upload(data)
    urls = [f"{s3.bucket}/data/00{shard}.tar" for shard in range(len(SIZES))]
    first, states = run(batches(sp.list_shards(urls[:-1], index=index)), 2, steps=5, lag=1)
    rest, _ = run(batches(sp.list_shards(urls[1:], index=index), 2), 3, states)
    assert sorted(flat(rest)) == sorted(set(EVERY) - numbers_of(0) - set(flat(first)))


def test_shards_are_recognised_after_a_move_and_beside_others_of_the_same_name(data, tmp_path):
    first, states = run(batches(data), 2, steps=5)
    twin = shutil.copytree(data, tmp_path / "a twin")
    both = shuffled([twin, data]).map(lambda sample: (number(sample), "twin" in sample["__url__"])).batch(3)
    rest = flat(run(both, 2, states)[0])
    assert sorted(n for n, is_twin in rest if is_twin) == EVERY
    assert sorted(flat(first) + [n for n, is_twin in rest if not is_twin]) == EVERY
    (twin / "005.tar").unlink()
    assert sorted(flat(run(batches(twin), 2, states)[0])) == sorted(
        set(EVERY) - numbers_of(5) - set(flat(first))
    )


def mixture(data, **amounts):
    paths = {"a": "00{0,1}.tar", "b": "00{3,4}.tar", "c": "005.tar"}
    return sp.mix(
        [{"shard_path": f"{data}/{paths[name]}", "name": name, "choose": n} for name, n in amounts.items()]
    )


@pytest.mark.parametrize("lag", [0, 2])
def test_a_mixture_goes_on_with_its_new_amounts(data, lag):
    first, states = run(batches(mixture(data, a=20, b=30)), 2, steps=4, lag=lag, uneven="pad")
    second, states = run(batches(mixture(data, c=9, a=40), 2), 3, states, 3, lag=lag, uneven="pad")
    assert not set(flat(second)) & (numbers_of(3) | numbers_of(4))
    rest, _ = run(batches(mixture(data, b=41, c=18, a=62)), 2, states, uneven="pad")
    assert Counter(flat(first, second, rest)) == Counter(EVERY + list(range(31)))


def test_a_source_that_has_given_more_than_its_new_amount_repeats_nothing(data):
    first, states = run(batches(mixture(data, a=31, b=10)), 1, steps=9)
    rest = flat(run(batches(mixture(data, a=8, b=10)), 1, states)[0])
    assert sorted(rest) == sorted(set(flat(batches(mixture(data, a=8, b=10)))) - set(flat(first)))


def test_a_list_of_shards_may_become_a_mixture_and_go_back(data):
    plain = sp.list_shards(f"{data}/00{{0,1}}.tar")
    first, states = run(batches(plain), 2, steps=2)
    second, states = run(batches(mixture(data, c=18, a=31)), 2, states, 3)
    rest, _ = run(batches(plain), 1, states)
    assert sorted(n for n in flat(first, second, rest) if n < 31) == list(range(31))
    assert numbers_of(5) & set(flat(second))


def test_a_mixture_that_picks_some_samples_may_become_a_list_with_no_index(data):
    first, states = run(batches(mixture(data, a=14), interleave=1, buffer=2), 1, steps=4)
    rest, _ = run(batches(sp.list_shards(f"{data}/00{{0,1}}.tar", index=False)), 2, states)
    assert sorted(flat(first, rest)) == list(range(31))


@pytest.mark.parametrize("steps", [7, 9, 11])
def test_the_lengths_of_shards_are_not_mixed_up_between_laps(data, steps):
    def pipe(first, size):
        samples = sp.list_shards(f"{data}/00{{{first}..3}}.tar").detshuffle().load_tar().group_by_key()
        return samples.cycle(2).detshuffle(10).map(number).batch(size)

    first, states = run(pipe(0, 4), 1, steps=1, seed=1)
    second, states = run(pipe(1, 4), 1, states, steps)
    given = flat(first, second, run(pipe(1, 2), 1, states)[0])
    assert sorted(n for n in given if n >= 20) == sorted([*range(20, 56)] * 2)


@pytest.mark.parametrize("stage", ["concat", "mux"])
@pytest.mark.parametrize("steps", [3, 8, 14])
def test_the_lengths_of_shards_are_not_mixed_up_between_branches(data, stage, steps):
    def pipe(names, buffer):
        one, other = (shuffled(f"{data}/00{{{own}}}.tar", interleave=1) for own in ("0,1", names))
        return getattr(one, stage)(other).cycle(1).detshuffle(buffer).map(number).batch(4)

    first, states = run(pipe("3,4,5", 9), 1, steps=steps)
    (data / "004.tar").unlink()
    rest, _ = run(pipe("3,5", 4), 2, states)
    assert sorted(flat(rest)) == sorted(set(EVERY) - numbers_of(4) - set(flat(first)))


def test_an_endless_run_finishes_its_lap_under_the_new_settings(data):
    def endless(size, buffer):
        return shuffled(data, buffer=buffer).map(number).cycle().batch(size)

    first, states = run(endless(3, 8), 1, steps=40)
    rest, _ = run(endless(2, 4), 1, states, 75)
    given = flat(first, rest)
    assert [sorted(given[lap * 90 : lap * 90 + 90]) for lap in range(3)] == [EVERY] * 3


def test_a_short_epoch_keeps_the_share_of_its_steps_that_was_left(data):
    first, states = run(batches(data, 4).with_epoch(8), 2, steps=2)
    rest, _ = run(batches(data, 2).with_epoch(16), 2, states)
    assert len(rest) == 2 * 12
    assert len(set(flat(first, rest))) == 64


def test_the_batch_size_of_any_graph_may_change_again_and_again(data):
    def pipe(size):
        return shuffled(data).map(number).compose(iter).filter(lambda n: n % 7).batch(size)

    given, states = [], None
    for size, world_size, steps in (3, 2, 3), (5, 2, 2), (2, 3, 2), (2, 1, 3), (4, 2, None):
        found, states = run(pipe(size), world_size, states, steps, lag=1)
        given += flat(found)
    assert sorted(given) == [n for n in EVERY if n % 7]


def test_between_epochs_anything_may_change(data):
    _, states = run(batches(data), 2)
    loader = sp.DataLoader2(sp.from_iterable("abc"), on_change="continue")
    loader.load_state_dict(states)
    assert (loader.epoch, list(loader)) == (1, ["a", "b", "c"])


def rewritten(data):
    (data / "003.tar").write_bytes((data / "000.tar").read_bytes())
    return batches(data, interleave=6)


def without_a_shard(data):
    (data / "003.tar").unlink()
    return data / "*.tar"


REFUSED = {
    "stages may not be added": (batches, lambda data: shuffled(data).filter(bool).map(number).batch(3)),
    "stage compose.*cannot tell": tuple(
        lambda data, n=n: shuffled(data, buffer=n).compose(iter) for n in (4, 5)
    ),
    "header's stop may not change": tuple(lambda data, n=n: batches(data).header(n) for n in (8, 9)),
    "'003.tar' has been written again": (lambda data: batches(data, interleave=6), rewritten),
    "no sharding_filter follows": tuple(
        lambda data, n=n: sp.list_shards(data).load_tar().group_by_key().detshuffle(n).replicate()
        for n in (4, 5)
    ),
    "taken one of its lists apart": tuple(
        lambda data, n=n: batches(data, 4, buffer=n).unbatch() for n in (4, 5)
    ),
    "must stay in its place": (
        lambda data: shuffled(data).filter(bool).detshuffle(30),
        lambda data: shuffled(without_a_shard(data)).filter(bool).detshuffle(30),
    ),
    "'.*' has gone from one": (
        lambda data: batches(
            sp.mix([{"shard_path": data / f"00{n}.tar", "name": name} for n, name in [(0, "a"), (3, "b")]])
        ),
        lambda data: batches(
            sp.mix([{"shard_path": data / f"00{n}.tar", "name": name} for n, name in [(0, "b"), (3, "a")]])
        ),
    ),
    "gone from one source to another": (
        lambda data: batches(sp.list_shards(f"{data}/00{{0,1,5}}.tar")),
        lambda data: batches(mixture(data, a=31, c=18)),
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_change_that_cannot_be_honoured_is_refused_with_the_reason(data, reason):
    before, after = REFUSED[reason]
    _, states = run(before(data), 2, steps=5)
    with pytest.raises(sp.StateError, match=f"cannot go on from there, because .*{reason}"):
        run(after(data), 2, states)


def test_a_filter_that_has_changed_too_is_noticed(data):
    _, states = run(shuffled(data).filter(lambda s: number(s) % 2).detshuffle(9), 1, steps=5)
    with pytest.raises(sp.StateError, match="not those that it had"):
        run(shuffled(data).filter(lambda s: number(s) % 3).detshuffle(4), 1, states)


def test_a_change_needs_the_states_of_all_ranks(data):
    _, states = run(batches(data), 2, steps=2)
    for pipe in batches(data, 2), batches(sorted(data.iterdir())[1:]):
        with pytest.raises(sp.StateError, match="Load a list of all ranks' states"):
            run(pipe, 2, states[0])


def test_a_large_ledger_is_divided_among_the_ranks_states(data, monkeypatch):
    monkeypatch.setattr("shardpipes._loader.state._MOST_BYTES_OF_WHOLE_LEDGERS", 0)
    first, states = run(batches(data), 2, steps=2)
    second, states = run(batches(data, buffer=4), 3, states, 2)
    with pytest.raises(sp.StateError, match="divided among the ranks' states"):
        ranked(batches(data, buffer=4), 0, 3).load_state_dict(states[0])
    assert sorted(flat(first, second, run(batches(data, buffer=4), 3, states)[0])) == EVERY


def test_a_state_of_the_first_release_takes_every_change_but_one_of_its_shards(numbered):
    golden = json.loads((ROOT / "tests/golden/state-v1.json").read_text())
    state, given = golden["state after 3 steps"], [n for batch in golden["epochs"][0][:3] for n, _ in batch]
    rest, _ = run(batches(numbered, 2, interleave=4, buffer=9), 2, state)
    assert sorted(given + flat(rest)) == list(range(23))
    with pytest.raises(sp.StateError, match="saved by an earlier shardpipes, and does not name its shards"):
        run(batches(sorted(numbered.glob("*.tar"))[1:], interleave=2, buffer=5), 1, state)


GOLDEN = ROOT / "tests/golden/changes-v2.json"


def golden_graphs(data):
    """Each is a graph before a change, after it, and after a second one. They write every kind of record."""

    def packed(length):
        documents = shuffled(data).exclude(["00007"]).flatmap(lambda s: [[number(s) + 1] * 5] * 2)
        return documents.pack(length, window=3).map(lambda row: row["input_ids"].tolist())

    return {
        "batch size": [batches(data, size) for size in (3, 2, 4)],
        "shards": [batches(f"{data}/00{{{names}}}.tar") for names in ("0,1,3", "1,3,4", "0,4,5")],
        "mixture": [
            batches(mixture(data, **amounts))
            for amounts in ({"a": 20, "b": 50}, {"c": 9, "a": 40}, {"a": 31, "b": 9})
        ],
        "pack": [packed(length) for length in (3, 7, 4)],
        "carry": [batches(data, size).with_epoch(6, carry=True) for size in (3, 2, 4)],
    }


def test_the_golden_states_of_changed_runs_go_on_and_can_be_changed_again(data):
    golden = json.loads(GOLDEN.read_text())
    for name, (_, second, third) in golden_graphs(data).items():
        states = golden[name]["states"]
        assert run(second, 3, states, on_change="raise")[0] == golden[name]["rest"] != []
        assert run(third, 2, states)[0] == golden[name]["rest after another change"] != []


@pytest.mark.parametrize("buffer", [3, None])
@pytest.mark.parametrize("weights", [None, [1, 1]])
def test_a_run_goes_on_after_one_input_of_a_mux_has_ended(buffer, weights):
    def pipe(seed):
        short, long = (sp.from_iterable(part).sharding_filter() for part in (range(3), range(3, 30)))
        return short.detshuffle(buffer).mux(long.detshuffle(4, seed=seed), weights=weights).batch(1)

    first, states = run(pipe(0), 2, steps=7)
    assert {0, 1, 2} < set(flat(first))
    rest, _ = run(pipe(1), 3, states)
    assert sorted(flat(first, rest)) == list(range(30))
