"""A typical graph under `accelerator.prepare` beside the bare loader, and the cost of the import."""

import compileall
import json
import statistics
import subprocess
import sys
import time

import harness
import jpeg
import torch
from torchvision import transforms

import shardpipes as sp

IMPORT = "import time, torch; t = time.perf_counter(); import shardpipes; print(time.perf_counter() - t)"
IMAGES, BATCH, ROUNDS = 1536, 64, 20


def loader(folder):
    transform = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])
    pipe = (
        sp.list_shards(folder)
        .resample()
        .load_tar()
        .group_by_key()
        .shuffle(1000)
        .decode("pil", on_error="skip")
        .to_tuple("jpg;png")
        .map(lambda sample: transform(sample[0]))
        .with_epoch(IMAGES)
        .batch(BATCH)
        .collate(lambda images: {"pixel_values": torch.stack(images)})
    )
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(12))


def rate(running):
    started = time.perf_counter()
    return sum(len(batch["pixel_values"]) for batch in running) / (time.perf_counter() - started)


if __name__ == "__main__":
    from accelerate import Accelerator

    harness.describe_machine("torch", "accelerate")
    folder = harness.dataset("jpeg", jpeg.write_shards)
    # Both in one process, in short turns: the difference looked for is far below the machine's drift.
    sides = {"prepared": Accelerator().prepare(loader(folder)), "bare": loader(folder)}
    rates = {side: [] for side in sides}
    for number in range(ROUNDS + 1):
        for side in sides if number % 2 else reversed(sides):
            rates[side] += [rate(sides[side])][: number > 0]
    compileall.compile_dir(sp.__path__[0], quiet=1)  # as pip does when it installs
    imports = [json.loads(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    met = [
        harness.compare(rates, "prepared", "bare", 0.95),
        harness.within("Seconds that the import adds to torch's", statistics.median(imports), 0.3),
    ]
    sys.exit(not all(met))
