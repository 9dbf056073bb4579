import gzip
import io
import os
import subprocess

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import shardpipes as sp
from support import contents, encoded, noise_image, number, samples, start_script, tone, write_tar

VALUES = {
    "__key__": "folder/é" + "k" * 120,
    "cls": 3,
    "txt": "café",
    "json": {"a": [1, None]},
    "meta.json.gz": ["text"],
    "npy": np.arange(6, dtype=np.float16).reshape(2, 3),
    "npz": {"a": np.arange(3)},
    "ten": [np.ones((2, 2), np.float32), np.arange(3, dtype=np.uint8)],
    "mp": {"a": 1.5},
    "pth": torch.arange(4),
    "png": np.array(noise_image(0)),
    "raw": b"\0\1",
}


def write(writer, numbers):
    with writer:
        for n in numbers:
            writer.write({"__key__": f"{n:05d}", "cls": n})
    return writer


def visible(folder):
    return sorted(name for name in os.listdir(folder) if name != "shardpipes-index")


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.tar.bz2", "a.tar.xz", "a.tar.zst"])
def test_values_come_back_and_the_bytes_are_reproducible(tmp_path, spool, name):
    values = VALUES | {"safetensors": {"w": torch.ones(2, dtype=torch.bfloat16)}}
    for folder, sample in (("one", values), ("other", dict(reversed(values.items())))):
        with sp.TarWriter(tmp_path / folder / name) as writer:
            writer.write(sample)
    sp.testing.assert_same(contents(samples(tmp_path / "one").decode("rgb8")), [values])
    assert len(samples(tmp_path / "one")) == 1
    for file in (name, "shardpipes-index/counts.json", f"shardpipes-index/{name}.offsets"):
        assert (tmp_path / "one" / file).read_bytes() == (tmp_path / "other" / file).read_bytes()
    assert (b"ustar" in (tmp_path / "one" / name).read_bytes()[257:262]) == (name == "a.tar")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_webdataset_and_we_read_each_others_shards(tmp_path, spool, monkeypatch, name):
    values = {k: v for k, v in VALUES.items() if k != "meta.json.gz"}
    for kind, folder in ((sp.TarWriter, "ours"), (wds.TarWriter, "theirs")):
        (tmp_path / folder).mkdir()
        with kind(str(tmp_path / folder / name)) as writer:
            writer.write(values)
    [theirs] = wds.WebDataset(str(tmp_path / "ours" / name), shardshuffle=False).decode("rgb8")
    sp.testing.assert_same({field: theirs[field] for field in values}, values)
    sp.testing.assert_same(contents(samples(tmp_path / "theirs").decode("rgb8")), [values])


def test_tar_extracts_what_we_write(tmp_path):
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write(VALUES)
    result = subprocess.run(["tar", "xf", "a.tar"], cwd=tmp_path, capture_output=True, check=True)
    assert b"tar:" not in result.stderr.replace(b"tar: folder", b"")  # it may remark on the date
    [sample] = contents(samples(tmp_path / "a.tar"))
    key = sample.pop("__key__")
    assert {field: (tmp_path / f"{key}.{field}").read_bytes() for field in sample} == sample


def test_images_and_plain_values_in_their_usual_forms(tmp_path):
    pixels = np.array(noise_image(0))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        for n, image in enumerate([noise_image(0), pixels / 255, tensor, tensor / 255]):
            writer.write({"__key__": str(n), "png": image, "jpg": image, "label": n, "json": '{"dumped": 1}'})
    for n, sample in zip(range(4), samples(tmp_path).decode("rgb8"), strict=True):
        sp.testing.assert_same(sample["png"], pixels)
        assert (sample["jpg"].shape, sample["label"], sample["json"]) == (
            pixels.shape,
            b"%d" % n,
            {"dumped": 1},
        )


