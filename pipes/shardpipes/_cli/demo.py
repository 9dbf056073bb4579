"""`shardpipes demo`: train, stop in the middle of an epoch, resume, and compare."""

from __future__ import annotations

import hashlib
import io
import random
import tarfile
import tempfile
import time
from pathlib import Path

import torch
import typer
from PIL import Image, ImageDraw
from torch import nn

import shardpipes as sp

SHARDS, PER_SHARD, BATCH, EPOCHS = 6, 256, 32, 3
STOP_STEP = SHARDS * PER_SHARD // BATCH + 20
COLOURS = ((200, 60, 50), (60, 170, 80), (60, 90, 200), (220, 190, 60))


def demo() -> None:
    """Write shards, train on them, stop mid-epoch, resume on other workers, and compare the batches."""
    started = time.perf_counter()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="shardpipes-demo-") as name:
        folder = Path(name)
        _write_shards(folder)
        typer.echo(f"Wrote {SHARDS * PER_SHARD:,} JPEGs of {len(COLOURS)} classes to {SHARDS} tar shards.")
        checkpoint = folder / "checkpoint.pt"

        typer.echo("\nAn unbroken run, with 2 workers:")
        unbroken, reference = _train(folder, workers=2)
        typer.echo("\nThe same run, stopped in the middle of epoch 1:")
        before, _ = _train(folder, workers=2, save_to=checkpoint)
        typer.echo("\nResumed from the checkpoint, with 3 workers:")
        after, resumed = _train(folder, workers=3, load_from=checkpoint)

    matching = sum(one == other for one, other in zip(unbroken, before + after, strict=False))
    same_weights = all(map(torch.equal, reference.parameters(), resumed.parameters()))
    typer.echo(
        f"\n{matching} of {len(unbroken)} batches matched, pixel for pixel ({len(before)} + {len(after)})."
    )
    typer.echo(f"The final weights {'are identical' if same_weights else 'differ'}.")
    typer.echo(f"Done in {time.perf_counter() - started:.1f} s.")
    if unbroken != before + after or not same_weights:
        raise typer.Exit(1)


def _train(
    folder: Path, workers: int, save_to: Path | None = None, load_from: Path | None = None
) -> tuple[list[str], nn.Module]:
    """Train a small model, and return a digest of each batch that it saw, along with the model.

    With `save_to`, this saves a checkpoint and stops after `STOP_STEP` batches. With `load_from`, it resumes.
    """
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=4),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(16, len(COLOURS)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    pipe = sp.graph("image_classification", folder, batch_size=BATCH, image_size=32)
    digests = []
    with sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(workers), seed=0) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if load_from is not None:
            for name, saved in torch.load(load_from, weights_only=True).items():
                parts[name].load_state_dict(saved)  # type: ignore[attr-defined]
        for epoch in range(loader.epoch, EPOCHS):
            loader.set_epoch(epoch)
            correct = seen = 0
            for images, labels in loader:
                logits = model(images / 255 - 0.5)
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                correct += int((logits.argmax(1) == labels).sum())
                seen += len(labels)
                digests.append(
                    hashlib.sha256(images.numpy().tobytes() + labels.numpy().tobytes()).hexdigest()
                )
                if save_to is not None and len(digests) == STOP_STEP:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, save_to)  # type: ignore[attr-defined]
                    typer.echo(f"  epoch {epoch}: saved a checkpoint after {seen} images")
                    return digests, model
            typer.echo(f"  epoch {epoch}: {seen} images, accuracy {correct / seen:.0%}")
    return digests, model


def _write_shards(folder: Path) -> None:
    """Write shards of pictures of dots. The class of a picture is the colour of its dots."""
    rng = random.Random(0)
    for shard in range(SHARDS):
        with tarfile.open(folder / f"train-{shard:03d}.tar", "w") as tar:
            for index in range(PER_SHARD):
                label = rng.randrange(len(COLOURS))
                image = Image.new("RGB", (128, 96), (rng.randrange(60, 200),) * 3)
                for _ in range(12):
                    centre = rng.randrange(128), rng.randrange(96)
                    ImageDraw.Draw(image).circle(centre, rng.randrange(4, 12), COLOURS[label])
                jpeg = io.BytesIO()
                image.save(jpeg, "JPEG")
                for field, data in (("jpg", jpeg.getvalue()), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{shard:03d}_{index:04d}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
