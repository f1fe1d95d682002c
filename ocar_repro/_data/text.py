"""Padding a tokenizer's output, so that texts of any length fit a replay buffer of one shape.

A sample has a row for each of `TOKEN_KEYS`, padded with −1 to the longest length that the model
takes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ocar_repro._errors import UsageError

TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids")


def pack_tokens(x: Mapping[str, Any], length: int) -> Tensor:
    "A tokenizer's output as (samples, keys, `length`). Its lists may differ in length."
    if "input_ids" not in x:
        raise UsageError(f"a dict must be a tokenizer's output, with input_ids: x has {list(x)}")
    batch = torch.full((len(x["input_ids"]), len(TOKEN_KEYS), length), -1)
    for row, sample in enumerate(batch):
        ids, mask, types = (torch.as_tensor(x[k][row]) if k in x else None for k in TOKEN_KEYS)
        if ids is None or ids.ndim != 1:
            raise UsageError("x must be a batch: give the tokenizer a list of texts")
        real = torch.ones_like(ids).bool() if mask is None else mask.bool()
        count = int(real.sum())
        if not 0 < count <= length or (ids < 0).any():
            raise UsageError(
                f"sample {row} of x has {count} tokens, and must have 1 to {length}, none below 0: "
                f"pass truncation=True, max_length={length} to the tokenizer"
            )
        sample[0, :count] = ids[real]
        sample[1, :count] = 1 if mask is None else mask[real]
        sample[2, :count] = 0 if types is None else types[real]
    return batch
