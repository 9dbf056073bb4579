"""Giving a batch of packed rows to a model of transformers, so that no document attends to another."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from shardpipes._errors import GraphError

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


def check_documents_stay_apart(model: Any, wrapped: Any, *, is_mixed_precision: bool) -> None:
    """Raise if the model lets a packed document see the one ahead of it, as recurrent models and ALiBi do.

    No setting shows that, so the model is tried on two rows that differ only in their first document.
    `wrapped` is the model as the trainer calls it.
    """
    modes, weights = {part: part.training for part in wrapped.modules()}, next(model.parameters())
    wrapped.eval()
    try:
        with torch.no_grad():
            one, other = (
                _second_document(model, wrapped, first, weights.device) for first in ([5, 6, 7], [8, 7, 5])
            )
    finally:
        for part, is_training in modes.items():
            part.training = is_training
    if one is None or other is None:
        return
    # A mixture of experts rounds a token's numbers differently beside other tokens.
    kinds = [torch.bfloat16] * is_mixed_precision + [weights.dtype] * weights.is_floating_point()
    rounding = max([1e-5, *(4 * torch.finfo(kind).eps for kind in kinds)])
    if (one - other).abs().max() > rounding * one.abs().max():
        raise GraphError(
            f"{type(model).__name__} lets the documents of a packed row see each other, whatever their "
            "position_ids. Give it one document in each row, with a pipe that does not pack."
        )


def _second_document(model: Any, wrapped: Any, first: list[int], device: torch.device) -> torch.Tensor | None:
    row = {"input_ids": [*first, 6, 8, 7], "position_ids": [0, 1, 2] * 2, "document_ids": [1, 1, 1, 2, 2, 2]}
    arguments = for_model(
        model, {name: torch.tensor([values], device=device) for name, values in row.items()}
    )
    arguments.pop("labels", None)
    logits = getattr(wrapped(**arguments), "logits", None)
    return logits[0, 3:].float() if logits is not None and logits.shape[:2] == (1, 6) else None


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
