"""Making a Hugging Face trainer's loss the mean over a whole step, however the step is divided."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from shardpipes._compat.trainers.packed_inputs import IGNORED, has_rows, with_labels

_Base: Any = object


class WholeStepLoss(_Base):
    """A mixin for a `Trainer`, whose own count of tokens reaches only some models, and includes padding."""

    _weights: Iterator[float] = iter(())
    """Those of the step's batches that are still to come."""
    _weight: float | None = None

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Take the batches of one step, and weigh each by its share of the step's tokens on all ranks."""
        batches, counts = [], []
        for batch in islice(epoch_iterator, num_batches):
            batches.append(with_labels(self.model, batch))
            is_padding = getattr(self.accelerator.gradient_state.active_dataloader, "is_padding", False)
            if (count := self._terms_of_loss(batches[-1])) is not None:
                counts.append(0 if is_padding else count)
        self._weights = iter(())
        if batches and len(counts) == len(batches) and self._may_weigh_batches():
            totals = torch.tensor([sum(counts)], device=device)
            totals = self.accelerator.gather(totals) if self.args.average_tokens_across_devices else totals
            mean_total = totals.sum().item() / len(totals)  # the ranks' gradients are averaged
            self._weights = iter([count and count / mean_total for count in counts])
        return super().get_batch_samples(iter(batches), num_batches, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._weight = next(self._weights, None)
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self._weight = None

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._weight is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        # With no count, the loss is the mean over this batch.
        was_counted = any(count is not None for count in (*args[1:], kwargs.pop("num_items_in_batch", None)))
        result = super().compute_loss(model, inputs, *args[:1], **kwargs)
        if (is_for_step := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_for_step = was_counted and self.model_accepts_loss_kwargs
        factor = self._weight * (1 if is_for_step else self.current_gradient_accumulation_steps)
        loss, *outputs = result if isinstance(result, tuple) else (result,)
        loss = (loss if factor else loss.nan_to_num()) * factor  # a mean over no tokens is not a number
        return (loss, *outputs) if outputs else loss

    def _terms_of_loss(self, batch: Any) -> int | None:
        """Return the number of terms of which a batch's loss is the mean, if that is known."""
        labels = batch.get("labels") if has_rows(batch) else None
        is_for_tokens = isinstance(labels, torch.Tensor) and labels.shape == batch["input_ids"].shape
        return int((labels != IGNORED).sum()) if labels is not None and is_for_tokens else None

    def _may_weigh_batches(self) -> bool:
        """A user's own loss goes by the Trainer's count, as does a batch that is divided among devices."""
        config = getattr(self.accelerator, "parallelism_config", None)
        parts = self.args.n_gpu, getattr(config, "cp_size", 1), getattr(config, "sp_size", 1)
        is_own = self.compute_loss_func is not None or getattr(self, "loss_is_scaled_for_ga", None)
        return not is_own and max(parts) == 1
