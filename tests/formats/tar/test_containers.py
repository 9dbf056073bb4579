"""Shards as other tools make them, and as they break. Each case runs on a file, a pipe and a URL."""

import bz2
import gzip
import lzma
import os
import subprocess
import tarfile
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipes as sp
from shardpipes._io.compression import zstd_module
from support import bulky_members, contents, samples, tar_bytes, until_error

zstd = zstd_module()
COMPRESSORS = {
    "gzip": partial(gzip.compress, compresslevel=1),
    "bzip2": partial(bz2.compress, compresslevel=1),
    "xz": partial(lzma.compress, preset=0),
    "zstd": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}
A, B = [("a.jpg", b"A"), ("a.cls", b"1")], [("b.jpg", b"B"), ("b.cls", b"2")]
EXPECTED = [{"__key__": "a", "jpg": b"A", "cls": b"1"}, {"__key__": "b", "jpg": b"B", "cls": b"2"}]

LONG = bulky_members(range(160))
"""A start that is long and orderly enough for a URL to be read while it arrives."""


@pytest.fixture(params=["file", "pipe", "http"])
def read(request, tmp_path, web):
    def pipe_on(data, **options):
        (tmp_path / "shard").write_bytes(data)
        names = {"file": tmp_path / "shard", "pipe": f"pipe:cat {tmp_path}/shard", "http": f"{web.url}/shard"}
        return samples(names[request.param], **options)

    pipe_on.route = request.param
    return pipe_on


@pytest.fixture(params=[[], LONG], ids=["small", "long"])
def start(request):
    return request.param


