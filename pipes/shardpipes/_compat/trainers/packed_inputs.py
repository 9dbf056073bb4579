"""Giving a batch of rows to a model of transformers, so that no packed document attends to another."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from shardpipes._errors import GraphError

IGNORED = -100
_UNKNOWN_TO_MODELS = "document_ids", "cu_seqlens", "max_seqlen", "loss_tokens", "source_ids"
_FLASH_ARGUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def has_rows(inputs: Any) -> bool:
    """Whether a batch is from `pack` or from `conversations`."""
    return isinstance(inputs, Mapping) and inputs.keys() >= {"input_ids", "document_ids"}


def is_packed(inputs: Any) -> bool:
    return has_rows(inputs) and "position_ids" in inputs


def with_labels(model: Any, inputs: Any) -> Any:
    """Give packed rows that have no labels those of a causal language model, if the model takes any."""
    if not is_packed(inputs) or "labels" in inputs or "labels" not in _parameters(model):
        return inputs
    has_no_loss = (inputs["position_ids"] == 0) | (inputs["document_ids"] == 0)
    return {**inputs, "labels": inputs["input_ids"].masked_fill(has_no_loss, IGNORED)}


def for_model(model: Any, inputs: Any) -> Any:
    """Return rows as the model's arguments. Other inputs, and those of other models, stay as they are.

    The model tells packed documents apart by their `position_ids`, provided that it is not using its cache.
    """
    if not has_rows(inputs) or not (parameters := _parameters(model)):
        return inputs
    arguments = {
        name: value
        for name, value in with_labels(model, inputs).items()
        if name in parameters or name not in _UNKNOWN_TO_MODELS
    }
    if "use_cache" in parameters or "kwargs" in parameters:
        arguments.setdefault("use_cache", False)
    if not is_packed(inputs):
        return arguments
    if (inner := getattr(_unwrapped(model), "base_model", None)) and hasattr(inner, "get_rope_index"):
        arguments["position_ids"] = _positions_in_images(inner, inputs)
    if _uses_flash_attention(model):
        arguments |= _flash_arguments(inputs["document_ids"])
    return arguments


def _unwrapped(model: Any) -> Any:
    """An adapter such as PEFT's hands its arguments on to the model within it."""
    return getattr(model, "get_base_model", lambda: model)()


def _parameters(model: Any) -> Mapping[str, Any]:
    """Return none for a model that is not of transformers, or that tells the documents apart by itself."""
    parameters = inspect.signature(_unwrapped(model).forward).parameters if hasattr(model, "config") else {}
    return {} if "document_ids" in parameters else parameters


def _uses_flash_attention(model: Any) -> bool:
    config = getattr(model.config, "get_text_config", lambda: model.config)()
    return "flash" in str(getattr(config, "_attn_implementation", ""))


def _positions_in_images(model: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    """Qwen2-VL and its like take a token's position in the text, and then its time, row and column."""
    positions, wanted = inputs["position_ids"], inspect.signature(model.get_rope_index).parameters
    given = {"mm_token_type_ids": torch.zeros_like(positions), **inputs}
    in_row, _ = model.get_rope_index(**{name: value for name, value in given.items() if name in wanted})
    starts = torch.arange(positions.shape[1], device=positions.device) - positions
    return torch.cat([positions[None], in_row - in_row.gather(2, starts.expand_as(in_row))])


def keep_boundaries_from_vision(model: Any) -> None:
    """transformers hands the text's boundaries on to a vision tower, which would take them for its own."""
    if (config := getattr(model.config, "vision_config", None)) is None or not _uses_flash_attention(model):
        return
    if tower := next((part for part in model.modules() if getattr(part, "config", None) is config), None):
        tower.register_forward_pre_hook(_without_boundaries, with_kwargs=True)


def _without_boundaries(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: value for name, value in kwargs.items() if name not in _FLASH_ARGUMENTS}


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
            "position_ids. Give it one document in each row: pass packing=False to the graph conversations, "
            "or use a pipe that does not pack."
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
    return dict(zip(_FLASH_ARGUMENTS, (boundaries, boundaries, longest, longest), strict=True))
