"""Tiny runs of the trainers of language models, for one process or for the ranks of a job."""

import json

import torch
import transformers

import chat_models
import shardpipes as sp
from shardpipes.huggingface import ShardTrainer


def write_data(folder, count=11):
    """Each row serves every graph. Two ranks cannot share its batches evenly."""
    rows = [
        {
            "messages": chat,
            "text": str(chat),
            "chosen": chat,
            "rejected": [*chat[:-1], chat[-1] | {"content": "no"}],
        }
        for chat in chat_models.chats(count)
    ]
    for name, part in (("a", rows[:3]), ("b", rows[3:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return folder


def pipe_for(graph, data, **options):
    return sp.graph(graph, data, tokenizer=chat_models.tokenizer(), length=256, **options)


def config(kind, folder, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "bf16": False}
    return kind(str(folder), **quiet | {"gradient_checkpointing": False} | options)


def gradients_of_an_epoch(graph, data, folder, model=None, with_trl=False, **options):
    """Take a whole epoch as one step of plain gradient descent, and return how far the weights have moved."""
    model = chat_models.language_model() if model is None else model
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    step = {"max_steps": 1, "gradient_accumulation_steps": 99, "save_strategy": "no"}
    step |= {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    given = {"train_dataset": pipe_for(graph, data, **options), "processing_class": chat_models.tokenizer()}
    if graph == "preferences" or with_trl:
        import trl

        from shardpipes.trl import DPOTrainer, SFTTrainer

    if graph == "preferences":
        trainer = DPOTrainer(
            model, chat_models.language_model(), config(trl.DPOConfig, folder, **step), **given
        )
    elif with_trl:
        trainer = SFTTrainer(model, config(trl.SFTConfig, folder, **step), **given)
    else:
        trainer = ShardTrainer(model, config(transformers.TrainingArguments, folder, **step), **given)
    trainer.train()
    return before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()