def after(start, pipe):
    found = contents(pipe)
    assert [sample["cls"] for sample in found[: len(start) // 2]] == [data for _, data in start[::2]]
    return found[len(start) // 2 :]


def entry(name, type, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, target
    return info


def patched(data, at, field):
    """With part of the first header replaced, and its checksum mended."""
    header = bytearray(data[:512])
    header[at : at + len(field)], header[148:156] = field, b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header) + data[512:]


def test_folders_global_headers_and_base_256_sizes(read):
    data = tarfile.TarInfo.create_pax_global_header({"comment": "a commit"})
    data += entry("folder.d", tarfile.DIRTYPE).tobuf() + patched(
        tar_bytes(A + B), 124, b"\x80" + (1).to_bytes(11)
    )
    assert contents(read(data)) == EXPECTED


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression_is_told_from_the_content_and_may_have_several_members(read, name):
    data, compress = tar_bytes(A + B), COMPRESSORS[name]
    assert contents(read(compress(data))) == EXPECTED
    assert contents(read(compress(data[:1000]) + compress(data[1000:]) + bytes(8))) == EXPECTED


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_bad_checksum_a_cut_or_a_damaged_second_stream_is_an_error(read, name):
    data = COMPRESSORS[name](tar_bytes(A + B))
    at = {"gzip": -6, "bzip2": -3, "xz": -26, "zstd": -2}[name]
    flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    for wrong, problem in [
        (flipped, "damaged"),
        (data[:-2], "cut short"),
        (data + b"x" + data[1:], "damaged"),
    ]:
        with pytest.raises(sp.ShardError, match=f"the {name} data is {problem}"):
            list(read(wrong))
    assert list(read(flipped, on_error=sp.Skip(share=1))) == []


def test_a_bad_checksum_at_the_end_of_a_long_shard_is_an_error(read):
    data = gzip.compress(tar_bytes(LONG), 0)
    with pytest.raises(sp.ShardError, match="gzip data is damaged"):
        list(read(data[:-8] + bytes(4) + data[-4:]))


def test_tars_joined_with_cat(read, start):
    assert (
        after(start, read(tar_bytes(start + A) + tar_bytes([]) + tar_bytes(A + B))) == EXPECTED[:1] + EXPECTED
    )


def test_links_give_their_targets_bytes(read, start):
    links = [entry("b.jpg", tarfile.LNKTYPE, "a.jpg"), entry("d/c.jpg", tarfile.SYMTYPE, "../z.jpg")]
    assert after(start, read(tar_bytes([*start, *A, *links, ("z.jpg", b"Z")]))) == [
        EXPECTED[0],
        {"__key__": "b", "jpg": b"A"},
        {"__key__": "d/c", "jpg": b"Z"},
        {"__key__": "z", "jpg": b"Z"},
    ]


def test_a_link_never_leads_out_of_the_shard(read, tmp_path):
    (tmp_path / "outside.txt").write_text("private")
    for target in (str(tmp_path / "outside.txt"), "outside.txt", "a.txt"):
        with pytest.raises(sp.ShardError, match="'a.txt' links to .* no file in this shard"):
            list(read(tar_bytes([entry("a.txt", tarfile.SYMTYPE, target)])))


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_a_sparse_member_is_refused_by_name(read, tmp_path, gnu_tar, format):
    with open(tmp_path / "holes.bin", "wb") as file:
        file.truncate(1 << 20)
    data = gnu_tar("-cf-", "--sparse", f"--format={format}", "-C", tmp_path, "holes.bin")
    with pytest.raises(sp.ShardError, match="'holes.bin' is sparse"):
        list(read(data))


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (2048 + 100, "inside the header at byte"),
        (3072, "without an end-of-archive mark"),
        (2048 + 512, "inside member"),
    ],
)
def test_a_cut_is_an_error_or_with_skip_the_whole_samples_before_it(read, start, kept, message):
    offset = len(tar_bytes(start).rstrip(b"\0"))
    data = tar_bytes(start + A + B)[: -(-offset // 512) * 512 + kept]
    assert message in str(until_error(read(data))[1])
    running = sp.DataLoader2(read(data, on_error=sp.Skip(share=1)))
    # Without the next header, nothing shows that the sample before the cut had no further member.
    assert after(start, running) == EXPECTED[: kept >= 2048 + 512]
    assert running.stats()["skipped"] == {"load_tar": 1}


@pytest.mark.parametrize("after", [b"00151.cls", b"00159.cls"])
def test_a_hole_from_one_header_to_another_is_no_join(read, after):
    data = tar_bytes(LONG)
    start, stop = data.index(b"00150.cls"), data.index(after)
    with pytest.raises(sp.ShardError, match=f"from byte {start} it has .* zeros"):
        list(read(data[:start] + bytes(stop - start) + data[stop:]))


def test_a_tail_of_zeros_is_not_the_end_of_the_archive(read):
    data = tar_bytes(LONG)
    last_kept = data.index(b"00150.cls")
    with pytest.raises(sp.ShardError, match=f"from byte {last_kept} it has at least .* zeros"):
        list(read(data[:last_kept] + bytes(len(data) - last_kept)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "zero bytes"),
        (b"<!DOCTYPE html><title>Sign in</title>" + b" " * 999, "an HTML page.*'Sign in'"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "an XML document.*'AccessDenied'"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "a Git LFS pointer"),
        (b"PK\x03\x04" + bytes(999), "a zip file"),
    ],
)
def test_a_file_that_is_no_tar_says_what_it_looks_like(read, data, message):
    with pytest.raises(sp.ShardError, match=message):
        list(read(data))


def test_a_tar_with_no_samples_gives_nothing_but_an_endless_graph_raises(read, tmp_path):
    assert list(read(tar_bytes([]))) == []
    read(tar_bytes([("README", b"")]))
    with pytest.raises(sp.ShardError, match="neither this shard nor any other holds a sample"):
        sp.list_shards(tmp_path / "shard").resample().load_tar().group_by_key().peek()
    read(tar_bytes([(f"{n}.png", b"") for n in range(999)]))
    endless = sp.list_shards(tmp_path / "shard").resample().load_tar().group_by_key()
    with pytest.raises(sp.SampleError, match=r"the fields \['__key__', '__url__', 'png'\]"):
        endless.filter(lambda sample: "jpg" in sample, seed=False).peek()


def test_sizes_past_the_limits_are_refused_at_once(read):
    huge = patched(tar_bytes(A), 124, b"\x80" + (1 << 60).to_bytes(11))
    with pytest.raises(sp.ShardError, match="'a.jpg' at byte 512 claims .* SHARDPIPES_MAX_MEMBER_SIZE"):
        list(read(huge))
    with pytest.raises(sp.ShardError, match="extended header at byte 0 claims"):
        list(read(patched(huge, 156, b"x")))


def test_litter_dot_slash_and_upper_case(read, start):
    litter = ["._a.jpg", "d/._x.jpg", ".DS_Store", "__MACOSX/a.jpg", "d/Thumbs.db", "__meta__/stats.json"]
    members = [("./a.JPG", b"A"), *((name, b"") for name in litter), ("a.cls", b"1"), *B]
    assert after(start, read(tar_bytes(start + members))) == EXPECTED


def test_a_key_ends_at_the_first_dot_of_the_base_name(read):
    pipe = read(tar_bytes([("v1.0/z.seg.png", b"1"), ("v1.0/z.png", b"2"), ("take 2.0.mp3", b"3")]))
    assert contents(pipe) == [
        {"__key__": "v1.0/z", "seg.png": b"1", "png": b"2"},
        {"__key__": "take 2", "0.mp3": b"3"},
    ]


def test_the_same_key_in_two_shards_is_two_samples(tmp_path):
    for name in ("0.tar", "1.tar"):
        (tmp_path / name).write_bytes(tar_bytes(A))
    assert contents(samples(tmp_path)) == EXPECTED[:1] * 2


def test_the_same_member_twice_is_an_error_that_names_it(read, start):
    with pytest.raises(sp.ShardError, match=r"member 'a\.jpg' at byte \d+ repeats"):
        list(read(tar_bytes(start + A + A[:1] + B)))


@pytest.mark.parametrize("layout", ["by extension", "folder order"])
def test_members_that_are_apart_make_whole_samples(read, layout):
    members = (
        LONG[1::2] + LONG[::2] if layout == "by extension" else list(sp.from_iterable(LONG).detshuffle())
    )
    expected = {}
    for name, data in members:
        expected.setdefault(name[:5], {"__key__": name[:5]})[name[6:]] = data
    assert contents(read(tar_bytes(members))) == list(expected.values())


def test_a_member_appended_long_after_its_sample(read):
    data = tar_bytes([*LONG, ("00000.txt", b"late")])
    assert read(data).peek()[0]["txt"] == b"late"
    if read.route == "pipe":
        _, error = until_error(read(data, on_error="skip", whole_shards=False))
        assert (error.key, "whole_shards=True" in str(error)) == ("00000", True)


@pytest.fixture
def gnu_tar():
    if b"GNU tar" not in subprocess.run(["tar", "--version"], capture_output=True, check=False).stdout:
        pytest.skip("needs GNU tar")
    return lambda *arguments: subprocess.run(["tar", *arguments], capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    "option", ["--format=gnu", "--format=pax", "--format=ustar", "--format=v7", "-z", "-b126", "-b2048"]
)
def test_we_read_what_gnu_tar_writes(read, tmp_path, gnu_tar, option):
    (folder := tmp_path / "files").mkdir()
    for name, data in [*A, B[0]]:
        (folder / name).write_bytes(data)
    os.link(folder / "a.cls", folder / "b.cls")
    found = contents(read(gnu_tar("-cf-", option, "-C", folder, ".")))
    assert sorted(found, key=lambda sample: sample["__key__"]) == [EXPECTED[0], EXPECTED[1] | {"cls": b"1"}]


@settings(max_examples=150)
@given(st.data(), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT]))
def test_any_cut_or_damaged_header_gives_the_right_samples_or_an_error(read, data, format):
    keys = ["a", "b", "c"] if format == tarfile.USTAR_FORMAT else ["a", "é" * 60, "c"]
    members = [(f"{key}.{field}", f"{key}{field}".encode() * 9) for key in keys for field in ("x", "y")]
    clean = tar_bytes(members, format)
    expected = contents(read(clean))
    headers = [at for at in range(0, len(clean), 512) if clean[at + 257 : at + 262] == b"ustar"]
    at = data.draw(st.sampled_from([*headers, headers[-1] + 1024])) + data.draw(st.integers(0, 511))
    wrong = data.draw(
        st.sampled_from(
            [
                clean[: data.draw(st.integers(0, headers[-1] + 2100))],
                clean[:at] + bytes([clean[at] ^ data.draw(st.integers(1, 255))]) + clean[at + 1 :],
                clean[:at] + clean[at + data.draw(st.integers(1, 511)) :],
                clean[:at] + data.draw(st.binary(min_size=1, max_size=600)) + clean[at:],
                clean[: at // 512 * 512] + bytes(512) + clean[at // 512 * 512 + 512 :],
            ]
        )
    )
    running = sp.DataLoader2(read(wrong, on_error=sp.Skip(share=1)))
    found = contents(running)
    assert found == (expected[: len(found)] if running.stats()["skipped"] else expected)
    if running.stats()["skipped"]:
        until_error(read(wrong))
