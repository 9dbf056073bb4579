import pytest
import torch
from torchvision import transforms

import shardpipes as sp
from support import encoded, epochs, loader, noise_image, samples, write_tar


def graph(urls, **options):
    return sp.graph("image_classification", urls, **{"batch_size": 8, "image_size": 16, **options})


def columns(batches):
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def test_training_gives_every_image_once_in_a_new_order(pictures):
    first, second = epochs(graph(pictures), workers=2)
    assert [tuple(images.shape) for images, _ in first] == [(8, 3, 16, 16)] * 3 + [(6, 3, 16, 16)]
    (images, labels), (_, next_labels) = columns(first), columns(second)
    assert (images.dtype, labels.dtype) == (torch.uint8, torch.int64)
    assert sorted(labels.tolist()) == list(range(30))
    assert labels.tolist() != next_labels.tolist()
    sp.testing.assert_resumable(graph(pictures), resume_service=sp.MultiProcessingReadingService(2))


def test_evaluation_is_the_centre_of_each_image_in_order(pictures):
    first, second = epochs(graph(pictures, train=False))
    sp.testing.assert_same(first, second)
    images, labels = columns(first)
    assert labels.tolist() == list(range(30))
    sp.testing.assert_same(
        list(images), [sample["jpg"] for sample in samples(pictures).decode_center_crop(16)]
    )


def test_normalize_gives_torchvisions_floats(pictures):
    reference = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    plain, floats = (columns(graph(pictures, normalize=normalize))[0] for normalize in (False, True))
    torch.testing.assert_close(floats, reference(plain / 255))


def test_a_transform_of_ones_own_gets_pil_images(pictures):
    images, _ = columns(graph(pictures, train=False, transform=transforms.PILToTensor()))
    sp.testing.assert_same(list(images), [sample["jpg"] for sample in samples(pictures).decode("torchrgb8")])


def test_other_field_names_and_skipping(tmp_path):
    good = encoded(noise_image(0))
    members = [(f"{n}.image", good if n != 1 else b"bad") for n in range(3)]
    write_tar(
        tmp_path / "a.tar", [*members, *((f"{n}.label", b"%d\n" % n) for n in range(3)), ("2.json", b"{")]
    )
    options = {"image_field": "image", "label_field": "label", "train": False}
    with pytest.raises(sp.SampleError, match="key '1', field 'image'"):
        list(graph(tmp_path, **options))
    running = loader(graph(tmp_path, on_error="skip", **options))
    assert columns(running)[1].tolist() == [0, 2]
    assert running.stats()["skipped"] == {"decode_center_crop": 1}
