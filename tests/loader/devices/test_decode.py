"""Decoding on a device gives the order, the crops, the states and the errors of decoding in the workers."""

import copy
import json
import random
import time

import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchcodec.decoders import decode_jpeg
from torchvision.transforms import v2

import shardpipes as sp
from shardpipes._loader.devices import decode
from support import IMAGE_KINDS, encoded, epochs, loader, noise_image, ranked, until_error, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:.*EXIF")

TAKEN_BY_THE_DEVICE = {"4:2:0", "4:2:2", "4:4:4", "restart markers", "grey", "a bad metadata tag"}
MEAN_ERROR = {"cpu": 0, "cuda": 2}
"""Out of 255. A GPU interpolates the colours of a JPEG in another way than libjpeg-turbo does."""
BAD = 5, 6, 20


@pytest.fixture(scope="module")
def album(photos, tmp_path_factory):
    """26 small photographs in every kind of file. In `damaged`, those with the numbers in `BAD` are cut."""
    folder, kinds = tmp_path_factory.mktemp("album"), list(IMAGE_KINDS.values())
    files = [kinds[n % len(kinds)](photos[n % 4].crop((n, 90, 150 + 3 * n, 250 - n))) for n in range(26)]
    for name, cut in ("intact", ()), ("damaged", BAD):
        (folder / name).mkdir()
        for shard, numbers in enumerate([range(11), range(11, 26)]):
            images = [(f"{n}.jpg", files[n][: len(files[n]) // 2 if n in cut else None]) for n in numbers]
            labels = [(f"{n}.cls", b"%d" % n) for n in numbers]
            write_tar(folder / name / f"{shard}.tar", sum(zip(images, labels, strict=True), ()))
    return folder


def crops(folder, device, on_error="raise", **options):
    samples = sp.graph("samples", folder, shuffle_buffer=6).decode(only="cls")
    cropped = samples.decode_random_crop(
        (112, 96), box_field="box", device=device, on_error=on_error, **options
    )
    return cropped.batch(4).collate()


def assert_close(found, expected, device, scale=1):
    """Each image must be on the device, and as near to the CPU's as the device can be."""
    assert (found.device.type, found.shape, found.dtype) == (device, expected.shape, expected.dtype)
    assert type(found) is torch.Tensor
    errors = (found.cpu().float() - expected.float()).abs().mean((-3, -2, -1))
    assert errors.max() <= MEAN_ERROR[device] * scale


def assert_same_batches(found, expected, device):
    sp.testing.assert_same([b | {"jpg": None} for b in found], [b | {"jpg": None} for b in expected])
    for batch, other in zip(found, expected, strict=True):
        assert_close(batch["jpg"], other["jpg"], device)


def batches_and_states(running):
    with running:
        steps = [(batch, running.state_dict()) for _ in range(2) for batch in running]
        return [batch for batch, _ in steps], [state for _, state in steps], running.stats()["skipped"]


SERVICES = {
    "no workers": sp.InProcessReadingService,
    "threads": lambda: sp.ThreadedReadingService(2),
    "processes": lambda: sp.MultiProcessingReadingService(2),
}


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize(("data", "on_error"), [("intact", "raise"), ("damaged", "skip")])
def test_batches_states_and_skips_are_those_of_the_cpu(album, device, service, data, on_error):
    on_device = sp.DataLoader2(crops(album / data, device, on_error), reading_service=SERVICES[service]())
    found, states, skipped = batches_and_states(on_device)
    expected, *rest = batches_and_states(sp.DataLoader2(crops(album / data, None, on_error)))
    assert_same_batches(found, expected, device)
    assert [states, skipped] == rest
    assert sum(skipped.values()) == (len(BAD) if data == "damaged" else 0)


def test_every_state_resumes(album, device):
    pipe = crops(album / "damaged", device, "skip")
    sp.testing.assert_resumable(pipe, resume_service=sp.MultiProcessingReadingService(2), epochs=1)


def test_a_state_of_the_cpu_resumes_on_the_device_with_more_ranks(album, device):
    def after_resize(decode_device):
        pipe, states = crops(album / "damaged", None, "skip"), []
        for rank in range(2):
            next(iter(before := ranked(pipe, rank, 2)))
            states.append(json.loads(json.dumps(before.state_dict())))
        for rank in range(3):
            with ranked(crops(album / "damaged", decode_device, "skip"), rank, 3, workers=rank) as after:
                after.load_state_dict(states)
                yield from after

    found = list(after_resize(device))
    assert_same_batches(found, list(after_resize(None)), device)
    assert sum(len(batch["cls"]) for batch in found) == 26 - len(BAD) - 2 * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_image_raises_in_its_place_with_its_shard_and_key(album, device, workers):
    in_order = sp.list_shards(album / "damaged").load_tar().group_by_key()
    expected, cpu_error = until_error(in_order.decode_center_crop(64).batch(1).collate(), sp.SampleError)
    with loader(in_order.decode_center_crop(64, device=device).batch(1).collate(), workers) as running:
        found, error = until_error(running, sp.SampleError)
        assert running.state_dict()["step"] == len(found) == len(expected) == BAD[0]
    assert (str(error), error.key, error.url) == (str(cpu_error), "5", str(album / "damaged" / "0.tar"))


@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_only_baseline_jpegs_reach_the_device_and_the_others_are_counted(photos, device, kind):
    source = sp.from_iterable([{"jpg": IMAGE_KINDS[kind](photo)} for photo in photos])
    running = sp.DataLoader2(source.decode_center_crop(device=device).batch(4).collate())
    [found], [expected] = running, source.decode_center_crop().batch(4).collate()
    assert_close(found["jpg"][1:], expected["jpg"][1:], device)
    # The first photograph is large enough for the CPU to take a short cut, and decode it at half its size.
    assert (found["jpg"][0].cpu().float() - expected["jpg"][0]).abs().mean() < 3
    fallbacks = [note.split(" images ")[0] for note in running.stats()["fallbacks"]]
    assert fallbacks == ([] if kind in TAKEN_BY_THE_DEVICE else ["4 of 4"])


def test_an_image_that_must_be_rotated_is(photos, device):
    exif = Image.Exif()
    exif[0x0112] = 6
    source = sp.from_iterable([{"jpg": encoded(photos[1], exif=exif)}])
    [found], [expected] = (source.decode_center_crop(exif_rotate=True, device=d) for d in (device, None))
    assert_close(found["jpg"], expected["jpg"], device)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_device_turns_no_image_that_was_not_to_be_rotated(photos, device, decoder_calls, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    source = sp.from_iterable([{"jpg": encoded(photos[1], exif=exif, xmp=b"<x/>", comment="a note")}])
    [found], [expected] = (source.decode_center_crop(device=d) for d in (device, None))
    assert_close(found["jpg"], expected["jpg"], device)
    assert decoder_calls == [1]


def mutations(data, count):
    """Copies of a file with a changed byte in its headers, a changed byte anywhere, or a stretch missing."""
    rng = random.Random(0)
    for number in range(count):
        at = rng.randrange(2, 620 if number % 2 else len(data))
        byte = bytes([rng.choice([0, 255, rng.randrange(256)])])
        yield data[:at] + byte + data[at + (1 if number % 5 else rng.randrange(300)) :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["4:2:0", "restart markers"])
def test_the_same_mutated_files_are_skipped(photos, device, kind):
    files = mutations(IMAGE_KINDS[kind](photos[0].resize((64, 48))), 1000)
    source = sp.from_iterable([{"jpg": data, "n": n} for n, data in enumerate(files)])

    def survivors(decode_device):
        pipe = source.decode_random_crop(16, box_field="box", device=decode_device, on_error=sp.Skip(share=1))
        return [(batch["n"], batch["box"]) for batch in pipe.batch(100).collate()]

    expected = survivors(None)
    sp.testing.assert_same(survivors(device), expected)
    assert 300 < sum(len(numbers) for numbers, _ in expected) < 900


def test_a_file_that_the_decoder_refuses_goes_through_the_cpu_alone(photos, device, monkeypatch):
    files = [encoded(photos[0].crop((n, 99, 99, 199))) for n in range(7)]
    real = decode.decode_jpegs

    def refusing(tensors, device):
        if files[4] in [tensor.numpy().tobytes() for tensor in tensors]:
            raise RuntimeError("nvjpegDecodeBatched failed: 6")
        return real(tensors, device)

    monkeypatch.setattr(decode, "decode_jpegs", refusing)
    source = sp.from_iterable([{"jpg": data} for data in files])
    running = sp.DataLoader2(source.decode_center_crop(64, device=device).batch(7).collate())
    with pytest.warns(UserWarning, match="goes through the CPU instead: RuntimeError: nvjpeg"):
        found = list(running)
    assert_same_batches(found, list(source.decode_center_crop(64).batch(7).collate()), device)
    assert running.stats()["fallbacks"][0].startswith("1 of 7 images")


@pytest.mark.skipif(torch.cuda.is_available(), reason="nvJPEG can start here")
def test_a_decoder_that_cannot_start_is_an_error(pictures, monkeypatch):
    monkeypatch.setattr(decode, "decode_jpegs", lambda files, _: decode_jpeg(files, device="cuda"))
    with pytest.raises(sp.GraphError, match="cannot decode even a good JPEG.*with no device"):
        epochs(sp.graph("image_classification", pictures, decode_device="cpu"), 1)


def test_a_lack_of_memory_is_not_taken_for_a_bad_file(photos, device, monkeypatch):
    real = decode.decode_jpegs

    def with_little_memory(files, device):
        images = real(files, device)
        if sum(image.numel() for image in images) > 10_000:
            raise RuntimeError("an allocation has failed")
        return images

    monkeypatch.setattr(decode, "decode_jpegs", with_little_memory)
    source = sp.from_iterable([{"jpg": encoded(photos[0].resize((90, 60)))}] * 4)
    with pytest.raises(sp.GraphError, match="good JPEG of 90×60 pixels.*allocation has failed.*memory"):
        list(source.decode_center_crop(16, device=device, on_error="skip").batch(4).collate())


@pytest.fixture
def decoder_calls(monkeypatch):
    """The number of files in each call of the decoder."""
    calls, real = [], decode.decode_jpegs
    monkeypatch.setattr(decode, "decode_jpegs", lambda files, to: calls.append(len(files)) or real(files, to))
    return calls


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("collate", [None, default_collate])
def test_a_batch_is_decoded_in_one_call(pictures, device, decoder_calls, on_error, collate):
    samples = sp.graph("samples", pictures).decode_random_crop(16, device=device, on_error=on_error)
    epochs(samples.filter(lambda sample: sample["cls"] != b"3").batch(8).collate(collate), 1, workers=2)
    assert decoder_calls == [8, 8, 8, 5]


def test_large_images_are_decoded_a_few_at_a_time(pictures, device, decoder_calls, monkeypatch):
    monkeypatch.setattr(decode, "_GROUP_PIXELS", 4 * 40 * 30)
    samples = sp.graph("samples", pictures)
    [[whole], [alone]] = (
        samples.decode_random_crop(24, device=device).to_tuple("jpg").header(10).batch(10).collate(),
        samples.decode_random_crop(24, device=device).header(10).batch(10),
    )
    assert decoder_calls == [4, 4, 2, *[1] * 10]
    assert torch.equal(whole[0], torch.stack([sample["jpg"] for sample in alone]))


@pytest.mark.parametrize("normalize", [False, True, ((0.5, 0.4, 0.3), (0.2, 0.5, 1))])
@pytest.mark.parametrize("train", [False, True])
def test_image_classification(album, device, normalize, train):
    options = {"batch_size": 8, "image_size": 112, "normalize": normalize, "train": train}
    [found] = epochs(
        sp.graph("image_classification", album / "intact", decode_device=device, **options), 1, 2
    )
    expected = sp.graph("image_classification", album / "intact", **options)
    for (images, labels), (cpu_images, cpu_labels) in zip(found, expected, strict=True):
        assert_close(images, cpu_images, device, 1 / 255 / 0.2 if normalize else 1)
        assert torch.equal(labels, cpu_labels)


def test_normalize_without_a_device_is_that_of_the_graph(pictures):
    [(expected, _)] = sp.graph("image_classification", pictures, normalize=True, train=False)
    samples = sp.graph("samples", pictures, train=False)
    assert torch.equal(
        torch.stack([one["jpg"] for one in samples.decode_center_crop(normalize=True)]), expected
    )


def test_image_text_with_buckets_and_a_tokenizer(album, device):
    options = {"batch_size": 4, "image_size": 128, "aspect_ratios": [1, 1.5], "text_field": "cls"}
    options["tokenizer"] = lambda texts: torch.tensor(list(map(int, texts)))
    [found] = epochs(sp.graph("image_text", album / "intact", decode_device=device, **options), 1, 2)
    expected = list(sp.graph("image_text", album / "intact", **options))
    for (images, tokens), (cpu_images, cpu_tokens) in zip(found, expected, strict=True):
        assert_close(images, cpu_images, device)
        assert torch.equal(tokens, cpu_tokens)
    assert len({images.shape[2:] for images, _ in found}) == 2


STAGES_THAT_NEED_NO_PIXELS = {
    "unbatch": lambda pipe: pipe.batch(5).collate().unbatch(),
    "detshuffle and cycle": lambda pipe: pipe.detshuffle(5).cycle(2),
    "in_memory_cache": lambda pipe: pipe.in_memory_cache(),
    "two views": lambda pipe: (
        pipe.zip(pipe)
        .map(lambda views: {"jpg": torch.stack([view["jpg"] for view in views])})
        .batch(5)
        .collate()
    ),
    "two views of those that are kept": lambda pipe: (
        pipe.map(lambda sample: {"jpg": torch.stack([sample["jpg"]] * 2), "cls": int(sample["cls"])})
        .filter(lambda sample: sample["cls"] % 4)
        .batch(5)
        .collate()
        .unbatch()
    ),
    "concat": lambda pipe: sp.from_iterable([]).concat(pipe),
    "map": lambda pipe: pipe.map(
        lambda sample: copy.deepcopy(sample) | {"shape": tuple(sample["jpg"].shape)}
    ),
}


@pytest.mark.parametrize("stage", STAGES_THAT_NEED_NO_PIXELS)
def test_stages_that_need_no_pixels_may_follow(album, device, stage):
    samples, follow = sp.graph("samples", album / "intact", train=False), STAGES_THAT_NEED_NO_PIXELS[stage]
    [found] = epochs(follow(samples.decode_random_crop(112, device=device)), 1, 2)
    assert_same_batches(found, list(follow(samples.decode_random_crop(112))), device)


class OwnBatch:
    __slots__ = ("images", "unrelated")

    def __init__(self, samples):
        self.images = torch.stack([sample["jpg"] for sample in samples])
        self.unrelated = [object(), {1}, random, slowed, random.Random(), noise_image(0), range(3), 1j]

    def to(self, device):
        self.images = self.images.to(device)


def test_images_within_an_object_of_any_class_are_decoded(album, device):
    samples = sp.graph("samples", album / "intact")
    found, expected = (
        samples.decode_random_crop(112, device=d).batch(9).collate(OwnBatch) for d in (device, None)
    )
    for batch, other in zip(sp.DataLoader2(found, device=device), expected, strict=True):
        assert_close(batch.images, other.images, device)


def test_what_cannot_work_on_encoded_images_says_why(pictures, tmp_path):
    on_device, plain = (sp.graph("samples", pictures).decode_random_crop(16, device=d) for d in ("cpu", None))
    with pytest.raises(sp.SampleError, match="no device against device='cpu' with normalize=False"):
        list(on_device.mux(plain).batch(4).collate())
    with pytest.raises(sp.GraphError, match="Leave out the crop's device"):
        on_device.save(f"{tmp_path}/%d.tar")
    with pytest.raises(sp.GraphError, match="stage map_dict.*still encoded"):
        list(on_device.map_dict(jpg=v2.RandomGrayscale(0.1), on_error="skip"))


USES_OF_PIXELS = {
    "arithmetic": lambda image: image / 255,
    "a method": lambda image: image.float(),
    "an index": lambda image: image[:, :8],
    "a change in place": lambda image: image.zero_(),
    "NumPy": lambda image: image.numpy(),
    "a torchvision transform": v2.ColorJitter(0.5),
    "another kind of stack": lambda image: torch.stack([image, image], 1),
}


@pytest.mark.parametrize("use", USES_OF_PIXELS)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_that_uses_the_pixels_raises_and_is_not_skipped(pictures, use, workers):
    images = sp.graph("samples", pictures).decode_random_crop(16, device="cpu").to_tuple("jpg")
    with pytest.raises(sp.GraphError, match=r"stage map_tuple.*key.*still encoded.*training loop"):
        epochs(images.map_tuple(USES_OF_PIXELS[use], on_error="skip"), 1, workers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "'cuda:99' was asked for, but this torch (sees|was built)"),
        ({"device": "gpu"}, "is not a device"),
        ({"device": "meta"}, "but not on 'meta'"),
        ({"normalize": "false"}, "normalize must be"),
        ({"normalize": ((0, 0, 0), (1, 0, 1))}, "other than 0"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(sp.GraphError, match=message):
        sp.from_iterable([]).decode_center_crop(**options)


def test_cuda_is_refused_where_there_is_none(pictures, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(sp.GraphError, match="'cuda' was asked for.*nvidia-smi"):
        sp.graph("image_classification", pictures, decode_device="cuda")
    with pytest.raises(sp.GraphError, match="'cuda' was asked for.*nvidia-smi"):
        sp.DataLoader2(sp.from_iterable([]), device="cuda")


def test_a_transform_is_refused_with_a_device(pictures):
    with pytest.raises(sp.GraphError, match="cannot be used with decode_device"):
        sp.graph("image_classification", pictures, decode_device="cpu", transform=v2.PILToTensor())


def test_explain_shows_the_device_stage_after_the_workers(pictures, device):
    service = sp.MultiProcessingReadingService(2)
    text = sp.graph("image_classification", pictures, decode_device=device).explain(service)
    steps = [line.split(None, 2)[1:] for line in text.splitlines() if line.split()[0].endswith(".")]
    assert [site for site, _ in steps[-3:]] == ["workers", "trainer", "trainer"]
    assert steps[-2][1] == f"decode_random_crop on {device}"
    assert "whole batches on the device" not in text
    one_by_one = sp.graph("samples", pictures).decode_center_crop(device=device)
    assert "No fast path (whole batches on the device)" in one_by_one.explain()


def slowed(function):
    return lambda *arguments: time.sleep(0.15) or function(*arguments)


def test_a_profile_advises_a_device_only_if_there_is_none(monkeypatch):
    monkeypatch.setattr(Image, "open", lambda *a, _open=Image.open, **k: time.sleep(0.15) or _open(*a, **k))
    source = sp.from_iterable([{"png": encoded(noise_image(0), "PNG")}] * 4)
    without, with_device = (source.decode_random_crop(16, device=d).profile() for d in (None, "cpu"))
    assert without["bottleneck"] == with_device["bottleneck"] == "decode_random_crop"
    assert 'device="cuda"' in without["advice"]
    assert 'device="cuda"' not in with_device["advice"]


def test_a_profile_names_a_slow_device(pictures, monkeypatch):
    monkeypatch.setattr(decode, "decode_jpegs", slowed(decode.decode_jpegs))
    profile = sp.graph("image_classification", pictures, batch_size=8, decode_device="cpu").profile()
    last = profile["stages"][-1]
    assert (last["stage"], last["runs_in"], last["items"]) == ("decode_random_crop on cpu", "trainer", 30)
    assert profile["bottleneck"] == last["stage"]