def test_a_stream_stays_open_and_gets_the_same_bytes(tmp_path):
    write(sp.TarWriter(stream := io.BytesIO()), range(3))
    write(sp.TarWriter(tmp_path / "a.tar"), range(3))
    assert stream.getvalue() == (tmp_path / "a.tar").read_bytes()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"cls": 1}, "__key__"),
        ({"__key__": "b"}, "at least one field"),
        ({"__key__": "a", "txt": ""}, "has this key already"),
        ({"__key__": "b.1", "cls": 1}, "would not be read back"),
        ({"__key__": "../b", "cls": 1}, "would not be read back"),
        ({"__key__": "__meta__/b", "cls": 1}, "would not be read back"),
        ({"__key__": "b", "x/y": b""}, "would not be read back"),
        ({"__key__": "b", "jpg": b"", "JPG": b""}, "must differ"),
        ({"__key__": "b", "a": b"", "cls": 1.5}, "field 'cls'"),
        ({"__key__": "b", "embedding": np.zeros(2)}, "does not say how to store"),
        ({"__key__": "b", "png": np.full((2, 2), 7.0)}, "between 0 and 1"),
        ((1, 2), "expected a sample"),
    ],
)
def test_a_bad_sample_is_refused_and_adds_nothing(tmp_path, sample, message):
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "cls": 0})
        with pytest.raises(sp.SampleError, match=message):
            writer.write(sample)
        writer.write({"__key__": "c", "cls": 2})
    assert [sample["__key__"] for sample in samples(sp.list_shards(tmp_path, index=False))] == ["a", "c"]


@pytest.mark.parametrize("limit", [{"max_count": 4}, {"max_size": 5 * 1024 + 500}])
@pytest.mark.parametrize("store", ["local", "s3", "memory"])
def test_shards_roll_over_and_are_indexed(s3, tmp_path, store, limit):
    folder = {"local": str(tmp_path), "s3": f"{s3.bucket}/out", "memory": f"memory://{tmp_path.name}"}[store]
    finished = []
    post = lambda url: finished.append((url, list(samples(url).map(number))))  # noqa: E731
    writer = write(sp.ShardWriter(f"{folder}/t-%03d.tar", post=post, **limit), range(10))
    assert finished == [(f"{folder}/t-{n:03d}.tar", list(range(10))[4 * n : 4 * n + 4]) for n in range(3)]
    assert writer.shards == list(sp.list_shards(folder))
    assert (len(samples(folder)), list(samples(folder).map(number))) == (10, list(range(10)))
    with pytest.raises(sp.ShardError, match=r"t-000\.tar': it exists"):
        sp.ShardWriter(f"{folder}/t-%03d.tar")
    write(sp.ShardWriter(f"{folder}/t-%03d.tar", overwrite=True), [7])
    assert (len(samples(folder)), list(samples(folder).map(number))) == (1, [7])


def test_an_upload_is_tried_again(s3):
    faults = iter([503] * 7)
    s3.fault = lambda request: next(faults, None) if request.method == "PUT" else None
    write(sp.ShardWriter(f"{s3.bucket}/%d.tar"), range(3))
    assert list(samples(s3.bucket).map(number)) == [0, 1, 2]


def test_after_an_exception_the_finished_shards_stay_and_the_open_one_never_appears(tmp_path):
    with pytest.raises(ZeroDivisionError):
        write(sp.ShardWriter(tmp_path / "%d.tar", max_count=2), (n if n < 3 else 1 / 0 for n in range(9)))
    assert visible(tmp_path) == ["0.tar"]
    assert len(samples(tmp_path)) == 2


def test_after_a_kill_no_part_of_a_shard_is_listed(tmp_path):
    code = """
        import os, sys, shardpipes as sp
        writer = sp.ShardWriter(sys.argv[1] + "/%d.tar", max_count=2)
        for n in range(3):
            writer.write({"__key__": str(n), "cls": n, "bin": bytes(2 << 20)})
        os.kill(os.getpid(), 9)
    """
    with start_script(code, tmp_path) as job:
        assert job.wait() == -9
    assert list(samples(tmp_path).map(number)) == list(samples(tmp_path / "*").map(number)) == [0, 1]


def test_a_writer_that_is_dropped_finishes_its_shard(tmp_path):
    sp.TarWriter(tmp_path / "a.tar").write({"__key__": "a", "cls": 4})
    assert list(samples(tmp_path).map(number)) == [4]


