"""Text."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._nn.inference import evaluating

_KEYS, _LONGEST = ("input_ids", "attention_mask", "token_type_ids"), 1024


def longest_text(model: nn.Module | None) -> int:
    return min(_LONGEST, getattr(getattr(model, "config", None), "max_position_embeddings", 512))


def packed(x: Mapping[str, Any], length: int) -> Tensor:
    "A tokenizer's output as (samples, keys, `length`). Its lists may differ in length."
    if "input_ids" not in x:
        raise ValueError(f"a dict must be a tokenizer's output, with input_ids: x has {list(x)}")
    batch = torch.full((len(x["input_ids"]), len(_KEYS), length), -1)
    for row, sample in enumerate(batch):
        values = [torch.as_tensor(x[key][row]) if key in x else None for key in _KEYS]
        if (ids := values[0]) is None or ids.ndim != 1:
            raise ValueError("x must be a batch: give the tokenizer a list of texts")
        real = torch.ones_like(ids).bool() if values[1] is None else values[1].bool()
        if (count := int(real.sum())) > length or not count or (ids < 0).any():
            raise ValueError(
                f"sample {row} of x has {count} tokens, and must have 1 to {length}, none below 0: "
                f"pass truncation=True, max_length={length} to the tokenizer"
            )
        for place, value in enumerate(values):
            sample[place, :count] = int(place == 1) if value is None else value[real]
    return batch


class FromTokens(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, taken = model, inspect.signature(model.forward).parameters
        self.keys = [key for key in _KEYS if key in taken] or list(_KEYS[:2])
        self.padding = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        self.training, weight = model.training, next(model.parameters())
        with evaluating(model), torch.no_grad():
            classifies, values = self._states(packed({"input_ids": [[1]]}, 1).to(weight.device))
        self.head = None if classifies else nn.Linear(values.shape[1], 1).to(weight)

    def _states(self, x: Tensor) -> tuple[bool, Tensor]:
        "Whether the model classifies, and its logits or else the mean of its last states."
        x = x[..., : int((x[:, 1] > 0).sum(1).max().clamp(min=1))]
        values = x[:, 0].where(x[:, 0] >= 0, self.padding), *x[:, 1:].clamp(min=0).unbind(1)
        output = self.model(**{k: v for k, v in zip(_KEYS, values, strict=True) if k in self.keys})
        if (states := getattr(output, "last_hidden_state", None)) is None:
            return True, getattr(output, "logits", output)
        mask = values[1][..., None].to(states)
        return False, (states * mask).sum(1) / mask.sum(1).clamp(min=1)

    def forward(self, x: Tensor) -> Tensor:
        values = self._states(x)[1]
        return self.head(values) if self.head else values
