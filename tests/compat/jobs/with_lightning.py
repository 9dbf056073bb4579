import itertools

import lightning
import torch
from common import OUT, changed_graph, graph, loader, long_runs, report, row, workers_for

import shardpipes as sp

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, folder=None):
        super().__init__()
        self.layer, self.folder = torch.nn.Linear(1, 1), folder
        self.steps, self.validated, self.saved = [], [], {}

    def training_step(self, batch):
        self.steps.append({"epoch": self.current_epoch, "batch": row(batch)})
        return self.layer(batch["x"]).mean()

    def validation_step(self, marked):
        batch, is_padding = (marked, False) if isinstance(marked, dict) else marked
        self.validated += [] if is_padding else batch["number"].tolist()

    def predict_step(self, batch):
        return batch["number"].tolist()

    def predict_dataloader(self):
        return loader(False, train=False, uneven=None)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_batch_end(self, outputs, batch, index):
        if self.trainer.is_last_batch or index == 1:
            self.save("last batch" if self.trainer.is_last_batch else "mid-epoch")

    def on_validation_end(self):
        if self.steps:
            self.save("validation's end")

    def on_train_epoch_end(self):
        self.save("epoch's end")

    def save(self, name):
        if self.folder is not None and (self.current_epoch == 0 or (self.current_epoch, name[0]) in LATER):
            self.saved[path := self.folder / f"{self.current_epoch} {name}.ckpt"] = len(self.steps)
            self.trainer.save_checkpoint(path)


LATER = {(1, "m"), (1, "e")}


def trainer(**options):
    return lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", enable_checkpointing=False, **QUIET, **options
    )


def fit(counted, model, checkpoint=None):
    workers = workers_for(checkpoint)
    training = loader(counted, workers=workers)
    validation = loader(counted, train=False, workers=workers, mark_padding=True)
    trainer(max_epochs=3).fit(model, training, validation, ckpt_path=checkpoint)
    return model


def with_fabric(counted, resume=None):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    batches, steps, saved = loader(counted, workers=workers_for(resume)), [], {}
    wrapped = fabric.setup_dataloaders(batches)
    if resume is not None:
        fabric.load(resume, {"loader": batches})
    for epoch in range(batches.epoch, 3):
        for batch in itertools.chain(wrapped, [None]):
            steps += [] if batch is None else [{"epoch": epoch, "batch": row(batch)}]
            if resume is None and epoch < 2:
                saved[path := OUT / f"fabric {counted} {len(saved)}.ckpt"] = len(steps)
                fabric.save(path, {"loader": batches})
    return steps, saved


def long_run(name, pipe, resume):
    class SaveOnce(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if len(module.steps) == 4 and not resume:
                trainer.save_checkpoint(OUT / f"{name}.ckpt")

    batches, checkpoint = sp.DataLoader2(pipe, on_change="continue"), OUT / f"{name}.ckpt" if resume else None
    running = trainer(max_epochs=3, limit_val_batches=0, callbacks=[SaveOnce()])
    running.fit(model := Model(), batches, ckpt_path=checkpoint)
    return [step["batch"] for step in model.steps]


results = {"version": lightning.__version__, "long runs": long_runs(long_run)}
for counted in (True, False):
    whole = fit(counted, Model(OUT / f"{counted}"))
    results[f"counted={counted}"] = {
        "whole": whole.steps,
        "resumed": [[at, fit(counted, Model(), path).steps, path.name] for path, at in whole.saved.items()],
    }
    model = Model()
    trainer().validate(model, loader(counted, train=False, mark_padding=True), verbose=False)
    results[f"validated counted={counted}"] = model.validated
    steps, saved = with_fabric(counted)
    resumed = [[at, with_fabric(counted, path)[0]] for path, at in saved.items()]
    results[f"fabric counted={counted}"] = {"whole": steps, "resumed": resumed}
changed = sp.DataLoader2(changed_graph(), on_change="continue")
trainer(max_epochs=2, limit_val_batches=0).fit(
    model := Model(), changed, ckpt_path=OUT / "True/0 mid-epoch.ckpt"
)
results["changed"] = model.steps


class SkipSecondBatch(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        trainer.train_dataloader.skip(1 if index == 0 else 0)


trainer(max_epochs=1, limit_val_batches=0, callbacks=[SkipSecondBatch()]).fit(
    model := Model(), loader(True, workers=0)
)
results["after a skip"] = [step["batch"] for step in model.steps]
results["predicted"] = sum(trainer().predict(Model(), loader(True, train=False, uneven=None)), [])
results["predicted from a hook"] = sum(trainer().predict(Model()), [])
for counted in (True, False):
    with_defaults = sp.DataLoader2(graph(counted))  # nothing but Lightning says that this is evaluation
    trainer().validate(model := Model(), with_defaults, verbose=False)
    results[f"validated with defaults counted={counted}"] = model.validated
report(results)
