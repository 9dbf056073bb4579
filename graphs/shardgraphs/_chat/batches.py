"""Collating encoded conversations, packed into rows or each in a row of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardgraphs._chat.tokens import Tokens
from shardgraphs._chat.vision import Vision

Sample = dict[str, Any]
IGNORED = -100
"""The label of a token on which there is no loss."""


@dataclass
class Collator:
    pad_id: int
    vision: Vision | None

    def packed(self, length: int, rows: list[list[Sample]]) -> dict[str, Any]:
        """Make a batch as `pack(fields=...)` and `collate` do."""
        conversations = [[sample["tokens"][0] for sample in row] for row in rows]
        batch, boundaries = self._rows(conversations, length), [0]
        for number, row in enumerate(conversations, 1):
            for tokens in row:
                boundaries.append(boundaries[-1] + tokens.length)
            boundaries += [number * length] * (boundaries[-1] < number * length)
        batch["cu_seqlens"] = torch.tensor(boundaries, dtype=torch.int32)
        batch["max_seqlen"] = int(np.diff(boundaries).max())
        return self._with_images(batch, [sample for row in rows for sample in row])

    def padded(self, samples: list[Sample]) -> dict[str, Any]:
        """Give each conversation a row. Of pairs, all the chosen ones come ahead of all the rejected."""
        sides = list(zip(*(sample["tokens"] for sample in samples), strict=True))
        rows = [[tokens] for side in sides for tokens in side]
        batch = self._rows(rows, max(tokens.length for [tokens] in rows))
        del batch["position_ids"]  # a model works them out, and some have more than one for a token
        return self._with_images(
            batch | {"attention_mask": batch["document_ids"].clone()}, samples * len(sides)
        )

    def pairs(self, samples: list[Sample]) -> dict[str, Any]:
        batch = self.padded(samples)
        del batch["document_ids"]
        batch["completion_mask"] = (batch.pop("labels") != IGNORED).long()
        return batch

    def _rows(self, rows: list[list[Tokens]], length: int) -> dict[str, Any]:
        ids, labels, positions, documents = arrays = np.zeros((4, len(rows), length), np.int64)
        ids[:], labels[:] = self.pad_id, IGNORED
        for row, conversations in enumerate(rows):
            start = 0
            for number, tokens in enumerate(conversations, 1):
                place = row, slice(start, start := start + tokens.length)
                ids[place] = np.frombuffer(tokens.input_ids, np.int32)
                np.copyto(labels[place], ids[place], where=np.frombuffer(tokens.has_loss, bool))
                positions[place], documents[place] = np.arange(tokens.length), number
        names = "input_ids", "labels", "position_ids", "document_ids"
        return dict(zip(names, torch.from_numpy(arrays), strict=True))

    def _with_images(self, batch: dict[str, Any], samples: list[Sample]) -> dict[str, Any]:
        """Add the images' tensors in the order in which the rows have them."""
        if self.vision is None:
            return batch
        for name, types in self.vision.token_types.items():
            batch[name] = torch.zeros_like(batch["input_ids"])
            for token, kind in types.items():
                batch[name][batch["input_ids"] == token] = kind
        images = [image for sample in samples for image in sample["images"]]
        names = images[0] if images else ()
        return batch | {name: self.vision.joined([image[name] for image in images]) for name in names}
