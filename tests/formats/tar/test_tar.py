"""The tar reader, against archives that `tarfile` writes."""

import gzip
import io
import random
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes._formats.tar.careful_scan import careful_scan
from shardpipes._formats.tar.member_names import Grouping
from shardpipes._formats.tar.vectorised_scan import vectorised_scan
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


short_keys = st.lists(st.text("abé_.\udcff", max_size=2), min_size=1, max_size=2).map("/".join)
layouts = st.lists(st.sampled_from(["jpg", "JPG", "cls", "seg.png", ""]), min_size=1, max_size=3)


@st.composite
def nearly_usual_archives(draw):
    """Mostly of one layout, which is the quickest case, and at times with a byte changed or the end cut."""
    usual, stream = draw(layouts), io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=draw(formats)) as tar:
        for key in draw(st.lists(short_keys | st.integers().map(str), max_size=4)):
            for field in usual if draw(st.integers(0, 5)) else draw(layouts):
                info, data = tarfile.TarInfo(f"{key}.{field}"), draw(payloads | st.just(b"x" * 20_000))
                info.size, info.mtime = len(data), draw(st.sampled_from([0, 1.5]))
                tar.addfile(info, io.BytesIO(data))
    data = bytearray(stream.getvalue())
    if (harm := draw(st.integers(0, 5))) == 4:
        data[512 * draw(st.integers(0, 6)) + draw(st.integers(0, 160))] = draw(st.sampled_from(b"\0 17x"))
    return bytes(data[: draw(st.integers(0, 20)) * 512] if harm == 5 else data)


def test_the_quick_scan_agrees_with_the_careful_one_or_gives_up():
    answered = []

    @settings(max_examples=600)
    @given(nearly_usual_archives())
    def agrees(data):
        def read(offset, size):
            return data[offset : offset + size]

        answered.append((quick := vectorised_scan(read)) is not None)
        assert quick is None or quick == careful_scan(read, Grouping())

    agrees()
    assert 50 < sum(answered) < 550


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("largest", [600, 9000, 300_000])
def test_the_quick_scan_takes_long_usual_shards_and_no_damaged_one(format, largest):
    rng, stream = random.Random(largest), io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as tar:
        for n in range(min(1500, 20_000_000 // largest)):
            for field, size in (("cls", 2), ("txt", rng.randrange(largest))):
                info = tarfile.TarInfo(f"{n}.{field}")
                info.size, info.mtime = size, n / 7
                tar.addfile(info, io.BytesIO(b"mustard " * size))
    data = bytearray(stream.getvalue())

    def read(offset, size):
        return bytes(data[offset : offset + size])

    careful = careful_scan(read, Grouping())
    assert vectorised_scan(read) == careful
    for _, places in rng.sample(list(careful), 8):
        at = places["txt"][0] - 512 + rng.choice([0, 130, 156, 257])
        data[at] ^= 1
        assert vectorised_scan(read) is None
        data[at] ^= 1


@pytest.mark.parametrize("index", [None, False])
def test_small_samples_in_bulk_equal_those_read_one_by_one(tmp_path, index):
    """Long stretches are alike, and every so often a sample differs in a way that a shortcut must notice."""
    odd = [
        {"npy": np.arange(4, dtype=">i2")},
        {"npy": np.arange(4, dtype="<u2")},
        {"npy": np.asfortranarray(np.arange(4, dtype="<i2").reshape(2, 2))},
        {"npy": np.array(7)},
        {"cls": b" -3\r\n"},
        {"extra.cls": 1},
    ]
    with sp.ShardWriter(f"{tmp_path}/%d.tar", max_count=500) as writer:
        for n in range(1500):
            usual = {"__key__": str(n), "npy": np.full(4, n, "<i2"), "cls": n, "txt": "é" * (n % 600)}
            writer.write(usual | (odd[n // 200 % 6] if n % 200 == 199 else {}))
    pipe = sp.list_shards(tmp_path, index=index).load_tar(interleave=2).group_by_key().decode()
    for stages in (pipe, pipe.to_tuple("extra.cls;cls", "npy")):
        sp.testing.assert_same([item for batch in stages.batch(50) for item in batch], list(stages))


def test_a_changed_header_is_noticed_in_bulk(tmp_path):
    with sp.ShardWriter(f"{tmp_path}/%d.tar") as writer:
        for n in range(400):
            writer.write({"__key__": f"k{n}", "cls": n})
    (shard := tmp_path / "0.tar").write_bytes(shard.read_bytes().replace(b"k390.cls", b"k930.cls"))
    with pytest.raises(sp.ShardError, match="key 'k390'.*does not match its index"):
        list(samples(tmp_path).batch(100))
