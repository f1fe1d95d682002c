"""Fingerprints, which tell whether a network computes what a saved one did.

Two networks can have the same layers and shapes, and differ in an activation or a line of
`forward`. A fingerprint has a row for each of a few fixed inputs, so it holds none of the user's
data. Another device or thread count rounds differently, so fingerprints are compared to within a
percent, and not hashed.

The first inputs are noise, small and large. A network may fail on those, or give NaN, as a
logarithm does. So the last ones lie between 0 and 1, and what a layer could not take is replaced on
its way in. Release d455b8f stored the first rows only.
"""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build.seeding import seeded
from ocar_repro._build.tokens import checking_tokens
from ocar_repro._gpu.host import upload
from ocar_repro._nn.augment import Views
from ocar_repro._nn.networks import copy_of

_DIRECTIONS = 16


def _noise(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    sizes = [0.1, 1, 1, 1, 30, 30, 1000, 1000] if len(shape) == 1 else [0.3, 1, 1, 3]
    if not dtype.is_floating_point:
        high = 256 if dtype == torch.uint8 else 2
        return torch.randint(high, (len(sizes), *shape), generator=generator).to(dtype)
    noise = torch.randn(*shape, len(sizes), generator=generator) * torch.tensor(sizes)
    return noise.movedim(-1, 0).to(dtype, memory_format=torch.contiguous_format)


def _repair_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    "A pre-hook that wraps tokens around an embedding, and replaces NaN and infinity."
    if not inputs or not isinstance(x := inputs[0], Tensor):
        return inputs
    if x.is_floating_point():
        varied = torch.arange(x.numel(), device=x.device).sin().view(x.shape)
        x = x.where(x.isfinite(), varied.to(x.dtype))
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        x = x % layer.num_embeddings
    return x, *inputs[1:]


def _projections(
    network: nn.Module, views: Views, x: Tensor, generator: torch.Generator, repairs: bool
) -> Tensor | None:
    "Random projections of what `network` gives for `x`, or None if it fails."
    with suppress(Exception):  # the user's code can raise anything
        twin = copy_of(network, shared=network.parameters()).eval()  # noise may move a buffer
        for layer in twin.modules():
            if repairs and list(layer.parameters(recurse=False)):
                layer.register_forward_pre_hook(_repair_input)
        with seeded(0, x.device), nullcontext() if x.is_cpu else checking_tokens(x):
            outputs: Tensor = twin(views.plain(x)).cpu()
        directions = torch.randn(outputs.shape[1], _DIRECTIONS, generator=generator)
        return (outputs.float().nan_to_num(0, 0, 0) @ directions.float()).to(outputs.dtype)
    return None


@torch.no_grad()
def fingerprint(
    network: nn.Module,
    views: Views,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    "A row for each fixed input, which is NaN if `network` fails on it. This never raises."
    parts = []
    for seed, repairs in enumerate([False, True]):
        generator = torch.Generator().manual_seed(seed)
        x = _noise(shape, dtype, generator)
        if repairs and dtype.is_floating_point:
            x = torch.rand(x.shape, generator=generator).to(dtype)
        parts.append(_projections(network, views, upload(x, device), generator, repairs))
    precision = next((part.dtype for part in parts if part is not None), torch.float32)
    failed = torch.full((len(x), _DIRECTIONS), torch.nan, dtype=precision)
    return torch.cat([failed if part is None else part for part in parts])


def compute_alike(saved: Tensor, now: Tensor) -> bool:
    "Whether two fingerprints agree up to rounding, on each input for which `saved` has a row."
    now = now[: len(saved)]
    if saved.shape != now.shape:
        return False
    tolerance = max(0.01, 10 * torch.finfo(saved.dtype).eps, 10 * torch.finfo(now.dtype).eps)
    is_known = saved.isfinite().all(1)
    if not is_known.any():
        return True
    saved = saved[is_known].double()
    now = now[is_known].double()
    sizes = saved.norm(dim=1)
    # An output that happens to be near zero is mostly rounding, so it borrows the next size up.
    sizes = sizes.maximum(sizes.sort().values[:2].max())
    errors = (saved - now).norm(dim=1)
    return bool((errors <= tolerance * sizes).all())
