"""The private parts of other libraries that shardpipes relies on. A failure names the one that changed."""

import importlib
import inspect
import json
from functools import reduce

import pytest
import torch

import shardpipes as sp
from shardpipes._loader.trainers.accelerate import ACCELERATE_PREPARER
from shardpipes._loader.trainers.callers import (
    ACCELERATE_SKIPPER,
    FABRIC_SETUP,
    SPLITTERS,
    TRAINER_LOOP,
    TRAINER_RUN,
)
from shardpipes._loader.trainers.handle import FABRIC_ITER, LIGHTNING_RESTORER
from shardpipes._loader.trainers.lightning_resume import LIGHTNING_SETUP
from support import forget_accelerates_settings, run_script, until_error

LOOPS = "lightning.pytorch.loops"
RELIED_ON = {
    **dict.fromkeys(SPLITTERS, ()),
    ACCELERATE_PREPARER: (
        'getattr(data_loader, "_is_accelerate_prepared"',
        "device_placement",
        "self._dataloaders.append",
    ),
    ACCELERATE_SKIPPER: ("index >= self.skip_batches",),
    FABRIC_ITER: ("_set_sampler_epoch(",),
    FABRIC_SETUP: ("_auto_add_worker_init_fn(dataloader",),
    TRAINER_RUN: ("self.strategy.setup_environment()",),
    "lightning.fabric.utilities.data:_auto_add_worker_init_fn": ('hasattr(dataloader, "worker_init_fn")',),
    "lightning.fabric.strategies.model_parallel:_setup_device_mesh": (
        '("data_parallel", "tensor_parallel")',
    ),
    "lightning.fabric.strategies:ModelParallelStrategy": ("self._device_mesh", "def num_processes"),
    "lightning.pytorch.strategies:ModelParallelStrategy": ("self._device_mesh", "def num_processes"),
    "accelerate:Accelerator": (
        "self.state.ds_device_mesh",
        "model._is_accelerate_prepared = True",
        "self._models",
    ),
    LIGHTNING_RESTORER: ("_load_state_dicts(", "self._combined_loader_states_to_load"),
    LIGHTNING_SETUP: ("iter(self._data_fetcher)",),
    f"{LOOPS}.evaluation_loop:_EvaluationLoop": ("def setup_data", "def run"),
    f"{LOOPS}.prediction_loop:_PredictionLoop": ("def setup_data", "def run"),
    "torch.utils.data.dataloader:_BaseDataLoaderIter": (
        "self._index_sampler = loader._index_sampler",
        "self._next_data()",
        "self._num_yielded += 1",
        "self._num_workers =",
    ),
    "torch.utils.data.dataloader:DataLoader": ("self._iterator._reset(self)",),
    "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader": ("self._iterator._finished",),
    "datasets.iterable_dataset:IterableDataset": ("self._distributed.world_size", '"examples_iterable"'),
    "accelerate.state:GradientState": ("def _add_dataloader", "def _remove_dataloader", ".end_of_dataloader"),
    "accelerate.data_loader:skip_first_batches": ("dataloader.dataset", "SkipDataLoader("),
    f"{LOOPS}.fit_loop:_FitLoop": ("self._data_fetcher", "self._combined_loader", "self.max_batches"),
    f"{LOOPS}.fetchers:_PrefetchDataFetcher": ("self.prefetch_batches", "self.length"),
    f"{LOOPS}.training_epoch_loop:_TrainingEpochLoop": (
        "restarted_on_train_batch_end",
        "reset_restart_stage",
    ),
    TRAINER_LOOP: (),
    "transformers.utils.chat_template_utils:_compile_jinja_template": (),
    "trl:SFTTrainer": ("def _prepare_dataset",),
    "trl:DPOTrainer": ("def _prepare_dataset", 'inputs["completion_mask"]'),
    "trl:GRPOTrainer": ("self.num_generations =",),
    "trl:RLOOTrainer": ("self.num_generations =",),
    "transformers:Trainer": (
        "def get_resumed_dataloader",
        "def _get_collator_with_removed_columns",
        "self._train_batch_size",
        "self.gather_function(losses.repeat(",
        "stateful_callbacks",
        "def get_tp_size",
        "self.current_gradient_accumulation_steps",
        "self.model_accepts_loss_kwargs and num_items_in_batch is not None",
        "self.loss_is_scaled_for_ga",
        "self.is_distributed_loading_by_transformers",
    ),
}


@pytest.mark.parametrize("name", RELIED_ON)
def test_a_private_hook_is_as_expected(name):
    module, _, path = name.partition(":")
    target = reduce(
        lambda owner, part: getattr(owner, part, None), path.split("."), importlib.import_module(module)
    )
    assert target is not None, f"{name} is gone, and shardpipes looks for it"
    owner = inspect.unwrap(target)
    # torch wraps a datapipe's __iter__, and the frame that we look for is the original's.
    assert (owner.__qualname__, owner.__module__.startswith(module)) == (path, True), f"{name} has moved"
    for text in RELIED_ON[name]:
        assert text in inspect.getsource(owner), f"{name} no longer has {text!r}, on which shardpipes relies"


@pytest.mark.parametrize(
    ("adapter", "package", "version", "message"),
    [
        (
            "huggingface.ShardTrainer",
            "shardpipes.huggingface.transformers",
            "4.56.2",
            "ShardTrainer needs transformers 4.57 or",
        ),
        ("lightning.ExactResume", "lightning.pytorch", "2.3.3", "ExactResume needs lightning 2.4 or"),
    ],
)
def test_a_trainer_that_is_too_old_is_refused_when_it_is_built(
    adapter, package, version, message, monkeypatch
):
    module, name = adapter.split(".")
    build = getattr(importlib.import_module(f"shardpipes.{module}"), name)
    monkeypatch.setattr(f"{package}.__version__", version)
    with pytest.raises(ImportError, match=f"{message} later .* {version} is installed"):
        build()


def test_importing_shardpipes_imports_no_trainer_ray_or_s3fs():
    loaded = json.loads(run_script("import json, sys, shardpipes; print(json.dumps(list(sys.modules)))"))
    heavy = {
        "accelerate",
        "lightning",
        "pytorch_lightning",
        "transformers",
        "ray",
        "s3fs",
        "botocore",
        "torchdata",
    }
    assert "torch" in loaded
    assert not heavy & set(loaded)


@pytest.fixture
def accelerator(monkeypatch):
    from accelerate import Accelerator

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    yield Accelerator()
    forget_accelerates_settings()


def test_accelerate_puts_batches_on_its_device(accelerator):
    pipe = sp.from_iterable([(torch.ones(2), "text")] * 4).batch(2).collate()
    running = sp.DataLoader2(pipe, reading_service=sp.MultiProcessingReadingService(1))
    assert accelerator.prepare(running) is running
    assert [(tensor.device.type, texts) for tensor, texts in running] == [("meta", ["text"] * 2)] * 2
    left = accelerator.prepare(sp.DataLoader2(pipe), device_placement=[False])
    assert next(iter(left))[0].device.type == "cpu"


def test_reading_ahead_keeps_an_error_and_the_state_in_place(accelerator):
    running = accelerator.prepare(sp.DataLoader2(sp.from_iterable([2, 1, 0]).map(lambda n: 2 // n)))
    assert until_error(running, sp.SampleError)[0] == [1, 2]
    assert running.state_dict()["step"] == 2
    assert not accelerator.gradient_state.in_dataloader
