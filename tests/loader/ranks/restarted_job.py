"""A job on two nodes that torchrun restarts twice: `restarted_job.py DATA OUT NODE`.

The node named "failing" ends the first two attempts, so the nodes count different numbers of restarts.
"""

import json
import os
import sys
import time
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist

import shardpipes as sp
from support import eventually, number


def main(data, out, node):
    attempt = len(list(out.glob(f"started {node} *")))
    (out / f"started {node} {attempt}").touch()
    # Otherwise gloo itself may read the address that a rank had in the attempt before.
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def meet(name):
        (out / f"{attempt} {name} {rank}").touch()
        eventually((out / f"{attempt} {name} {1 - rank}").exists)

    def keep(sample):
        """The loader sees the same pass in every attempt, but the last is shorter, and empty on rank 0."""
        return attempt < 2 or (rank == 1 and number(sample) % 3 == 0)

    meet("initialized")
    pipe = sp.list_shards(data).load_tar().group_by_key().sharding_filter().filter(keep).map(number)
    loader = sp.DataLoader2(pipe, reading_service=sp.DistributedReadingService(30), mark_padding=True)
    if attempt == 0:
        list(loader)
    elif attempt == 1 and rank == 0:  # rank 1 leaves no trace of this attempt
        list(islice(loader, 9))
    elif attempt == 2:
        items = iter(loader)
        first = list(islice(items, 1 if rank == 1 else 0))
        meet("rank 1 has read alone")
        steps = []
        for step in first:  # rank 1 is in this collective when rank 0 first needs to hear from it
            dist.all_reduce(torch.zeros(1))
            steps.append(step)
        for step in items:
            dist.all_reduce(torch.zeros(1))
            steps.append(step)
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        (out / f"{rank}.json").write_text(json.dumps({"steps": steps, "restarts": int(restarts)}))
    meet("done")
    if attempt < 2:
        if node == "failing":
            os._exit(1)
        time.sleep(300)  # until torchrun ends this process


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
