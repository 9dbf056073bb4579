"""Training ResNets on one GPU from each loader, and from a batch that is on the GPU already."""

import argparse
import sys
import time
from functools import partial
from importlib.util import find_spec
from itertools import islice, repeat

import harness
import jpeg
import peers
import torch
import torchvision

import shardpipes as sp

SHARDS, BATCH = 64, 256
SECONDS = 3
"""Each measurement takes this long, unless the epoch ends first."""


def data():
    return harness.dataset("jpeg-gpu", partial(jpeg.write_shards, count=SHARDS))


def ours(workers, **options):
    pipe = sp.graph("image_classification", data(), batch_size=BATCH, shuffle_buffer=peers.BUFFER, **options)
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(workers), device="cuda")


def stack_and_transfer(samples):
    import spdl.io

    return spdl.io.transfer_tensor(torch.utils.data.default_collate(samples))


PEERS = {
    "webdataset": partial(jpeg.webdataset_tuned, pin_memory=True),
    "litdata": partial(jpeg.litdata_tuned, pin_memory=True),
    "megatron": jpeg.energon_tuned,  # it pins its batches by itself
    "streaming": partial(jpeg.mosaic_tuned, pin_memory=True),
    "spdl": partial(jpeg.spdl_tuned, stack=stack_and_transfer),
}
"""The other loaders, by the names of their packages. All of them decode on the CPU."""


def training_step(model):
    """Return a function that takes one step in bfloat16, on uint8 images that it normalises."""
    model = model.cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

    def step(images, labels):
        inputs = images.to(torch.bfloat16, memory_format=torch.channels_last).sub_(114).div_(58)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def rate(loader, step, workers):
    """Images a second, once each worker has given two batches.

    Workers that start together finish their batches together, so the clock stops only after a whole round.
    """
    batches = iter(loader)

    def run_one_round():
        count = 0
        for batch in islice(batches, workers):
            images, labels = (tensor.to("cuda", non_blocking=True) for tensor in batch)
            assert (images.dtype, images.shape[1:]) == (torch.uint8, (3, 224, 224))
            step(images, labels)
            count += len(images)
        return count

    run_one_round(), run_one_round()
    torch.cuda.synchronize()
    total, started = 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS and (count := run_one_round()):
        total += count
    torch.cuda.synchronize()
    return total / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    data()
    harness.describe_machine("torch", "torchvision", "torchcodec")
    print(f"{torch.cuda.get_device_name()}, {options.workers} workers, batches of {BATCH}")
    loaders = {
        "decode_device": ours(options.workers, decode_device="cuda"),
        "shardpipes": ours(options.workers),
    }
    for name in options.peers:
        if find_spec(name):
            loaders[name] = PEERS[name](options.workers, data, BATCH)
        else:
            print(f"{name} is not installed, and is left out.")
    batch = next(iter(loaders["decode_device"]))
    torch.backends.cudnn.benchmark = True
    # Each task has its step, and the least share of the rate with no loading that decode_device should reach.
    tasks = {
        "Loader alone": (lambda images, labels: None, None),
        "ResNet-50": (training_step(torchvision.models.resnet50()), 0.97),
        "ResNet-18": (training_step(torchvision.models.resnet18()), None),
    }
    met = []
    for task, (step, target) in tasks.items():
        print(f"\n{task}, in images a second:")
        sides = loaders if task == "Loader alone" else {"no loading": repeat(batch), **loaders}
        step(*batch)  # cuDNN chooses its algorithms
        rates = harness.in_rounds(
            list(sides),
            options.rounds,
            lambda name, sides=sides, step=step: rate(sides[name], step, options.workers),
        )
        base, *others = sides
        met += [
            harness.compare(rates, name, base, target if name == "decode_device" else None) for name in others
        ]
        if task == "Loader alone":
            met.append(harness.at_least("decode_device", rates["decode_device"], 15_000))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
