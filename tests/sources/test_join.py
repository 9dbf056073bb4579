import pytest

import shardpipes as sp
from support import epochs, number, numbered_shards, ranked, samples, write_tar


@pytest.fixture
def pair(tmp_path):
    """The captions are in reverse order, have one key too many, and lack sample 7."""
    (extra := tmp_path / "extra").mkdir()
    for shard, numbers in enumerate([range(5), range(5, 12)]):
        members = [(f"{n:05d}.caption", b"about %d" % n) for n in (*reversed(numbers), 99) if n != 7]
        write_tar(extra / f"{shard}.tar", members)
    return numbered_shards(tmp_path / "main", [5, 7]), extra


def captions(pipe):
    return pipe.map(lambda sample: (number(sample), sample.get("caption")))


EXPECTED = [(n, None if n == 7 else b"about %d" % n) for n in range(12)]


def test_fields_are_found_by_key_on_any_rank_and_worker(pair):
    main = sp.list_shards(pair[0]).detshuffle().sharding_filter().load_tar().group_by_key()
    pipe = captions(main.join(pair[1], missing="keep").detshuffle(4))
    assert sorted(item for rank in range(3) for item in ranked(pipe, rank, 3, workers=rank)) == EXPECTED


def test_remote_shards_can_be_joined(pair, web):
    pipe = samples(f"{web.url}/main/00{{0..1}}.tar").join(f"{web.url}/extra/{{0..1}}.tar", missing="keep")
    assert epochs(captions(pipe), 1, workers=2) == [EXPECTED]


def test_a_missing_key_raises_or_is_skipped_and_counted(pair):
    with pytest.raises(sp.SampleError, match=r"key '00007'.*1\.tar' lacks this key"):
        list(samples(pair[0]).join(pair[1]))
    skipping = captions(samples(pair[0]).join(pair[1], missing="skip"))
    loader = sp.DataLoader2(skipping)
    assert list(loader) == EXPECTED[:7] + EXPECTED[8:]
    assert loader.stats()["skipped"] == {"join": 1}
    sp.testing.assert_resumable(skipping)


def test_a_filter_sees_the_added_fields(pair):
    pipe = samples(pair[0]).join(pair[1], missing="skip").filter(lambda s: s["caption"].endswith(b"1"))
    assert list(pipe.map(number)) == [1, 11]


def test_a_field_in_both_sets_needs_a_prefix(pair):
    with pytest.raises(sp.SampleError, match="field 'cls'.*prefix="):
        list(samples(pair[0]).join(pair[0]))
    assert samples(pair[0]).join(pair[0], prefix="b.").decode().peek(2)[1]["b.cls"] == 1


def test_graphs_that_cannot_be_joined(pair):
    with pytest.raises(sp.GraphError, match="none of the 1 other"):
        samples(pair[0]).join(pair[1] / "0.tar")
    with pytest.raises(sp.GraphError, match="only shuffles and filters in between"):
        samples(pair[0]).map(dict).join(pair[1])


def test_a_join_after_shuffles_and_filters_moves_ahead_of_them(pair):
    def later(pipe):
        return pipe.sharding_filter().filter(bool).detshuffle(3)

    assert list(later(samples(pair[0])).join(pair[1], missing="keep")) == list(
        later(samples(pair[0]).join(pair[1], missing="keep"))
    )


def test_shards_of_the_same_name_are_a_pair_in_any_order(pair):
    pipe = samples(pair[0]).join([pair[0] / "001.tar", pair[0] / "000.tar"], prefix="b.")
    assert [sample["b.cls"] for sample in pipe] == [b"%d" % n for n in range(12)]


def test_shards_with_nothing_in_common_are_reported(tmp_path, caplog):
    folder = numbered_shards(tmp_path, [120, 120])
    assert len(list(samples(folder / "000.tar").join(folder / "001.tar", missing="keep"))) == 120
    assert "Are they a pair?" in caplog.text


def test_a_named_graph_takes_the_other_shards(pair):
    pipe = sp.graph("embeddings", pair[0], fields="cls", join=sp.list_shards(pair[1]), train=False)
    with pytest.raises(sp.SampleError, match="stage join.*key '00007'"):
        list(pipe)


@pytest.mark.parametrize(
    "without_7",
    [
        lambda pipe, extra: pipe.filter(lambda sample: sample["cls"] != b"7").detshuffle(3).join(extra),
        lambda pipe, extra: pipe.exclude(iter(["00007"])).join(extra),
        lambda pipe, extra: sp.graph("samples", pipe, join=extra, exclude=["00007"]),
    ],
)
def test_a_sample_that_was_dropped_first_needs_no_partner(pair, without_7):
    assert sorted(captions(without_7(samples(pair[0]), pair[1]))) == EXPECTED[:7] + EXPECTED[8:]


def test_a_sample_that_passes_a_filter_still_needs_its_partner(pair):
    with pytest.raises(sp.SampleError, match="key '00007'.*lacks this key"):
        epochs(samples(pair[0]).filter(bool).join(pair[1]).decode(on_error="skip").batch(3), workers=1)


def test_some_shards_find_their_partners_by_name_among_more(pair, tmp_path):
    some = samples(pair[0].joinpath("000.tar").rename(tmp_path / "0.tar"))
    assert list(captions(some.join(pair[1]))) == EXPECTED[:5]
