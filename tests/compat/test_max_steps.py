"""Lightning runs that `max_steps` ends, and that go on from their last checkpoint."""

import subprocess
import sys

import lightning
import pytest
import torch

import shardpipes as sp
from shardpipes.lightning import ExactResume
from support import job_environment, oldest_trainers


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
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, default_root_dir=tmp_path, callbacks=[ExactResume()], **quiet
        )
        validation = sp.DataLoader2(pipe) if validates else None
        trainer.fit(model := Model(), sp.DataLoader2(pipe), validation, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    seen = fit(stops[0], None)
    for steps in (*stops[1:], 14):
        seen += fit(steps, tmp_path / "last.ckpt")
    assert seen == fit(14, None)


def test_they_add_up_on_the_oldest_lightning_too():
    test = f"{__file__}::{test_the_parts_add_up_to_the_unbroken_run.__name__}"
    line = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", test]
    # The installed huggingface_hub declares a plugin that its older version lacks.
    env = job_environment(oldest_trainers()) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run(line, env=env, check=False).returncode == 0
