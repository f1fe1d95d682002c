"""Checking tokens before an embedding looks them up.

On a CPU, a token beyond an embedding raises an error in the middle of a step. On a GPU it is an
assertion on the device, after which the process cannot use the GPU again, not even to save. A
network may shift or split its input first, so each lookup is checked just before it is made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ocar_repro._errors import UsageError


class _CheckedLookups(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and args[0].numel():
            lowest, highest = torch.stack(args[0].aminmax()).tolist()
            if lowest < 0 or highest >= len(args[1]):
                raise IndexError(f"which has the rows 0 to {len(args[1]) - 1}")
        return func(*args, **(kwargs or {}))


@contextmanager
def checking_tokens(inputs: Tensor) -> Iterator[None]:
    "A block that runs a network on `inputs`, and raises ValueError for a token out of range."
    try:
        with _CheckedLookups():
            yield
    except IndexError as error:
        span = f"{int(inputs.min())} to {int(inputs.max())}"
        raise UsageError(f"x holds {span}, beyond the network's embedding, {error}") from error
