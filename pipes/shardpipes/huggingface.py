"""A Hugging Face `Trainer` that takes pipes and loaders as its datasets."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import transformers
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import find_batch_size

from shardpipes._compat.trainers.packed_inputs import (
    check_documents_stay_apart,
    for_model,
    is_packed,
    keep_boundaries_from_vision,
)
from shardpipes._compat.trainers.whole_step_loss import WholeStepLoss
from shardpipes._errors import GraphError, StateError
from shardpipes._exec.services.multiprocess import MultiProcessingReadingService
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._loader.dataloader import DataLoader2, identity
from shardpipes._loader.resuming.continuation import OnChange, checked_on_change
from shardpipes._loader.trainers.accelerate import (
    Lookahead,
    split_among_models,
    undo_preparation_for_evaluation,
)
from shardpipes._loader.trainers.callers import batches_to_skip, refuse_trainer_of_groups
from shardpipes._loader.trainers.versions import require_version

__all__ = ["ShardTrainer", "ShardTrainerMixin"]


class ShardTrainerMixin(WholeStepLoss):
    """Lets a `Trainer` take pipes and loaders as its datasets, and resume them exactly.

    List it before the `Trainer` among the base classes. A `DataLoader2` is used as it is. A pipe gets the
    Trainer's seed and number of workers. Unless the pipe makes batches itself, it also gets the Trainer's
    batch size and collator. `on_change` is the option of the loader that is made for such a pipe.
    """

    def __init__(self, *args: Any, on_change: OnChange = "raise", **kwargs: Any) -> None:
        require_version(transformers, "4.57", needed_by=type(self).__name__)
        super().__init__(*args, **kwargs)
        self._evaluation_loaders: dict[Any, DataLoader2] = {}
        self._loss_rows: int | None = None
        self._keeps_documents_apart = False
        self._on_change = checked_on_change(on_change)
        self.add_callback(_LoaderPosition())

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Pipe | DataLoader2):
            return super().get_train_dataloader()
        refuse_trainer_of_groups(self)
        if self.model_wrapped is self.model:
            undo_preparation_for_evaluation(self.accelerator, self.model)
        loader = self._loader_for(self.train_dataset, self._train_batch_size, self.args.dataloader_drop_last)
        return _EpochLoader(self._prepared(loader))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _EpochLoader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return self._for_evaluation(dataset) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._for_evaluation(test_dataset) or super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        """Estimate the number of examples for the Trainer's log, assuming that every batch is full."""
        if not isinstance(dataloader, _EpochLoader | DataLoader2):
            return int(super().num_examples(dataloader))
        size = self._train_batch_size if isinstance(dataloader, _EpochLoader) else self.args.eval_batch_size
        return int(len(dataloader) * size * self.args.world_size // self._ranks_per_model())

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(model, self._for_model(model, inputs), *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *rest = super().prediction_step(model, self._for_model(model, inputs), *args, **kwargs)
        if isinstance(self.accelerator.gradient_state.active_dataloader, Lookahead):
            self._loss_rows = None if loss is None else find_batch_size(inputs)
            self.gather_function = self._gather
        return loss, *rest

    def _for_model(self, wrapped: Any, inputs: Any) -> Any:
        arguments = for_model(self.model, inputs)
        if arguments is not inputs and is_packed(inputs) and not self._keeps_documents_apart:
            keep_boundaries_from_vision(self.model)
            is_mixed = self.accelerator.mixed_precision != "no"
            check_documents_stay_apart(self.model, wrapped, is_mixed_precision=is_mixed)
            self._keeps_documents_apart = True
        return arguments

    def _gather(self, data: Any) -> Any:
        """Gather evaluation results from all ranks, with one copy of the loss for each row of the batch."""
        if self._loss_rows is not None:  # the loss comes first, repeated as if the batch were full
            data, self._loss_rows = data.mean().repeat(self._loss_rows), None
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def _for_evaluation(self, dataset: Any) -> DataLoader2 | None:
        """Return the loader for a pipe or a loader, set to epoch 0, or `None` for any other dataset."""
        if not isinstance(dataset, Pipe | DataLoader2):
            return None
        if dataset not in self._evaluation_loaders:  # loaders are kept so that their workers are reused
            self._evaluation_loaders[dataset] = self._loader_for(dataset, self.args.eval_batch_size, False)
        loader = self._evaluation_loaders[dataset]
        loader.set_epoch(0)
        return self._prepared(loader)

    def _prepared(self, loader: DataLoader2) -> DataLoader2:
        self.accelerator.prepare(loader)
        split_among_models(loader._loader, self.accelerator, self._ranks_per_model())
        return loader

    def _ranks_per_model(self) -> int:
        """Return how many ranks hold one model between them.

        Accelerate is not always told of a model that was split when it was loaded.
        """
        pipeline_stages = 1
        if getattr(self, "is_distributed_loading_by_transformers", False):
            pipeline_stages = getattr(self.model.config.distributed_config, "pp_size", 1)
        return int(self.get_tp_size() * pipeline_stages)

    def _loader_for(self, dataset: Pipe | DataLoader2, batch_size: int, drop_last: bool) -> DataLoader2:
        if isinstance(dataset, DataLoader2):
            if dataset._loader.mark_padding:
                raise GraphError("Leave out mark_padding: the Trainer knows which batches are padding.")
            return dataset
        args = self.args
        if not info_of(dataset).batched:
            collator = self._get_collator_with_removed_columns(self.data_collator)
            dataset = dataset.batch(batch_size, drop_last).collate(collator)
        return DataLoader2(
            dataset,
            reading_service=MultiProcessingReadingService(args.dataloader_num_workers),
            seed=args.seed if args.data_seed is None else args.data_seed,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            on_change=self._on_change,
        )


class ShardTrainer(ShardTrainerMixin, Trainer):
    """A `Trainer` with `ShardTrainerMixin`."""


class _EpochLoader:
    """The training loader as the Trainer sees it, which counts its own epochs.

    It has no `set_epoch`, because a resumed Trainer miscounts the epochs if the loader has no length, and
    after the number of ranks has changed.
    """

    # From these and `dataset`, Accelerate's `skip_first_batches` builds a loader that changes no batch.
    batch_size = prefetch_factor = None
    drop_last = False
    collate_fn = staticmethod(identity)

    def __init__(self, loader: DataLoader2) -> None:
        self.loader = loader
        self.epoch = 0
        self._items: Iterator[Any] | None = None

    @property
    def dataset(self) -> _DatasetWithPlaceholders:
        return _DatasetWithPlaceholders(self)

    @property
    def exhausted(self) -> bool:
        """Whether the latest pass has given its last batch."""
        lookahead = self.loader._loader.lookahead
        return isinstance(lookahead, Lookahead) and lookahead.end_of_dataloader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, or continue the latest pass if the Trainer has left it early."""
        if self._items is None or self.exhausted:
            self.loader.set_epoch(self.epoch)
            self._items = iter(self.loader)
            self.epoch += 1
        return self._items


class _DatasetWithPlaceholders(IterableDataset[Any]):
    """The dataset for a Trainer that lacks `get_resumed_dataloader` and resumes with `skip_first_batches`.

    The loaded state has already passed over those batches, so this gives placeholders to be dropped instead.
    """

    def __init__(self, epochs: _EpochLoader) -> None:
        self._epochs = epochs

    def __len__(self) -> int:
        return len(self._epochs)

    def __iter__(self) -> Iterator[Any]:
        return chain(repeat(None, batches_to_skip()), self._epochs)


class _LoaderPosition(TrainerCallback, ExportableState):
    """Keeps the loader's state in the checkpoint's `trainer_state.json`.

    The state is saved under the name of this class, so that name must not change.
    """

    _epochs: _EpochLoader | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {})
        epochs = kwargs["train_dataloader"]
        self._epochs = epochs if isinstance(epochs, _EpochLoader) else None
        if self._epochs is None or not state.global_step or args.ignore_data_skip:
            return
        if not saved.get("loader"):
            raise StateError(
                "The checkpoint has no loader state. To start the data anew, set ignore_data_skip."
            )
        epochs.loader.load_state_dict(saved["loader"])
        epochs.epoch = saved["loader"]["epoch"] + saved["exhausted"]

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._epochs is not None:
            self._epochs.loader._loader.end_pass("training has ended")

    def state(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"args": {}, "attributes": {}}
        if self._epochs is not None:
            saved |= {"loader": self._epochs.loader.state_dict(), "exhausted": self._epochs.exhausted}
        return saved
