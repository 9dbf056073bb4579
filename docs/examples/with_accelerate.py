"""Training with Accelerate.

    accelerate launch docs/examples/with_accelerate.py TRAIN_SHARDS VALIDATION_SHARDS

Run it again to go on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardpipes as sp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("validation")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()


def make_loader(urls, train):
    pipe = sp.graph("image_classification", urls, batch_size=8, image_size=32, train=train)
    return sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(2))


accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 1000))
model, optimizer, training, validation = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.01),
    make_loader(options.train, train=True),
    make_loader(options.validation, train=False),
)
if options.checkpoint.exists():
    accelerator.load_state(options.checkpoint)

for epoch in range(training.epoch, options.epochs):
    for step, (images, labels) in enumerate(training, 1):
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(images / 255), labels))
            optimizer.step()
            optimizer.zero_grad()
        if step % 1000 == 0 and accelerator.sync_gradients:
            accelerator.save_state(options.checkpoint)
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(x / 255).argmax(1) == y) for x, y in validation]
    hits = torch.cat(hits)
    accelerator.print(f"epoch {epoch}: accuracy {hits.float().mean():.3f} on {len(hits)} images")
    accelerator.save_state(options.checkpoint)
accelerator.end_training()
