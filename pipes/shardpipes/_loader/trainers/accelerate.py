"""What `accelerator.prepare` does to a loader.

Accelerate itself is imported only after it has called into this module.
"""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardpipes._errors import GraphError, PipeError, StateError
from shardpipes._exec.services.distributed import set_ranks_per_model
from shardpipes._loader.epoch import Steps
from shardpipes._loader.loader import Loader
from shardpipes._loader.trainers.callers import find_caller

ACCELERATE_PREPARER = "accelerate.accelerator:Accelerator.prepare_data_loader"


def apply_accelerator(loader: Loader) -> None:
    """If `accelerator.prepare` is the caller, set up the loader and the accelerator to work together.

    The loader gets the accelerator's device, its split among ranks and a lookahead. The accelerator gets a
    `gather_for_metrics` that leaves out padding, and hooks that save and load the states of its loaders.
    """
    if (frame := find_caller(ACCELERATE_PREPARER)) is None:
        return
    accelerator, placement = frame.f_locals["self"], frame.f_locals["device_placement"]
    config = getattr(accelerator, "parallelism_config", None)
    if getattr(config, "sp_size", 1) > 1 and not loader.session.ranks.named:
        raise GraphError(
            "Under DeepSpeed's sequence parallelism, the loader cannot tell which ranks need the same "
            "batches. Give it DistributedReadingService(group=the ranks that read different data)."
        )
    moves_batches = accelerator.device_placement if placement is None else placement
    if loader.placement.device is None and moves_batches:
        loader.placement.device = accelerator.device
    loader.lookahead = Lookahead(accelerator.gradient_state)
    loader.session.marks_padding = True
    split_among_models(loader, accelerator)
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
        # Accelerate's flag for stateful loaders is not used, because with it all ranks write one file at
        # once, which can corrupt the file.
        accelerator.register_save_state_pre_hook(partial(_save, accelerator))
        accelerator.register_load_state_pre_hook(partial(_load, accelerator))


def split_among_models(loader: Loader, accelerator: Any, ranks_per_model: int = 1) -> None:
    """Give the same batches to ranks that hold parts of one model, and count those batches once in metrics.

    `ranks_per_model` is for a caller that knows of parallelism of which Accelerate has not been told.
    """
    config = getattr(accelerator, "parallelism_config", None)
    deepspeed_mesh = getattr(accelerator.state, "ds_device_mesh", None)
    sharing = max(
        ranks_per_model,
        1 if config is None else config.tp_size * config.cp_size,
        1 if deepspeed_mesh is None else deepspeed_mesh["tp"].size(),
    )
    set_ranks_per_model(loader.session.service, sharing)
    if isinstance(loader.lookahead, Lookahead):
        shared = loader.session.ranks.world_size * sharing <= accelerator.num_processes
        loader.lookahead.is_duplicate = shared and accelerator.process_index % sharing > 0


def undo_preparation_for_evaluation(accelerator: Any, model: Any) -> None:
    """Let a model that has only been evaluated be prepared again, now for training.

    Accelerate prepares a model once, and for evaluation it leaves out `DistributedDataParallel`. So after a
    Trainer's `evaluate`, each rank would train a model of its own.
    """
    if accelerator.distributed_type.startswith("MULTI_") and vars(model).pop(
        "_is_accelerate_prepared", False
    ):
        accelerator._models[:] = [other for other in accelerator._models if other is not model]
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)


class Lookahead:
    """Acts as Accelerate's "active dataloader" in a pass, and reads an item ahead to announce the last."""

    remainder = -1
    """Accelerate reads this, and -1 tells it that the last batch needs no trimming."""

    def __init__(self, gradient_state: Any) -> None:
        self.end_of_dataloader = self.is_padding = False
        self.is_duplicate = False
        """Whether a lower rank gets the same batches as this one."""
        self._gradient_state = gradient_state

    def __call__(self, steps: Steps) -> Steps:
        self.end_of_dataloader = self.is_padding = False
        self._gradient_state._add_dataloader(self)
        try:
            step = next(steps, None)
            while step is not None:
                try:
                    following, error = next(steps, None), None
                except PipeError as failure:
                    following, error = None, failure
                self.end_of_dataloader = following is None and error is None
                _, self.is_padding, _ = step
                yield step
                if error is not None:
                    raise error
                step = following
        finally:
            if self._gradient_state.initialized:
                self._gradient_state._remove_dataloader(self)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gather data from all ranks, leaving out padding and the duplicates of ranks that share a model.

    This replaces Accelerate's method, which needs batches of one size and can only trim an epoch's last
    batch.
    """
    from accelerate.utils import gather_object, recursively_apply

    lookahead = accelerator.gradient_state.active_dataloader
    if not isinstance(lookahead, Lookahead):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return gather_object([] if _is_left_out(accelerator) else input_data)
    return recursively_apply(partial(gather_rows, accelerator), input_data)


def gather_rows(accelerator: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Ranks may have different numbers of rows, so fill all up to the longest and trim afterwards."""
    from accelerate.utils import gather

    if accelerator.num_processes == 1:
        return tensor
    rows = torch.atleast_1d(tensor)
    own = torch.tensor([0 if _is_left_out(accelerator) else len(rows)], device=accelerator.device)
    counts = gather(own).tolist()
    rows = rows[: max(counts)]
    filled = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    parts = gather(filled).split(max(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=False)])


def _is_left_out(accelerator: Any) -> bool:
    lookahead = accelerator.gradient_state.active_dataloader
    return isinstance(lookahead, Lookahead) and (lookahead.is_padding or lookahead.is_duplicate)


def _loaders(accelerator: Any) -> list[Loader]:
    found = [getattr(prepared, "_loader", None) for prepared in accelerator._dataloaders]
    return [loader for loader in found if isinstance(loader, Loader)]


def _save(accelerator: Any, models: object, weights: object, folder: str) -> None:
    """Write the state of each prepared loader into the folder of `accelerator.save_state`.

    Under a process group any rank's state resumes all ranks, so only one rank of each node writes it.
    """
    for number, loader in enumerate(_loaders(accelerator)):
        ranks = loader.session.ranks
        if ranks.group is not None and not accelerator.is_local_main_process:
            continue
        path = Path(folder, f"shardpipes-{number}-{0 if ranks.group is not None else ranks.rank}.json")
        draft = path.with_suffix(f".{accelerator.process_index}")
        draft.write_text(json.dumps(loader.save()))
        os.replace(draft, path)


def _load(accelerator: Any, models: object, folder: str) -> None:
    """Give each prepared loader the states that `_save` wrote for it."""
    for number, loader in enumerate(_loaders(accelerator)):
        if paths := sorted(Path(folder).glob(f"shardpipes-{number}-*.json")):
            loader.load([json.loads(path.read_text()) for path in paths])
        else:
            raise StateError(
                f"The checkpoint {folder} has no state for loader {number}, which would start its data anew. "
                "If that is meant, prepare the loader after load_state."
            )
