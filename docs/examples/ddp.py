"""Data-parallel training with exact validation and checkpoints.

    torchrun --nproc-per-node 2 docs/examples/ddp.py TRAIN_SHARDS VALIDATION_SHARDS

Run it again to go on from the checkpoint, on the same number of ranks or another.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardpipes as sp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("validation")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
parser.add_argument("--classes", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--save-every", type=int, default=100, help="steps")
parser.add_argument("--stop-after", type=int, help="save and stop after this many steps")
parser.add_argument("--validate-only", action="store_true")
options = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def make_loader(urls, train):
    # The graph has a sharding_filter, so under a process group the loader splits it and evens out the steps.
    pipe = sp.graph("image_classification", urls, batch_size=options.batch_size, image_size=64, train=train)
    service = sp.MultiProcessingReadingService(options.workers)
    return sp.DataLoader2(pipe, reading_service=service, device=device, mark_padding=not train)


torch.manual_seed(0)
layers = nn.Conv2d(3, 32, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, options.classes)
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
training, validation = make_loader(options.train, train=True), make_loader(options.validation, train=False)
parts = {"model": model, "optimizer": optimizer, "loader": training}
if options.checkpoint.exists():
    for name, state in torch.load(options.checkpoint, map_location=device, weights_only=True).items():
        parts[name].load_state_dict(state)
parallel = nn.parallel.DistributedDataParallel(model)


def save():
    if dist.get_rank() == 0:  # one rank's loader state resumes them all
        partial = options.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(options.checkpoint)


@torch.no_grad()
def validate(title):
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    for (images, labels), is_padding in validation:
        if not is_padding:  # so that each image counts once
            sums[0] += nn.functional.cross_entropy(model(images / 255), labels, reduction="sum")
            sums[1] += len(labels)
    dist.all_reduce(sums)
    if dist.get_rank() == 0:
        print(f"{title}: validation loss {sums[0] / sums[1]:.4f} on {sums[1]:.0f} images")


def train():
    steps = 0
    for epoch in range(training.epoch, options.epochs):
        training.set_epoch(epoch)
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images / 255), labels).backward()
            optimizer.step()
            steps += 1
            if steps % options.save_every == 0 or steps == options.stop_after:
                save()
            if steps == options.stop_after:
                return
        validate(f"epoch {epoch}")
        save()


if options.validate_only:
    validate("checkpoint")
else:
    train()
dist.destroy_process_group()
