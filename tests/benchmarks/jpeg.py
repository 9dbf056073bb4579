"""JPEG training batches: shardpipes beside its peers, all giving uint8 64×3×224×224."""

import io
import logging
import os
import random
import sys
from functools import partial
from multiprocessing import Pool

import harness
import numpy as np
import peers
import simplejpeg
import skimage.data
import torch
import webdataset as wds
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import shardpipes as sp
from shardpipes._codecs.crops import decode_crop
from shardpipes._transforms.crop import _random_crop

SHARDS, PER_SHARD, BATCH = 16 * harness.SCALE, 384, 64
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
SIZES = ((500, 375), (500, 375), (500, 375), (375, 500), (500, 333), (500, 400))


def write_shard(path, seed):
    """Parts of real photographs, with sensor-like noise that brings them to ImageNet's 110 KB."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOS]
    with wds.TarWriter(str(path)) as writer:
        for index in range(PER_SHARD):
            photo, size = rng.choice(photos), rng.choice(SIZES)
            box = [edge * rng.uniform(0, 0.15) for edge in photo.size]
            box += [edge * rng.uniform(0.85, 1) for edge in photo.size]
            pixels = np.asarray(photo.resize(size, box=box)) + noise.normal(0, 5.5, (size[1], size[0], 1))
            jpeg = io.BytesIO()
            subsampling = rng.choice(("4:4:4", "4:2:0"))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                jpeg, "JPEG", quality=95, subsampling=subsampling
            )
            writer.write(
                {"__key__": f"{seed:03d}{index:05d}", "jpg": jpeg.getvalue(), "cls": rng.randrange(1000)}
            )


def write_shards(folder, count=SHARDS):
    with Pool() as pool:
        pool.starmap(write_shard, [(folder / f"{number:03d}.tar", number) for number in range(count)])


def pil_transform():
    return transforms.Compose(
        [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )


def data():
    return harness.dataset("jpeg", write_shards)


def write_damaged(folder):
    with sp.ShardWriter(f"{folder}/%03d.tar", max_count=PER_SHARD, index=False) as writer:
        for number, sample in enumerate(peers.in_memory(data())):
            writer.write(sample | {"jpg": sample["jpg"][:50_000]} if number % 100 == 0 else sample)


def shardpipes(workers, folder=None, **options):
    options |= {"batch_size": BATCH, "shuffle_buffer": peers.BUFFER}
    return peers.ours(sp.graph("image_classification", folder or data(), **options), workers)


def shardpipes_skip(workers):
    logging.getLogger("shardpipes").addHandler(logging.FileHandler(os.devnull))
    return shardpipes(workers, harness.dataset("jpeg-damaged", write_damaged), on_error="skip")


def shardpipes_pil(workers):
    return shardpipes(workers, transform=pil_transform())


def webdataset_pil(workers):
    samples = peers.webdataset_samples(peers.shards(data()), workers)
    return peers.torch_loader(
        samples.decode("pil").to_tuple("jpg", "cls").map_tuple(pil_transform()), BATCH, workers
    )


AUGMENT = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])


def tuned(sample):
    """uint8 tensors stay channels-last, which is the layout that torchvision resizes fastest."""
    image = torch.from_numpy(simplejpeg.decode_jpeg(sample["jpg"])).permute(2, 0, 1)
    return AUGMENT(image), int(sample["cls"])


def webdataset_tuned(workers, data=data, batch=BATCH, **options):
    samples = peers.webdataset_samples(peers.shards(data()), workers).map(tuned)
    return peers.torch_loader(samples, batch, workers, **options)


def encoded(sample):
    return {"jpg": sample["jpg"], "cls": int(sample["cls"])}


def litdata_tuned(workers, data=data, batch=BATCH, **options):
    return peers.litdata_loader(data(), encoded, batch, workers, transform=tuned, **options)


def energon_tuned(workers, data=data, batch=BATCH):
    return peers.energon_loader(data().name, peers.shards(data()), tuned, batch, workers)


def mosaic_tuned(workers, data=data, batch=BATCH, **options):
    columns = {"jpg": "bytes", "cls": "int"}
    return peers.mosaic_loader(data(), columns, encoded, tuned, batch, workers, **options)


def spdl_tuned(threads, data=data, batch=BATCH, stack=torch.utils.data.default_collate):
    return peers.SpdlLoader(peers.shards(data()), tuned, stack, batch, threads)


def decode_and_resize(samples):
    """With shardpipes' own decoder, which is the fastest here, and no batches."""
    choose = partial(_random_crop, (0.08, 1), (3 / 4, 4 / 3), False, 0.5, (224, 224))
    for sample in samples:
        key = random.getrandbits(60)
        decode_crop(sample["jpg"], lambda w, h, key=key: (choose(key, w, h), (224, 224)), False)
    return len(samples)


def floor(workers):
    return peers.Floor(decode_and_resize, peers.in_memory(data()), workers)


def count(loader):
    if isinstance(loader, peers.Floor):
        return loader.count()
    total = 0
    for images, labels in loader:
        assert (images.dtype, images.shape[1:], labels.dtype) == (torch.uint8, (3, 224, 224), torch.int64)
        total += len(images)
    skipped = sum(loader.stats()["skipped"].values()) if isinstance(loader, sp.DataLoader2) else 0
    assert total + skipped == SHARDS * PER_SHARD
    return total


def main():
    peer_sides = webdataset_tuned, litdata_tuned, energon_tuned, mosaic_tuned, spdl_tuned
    sides = shardpipes_skip, floor, shardpipes, *peer_sides, webdataset_pil, shardpipes_pil
    data()
    rates = harness.contest(
        {side.__name__: side for side in sides}, count, lambda name: [2] if name == "floor" else [2, 3]
    )
    harness.describe_machine("torch", "torchvision", "pillow", *peers.PACKAGES)
    met = [
        harness.compare(rates, "shardpipes", "webdataset_pil", 2),
        *(harness.compare(rates, "shardpipes", side.__name__, 1.5) for side in peer_sides),
        harness.compare(rates, "shardpipes", "floor", 0.95),
        harness.compare(rates, "shardpipes_skip", "shardpipes", 0.95),
        harness.compare(rates, "shardpipes_pil", "webdataset_pil", 1),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
