"""Four ranks that hold two models, or one. Lightning really splits its model.

Accelerate refuses tensor parallelism on CPUs, so it and Hugging Face's Trainer are only told of it.
"""

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from common import OUT, graph, loader, report, row
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardpipes as sp
from shardpipes.huggingface import ShardTrainer
from shardpipes.lightning import ExactResume


def plain(counted, train=True):
    """A loader that names no service."""
    return sp.DataLoader2(graph(counted, train))


def numbers(batches):
    return [int(number) for batch in batches for number in batch["number"]]


class Split(lightning.LightningModule):
    def __init__(self, checkpoint=None):
        super().__init__()
        self.layer, self.checkpoint, self.steps = torch.nn.Linear(1, 4), checkpoint, []

    def configure_model(self):
        parallelize_module(self.layer, self.device_mesh["tensor_parallel"], ColwiseParallel())

    def training_step(self, batch):
        self.steps.append({"epoch": self.current_epoch, "batch": row(batch)})
        return self.layer(batch["x"]).mean()

    def predict_step(self, batch):
        return batch

    def on_train_batch_end(self, *_):
        if self.checkpoint and len(self.steps) == 2:
            self.trainer.save_checkpoint(self.checkpoint)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def trainer(models):
    return lightning.Trainer(
        accelerator="cpu",
        devices=4,
        strategy=ModelParallelStrategy(data_parallel_size=models, tensor_parallel_size=4 // models),
        max_epochs=2,
        callbacks=[ExactResume()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def with_lightning(make_loader, checkpoint):
    trainer(2).fit(whole := Split(checkpoint), make_loader())
    trainer(2).fit(resumed := Split(), make_loader(), ckpt_path=checkpoint)
    return {"whole": whole.steps, "resumed": resumed.steps}


def fabric(models):
    strategy = FabricStrategy(lambda model, _: model, models, 4 // models)
    made = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    made.launch()
    return made


def own_loop(prepare):
    """The resumed run starts from the state of rank 0, as a checkpoint would."""

    def run(batches, states):
        prepared, steps = prepare(batches), []
        for epoch in range(2):
            for batch in prepared:
                steps.append({"epoch": epoch, "batch": row(batch)})
                states.append(batches.state_dict())
        return steps

    whole = run(loader(False, workers=0), states := [])
    dist.broadcast_object_list(saved := [states[1]])
    (again := loader(False, workers=0)).load_state_dict(saved[0])
    return {"whole": whole, "resumed": run(again, [])}


class Halved(torch.nn.Module):
    _tp_size = 2  # as `from_pretrained` leaves it

    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(1, 1), []

    def forward(self, number, x, name=None, labels=None):
        self.steps.append({"batch": row({"number": number, "x": x})})
        return {"loss": self.layer(x).mean(), "logits": number}


class Epochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, train_dataloader, **_):
        model.steps[-1]["epoch"] = train_dataloader.loader.state_dict()["epoch"]


def with_huggingface():
    def make():
        arguments = transformers.TrainingArguments(
            OUT / "trainer",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            num_train_epochs=2,
            save_steps=2,
            label_names=["labels"],
        )
        return ShardTrainer(Halved(), arguments, train_dataset=graph(True), callbacks=[Epochs()])

    (whole := make()).train()
    dist.barrier()
    (resumed := make()).train(resume_from_checkpoint=str(OUT / "trainer" / "checkpoint-2"))
    labelled = graph(False, train=False).map(lambda batch: {**batch, "labels": batch["number"]})
    return {
        "huggingface": {"whole": whole.model.steps, "resumed": resumed.model.steps},
        "huggingface metrics": make().predict(labelled).predictions.tolist(),
    }


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.state.parallelism_config = accelerate.ParallelismConfig(dp_replicate_size=2, tp_size=2)
    batches = accelerator.prepare(plain(False, train=False))
    gathered = [n for batch in batches for n in accelerator.gather_for_metrics(batch["number"]).tolist()]
    return {"accelerate": own_loop(accelerator.prepare), "accelerate metrics": gathered}


results = {
    "lightning counted=True": with_lightning(lambda: plain(True), OUT / "counted"),
    "lightning counted=False": with_lightning(lambda: loader(False, workers=1), OUT / "uncounted"),
    "lightning with one model": numbers(trainer(1).predict(Split(), plain(True))),
    "fabric": own_loop(fabric(2).setup_dataloaders),
    "fabric with one model": numbers(fabric(1).setup_dataloaders(plain(False))),
}
service = sp.DistributedReadingService(group=dist.group.WORLD, uneven="allow")
named = sp.DataLoader2(graph(True), reading_service=service)
results["named group"] = numbers(fabric(2).setup_dataloaders(named))
try:
    trainer(1).predict(Split(), torch.utils.data.DataLoader(graph(True), batch_size=None))
except sp.GraphError as error:
    results["bare pipe"] = str(error)
report(results | with_huggingface() | with_accelerate())
