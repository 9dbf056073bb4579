"""An FSDP2 job that saves and loads distributed checkpoints: `checkpoint_job.py DATA OUT`."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardpipes as sp
from loader.ranks import graphs

data, out = sys.argv[1], Path(sys.argv[2])
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (world_size,))


def new_job(kind, seed, **options):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Linear(2, 3), mesh=mesh)
    service = sp.DistributedReadingService(**options)
    return {
        "model": model,
        "loader": sp.DataLoader2(graphs.build(kind, data), reading_service=service, seed=seed),
    }


def train(job, folder=None):
    """Each update fetches two batches at once, as gradient accumulation does, so ranks drift apart."""
    model, batches, updates = job["model"], iter(job["loader"]), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while pair := list(islice(batches, 2)):
        for batch in pair:
            model(torch.tensor(batch) / 1e6).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        updates.append(pair)
        if folder is not None and len(updates) <= 3:
            dcp.save(job, checkpoint_id=folder / str(len(updates)))
    return {"updates": updates, "weights": model.weight.full_tensor().tolist()}


results = {}
for name, kind, options in [
    ("process group", "uncounted", {}),
    ("skipping", "skip", {}),
    ("explicit ranks", "counted", {"rank": rank, "world_size": world_size}),
]:
    results[name] = {"unbroken": train(new_job(kind, 1, **options), out / name), "resumed": []}
    for updates in (1, 2, 3):
        job = new_job(kind, 2, **options)
        dcp.load(job, checkpoint_id=out / name / str(updates))
        results[name]["resumed"].append(train(job))
(out / f"{rank}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
