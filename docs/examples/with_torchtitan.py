"""A data loader for torchtitan 0.5, on text or token files.

In the function that makes your `Trainer.Config`, pass

    dataloader=ShardpipesLoader.Config(sources={"a": "web/", "b": "code/"}, weights={"a": 4, "b": 1})

Its place in the data goes into torchtitan's checkpoints, which then load on any number of ranks.
"""

from dataclasses import dataclass

import torch.distributed as dist
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch

import shardpipes as sp


class ShardpipesLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        sources: dict[str, str]
        weights: dict[str, float]
        lanes: int | None = None
        workers: int = 2

    def __init__(
        self, config, *, tokenizer, max_context_length, num_tokens_per_microbatch, dp_ranks=None, **_
    ):
        if (
            config.max_num_documents
            or config.num_mtp_layers
            or num_tokens_per_microbatch % max_context_length
        ):
            raise ValueError("This loader gives whole rows, with no limit on their documents and no MTP.")
        pipe = sp.graph(
            "text_packed",
            config.sources,
            weights=config.weights,
            tokenizer=tokenizer.tokenizer,
            eos_id=tokenizer.eos_id,
            length=max_context_length,
            batch_size=num_tokens_per_microbatch // max_context_length,
            method="concat",
            shift_labels=True,
            lanes=config.lanes,
        )
        # Only the data-parallel ranks divide the data. Those that share a model get the same batches.
        group = dist.new_group(dp_ranks or [dist.get_rank()], use_local_synchronization=True)
        service = sp.SequentialReadingService(
            sp.DistributedReadingService(group=group), sp.MultiProcessingReadingService(config.workers)
        )
        self._loader = sp.DataLoader2(pipe, reading_service=service)

    def __iter__(self):
        for batch in self._loader:
            is_padding = batch["document_ids"].flatten() == 0
            yield TokenizedTrainingMicrobatch(
                input=batch["input_ids"].flatten(),
                labels=batch["shift_labels"].flatten(),
                positions=batch["position_ids"].flatten(),
                padding_mask=is_padding,
                loss_token_counts=batch["loss_tokens"].sum(),
                routing_token_counts=(~is_padding).sum()[None],
            )

    def state_dict(self):
        return self._loader.state_dict()

    def load_state_dict(self, state):
        self._loader.load_state_dict(state)

    def close(self):
        self._loader.shutdown()
