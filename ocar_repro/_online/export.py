"""Exporting any method's predictor as a module that needs only PyTorch.

What predicts is often not the network that was trained. It may be an EMA of the weights, a fitted
head, or the class means of the replay buffer. So that none of these is described a second time,
`torch.export` traces the very function that `predict` calls, with the normalisation before it.
"""

import json
import warnings
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from ocar_repro._errors import UsageError
from ocar_repro._files import replacing
from ocar_repro._gpu.host import served_by, upload


class _Predictor(nn.Module):
    "`scores` as a module that takes images with their channels first."

    def __init__(self, scores: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.scores = scores

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(x.permute(0, 2, 3, 1) if x.ndim == 4 else x)


def exported(
    scores: Callable[[Tensor], Tensor],
    example: Tensor,
    classes: list[int | str],
    path: Path | None,
) -> nn.Module:
    "Export `scores` as a module, for batches like `example` but of other sizes too."
    scores(example)  # what a method fits on demand is fitted now, and not in the trace
    example = example.permute(0, 3, 1, 2).contiguous() if example.ndim == 4 else example
    try:
        # With a server of our own, no CUDA graph is replayed in the trace.
        with served_by(lambda function, device: upload(function(), device)):
            batch = [{0: torch.export.Dim.AUTO}]
            program = torch.export.export(
                _Predictor(scores), (example,), dynamic_shapes=batch, strict=False
            )
    except Exception as error:  # a trace can fail in many ways
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"PyTorch cannot export this predictor: {reason}") from error
    # A trace on CUDA keeps the limits of its kernels, so the range need not be endless.
    if not any(limits.upper > len(example) for limits in program.range_constraints.values()):
        raise UsageError(
            "the network fixes the size of its batch, so its export would take only two samples: "
            "in its forward, write x.shape[0] or -1 in place of len(x)"
        )
    program = program if example.is_cpu else move_to_device_pass(program, "cpu")
    with warnings.catch_warnings():  # of weights that are neither contiguous nor on the CPU
        warnings.filterwarnings("ignore", "No complete tensor")
        torch.export.save(program, file := BytesIO(), extra_files={"classes": json.dumps(classes)})
    if path:
        with replacing(path) as draft:
            draft.write(file.getvalue())
    file.seek(0)
    module = torch.export.load(file).module()  # read back, so that it shares no weight with ours
    for mode in ("train", "eval"):  # PyTorch's refuse to be called, which loops do not expect
        vars(module).pop(mode, None)
    return module
