"""The tuned path gives Pillow's pixels for the crop that it reports."""

import io
import runpy
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

import shardpipes as sp
from shardpipes._codecs import resizers
from support import IMAGE_KINDS, encoded


def pillow(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def difference(tensor, image):
    return np.abs(tensor.permute(1, 2, 0).numpy().astype(int) - np.asarray(image)).mean()


def random_crops(data, size, count, **options):
    """For each crop: how far it is from Pillow's, and whether it had room for DCT scaling."""
    source = pillow(data)
    for sample in sp.from_iterable([{"jpg": data}] * count).decode_random_crop(
        size, box_field="box", **options
    ):
        left, top, width, height, flipped = sample["box"]
        expected = source.crop((left, top, left + width, top + height)).resize(size[::-1], Image.BILINEAR)
        expected = expected.transpose(Image.FLIP_LEFT_RIGHT) if flipped else expected
        yield difference(sample["jpg"], expected), height >= 2 * size[0] and width >= 2 * size[1]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("kind", IMAGE_KINDS)
def test_random_crops_have_pillows_pixels(photos, kind):
    for photo in photos:
        for distance, scaled in random_crops(IMAGE_KINDS[kind](photo), (224, 224), 8):
            assert distance <= (3 if scaled else 1)


@pytest.mark.parametrize(("zoom", "size"), [(2, (224, 224)), (5, (224, 224)), (1, (96, 64)), (3, (64, 64))])
def test_crops_scaled_in_the_dct_stay_close(photos, zoom, size):
    larger = [
        photo.resize((photo.width * zoom + 3, photo.height * zoom + 5), Image.LANCZOS) for photo in photos
    ]
    crops = [crop for photo in larger for crop in random_crops(encoded(photo, quality=90), size, 10)]
    assert sum(scaled for _, scaled in crops) > 10
    assert all(distance <= (3 if scaled else 1) for distance, scaled in crops)


@pytest.mark.parametrize("kind", ["4:2:0", "4:4:4", "progressive", "restart markers", "grey"])
def test_stopping_under_the_crop_changes_no_pixel(photos, kind, monkeypatch):
    data = IMAGE_KINDS[kind](photos[0])
    whole = [{"jpg": encoded(pillow(data), "PNG", compress_level=1)}] * 20
    expected = list(sp.from_iterable(whole).decode_random_crop(300))
    monkeypatch.delattr(Image, "open")  # so that it cannot fall back
    sp.testing.assert_same(list(sp.from_iterable([{"jpg": data}] * 20).decode_random_crop(300)), expected)


@pytest.mark.parametrize("kind", ["4:2:0", "PNG"])
@pytest.mark.parametrize(("zoom", "limit"), [(0.4, 1), (0.9, 1), (3, 3)])
def test_centre_crops_are_torchvisions(photos, kind, zoom, limit):
    reference = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    for photo in photos:
        data = IMAGE_KINDS[kind](photo.resize((int(photo.width * zoom), int(photo.height * zoom))))
        [sample] = sp.from_iterable([{"jpg": data}]).decode_center_crop()
        assert difference(sample["jpg"], reference(pillow(data))) <= limit


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (900, 3), (17, 9)])
def test_tiny_and_thin_images_work(size):
    source = sp.from_iterable([{"jpg": encoded(Image.new("RGB", size, (200, 100, 50)))}] * 5)
    cropped = [*source.decode_random_crop(32), *source.decode_center_crop(32)]
    plain = Image.new("RGB", (32, 32), (200, 100, 50))
    assert [difference(sample["jpg"], plain) <= 1 for sample in cropped] == [True] * 10


def test_pillow_resizes_within_the_same_tolerances_where_cykooz_is_missing(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "cykooz_resizer", None)
    without = runpy.run_path(resizers.__file__)
    monkeypatch.setattr("shardpipes._codecs.crops.resize", without["resize"])
    assert not without["HAS_CYKOOZ"]
    for kind in ("4:2:0", "PNG"):
        test_random_crops_have_pillows_pixels(photos, kind)
        test_centre_crops_are_torchvisions(photos, kind, 0.9, 1)
    test_crops_scaled_in_the_dct_stay_close(photos, 1, (96, 64))
    for size in [(1, 1), (2, 900), (900, 3)]:
        test_tiny_and_thin_images_work(size)


def test_boxes_are_distributed_as_torchvisions():
    image = Image.new("RGB", (200, 150))
    crops = sp.from_iterable([{"jpg": encoded(image)}] * 3000).decode_random_crop(8, box_field="box")
    ours = np.array([sample["box"] for sample in crops], float)
    torch.manual_seed(0)
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in ours]
    )
    quartiles = [np.percentile(boxes, [25, 50, 75], axis=0) for boxes in (ours[:, [1, 0, 3, 2]], theirs)]
    assert np.abs(quartiles[0] - quartiles[1]).max() <= 5
    assert 0.46 < ours[:, 4].mean() < 0.54


@pytest.mark.parametrize(
    "damage", [lambda d: d[: len(d) * 9 // 10], lambda d: d[:100], lambda d: b"", bytes.hex]
)
def test_a_cut_image_is_an_error_even_where_the_crop_lies_above_the_cut(photos, damage):
    sample = {"__key__": "k", "jpg": damage(encoded(photos[0]))}
    for seed in range(5):
        with pytest.raises(sp.SampleError, match="key 'k', field 'jpg'"):
            list(sp.DataLoader2(sp.from_iterable([sample]).decode_random_crop(scale=(0.1, 0.1)), seed=seed))


def test_damage_inside_a_jpeg_gives_pillows_pixels_or_an_error_as_pillow_does(photos):
    rng = np.random.default_rng(0)
    clean = encoded(photos[1].resize((120, 90)))
    outcomes = set()
    for _ in range(400):
        data = bytearray(clean)
        at = rng.integers(2, 700 if rng.random() < 0.5 else len(data) - 4)
        data[at : at + 2] = [rng.choice([0xFF, 0]), rng.integers(256)]
        try:
            large = max(Image.open(io.BytesIO(data)).size) > 300
            if large:
                continue
            distance = max(distance for distance, _ in random_crops(bytes(data), (224, 224), 2))
            outcomes.add("pixels")
            assert distance <= 1
        except sp.SampleError:
            pytest.fail("Pillow decodes this image")
        except OSError:
            outcomes.add("error")
            with pytest.raises(sp.SampleError):
                sp.from_iterable([{"jpg": bytes(data)}]).decode_random_crop(scale=(1, 1)).peek()
    assert outcomes == {"pixels", "error"}
