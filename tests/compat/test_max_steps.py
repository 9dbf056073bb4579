"""Lightning runs that `max_steps` or `max_epochs` ends, and that go on from their last checkpoint."""

import subprocess
import sys

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipes as sp
from support import epochs, job_environment, oldest_trainers

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return self.layer(batch.float()[:, None]).mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("validates", [True, False], ids=["validation", "none"])
@pytest.mark.parametrize("counted", [True, False], ids=["with a length", "without"])
@pytest.mark.parametrize("stops", [(2,), (4,), (6,), (2, 7), (4, 8), (3, 4, 5)], ids=str)
def test_the_parts_add_up_to_the_unbroken_run(stops, counted, validates, tmp_path):
    numbers = sp.from_iterable(range(8)).detshuffle()
    pipe = (numbers if counted else numbers.filter(lambda _: True)).batch(2).collate()

    def fit(steps, checkpoint):
        trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, default_root_dir=tmp_path, **QUIET)
        validation = sp.DataLoader2(pipe) if validates else None
        trainer.fit(model := Model(), sp.DataLoader2(pipe), validation, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    seen = fit(stops[0], None)
    for steps in (*stops[1:], 14):
        seen += fit(steps, tmp_path / "last.ckpt")
    assert seen == fit(14, None)


class CountsEpochs:
    epochs = 0

    def __iter__(self):
        yield from range(10 * self.epochs, 10 * self.epochs + 4)
        self.epochs += 1

    def state_dict(self):
        return self.epochs

    def load_state_dict(self, state):
        self.epochs = state


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("counted", [True, False], ids=["with a length", "without"])
def test_what_outlasts_an_epoch_is_restored_from_a_checkpoint_at_its_end(counted, tmp_path):
    def fit(epochs, checkpoint):
        pipe = sp.from_iterable(CountsEpochs()).batch(2).collate()
        saver = ModelCheckpoint(tmp_path, filename="{epoch}")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[saver], **QUIET)
        trainer.fit(
            model := Model(), sp.DataLoader2(pipe.with_length(2) if counted else pipe), ckpt_path=checkpoint
        )
        return model.seen

    seen = fit(2, None) + fit(4, tmp_path / "epoch=1.ckpt")
    assert sum(seen, []) == [10 * epoch + n for epoch in range(4) for n in range(4)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("counted", [True, False], ids=["with a length", "without"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_torchs_loaders_resume_exactly_or_raise(kind, counted, workers, tmp_path):
    numbers = sp.from_iterable(range(8)).detshuffle()
    pipe = (numbers if counted else numbers.filter(lambda _: True)).batch(2).collate()

    def fit(checkpoint=None):
        savers = [
            ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
            ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=6),
        ]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=savers, **QUIET)
        trainer.fit(model := Model(), kind(pipe, None, num_workers=workers), ckpt_path=checkpoint)
        return model.seen

    whole = fit()
    assert whole == [batch.tolist() for epoch in epochs(pipe, 3) for batch in epoch]
    assert fit(tmp_path / "epoch=0.ckpt") == whole[4:]
    if counted and kind is StatefulDataLoader:
        assert fit(tmp_path / "step=6.ckpt") == whole[6:]
    else:
        with pytest.raises(sp.StateError, match="Use sp.DataLoader2"):
            fit(tmp_path / "step=6.ckpt")


def test_they_add_up_on_the_oldest_lightning_too():
    line = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", __file__, "-k", "not oldest"]
    # The installed huggingface_hub declares a plugin that its older version lacks.
    env = job_environment(oldest_trainers()) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(line, env=env, check=False).returncode == 0
