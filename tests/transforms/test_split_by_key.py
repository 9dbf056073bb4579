"""`split_by_key`."""

import pytest

import shardpipes as sp
from support import number, numbered_shards, samples


def parts_of(pipe, **options):
    return {name: set(part.map(number)) for name, part in pipe.split_by_key(**options).items()}


def test_the_parts_are_disjoint_and_stay_as_data_is_added_and_moved(tmp_path):
    before = parts_of(samples(numbered_shards(tmp_path / "a", [300, 200])), train=0.8, val=0.15, test=0.05)
    more = sp.graph("samples", numbered_shards(tmp_path / "b", [100, 900, 1000]))
    after = parts_of(more, val=0.15, test=0.05, train=0.8)
    assert sorted(n for part in after.values() for n in part) == list(range(2000))
    assert before == {name: part & set(range(500)) for name, part in after.items()}
    assert [round(len(after[name]) / 100) for name in ("train", "val", "test")] == [16, 3, 1]


def test_the_hash_never_changes():
    pipe = sp.from_iterable([{"__key__": str(n), "cls": n} for n in range(300)])
    assert sorted(parts_of(pipe)["val"]) == [99, 143, 153, 160, 178, 212, 238, 254, 273]
    assert parts_of(pipe)["val"] < parts_of(pipe, train=0.9, val=0.1)["val"]
    assert parts_of(pipe, seed=1)["val"] != parts_of(pipe)["val"]


def test_no_sample_is_read(numbered, monkeypatch):
    monkeypatch.setattr("shardpipes._io.stores.LocalFile.read_fields", None)
    assert samples(numbered).split_by_key(a=0.5, b=0.5)["a"].batch(2).keys_at(1)


def test_a_state_of_another_split_is_refused(numbered):
    first, second = (sp.DataLoader2(part) for part in samples(numbered).split_by_key(a=0.5, b=0.5).values())
    next(iter(first))
    with pytest.raises(sp.StateError, match="split_by_key"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("shares", [{"val": 0.1}, {"a": 1.5, "b": -0.5}, {"a": "1"}, {"a": 98, "b": 2}])
def test_wrong_shares(numbered, shares):
    with pytest.raises(sp.GraphError, match="add up to 1"):
        samples(numbered).split_by_key(**shares)


def test_items_with_no_key(numbered):
    with pytest.raises(sp.SampleError, match="__key__"):
        list(samples(numbered).map(number).split_by_key()["train"])


def test_a_part_can_be_divided_further():
    pipe = sp.from_iterable([{"__key__": str(n), "cls": n} for n in range(1000)])
    two, three = parts_of(pipe, train=0.8, val=0.2), parts_of(pipe, train=0.8, val=0.1, test=0.1)
    assert (two["train"], two["val"]) == (three["train"], three["val"] | three["test"])
    halves = parts_of(pipe.split_by_key(train=0.8, val=0.2)["val"], dev=0.5, test=0.5)
    assert halves["dev"] | halves["test"] == two["val"]
    assert 0.4 < len(halves["dev"]) / len(two["val"]) < 0.6
