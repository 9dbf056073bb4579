"""Training with Hugging Face's Trainer.

    torchrun --nproc-per-node 2 docs/examples/with_huggingface.py TRAIN_SHARDS VALIDATION_SHARDS

TRAIN_SHARDS may be a mixture's YAML file. Run it again to go on from the checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments

import shardpipes as sp
from shardpipes.huggingface import ShardTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("validation")
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--epochs", type=int, default=2)
options = parser.parse_args()


def dataset(urls, train):
    shards = sp.list_shards(urls, index=True)  # for a length, without which the Trainer needs max_steps
    pipe = sp.graph("image_classification", shards, batch_size=8, image_size=32, train=train, normalize=True)
    return pipe.map(lambda batch: {"pixel_values": batch[0], "labels": batch[1]})


def metrics(found):
    hits = found.predictions.argmax(1) == found.label_ids
    return {"accuracy": hits.mean(), "images": len(hits)}


config = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=1000)
arguments = TrainingArguments(
    options.checkpoint,
    num_train_epochs=options.epochs,
    dataloader_num_workers=2,
    use_cpu=not torch.accelerator.is_available(),
    report_to=[],
)
trainer = ShardTrainer(
    ResNetForImageClassification(config),
    arguments,
    train_dataset=dataset(options.train, train=True),
    compute_metrics=metrics,
)
trainer.train(resume_from_checkpoint=any(options.checkpoint.glob("checkpoint-*")))
found = trainer.evaluate(dataset(options.validation, train=False))
if trainer.is_world_process_zero():
    print(
        f"epoch {options.epochs - 1}: accuracy {found['eval_accuracy']:.3f} on {found['eval_images']} images"
    )
