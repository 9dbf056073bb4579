"""JPEG training batches: shardpipes beside webdataset, two workers each, all giving uint8 64×3×224×224."""

import argparse
import io
import random
import sys
import time
from multiprocessing import Pool

import harness
import numpy as np
import simplejpeg
import skimage.data
import torch
import webdataset as wds
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

import shardpipes as sp

SHARDS, PER_SHARD, BATCH, WORKERS, BUFFER = 16, 384, 64, 2, 2000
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


def write_shards(folder):
    with Pool() as pool:
        pool.starmap(write_shard, [(folder / f"{number:03d}.tar", number) for number in range(SHARDS)])


def pil_transform():
    return transforms.Compose(
        [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )


def ours(pipe):
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(WORKERS))


def shardpipes_tuned(urls):
    return ours(sp.graph("image_classification", urls, batch_size=BATCH, shuffle_buffer=BUFFER))


def shardpipes_pil(urls):
    options = {"batch_size": BATCH, "shuffle_buffer": BUFFER, "transform": pil_transform()}
    return ours(sp.graph("image_classification", urls, **options))


def webdataset_samples(urls):
    return wds.WebDataset(urls, shardshuffle=len(urls)).shuffle(BUFFER // WORKERS)


def theirs(dataset):
    """Batches are stacked in the workers, straight into shared memory."""
    return torch.utils.data.DataLoader(dataset, BATCH, num_workers=WORKERS, persistent_workers=True)


def webdataset_pil(urls):
    return theirs(webdataset_samples(urls).decode("pil").to_tuple("jpg", "cls").map_tuple(pil_transform()))


def webdataset_tuned(urls):
    """uint8 tensors stay channels-last, which is the layout that torchvision resizes fastest."""
    transform = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])

    def prepare(sample):
        image = torch.from_numpy(simplejpeg.decode_jpeg(sample["jpg"])).permute(2, 0, 1)
        return transform(image), int(sample["cls"])

    return theirs(webdataset_samples(urls).map(prepare))


SIDES = {side.__name__: side for side in (shardpipes_tuned, webdataset_tuned, webdataset_pil, shardpipes_pil)}


def measure(side, folder):
    """Images a second over the second epoch, from `iter()` to its end."""
    loader = SIDES[side](sorted(map(str, folder.glob("*.tar"))))
    for _ in range(2):
        count, started = 0, time.perf_counter()
        for images, labels in loader:
            assert (images.dtype, images.shape[1:], labels.dtype) == (torch.uint8, (3, 224, 224), torch.int64)
            count += len(images)
        seconds = time.perf_counter() - started
        assert count == SHARDS * PER_SHARD
    return count / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--side", choices=SIDES)
    options = parser.parse_args()
    folder = harness.dataset("jpeg", write_shards)
    if options.side:
        return print(measure(options.side, folder))
    harness.describe_machine("torch", "torchvision", "pillow", "webdataset")
    sizes = [len(s["jpg"]) for s in sp.list_shards(folder).load_tar().group_by_key()]
    print(f"{len(sizes):,} JPEGs of {sum(sizes) / len(sizes) / 1000:.0f} KB on average; images a second:")
    rates = harness.alternate(__file__, list(SIDES), options.rounds)
    met = [
        harness.compare(rates, "shardpipes_tuned", "webdataset_pil", 2),
        harness.compare(rates, "shardpipes_tuned", "webdataset_tuned", 1.5),
        harness.compare(rates, "shardpipes_pil", "webdataset_pil", 1),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
