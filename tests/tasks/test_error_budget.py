"""What one uninterrupted rank skips, every other way of running the graph skips too."""

import gzip
import tarfile
from itertools import islice

import pytest
import torch

import shardpipes as sp
from support import loader, number, numbered_shards, ranked, samples, tar_bytes, until_error, write_tar


def failing_on(pipe, bad, on_error="skip"):
    return pipe.map(lambda n: n // (n not in bad), on_error=on_error, seed=False)


def all_ranks(pipe, world_size, workers=0):
    seen = []
    for rank in range(world_size):
        with ranked(pipe, rank, world_size, workers) as running:
            seen += running
    return sorted(seen)


def in_legs(pipe, steps):
    """Resumes in a new loader after every few steps. Returns the items, and the error that ended them."""
    seen, state = [], None
    while state is None or not state["finished"]:
        running = loader(pipe)
        if state is not None:
            running.load_state_dict(state)
        try:
            seen.extend(islice(running, steps))
        except sp.PipeError as error:
            return seen, str(error)
        state = running.state_dict()
    return seen, None


SHAPES = {
    "batches": lambda pipe: pipe.batch(10),
    "ahead of a shuffle": lambda pipe: pipe.detshuffle(30),
    "after a flatmap": lambda pipe: pipe,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bad", [range(500, 525), range(3, 1000, 6)], ids=["tolerated", "too many"])
def test_a_resumed_run_skips_and_gives_up_where_the_unbroken_one_does(shape, bad):
    source = sp.from_iterable(range(1000))
    source = source.batch(4).flatmap(list) if shape == "after a flatmap" else source
    pipe = SHAPES[shape](failing_on(source, bad))
    unbroken = in_legs(pipe, None)
    assert (unbroken[1] is None) == (len(bad) == 25)
    assert in_legs(pipe, 9) == unbroken


def test_skipping_may_be_turned_on_at_a_run_of_bad_samples():
    numbers, bad = sp.from_iterable(range(1000)), range(500, 545)
    first, second = loader(failing_on(numbers, bad, "raise")), loader(failing_on(numbers, bad))
    seen, _ = until_error(first, sp.SampleError)
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == [n for n in range(1000) if n not in bad]


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    shards = sp.list_shards(numbered_shards(tmp_path_factory.mktemp("sixteen"), [50] * 16))
    return shards.sharding_filter().load_tar().group_by_key().map(number, seed=False)


@pytest.mark.filterwarnings("ignore:.*nothing passed")
@pytest.mark.parametrize(("world_size", "workers"), [(2, 1), (8, 0), (16, 0), (40, 0)])
def test_a_rank_that_is_dealt_all_the_bad_samples_skips_them(sixteen, world_size, workers):
    pipe = failing_on(sixteen, range(600, 650))
    assert all_ranks(pipe, world_size, workers) == list(pipe) == [*range(600), *range(650, 800)]


def test_ranks_that_take_over_an_epoch_skip_what_one_rank_would(sixteen):
    pipe, first = failing_on(sixteen, range(600, 650)), loader(failing_on(sixteen, range(600, 650)))
    seen = list(islice(first, 598))
    for rank in range(2):
        second = ranked(pipe, rank, 2)
        second.load_state_dict(first.state_dict())
        seen += second
    assert sorted(seen) == list(pipe)


def test_the_workers_of_torchs_loader_skip_what_one_reader_would():
    pipe = failing_on(sp.from_iterable(range(1000)), range(300, 1000, 8))
    assert sorted(torch.utils.data.DataLoader(pipe, batch_size=None, num_workers=2)) == list(pipe)


@pytest.mark.parametrize("world_size", [2, 16])
@pytest.mark.parametrize("bad", [range(800), [n for n in range(800) if n % 5 < 3]], ids=["all", "most"])
def test_ranks_still_give_up_on_data_that_is_bad_throughout(sixteen, world_size, bad):
    with pytest.raises(sp.SampleError, match="have failed, more than the 10%"):
        list(ranked(failing_on(sixteen, set(bad)), 1, world_size))


def test_a_rank_gives_up_once_it_alone_has_skipped_more_than_all_may():
    numbers = sp.from_iterable(range(8000)).sharding_filter()
    with pytest.raises(sp.SampleError, match="2000 of 4000 have failed"):
        list(ranked(failing_on(numbers, range(4000, 8000)), 1, 2))


@pytest.mark.parametrize(("damaged", "gives_up"), [([3], False), (range(6), True)])
def test_a_rank_whose_only_shard_is_damaged_gives_up_only_if_all_are(tmp_path, damaged, gives_up):
    data = numbered_shards(tmp_path, [5] * 6)
    for shard in damaged:
        (path := data / f"{shard:03d}.tar").write_bytes(b"\1" * path.stat().st_size)
    pipe = sp.list_shards(data).sharding_filter().load_tar(on_error="skip").group_by_key().map(number)
    if gives_up:
        with pytest.raises(sp.ShardError, match="nothing is left"):
            all_ranks(pipe, 6)
    else:
        assert all_ranks(pipe, 6) == [*range(15), *range(20, 30)]


def test_the_count_of_damaged_shards_survives_a_resume(tmp_path):
    data = numbered_shards(tmp_path, [3] * 12)
    for shard in range(1, 12, 2):
        (data / f"{shard:03d}.tar").write_bytes(b"\1" * 1024)
    pipe = samples(data, on_error=sp.Skip(allowance=3)).map(number)
    seen, error = in_legs(pipe, 2)
    assert (seen, error) == in_legs(pipe, None)
    assert "4 of 8 have failed" in error


def broken_link(name):
    link = tarfile.TarInfo(name)
    link.type, link.linkname = tarfile.SYMTYPE, "/elsewhere/a.jpg"
    return link


@pytest.mark.parametrize("size", [10, 60_000], ids=["small", "read while it arrives"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("fault", ["repeated sample", "repeated member", "broken link"])
def test_one_bad_sample_costs_that_sample_alone(tmp_path, spool, size, compress, fault):
    members = [(f"{n}.{field}", b"%d" % n + b" " * size) for n in range(80) for field in ("cls", "txt")]
    members[142:142] = {
        "repeated sample": members[140:142],
        "repeated member": members[141:142],
        "broken link": [broken_link("70.jpg")],
    }[fault]
    (tmp_path / "a.tar").write_bytes(compress(tar_bytes(members)))
    running = loader(samples(tmp_path, on_error="skip").map(number))
    assert list(running) == [n for n in range(80) if n != 70]
    assert running.stats()["skipped"] == {"load_tar": 1}


def test_a_bad_sample_in_every_shard_is_no_reason_to_give_up(tmp_path):
    for shard in range(30):
        write_tar(tmp_path / f"{shard}.tar", [(f"{n}.cls", b"%d" % n) for n in [0, *range(20)]])
    assert list(samples(tmp_path, on_error="skip").map(number)) == list(range(1, 20)) * 30


@pytest.mark.parametrize(
    "service",
    [sp.InProcessReadingService(), sp.ThreadedReadingService(2), sp.MultiProcessingReadingService(2)],
)
def test_the_statistics_count_no_skip_that_lies_ahead(service):
    pipe = failing_on(sp.from_iterable(range(1000)), range(5, 1000, 20)).batch(10).collate()
    with sp.DataLoader2(pipe, reading_service=service) as running:
        counts = [running.stats()["skipped"]["map(<lambda>)"] for _ in islice(running, 4)]
    assert counts == [1, 1, 2, 2]
