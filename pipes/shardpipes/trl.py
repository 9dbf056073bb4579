"""TRL's trainers, which take pipes and loaders as their datasets, and resume them exactly."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import datasets
import trl

from shardpipes._compat.trainers.packed_inputs import has_rows
from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._loader.dataloader import DataLoader2
from shardpipes._loader.resuming.continuation import OnChange
from shardpipes._loader.trainers.accelerate import gather_rows
from shardpipes._loader.trainers.callers import GROUPS_ADVICE
from shardpipes._loader.trainers.versions import require_version
from shardpipes.huggingface import ShardTrainerMixin

__all__ = ["DPOTrainer", "SFTTrainer"]


class _TrlMixin(ShardTrainerMixin):
    """A pipe's batches go to the model as they are, in place of all that TRL does to prepare a dataset."""

    _graph: ClassVar[str]
    """The named graph that makes this trainer's batches."""
    _unsupported: ClassVar[dict[str, str]]
    """The options that would be passed over, or that the pipe would not know of, with advice."""

    def __init__(self, *args: Any, on_change: OnChange = "raise", **kwargs: Any) -> None:
        require_version(trl, "1.21", needed_by=type(self).__name__)
        given = inspect.signature(super(ShardTrainerMixin, self).__init__).bind(*args, **kwargs)
        options, config = given.arguments, given.arguments.get("args")
        train, evaluation = options.get("train_dataset"), options.get("eval_dataset")
        every = [train, *(evaluation.values() if isinstance(evaluation, Mapping) else [evaluation])]
        if any(map(_is_ours, every)):
            for name, advice in self._unsupported.items():
                if options.get(name) or getattr(config, name, None):
                    raise GraphError(f"{name} does not work with a pipe. {advice}")
        for dataset in every:
            self._check_batched(dataset)
        # TRL checks the type of the training set, and looks at its first row, so it is shown one of its own.
        self._stand_in = datasets.Dataset.from_list([{"messages": [{"role": "user", "content": ""}]}])
        options |= {"train_dataset": self._stand_in} if _is_ours(train) else {}
        options |= {"eval_dataset": self._stand_in} if _is_ours(evaluation) else {}
        # This option makes TRL look for a template of its own, which a pipe's labels do not need.
        has_only_pipes = all(dataset is None or _is_ours(dataset) for dataset in every)
        if is_set_aside := has_only_pipes and getattr(config, "assistant_only_loss", False):
            options["args"].assistant_only_loss = False
        try:
            super().__init__(*given.args, on_change=on_change, **given.kwargs)
        finally:
            if is_set_aside:
                options["args"].assistant_only_loss = True
        if _is_ours(train):
            self.train_dataset = train
        if _is_ours(evaluation):
            self.eval_dataset = evaluation

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_batched(dataset)
        if _is_ours(dataset) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_batched(self, dataset: Any) -> None:
        if isinstance(dataset, Pipe) and not info_of(dataset).batched:
            raise self._wrong_items("single samples")

    def _wrong_items(self, found: str) -> GraphError:
        return GraphError(
            f"{type(self).__name__} takes a pipe's batches as they are, but this pipe gives {found}. Make "
            f'the batches with sp.graph("{self._graph}", source, tokenizer=tokenizer), where the source is '
            "files or a pipe of samples."
        )

    def _check_fields(self, batch: Any, needed: set[str]) -> None:
        if not isinstance(batch, Mapping):
            raise self._wrong_items(f"batches of the type {type(batch).__name__}")
        if missing := sorted(needed - batch.keys()):
            raise self._wrong_items(f"batches without {' and '.join(missing)}")


class SFTTrainer(_TrlMixin, trl.SFTTrainer):
    """TRL's `SFTTrainer`, for the batches of the graphs `conversations` and `text_packed`.

    It takes TRL's arguments, and `on_change` as `ShardTrainer` does. The pipe decides the length, the packing
    and the labels, so `SFTConfig`'s options for those apply only to datasets that are not pipes.
    """

    _graph = "conversations"
    _unsupported: ClassVar = {
        "formatting_func": "Map the samples ahead of the graph instead.",
        "chat_template_path": "Pass the template to the graph as chat_template, or set it on the tokenizer.",
    }

    def _for_model(self, wrapped: Any, inputs: Any) -> Any:
        self._check_fields(inputs, {"input_ids"} if has_rows(inputs) else {"input_ids", "labels"})
        return super()._for_model(wrapped, inputs)


class DPOTrainer(_TrlMixin, trl.DPOTrainer):
    """TRL's `DPOTrainer`, for the batches of the graph `preferences`.

    It takes TRL's arguments, and `on_change` as `ShardTrainer` does.
    """

    _graph = "preferences"
    _unsupported: ClassVar = {
        "precompute_ref_log_probs": "Leave it out, so that the reference model runs on each batch."
    }

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """TRL gathers a number for each pair for its log, as if all ranks' batches were of one size."""
        self.accelerator.gather = partial(gather_rows, self.accelerator)
        try:
            return super().compute_loss(*args, **kwargs)
        finally:
            del self.accelerator.gather

    def _for_model(self, wrapped: Any, inputs: Any) -> Any:
        self._check_fields(inputs, {"input_ids", "attention_mask", "completion_mask"})
        return inputs

    def _terms_of_loss(self, batch: Any) -> int | None:
        has_pairs = _is_ours(self.train_dataset) and isinstance(batch, Mapping) and "completion_mask" in batch
        return len(batch["completion_mask"]) // 2 if has_pairs else None


def _is_ours(dataset: Any) -> bool:
    return isinstance(dataset, Pipe | DataLoader2)


def __getattr__(name: str) -> Any:
    if name in ("GRPOTrainer", "RLOOTrainer"):
        raise ImportError(f"shardpipes has no {name}. {GROUPS_ADVICE}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
