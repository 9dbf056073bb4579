import pytest

import shardpipes as sp
from support import number, numbered_shards, ranked


@pytest.mark.parametrize("uneven", ["pad", "drop", "allow"])
@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_it_foretells_what_each_rank_gets(numbered, world_size, uneven):
    shards = sp.list_shards(numbered, index=True).detshuffle().sharding_filter()
    pipe = shards.load_tar().group_by_key().map(number).batch(3)
    foretold = pipe.dry_run(world_size, seed=4, uneven=uneven).ranks
    for rank, told in zip(range(world_size), foretold, strict=True):
        steps = list(ranked(pipe, rank, world_size, uneven=uneven, seed=4, mark_padding=True))
        own = [batch for batch, is_padding in steps if not is_padding]
        assert (told["samples"], told["steps"]) == (sum(map(len, own)), len(steps))
        assert told["padding"] == len(steps) - len(own)


def test_it_runs_filters_and_nothing_that_it_need_not(numbered):
    samples = sp.list_shards(numbered).sharding_filter().load_tar().group_by_key()
    found = samples.filter(lambda sample: number(sample) < 10).map(lambda _: 1 / 0).batch(4).dry_run(2)
    assert sum(rank["samples"] for rank in found.ranks) == 10
    assert "10 samples in all" in repr(found)


def test_it_tells_a_good_mix_from_a_poor_one(tmp_path):
    samples = sp.list_shards(numbered_shards(tmp_path, [64] * 8)).load_tar().group_by_key()
    poor, good = (pipe.batch(32).dry_run() for pipe in (samples, samples.detshuffle()))
    assert poor.mixing == pytest.approx(1)
    assert good.mixing == pytest.approx(good.best_mixing, rel=0.1)
    assert ["To mix more" in repr(found) for found in (poor, good)] == [True, False]


def test_an_endless_pipe_needs_a_number_of_steps():
    pipe = sp.from_iterable(range(3)).resample()
    with pytest.raises(sp.GraphError, match="number of steps"):
        pipe.dry_run()
    assert pipe.dry_run(2, steps=5).ranks[1]["steps"] == 5
