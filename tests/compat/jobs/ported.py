"""Ported datapipes on two ranks. Each rank writes what it was given into the folder that is named."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from shardpipes.dataloader2 import DataLoader2, dist_share_seed
from shardpipes.datapipes.iter import IterableWrapper

dist.init_process_group("gloo")
uneven = IterableWrapper(range(7)).sharding_filter().filter(lambda _: True).fullsync()
shuffled = IterableWrapper(range(40)).shuffle().sharding_filter()
found = {"seed": dist_share_seed(2**63 + 5 + dist.get_rank()), "epochs": []}
found["with a loader"] = list(DataLoader2(uneven, seed=1))
found["bare"] = list(uneven)
for epoch in range(2):
    shuffled.set_epoch(epoch)
    found["epochs"].append(list(shuffled))
found["epochs"].append(list(shuffled))
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
