"""The split and resizing, on simulated ranks."""

import json
import tarfile
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from loader.ranks.graphs import augmented, build, numbers, shuffled
from support import epochs, number, numbered_shards, ranked, tar_bytes

sizes = st.lists(st.integers(0, 5) | st.integers(0, 60), min_size=1, max_size=7)
seeds = st.integers(0, 999)


@settings(max_examples=80)
@given(sizes, st.integers(1, 64), st.booleans(), seeds)
def test_every_sample_is_on_exactly_one_rank(tmp_path_factory, sizes, world_size, counted, seed):
    folder = numbered_shards(tmp_path_factory.mktemp("s"), sizes)
    pipe = shuffled(sp.list_shards(folder, index=counted)).map(number)
    loaders = [ranked(pipe, rank, world_size, seed=seed) for rank in range(world_size)]
    lengths = [len(loader) for loader in loaders] if counted else None
    shares = [list(loader) for loader in loaders]
    assert sorted(sum(shares, [])) == list(range(sum(sizes)))
    if counted:
        assert lengths == list(map(len, shares))
        assert max(lengths) - min(lengths) <= 1


@pytest.mark.parametrize(
    ("sizes", "world_size"), [([120], 8), ([120, 120], 3), ([100] * 4 + [500], 3), ([300], 64)]
)
def test_without_counts_shares_are_nearly_equal(tmp_path, sizes, world_size):
    pipe = shuffled(sp.list_shards(numbered_shards(tmp_path, sizes)))
    lengths = [sum(1 for _ in ranked(pipe, rank, world_size)) for rank in range(world_size)]
    assert max(lengths) - min(lengths) <= max(2, 0.05 * max(lengths))


def test_shards_move_between_ranks_each_epoch(tmp_path):
    running = ranked(shuffled(sp.list_shards(numbered_shards(tmp_path, [2] * 12))).map(number), 0, 3)
    assert len({frozenset(running) for _ in range(4)}) == 4


def test_ranks_get_different_draws_from_one_shard(numbered):
    pipe = (
        sp.list_shards(numbered / "003.tar").resample().load_tar().group_by_key().detshuffle(9).map(augmented)
    )
    streams = [list(ranked(pipe.with_epoch(10), rank, 4, uneven="pad")) for rank in range(4)]
    assert len({str(stream) for stream in streams}) == 4