@pytest.mark.parametrize("pattern", ["a.tar", "a-{0..9}.tar", "%d-%d.tar"])
def test_a_pattern_needs_one_number(tmp_path, pattern):
    with pytest.raises(sp.GraphError, match="train-%06d.tar"):
        sp.ShardWriter(tmp_path / pattern)


def test_save_runs_on_workers_and_gives_the_same_bytes_as_without(numbered, tmp_path):
    subset = samples(numbered).filter(lambda sample: number(sample) % 2).detshuffle().decode()
    noisy = subset.map(lambda sample, rng: sample | {"npy": rng.random(3)})
    parallel = noisy.save(tmp_path / "a/%d.tar", max_count=4)
    serial = noisy.save(tmp_path / "b/%d.tar", max_count=4, reading_service=sp.InProcessReadingService())
    assert [open(name, "rb").read() for name in parallel] == [open(name, "rb").read() for name in serial]  # noqa: SIM115
    sp.testing.assert_same(contents(samples(parallel).decode()), contents(noisy))
    pids = subset.map(lambda sample: sample | {"cls": os.getpid()}).save(tmp_path / "c/%d.tar")
    assert os.getpid() not in set(samples(pids).map(number))


def test_save_never_overwrites_what_it_reads(tmp_path):
    write(sp.ShardWriter(tmp_path / "%d.tar", max_count=2), range(6))
    with pytest.raises(sp.GraphError, match="the graph reads it"):
        samples(tmp_path).save(tmp_path / "%d.tar", overwrite=True, max_count=1)
    assert list(samples(tmp_path).map(number)) == list(range(6))


def test_a_grey_tif_keeps_floats(tmp_path):
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "tif": (depth := np.full((1, 2), 12.3, np.float32))})
    sp.testing.assert_same(samples(tmp_path).decode("native").peek()[0]["tif"], depth)


def test_an_image_from_a_compressed_tiff_can_be_written(tmp_path):
    image = Image.open(io.BytesIO(encoded(noise_image(0), "TIFF", compression="tiff_lzw")))
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "tif": image})
    assert samples(tmp_path).decode().peek()[0]["tif"].tobytes() == image.tobytes()


def test_pt_holds_a_tensor_or_text(tmp_path):
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", "pt": torch.arange(3), "caption.pt": "olá"})
    [sample] = samples(tmp_path).decode(fields={"pt": "pt"})
    assert (sample["pt"].tolist(), sample["caption.pt"]) == ([0, 1, 2], "olá".encode())


def test_a_gzipped_field_is_saved_compressed_once_whether_it_was_decoded_or_not(tmp_path):
    source = samples(write_tar(tmp_path / "a.tar", [("a.nii.gz", gzip.compress(b"scan"))]))
    for name, pipe in (("copied", source), ("decoded", source.decode())):
        [sample] = samples(
            pipe.save(tmp_path / name / "%d.tar", reading_service=sp.InProcessReadingService())
        )
        assert gzip.decompress(sample["nii.gz"]) == b"scan"


@pytest.mark.parametrize(
    ("field", "step"), [("wav", 2**-15), ("wav", 2**-30), ("flac", 2**-15), ("flac", 2**-23)]
)
def test_decoded_sound_is_written_back_exactly(tmp_path, field, step):
    sound = sp.Audio(torch.from_numpy(np.rint(tone(440, 0.1, channels=2).T / step) * np.float32(step)), 8000)
    with sp.TarWriter(tmp_path / "a.tar") as writer:
        writer.write({"__key__": "a", field: sound})
        with pytest.raises(sp.SampleError, match=r"rename\(wav='mp3'\)"):
            writer.write({"__key__": "b", "mp3": sound})
        with pytest.raises(sp.SampleError, match="from -1 to 1"):
            writer.write({"__key__": "b", "flac": sp.Audio(sound.samples * 3, 8000)})
    [sample] = samples(tmp_path).decode_audio()
    sp.testing.assert_same(sample[field], sound)
