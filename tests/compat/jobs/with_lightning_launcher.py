"""Lightning starts the second rank itself, after the loader has been built. Each prints about its workers."""

import json
import os

import lightning
import torch

import shardpipes as sp


class Model(lightning.LightningModule):
    def __init__(self, name, loader, hide_address):
        super().__init__()
        self.layer, self.cpus = torch.nn.Linear(1, 1), set()
        self.name, self.loader, self.hide_address = name, [loader], hide_address

    def setup(self, stage):
        if self.hide_address:  # as on several machines, where the address says nothing about this one
            del os.environ["MASTER_ADDR"]

    def test_step(self, batch):
        self.cpus.update(batch)

    def on_test_end(self):
        workers = self.loader[0].reading_service.num_workers
        os.write(1, (json.dumps([self.name, self.global_rank, workers, sorted(self.cpus)]) + "\n").encode())


def run(strategy, hide_address):
    pipe = sp.from_iterable(range(40)).sharding_filter().map(lambda _: list(os.sched_getaffinity(0)))
    loader = sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService("auto", affinity="spread"))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet)
    trainer.test(Model(strategy, loader, hide_address), loader, verbose=False)


os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
if "LOCAL_RANK" not in os.environ:  # the "ddp" strategy runs this script again for its second rank
    run("ddp_fork", hide_address=True)
run("ddp", hide_address=False)
