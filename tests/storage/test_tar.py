"""The tar reader, against archives that `tarfile` writes."""

import gzip
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardpipes as sp
from support import contents, number, numbered_shards, samples, tar_bytes, write_tar

formats = st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
parts = st.text("ab é漢-\udcff", min_size=1, max_size=70)
keys = st.lists(parts, min_size=1, max_size=3).map("/".join)
payloads = st.binary(max_size=20) | st.sampled_from(
    [bytes(512), bytes(1025), b"x" * 511, tar_bytes([("a.b", b"")])]
)
fields = st.dictionaries(st.sampled_from(["jpg", "cls", "seg.png"]), payloads, min_size=1)
datasets = st.dictionaries(keys, fields, max_size=5)


def members_of(dataset):
    return [(f"{key}.{field}", data) for key, sample in dataset.items() for field, data in sample.items()]


def expected_from(dataset):
    return [{"__key__": key, **sample} for key, sample in dataset.items()]


@given(datasets, formats, st.booleans())
def test_the_reader_agrees_with_tarfile(tmp_path, dataset, format, compress):
    data = tar_bytes(members_of(dataset), format)
    (path := tmp_path / "a.tar").write_bytes(gzip.compress(data) if compress else data)
    with tarfile.open(path) as tar:
        expected = [(member.name, tar.extractfile(member).read()) for member in tar]
    assert [(member["name"], member["data"]) for member in sp.list_shards(path).load_tar()] == expected
    assert contents(samples(path)) == expected_from(dataset)


def test_ustar_joins_a_long_names_prefix(tmp_path):
    name = "d" * 120 + "/" + "k" * 90
    assert contents(samples(write_tar(tmp_path / "a.tar", [(f"{name}.txt", b"1")]))) == [
        {"__key__": name, "txt": b"1"}
    ]


def test_a_damaged_header_is_an_error_with_its_offset(tmp_path):
    shard = numbered_shards(tmp_path, [30]) / "000.tar"
    data = bytearray(shard.read_bytes())
    data[3 * 2048 + 1024 + 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(sp.ShardError, match="header at byte 7168 is damaged"):
        list(samples(shard))
    assert list(samples(shard, on_error="skip").map(number)) == [0, 1, 2]


def test_a_shard_that_changes_under_the_reader_is_an_error(tmp_path):
    references = iter(
        samples(numbered_shards(tmp_path, [3, 3])).detshuffle().filter(lambda s: s["__key__"] > "0").batch(1)
    )
    next(references)
    numbered_shards(tmp_path, [30, 30])
    with pytest.raises(sp.ShardError, match="changed while it was being read"):
        list(references)
