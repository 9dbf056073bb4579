"""Finding out from the call stack which library is reading a pipe or a loader.

Some trainers give no notice before they split a dataset again, skip its batches or reset its epoch, so the
call stack is the only sign of it. `tests/compat/test_hooks.py` checks each name that is looked for.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from shardpipes._errors import GraphError
from shardpipes._graph.pipe import Pipe, info_of
from shardpipes._order.split import is_being_dealt

ACCELERATE_SKIPPER = "accelerate.data_loader:SkipDataLoader.__iter__"
TRAINER_RUN = "lightning.pytorch.trainer.trainer:Trainer._run"
TRAINER_LOOP = "transformers.trainer:Trainer._inner_training_loop"
FABRIC_SETUP = "lightning.fabric.fabric:Fabric._setup_dataloader"

SPLITTERS = {
    "accelerate.data_loader:DataLoaderDispatcher.__iter__": {"ranks"},
    "accelerate.data_loader:IterableDatasetShard.__iter__": {"ranks"},
    "webdataset.shardlists:split_by_node": {"ranks"},
    "webdataset.shardlists:split_by_worker": {"workers"},
    "torch.utils.data.datapipes.iter.sharding:ShardingFilterIterDataPipe.__iter__": {"ranks", "workers"},
}
"""The functions that split a dataset which they iterate, each with the readers that it splits among."""

GROUPS_ADVICE = (
    "GRPO and RLOO compare answers to the same prompt, and their own samplers repeat each prompt to form "
    "those groups. A pipe gives each prompt once, so the groups would be wrong. Give the trainer a "
    "datasets.Dataset, such as Dataset.from_list(list(pipe)) of a pipe that is not split among the ranks."
)


def callers() -> Iterator[tuple[str, FrameType]]:
    """Give each calling frame with its `module:qualified name`, starting from the innermost.

    A forked worker still has the frames of its parent.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        # Lightning is also published as the packages pytorch_lightning and lightning_fabric.
        module = module.replace("pytorch_lightning", "lightning.pytorch").replace("lightning_", "lightning.")
        yield f"{module}:{frame.f_code.co_qualname}", frame
        frame = frame.f_back


def find_caller(*names: str) -> FrameType | None:
    """Return the innermost calling frame that has one of these names, if there is any."""
    return next((frame for name, frame in callers() if name in names), None)


def is_split_by_a_caller() -> bool:
    """Return whether one of the callers divides what it reads among the ranks."""
    return is_being_dealt.get() or any("ranks" in SPLITTERS.get(name, ()) for name, _ in callers())


def is_within_a_trainer() -> bool:
    """A trainer ends each epoch at a length that it was once told, though that of packed rows varies."""
    return find_caller(TRAINER_RUN, TRAINER_LOOP) is not None


def batches_to_skip() -> int:
    """Return how many batches Accelerate's `skip_first_batches` is about to drop, if it is the caller."""
    frame = find_caller(ACCELERATE_SKIPPER)
    return 0 if frame is None else frame.f_locals["self"].skip_batches


def lightning_strategy() -> Any:
    """Return the strategy of the Lightning `Trainer` or `Fabric` that is calling, if one is."""
    frame = find_caller(TRAINER_RUN, FABRIC_SETUP)
    return None if frame is None else frame.f_locals["self"].strategy


def refuse_trainer_of_groups(trainer: Any) -> None:
    """Raise for a trainer of TRL that needs each prompt several times."""
    if hasattr(trainer, "num_generations"):
        raise GraphError(f"{type(trainer).__name__} cannot read a pipe. {GROUPS_ADVICE}")


def ranks_per_model(strategy: Any) -> int:
    """Return how many neighbouring ranks hold one model between them under a Lightning strategy."""
    mesh: Any = getattr(strategy, "_device_mesh", None)
    dimensions = getattr(mesh, "mesh_dim_names", None) or ()
    return int(mesh["tensor_parallel"].size()) if "tensor_parallel" in dimensions else 1


def splits_itself_by_rank(dataset: object) -> bool:
    """Return whether the dataset has webdataset's `split_by_node`, or is from `split_dataset_by_node`."""
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return int(getattr(vars(dataset).get("_distributed"), "world_size", 1)) > 1
    pipeline = getattr(dataset, "pipeline", None)
    steps = pipeline if isinstance(pipeline, list) else []
    names = [(getattr(step, "__module__", None), getattr(step, "__name__", None)) for step in steps]
    return ("webdataset.shardlists", "split_by_node") in names


def refuse_wrong_caller(pipe: Pipe, world_size: int, num_workers: int = 1) -> None:
    """Raise if a caller would split the pipe among ranks or workers again, or take its items for groups."""
    loop = find_caller(TRAINER_LOOP)
    if loop is not None and loop.f_locals["self"].train_dataset is pipe:
        refuse_trainer_of_groups(loop.f_locals["self"])
    is_split_among = {"ranks": info_of(pipe).split and world_size > 1, "workers": num_workers > 1}
    splits = {readers for readers, is_split in is_split_among.items() if is_split}
    others = [
        (name.removesuffix(".__iter__"), SPLITTERS[name])
        for name, frame in (callers() if splits else ())
        if name in SPLITTERS and getattr(frame.f_locals.get("self"), "num_of_instances", None) != 1
    ]
    for name, among in others + [("a later sharding_filter", {"ranks"})] * is_being_dealt.get():
        if twice := splits & among:
            raise GraphError(
                f"This pipe splits itself among {min(twice)}, and {name} would split it again, which loses "
                "data. Read it with sp.DataLoader2, which accelerator.prepare takes as it is. For Hugging "
                "Face's Trainer, use shardpipes.huggingface.ShardTrainer."
            )
