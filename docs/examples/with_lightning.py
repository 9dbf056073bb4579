"""Training with Lightning.

    python docs/examples/with_lightning.py TRAIN_SHARDS VALIDATION_SHARDS --devices 2

Run it again to go on from the checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardpipes as sp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("validation")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--devices", type=int, default=1)
options = parser.parse_args()


def make_loader(urls, train):
    pipe = sp.graph("image_classification", urls, batch_size=8, image_size=32, train=train)
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 1000))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images / 255), labels)

    def on_validation_epoch_start(self):
        self.sums = torch.zeros(2, device=self.device)

    def validation_step(self, batch):
        images, labels = batch
        self.sums[0] += (self.net(images / 255).argmax(1) == labels).sum()
        self.sums[1] += len(labels)

    def on_validation_epoch_end(self):
        hits, count = self.trainer.strategy.reduce(self.sums, reduce_op="sum")
        self.print(f"epoch {self.current_epoch}: accuracy {hits / count:.3f} on {count:.0f} images")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


last = options.checkpoint / "last.ckpt"
trainer = lightning.Trainer(
    max_epochs=options.epochs,
    devices=options.devices,
    callbacks=[ModelCheckpoint(options.checkpoint, save_last=True)],
    num_sanity_val_steps=0,
    logger=False,
)
loaders = make_loader(options.train, train=True), make_loader(options.validation, train=False)
trainer.fit(Classifier(), *loaders, ckpt_path=last if last.exists() else None)
