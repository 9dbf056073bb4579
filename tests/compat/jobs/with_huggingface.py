from functools import partial

import torch
import transformers
from common import OUT, changed_graph, example, graph, loader, long_runs, report, row, workers_for

import shardpipes as sp
from shardpipes.huggingface import ShardTrainer

# On several CPU ranks, older Trainers load their optimizer onto "cpu:0", a name that `torch.load` refuses.
torch.serialization.register_package(
    0, lambda _: None, lambda storage, at: storage if at == "cpu:0" else None
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []

    def forward(self, number, x, name=None, labels=None):
        self.steps += [{"batch": row({"number": number, "x": x})}] * self.training
        return {"loss": self.layer(x).mean() * 0 + number.float().mean(), "logits": number}


class Marks(transformers.TrainerCallback):
    def __init__(self):
        self.saved = {}

    def on_save(self, args, state, control, model, **_):
        self.saved[f"{args.output_dir}/checkpoint-{state.global_step}"] = len(model.steps)

    def on_step_end(self, args, state, control, model, train_dataloader, **_):
        for step in model.steps:
            step.setdefault("epoch", train_dataloader.loader.state_dict()["epoch"])

    on_substep_end = on_step_end  # without a length, older Trainers may end an epoch in the middle of a step


def trainer(name, dataset, kind=ShardTrainer, evaluation=None, **options):
    settings = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_steps": 1,
        "gradient_accumulation_steps": 2,
    }
    settings |= {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 3,
        "dataloader_num_workers": 2,
    }
    arguments = transformers.TrainingArguments(OUT / name, **settings | options)
    return kind(Model(), arguments, train_dataset=dataset, callbacks=[Marks()], **(evaluation or {}))


def scenario(name, dataset, **options):
    whole = trainer(name, dataset(2), **options)
    whole.train()
    whole.accelerator.wait_for_everyone()
    resumed = []
    for path, at in list(whole.pop_callback(Marks).saved.items())[:-1]:
        workers = workers_for(path)
        again = trainer(name, dataset(workers), save_strategy="no", dataloader_num_workers=workers, **options)
        again.train(resume_from_checkpoint=path)
        resumed.append([at, again.model.steps])
    return {"whole": whole.model.steps, "resumed": resumed}


def mixture(_):
    return (
        sp.mix(OUT / "mix.yaml")
        .detshuffle()
        .sharding_filter()
        .load_tar()
        .group_by_key()
        .detshuffle(9)
        .map(example)
    )


def long_run(name, pipe, resume):
    options = {"num_train_epochs": 3, "dataloader_num_workers": 0, "gradient_accumulation_steps": 1}
    saving = {"save_strategy": "no"} if resume else {"save_steps": 4}
    running = trainer(name, pipe, partial(ShardTrainer, on_change="continue"), **options, **saving)
    running.train(resume_from_checkpoint=str(OUT / name / "checkpoint-4") if resume else None)
    running.accelerator.wait_for_everyone()
    return [step["batch"] for step in running.model.steps]


results = {
    "long runs": long_runs(long_run),
    "version": transformers.__version__,
    "counted=True": scenario("counted", lambda _: graph(True), num_train_epochs=3),
    "counted=False": scenario("uncounted", lambda workers: loader(False, workers=workers), max_steps=9),
    "mixture": scenario("mixture", mixture, num_train_epochs=3),
}
changed = trainer(
    "counted",
    changed_graph(),
    partial(ShardTrainer, on_change="continue"),
    save_strategy="no",
    dataloader_num_workers=0,
    max_steps=6,
)
changed.train(resume_from_checkpoint=str(OUT / "counted/checkpoint-1"))
results["changed"] = changed.model.steps
(skipping := loader(False, workers=0)).skip(1)
(after_a_skip := trainer("skip", skipping, save_strategy="no", max_steps=1)).train()
results["after a skip"] = [step["batch"] for step in after_a_skip.model.steps]
for counted in (True, False):
    labelled = graph(counted, train=False).unbatch().map(lambda one: {**one, "labels": one["number"]})
    metrics = {"compute_metrics": lambda found: {"numbers": sorted(found.predictions.tolist())}}
    evaluator = trainer("evaluation", None, evaluation=metrics, label_names=["labels"])
    results[f"evaluated counted={counted}"] = evaluator.evaluate(labelled)
try:
    trainer(
        "plain", graph(True).unbatch().with_length(12), transformers.Trainer, dataloader_num_workers=0
    ).train()
except sp.GraphError as error:
    results["plain"] = str(error)
report(results)
