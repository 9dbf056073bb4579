"""Giving a batch of packed rows to a model of transformers, so that no document attends to another."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

_IGNORED = -100
_UNKNOWN_TO_MODELS = "document_ids", "cu_seqlens", "max_seqlen"


def for_model(model: Any, inputs: Any) -> Any:
    """Return packed rows as the model's arguments. Other inputs, and those of other models, stay as they are.

    The model tells the documents apart by their `position_ids`, provided that it is not using its cache.
    """
    is_packed = isinstance(inputs, Mapping) and inputs.keys() >= {"input_ids", "position_ids", "document_ids"}
    if not is_packed or not hasattr(model, "config"):
        return inputs
    # An adapter such as PEFT's hands its arguments on to the model within it.
    parameters = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    if "document_ids" in parameters:
        return inputs
    documents, positions = inputs["document_ids"], inputs["position_ids"]
    arguments = {
        name: value for name, value in inputs.items() if name in parameters or name not in _UNKNOWN_TO_MODELS
    }
    if "labels" in parameters and "labels" not in inputs:
        arguments["labels"] = inputs["input_ids"].masked_fill(positions == 0, _IGNORED)  # as padding is too
    if "use_cache" in parameters or "kwargs" in parameters:
        arguments.setdefault("use_cache", False)
    if "flash" in str(getattr(model.config, "_attn_implementation", "")):
        arguments |= _flash_arguments(documents)
    return arguments


def _flash_arguments(document_ids: torch.Tensor) -> dict[str, Any]:
    """Flash attention goes by `position_ids` only in a batch of one row, and otherwise needs these."""
    is_start = document_ids.diff(prepend=document_ids[:, :1] - 1) != 0
    boundaries = torch.nn.functional.pad(
        is_start.flatten().nonzero()[:, 0], (0, 1), value=is_start.numel()
    ).int()
    longest = int(boundaries.diff().max())
    return {
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
    }
