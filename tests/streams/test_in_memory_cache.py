import shutil

import pytest
import torch

import shardpipes as sp
from support import epochs, loader, noise_image, number, numbered_shards, ranked, samples


@pytest.mark.parametrize("workers", [0, 2])
def test_later_epochs_need_no_shards(tmp_path, workers):
    folder = numbered_shards(tmp_path / "data", [5, 4])
    with loader(samples(folder).decode().in_memory_cache().detshuffle().map(number), workers) as running:
        first = list(running)
        shutil.rmtree(folder)
        second = list(running)
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second


def test_a_pass_that_is_left_early_loses_nothing_and_repeats_no_work():
    calls = []
    pipe = sp.from_iterable(range(6)).map(lambda x: calls.append(x) or x).in_memory_cache()
    assert pipe.peek(2) == [0, 1]
    assert list(zip(pipe, pipe, strict=True)) == [(x, x) for x in range(6)]
    assert calls == list(range(6))


def test_editing_an_item_leaves_the_cached_one():
    pipe = sp.from_iterable(range(2)).map(lambda x: [x]).in_memory_cache().map(lambda x: x.append(9) or x)
    assert list(pipe) == list(pipe) == [[0, 9], [1, 9]]


def test_each_rank_keeps_its_own_part(numbered):
    pipe = sp.list_shards(numbered).sharding_filter().load_tar().group_by_key().map(number).in_memory_cache()
    assert sorted(n for rank in range(3) for n in ranked(pipe, rank, 3)) == list(range(23))


def test_a_shuffle_ahead_of_it_needs_another_after_it():
    cached = sp.from_iterable(range(30)).detshuffle().in_memory_cache()
    with pytest.raises(sp.GraphError, match="all epochs would be the same"):
        list(cached)
    first, second = epochs(cached.detshuffle())
    assert first != second


def test_so_does_editing_a_sound_or_an_image():
    def edit(pair):
        pair[1].thumbnail((pair[1].width // 2, 99))
        return pair[0].samples.mul_(2).item(), pair[1].width

    source = sp.from_iterable([0]).map(lambda _: (sp.Audio(torch.ones(1), 8000), noise_image(0)))
    pipe = source.in_memory_cache().map(edit)
    assert list(pipe) == list(pipe) == [(2, 20)]
