"""A job whose ranks decode on a device, and meet in a collective at every step as training does."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import shardpipes as sp

device, data, out = sys.argv[1:]
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")


def make_loader(uneven, decode_device):
    samples = sp.graph("samples", data).decode(only="cls").filter(lambda sample: sample["cls"] % 7 > 1)
    pipe = samples.decode_random_crop(16, device=decode_device).to_tuple("jpg", "cls").batch(2).collate()
    services = sp.DistributedReadingService(uneven=uneven), sp.MultiProcessingReadingService(1)
    return sp.DataLoader2(pipe, reading_service=sp.SequentialReadingService(*services), device=device)


def train(loader, states):
    for images, labels in loader:
        dist.all_reduce(images.float().sum())
        states.append(loader.state_dict())
        yield labels.tolist()


report = {"backend": dist.get_backend()}
for uneven in "pad", "drop":
    with make_loader(uneven, None) as loader:
        report[uneven] = list(train(loader, []))
    with make_loader(uneven, device) as loader:
        if dist.get_rank() == 0:
            next(iter(loader))
        report[f"{uneven} on the device"] = list(train(loader, states := []))
    with make_loader(uneven, device) as loader:
        loader.load_state_dict(states[2])
        report[f"{uneven} resumed"] = list(train(loader, []))
Path(out, f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()
