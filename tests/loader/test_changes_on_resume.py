"""After any change to a graph or its data, a resume gives the right samples or is refused."""

import gzip
import json
from collections import Counter
from itertools import chain, islice

import pytest

import shardpipes as sp
from support import ROOT, loader, number, numbered_shards, ranked, samples, write_tar

REPLAY_DIFFERS = "items that it reads again on resume are not those"


def resumed(before, after, steps, world_size=1, workers=0):
    """What all ranks are given by one graph up to a state, and by another from there."""
    seen = []
    for rank in range(world_size):
        with ranked(before, rank, world_size) as first, ranked(after, rank, world_size, workers) as second:
            seen += islice(first, steps)
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            seen += second
    return seen


def dropping(pipe, bad):
    return pipe.filter(lambda n: n not in bad)


def raise_on(bad):
    return lambda n: 1 // (n not in bad) * n


def tokens_of(rows):
    return rows.flatmap(lambda row: [token for token in row["input_ids"].tolist() if token > 0])


NUMBERS = sp.from_iterable(range(1, 121))
BUFFERS = {
    "sliding shuffle": lambda pipe: pipe.detshuffle(20),
    "whole shuffle": lambda pipe: pipe.detshuffle(),
    "sorted buckets": lambda pipe: pipe.bucket(abs, batch_size=4, buffer_size=64).unbatch(),
    "binned buckets": lambda pipe: pipe.bucket(lambda n: n % 20 == 0, batch_size=8, boundaries=[0]).unbatch(),
    "best fit": lambda pipe: tokens_of(pipe.map(lambda n: [n, -1]).pack(4, window=32)),
    "cache": lambda pipe: pipe.in_memory_cache(),
    "compose": lambda pipe: pipe.compose(iter),
    "resample": lambda pipe: pipe.resample(120),
    "a shuffle after compose": lambda pipe: pipe.compose(iter).detshuffle(50),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_filter_that_keeps_as_many_items_but_others_is_refused(buffer, workers):
    still_held = {"sliding shuffle": (49, 50), "binned buckets": (21, 20)}.get(buffer, (20, 22))
    before, after = (BUFFERS[buffer](dropping(NUMBERS, {bad})) for bad in still_held)
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(before, after, 30, workers=workers)


@pytest.mark.parametrize("buffer", BUFFERS)
def test_an_added_map_that_skips_items_which_are_read_again_is_refused(buffer):
    after = BUFFERS[buffer](NUMBERS.map(raise_on({22}), on_error="skip"))
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(BUFFERS[buffer](NUMBERS), after, 30)


@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_map_may_be_added_and_removed_with_or_without_skipping(buffer):
    graphs = [
        BUFFERS[buffer](pipe) for pipe in (NUMBERS, NUMBERS.map(abs), NUMBERS.map(abs, on_error="skip"))
    ]
    for before in graphs:
        for after in graphs:
            assert resumed(before, after, 30) == list(before)


def test_a_filter_may_change_for_items_that_have_not_been_read_yet():
    before, after = (dropping(NUMBERS, bad).detshuffle(10) for bad in ({5}, {5, 100}))
    assert sorted(resumed(before, after, 30)) == [n for n in range(1, 121) if n not in (5, 100)]


def test_a_filter_after_the_last_shuffle_may_change_freely():
    before, after = (dropping(NUMBERS.detshuffle(50), bad).batch(4) for bad in ((), range(0, 121, 3)))
    seen = sum(resumed(before, after, 8), [])
    assert seen == list(before.unbatch())[:32] + [n for n in list(before.unbatch())[32:] if n % 3]


@pytest.mark.parametrize("method", ["best_fit", "concat"])
def test_documents_of_other_lengths_are_refused_and_other_tokens_are_not(method):
    def packed(sign, length):
        return (
            NUMBERS.map(lambda n: [sign * n] * length)
            .pack(8, method=method)
            .map(lambda row: row["input_ids"].abs().tolist())
        )

    assert resumed(packed(1, 5), packed(-1, 5), 3) == list(packed(1, 5))
    with pytest.raises(sp.StateError, match=f"stage pack: the {REPLAY_DIFFERS}"):
        resumed(packed(1, 5), packed(1, 6), 3)


def test_a_bucket_key_that_sorts_otherwise_is_refused():
    before, after = (NUMBERS.bucket(key, batch_size=4) for key in (abs, lambda n: n % 7))
    with pytest.raises(sp.StateError, match=f"stage bucket: the {REPLAY_DIFFERS}"):
        resumed(before, after, 3)


@pytest.mark.parametrize("copies", [1, 2, 5])
def test_a_flatmap_that_gives_another_number_of_items_is_refused_within_an_input(copies):
    before, after = (NUMBERS.flatmap(lambda n, count=count: [n] * count) for count in (4, copies))
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(before, after, 6)
    assert resumed(before, after, 8) == [1] * 4 + [2] * 4 + list(after)[2 * copies :]


@pytest.mark.parametrize("steps", [10, 2000])
def test_a_filter_ahead_of_a_late_split_that_drops_an_item_between_the_ranks_is_refused(steps):
    many = sp.from_iterable(range(4100))
    before, after = (dropping(many, bad).sharding_filter() for bad in ((), {2 * steps - 1}))
    assert sorted(resumed(before, before, steps, 2)) == list(range(4100))
    with pytest.raises(sp.StateError, match=f"stage sharding_filter: the {REPLAY_DIFFERS}"):
        resumed(before, after, steps, 2)


@pytest.mark.parametrize("added", ["map", "skipping"])
def test_skipping_that_is_turned_on_ahead_of_a_late_split_is_checked_too(added):
    before = NUMBERS if added == "map" else NUMBERS.map(abs)
    harmless, harmful = (NUMBERS.map(raise_on({bad}), on_error="skip").sharding_filter() for bad in (50, 8))
    assert sorted(resumed(before.sharding_filter(), harmless, 4, 2)) == [n for n in range(1, 121) if n != 50]
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(before.sharding_filter(), harmful, 4, 2)


@pytest.mark.parametrize("bad", [((), {13}), ({12}, {14})], ids=["one more", "another"])
def test_a_filter_that_changes_a_block_which_is_partly_given_is_refused(bad):
    before, after = (dropping(NUMBERS, keys).batch(8).flatmap(reversed) for keys in bad)
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(before, after, 11)


@pytest.mark.parametrize("buffer", [1, 20])
@pytest.mark.parametrize(
    ("keys", "index"),
    [(range(1, 44), False), (range(1, 44), True), ([1, 0, *range(2, 44)], False)],
    ids=["one removed", "one removed, indexed", "reordered"],
)
def test_a_shard_of_the_same_size_with_other_samples_is_refused(tmp_path, buffer, keys, index):
    def graph(keys):
        shard = write_tar(tmp_path / "a.tar", [(f"{n}.cls", b"%d" % n) for n in keys])
        assert shard.stat().st_size == 51_200
        return samples(sp.list_shards(shard, index=index)).detshuffle(buffer)

    first = loader(graph(range(44)))
    list(islice(first, 30))
    second = loader(graph(keys))
    with pytest.raises(sp.StateError, match="numbers of samples" if index else REPLAY_DIFFERS):  # noqa: PT012
        second.load_state_dict(first.state_dict())
        list(second)


def test_a_filter_of_shards_may_drop_a_later_shard_but_no_open_one(tmp_path):
    shards = sp.list_shards(numbered_shards(tmp_path, [4] * 6))

    def without(name):
        kept = shards.filter(lambda url: not url.endswith(name)).sharding_filter()
        return kept.load_tar(interleave=2).group_by_key().map(number)

    assert sorted(resumed(without("none"), without("005.tar"), 3)) == list(range(20))
    with pytest.raises(sp.StateError, match=f"stage load_tar: the {REPLAY_DIFFERS}"):
        resumed(without("none"), without("001.tar"), 3)


def test_skipping_in_a_map_of_shard_names_changes_the_split_and_is_refused(numbered):
    before, after = (
        sp.list_shards(numbered).map(str, on_error=on_error).sharding_filter().load_tar().group_by_key()
        for on_error in ("raise", "skip")
    )
    with pytest.raises(
        sp.StateError, match="split of the shards changed from 'in equal stretches' to 'in turn'"
    ):
        resumed(before, after, 2, 2)


def test_options_that_decide_the_order_are_named(numbered):
    documents = sp.from_iterable([{"a": [1] * 3, "b": [2] * 7}] * 40)
    members = sp.list_shards(numbered).load_tar()
    changes = {
        "pack's field changed from 'a' to 'b'": (documents.pack(8, field="a"), documents.pack(8, field="b")),
        "resample's seed changed from 0 to 1": (NUMBERS.resample(9), NUMBERS.resample(9, seed=1)),
        "group_by_key's input changed": (members.group_by_key(), members.map(dict).group_by_key()),
    }
    for message, (before, after) in changes.items():
        with pytest.raises(sp.StateError, match=message):
            resumed(before, after, 2)


@pytest.mark.parametrize(("compress", "stage"), [(bytes, "load_tar"), (gzip.compress, "group_by_key")])
def test_a_key_function_that_groups_otherwise_is_refused(tmp_path, compress, stage):
    shard = numbered_shards(tmp_path, [23]) / "000.tar"
    shard.write_bytes(compress(shard.read_bytes()))
    members = sp.list_shards(shard).load_tar()
    by_number, each_alone = (
        members.group_by_key(key).map(len) for key in (lambda name: name.split("."), lambda name: (name, "x"))
    )
    assert resumed(by_number, by_number, 3) == [4] * 23
    with pytest.raises(sp.StateError, match=f"stage {stage}: the {REPLAY_DIFFERS}"):
        resumed(by_number, each_alone, 3)


class Listing:
    def __init__(self, names):
        self.names = names

    def __iter__(self):
        return iter(self.names)


@pytest.mark.parametrize("kind", [list, Listing])
def test_a_source_may_move_but_not_come_in_another_order(kind):
    def names(folder, order):
        return sp.from_iterable(kind([f"{folder}/{n}.jpg" for n in order])).detshuffle(4)

    moved = resumed(names("/old/cats", range(9)), names("s3://new/cats", range(9)), 3)
    assert sorted(name[-5] for name in moved) == list("012345678")
    with pytest.raises(sp.StateError, match=f"digest of the items|{REPLAY_DIFFERS}"):
        resumed(names("/old", range(9)), names("/old", [1, 0, *range(2, 9)]), 3)


def test_between_epochs_a_list_may_come_in_another_order():
    first, second = (loader(sp.from_iterable(order)) for order in ([1, 2, 3], [3, 1, 2]))
    list(first)
    second.load_state_dict(first.state_dict())
    assert (second.epoch, list(second)) == (1, [3, 1, 2])


@pytest.mark.filterwarnings("ignore:The graph has no sharding_filter")
def test_ranks_that_each_have_a_list_of_their_own_share_one_graph():
    loaders = [ranked(sp.from_iterable(range(rank, 8, 2)), rank, 2) for rank in range(2)]
    assert loaders[0].state_dict()["graph"] == loaders[1].state_dict()["graph"]


@pytest.mark.parametrize(("count", "message"), [(60, "partner shard sizes changed"), (3, REPLAY_DIFFERS)])
def test_other_partners_of_a_join_that_skips_are_refused(tmp_path, count, message):
    data = numbered_shards(tmp_path / "data", [60])

    def joined(folder, keys):
        (tmp_path / folder).mkdir()
        write_tar(tmp_path / folder / "000.tar", [(f"{n:05d}.note", b"x") for n in keys])
        return samples(data).join(tmp_path / folder, missing="skip").detshuffle(10).map(number)

    with pytest.raises(sp.StateError, match=message):
        resumed(joined("old", [0, 2, 4]), joined("new", range(count)), 1)


def test_a_shard_that_is_repaired_while_a_shuffle_holds_its_samples_is_refused(tmp_path):
    data = numbered_shards(tmp_path, [30, 30])
    whole = (data / "000.tar").read_bytes()
    (data / "000.tar").write_bytes(whole[:20480] + b"\1" * (len(whole) - 20480))
    first = loader(samples(data, on_error="skip").detshuffle(20))
    list(islice(first, 10))
    (data / "000.tar").write_bytes(whole)
    second = loader(samples(data, on_error="skip").detshuffle(20))
    second.load_state_dict(first.state_dict())
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        list(second)


def test_new_names_that_reorder_a_mixture_are_refused_and_others_are_not(numbered):
    def mixed(*names):
        entries = [
            {"shard_path": numbered / f"00{n}.tar", "name": name}
            for n, name in zip((0, 3), names, strict=True)
        ]
        return sp.mix(entries).sharding_filter().load_tar().group_by_key().map(number)

    assert Counter(resumed(mixed("a", "b"), mixed("x", "y"), 3, 2)) == Counter(mixed("a", "b"))
    with pytest.raises(sp.StateError, match=REPLAY_DIFFERS):
        resumed(mixed("a", "b"), mixed("y", "x"), 3, 2)


GOLDEN = ROOT / "tests" / "golden" / "state-v2.json"


def golden_graphs(data):
    """Between them they write every kind of note."""
    shards = sp.list_shards(data).detshuffle().sharding_filter()
    kept = (
        shards.load_tar(interleave=2, on_error="skip")
        .group_by_key()
        .map(number)
        .map(raise_on({7}), on_error="skip")
    )
    late = sp.from_iterable(Listing(range(40))).filter(lambda n: n % 5).sharding_filter()
    return {
        "shuffle": kept.detshuffle(5).flatmap(lambda n: [n, -n]).batch(3),
        "windows": tokens_of(kept.map(lambda n: [n + 1] * 3).pack(4, method="concat")).bucket(
            abs, batch_size=2, buffer_size=8
        ),
        "late split": late.in_memory_cache().bucket(abs, batch_size=2, boundaries=[9]).compose(iter),
    }


def test_the_golden_states_of_version_2_go_on_and_are_checked(tmp_path):
    """If this fails, the state needs a new version and a migration."""
    golden = json.loads(GOLDEN.read_text())
    for name, pipe in golden_graphs(numbered_shards(tmp_path, [17, 1, 0, 20, 15])).items():
        for world_size, rests in [(2, golden[name]["rest"]), (3, golden[name]["rest on three ranks"])]:
            loaders = [ranked(pipe, rank, world_size) for rank in range(world_size)]
            for running in loaders:
                running.load_state_dict(golden[name]["states"])
            found = list(map(list, loaders))
            if world_size == 3:  # a new resize may deal the same samples in another order
                found, rests = (sorted(map(str, chain(*chain(*ranks)))) for ranks in (found, rests))
            assert found == rests


def test_a_state_of_version_1_implies_that_resample_had_no_seed(tmp_path):
    state = json.loads((ROOT / "tests" / "golden" / "stages-v1.json").read_text())["resample"]["states"]
    shards = sp.list_shards(numbered_shards(tmp_path, [17, 1, 0, 20, 15, 9])).resample(seed=1)
    pipe = shards.load_tar(interleave=3).group_by_key().detshuffle(2).with_epoch(30)
    with pytest.raises(sp.StateError, match="seed changed from 0 to 1"):
        ranked(pipe, 0, 2).load_state_dict(state)