def test_with_the_split_after_the_last_shuffle_global_batches_ignore_the_world_size(tmp_path):
    shards = sp.list_shards(numbered_shards(tmp_path, [31, 2, 44, 19])).detshuffle()
    samples = shards.load_tar().group_by_key().detshuffle(30).sharding_filter().map(augmented)

    def global_batches(world_size):
        loaders = [ranked(samples.batch(24 // world_size), rank, world_size) for rank in range(world_size)]
        return [sorted(sum(step, [])) for _ in range(2) for step in zip(*loaders, strict=True)]

    assert len(global_batches(1)) == 8
    assert global_batches(1) == global_batches(2) == global_batches(3) == global_batches(8)


def test_with_no_process_group_evening_out_needs_a_length(numbered):
    loaders = [
        ranked(build("counted", numbered), rank, 11, uneven="pad", mark_padding=True) for rank in range(11)
    ]
    assert [len(loader) for loader in loaders] == [2] * 11
    assert [[is_padding for _, is_padding in loader] for loader in loaders] == [[False, False]] + [
        [False, True]
    ] * 10
    assert loaders[1].stats()["padding"] == 1
    for unknown in (build("uncounted", numbered), build("uncounted", numbered).with_length(3)):
        with pytest.raises(sp.GraphError, match='uneven="allow"'):
            list(ranked(unknown, 0, 2, uneven="pad"))


def test_ranks_with_no_sample_borrow(numbered):
    loaders = [
        ranked(build("counted", numbered), rank, 30, uneven="pad", mark_padding=True) for rank in range(30)
    ]
    steps = [step for [step] in loaders]
    assert numbers(batch for batch, is_padding in steps if not is_padding) == list(range(23))
    assert all(batch for batch, _ in steps)


@pytest.mark.parametrize("workers", [0, 2])
def test_padding_resumes_at_every_step(workers):
    short = sp.from_iterable(range(3)).sharding_filter().detshuffle()
    pipe = short.concat(*[short.slice(1, None)] * 2).map(lambda n, rng: n + rng.random())
    service = sp.SequentialReadingService(
        sp.DistributedReadingService(rank=1, world_size=2), sp.MultiProcessingReadingService(workers)
    )
    assert len(set(steps := list(sp.DataLoader2(pipe, reading_service=service)))) == 1 < len(steps) == 4
    sp.testing.assert_resumable(pipe, reading_service=service)


GRAPHS = {
    **{
        kind: lambda folder, kind=kind: build(kind, folder)
        for kind in ("counted", "uncounted", "skip", "by sample")
    },
    "mixture": lambda folder: (
        shuffled(sp.mix([{"shard_path": folder, "repeat": 1.5}])).map(augmented).batch(3)
    ),
    "flatmap": lambda folder: shuffled(sp.list_shards(folder)).flatmap(lambda s: [augmented(s)] * 2).batch(3),
    "compose": lambda folder: shuffled(sp.list_shards(folder)).map(augmented).compose(iter).batch(2),
}


@settings(max_examples=120)
@given(
    sizes.filter(sum),
    st.sampled_from(list(GRAPHS)),
    st.lists(st.tuples(st.integers(1, 8), st.integers(0, 4)), max_size=4),
    st.integers(1, 8),
    seeds,
)
def test_after_any_resizes_an_epoch_is_every_sample_once(tmp_path_factory, sizes, kind, legs, last, seed):
    pipe = GRAPHS[kind](numbered_shards(tmp_path_factory.mktemp("s"), sizes))
    seen, states = [], None
    for world_size, steps in [*legs, (last, None)]:
        uneven = "pad" if kind in ("counted", "mixture") else "allow"
        loaders = [
            ranked(pipe, r, world_size, uneven=uneven, seed=seed, mark_padding=True)
            for r in range(world_size)
        ]
        taken = []
        for loader in loaders:
            if states is not None:
                loader.load_state_dict(states)
            loader.set_epoch(0)
            taken.append(list(islice(loader, steps)))
        assert uneven == "allow" or len(set(map(len, taken))) == 1
        seen += [item for own in taken for batch, is_padding in own if not is_padding for item in batch]
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    first, second = epochs(pipe, seed=seed)
    assert sorted(seen) == sorted(sum(first, []))
    following = [
        item for loader in loaders for batch, is_padding in loader if not is_padding for item in batch
    ]
    assert sorted(following) == sorted(sum(second, []))


def states_after(pipe, world_size, steps):
    loaders = [ranked(pipe, rank, world_size) for rank in range(world_size)]
    seen = [batch for loader in loaders for batch in islice(loader, steps)]
    return seen, [loader.state_dict() for loader in loaders]


def test_an_endless_stream_goes_on_from_all_old_ranks():
    pipe = sp.from_iterable(range(12)).sharding_filter().cycle()
    seen, states = states_after(pipe, 3, 1)
    with ranked(pipe, 0, 1, workers=1) as loader:
        loader.load_state_dict(states)
        seen += islice(loader, 4)
        loader.load_state_dict(loader.state_dict())
        assert seen + list(islice(loader, 5)) == list(range(12))


def test_restart_epoch(numbered):
    pipe = build("uncounted", numbered)
    loader = ranked(pipe, 0, 1)
    loader.load_state_dict(states_after(pipe, 3, 2)[1][0], on_resize="restart_epoch")
    assert list(loader) == list(pipe)


def test_a_state_from_no_process_group_is_one_ranks_own(numbered):
    pipe = build("uncounted", numbered)
    _, states = states_after(pipe, 2, 2)
    for loader in (ranked(pipe, 1, 2), ranked(pipe, 0, 3)):
        with pytest.raises(sp.StateError, match="lacks rank 1. Load a list"):
            loader.load_state_dict(states[0])


def test_an_index_may_be_added_within_an_epoch_but_not_removed(numbered):
    plain, counted = build("uncounted", numbered), build("counted", numbered)
    assert list(ranked(plain, 1, 3)) != list(ranked(counted, 1, 3))
    loader = ranked(counted, 1, 3)
    loader.load_state_dict(states_after(plain, 3, 1)[1][1])
    assert list(loader) == list(ranked(plain, 1, 3))[1:]
    with pytest.raises(sp.StateError, match="index, which is now missing"):
        ranked(plain, 1, 3).load_state_dict(states_after(counted, 3, 1)[1][1])


def test_a_state_does_not_grow_with_the_number_of_shards(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([(f"{n}.cls", b"1") for n in range(9)], tarfile.GNU_FORMAT))
    shards = sp.list_shards([tmp_path / "a.tar"] * 100_000).detshuffle().sharding_filter()
    loader = ranked(shards.load_tar(interleave=32).group_by_key().detshuffle(200).batch(64), 700, 1024)
    list(islice(loader, 10))
    assert len(json.dumps(loader.state_dict())) < 2000


@pytest.mark.parametrize(
    "options",
    [{"rank": 0}, {"rank": 2, "world_size": 2}, {"uneven": "join"}, {"timeout": 0}, {"group": [0, 1]}],
)
def test_wrong_arguments(options):
    with pytest.raises(sp.GraphError, match="DistributedReadingService"):
        sp.DistributedReadingService(**options)
