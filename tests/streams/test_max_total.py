"""`bucket(max_total=)`, and decoding within its lists."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from changes.runs import flat, run
from support import encoded, epochs, loader, noise_image, number, samples, write_tar


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 10), max_size=30), st.none() | st.integers(1, 4), st.none() | st.integers(4, 9)
)
def test_each_item_is_in_one_list_that_keeps_to_the_limits(sizes, batch_size, buffer_size):
    items = sp.from_iterable(list(enumerate(sizes)))
    pipe = items.bucket(lambda item: item[1], max_total=10, batch_size=batch_size, buffer_size=buffer_size)
    assert sorted(flat(pipe)) == list(items)
    assert all(sum(size for _, size in found) <= 10 and len(found) <= (batch_size or 30) for found in pipe)
    sp.testing.assert_resumable(pipe.header(8), epochs=1)


@pytest.mark.parametrize("typical", [15, 300])
def test_lists_are_filled_as_well_as_packed_rows(typical):
    sizes = sp.from_iterable(
        np.random.default_rng(0).lognormal(np.log(typical), 0.8, 5000).clip(1, 2048).astype(int).tolist()
    )
    lists = list(sizes.bucket(abs, max_total=2048))
    assert len(lists) <= sum(1 for _ in sizes.map(range).pack(2048))
    assert sum(map(sum, lists)) > 0.97 * 2048 * len(lists)


def test_the_limit_may_change_on_resume():
    def lists(total):
        return sp.from_iterable(range(60)).sharding_filter().bucket(lambda n: n % 7, max_total=total)

    first, states = run(lists(12), 2, steps=3)
    rest, _ = run(lists(7), 3, states)
    assert sorted(flat(first, rest)) == list(range(60))
    assert max(sum(n % 7 for n in found) for found in rest) == 7


def test_an_item_above_the_limit_and_options_that_contradict_it_are_refused():
    with pytest.raises(sp.SampleError, match="key '1': its key is 11, and a list holds from 0 to 10"):
        list(sp.from_iterable([1, 11]).bucket(abs, max_total=10))
    for options in {"max_total": 0}, {"max_total": 5, "max_tokens": 5}, {"max_total": 5, "boundaries": [1]}:
        with pytest.raises(sp.GraphError, match="max_total"):
            sp.from_iterable([1]).bucket(abs, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_decoding_stages_work_on_each_item_and_skip_a_bad_one_alone(tmp_path, workers):
    images = [b"broken" if n == 4 else encoded(noise_image(n % 2)) for n in range(12)]
    shard = write_tar(
        tmp_path / "0.tar", [m for n in range(12) for m in [(f"{n}.jpg", images[n]), (f"{n}.cls", b"%d" % n)]]
    )
    lists = samples(shard).bucket(lambda sample: 1 + number(sample) % 3, max_total=8)

    def decoded(on_error):
        cropped = lists.decode_random_crop(6, on_error=on_error).decode(only="cls")
        return cropped.map(
            lambda found: [(sample["cls"], sample["jpg"].sum().item()) for sample in found]
        ).batch(2)

    with loader(decoded("skip"), workers) as skipping:
        found = flat(skipping)
        assert skipping.stats()["skipped"] == {"decode_random_crop": 1}
    assert [[n for n, _ in one] for one in found] == [
        [n for n in map(number, one) if n != 4] for one in lists
    ]
    assert len({total for _, total in flat(found)}) > 8  # each item has a crop of its own
    assert found == flat(decoded("skip"))
    with pytest.raises(sp.SampleError, match="key '4', field 'jpg'"):
        epochs(decoded("raise"), 1, workers)
