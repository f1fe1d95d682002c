"""Fingerprints, which tell whether a network computes what a saved one did.

Two networks can have the same layers and shapes, and differ in an activation or a line of
`forward`. Another device or thread count rounds differently, so fingerprints are compared to
within a percent, and not hashed.
"""

import torch
from torch import Tensor, nn

from ocar_repro._gpu.host import upload
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import evaluating


def _inputs(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    sizes = [0.1, 1, 1, 1, 30, 30, 1000, 1000] if len(shape) == 1 else [0.3, 1, 1, 3]
    if not dtype.is_floating_point:  # any embedding has two rows
        high = 256 if dtype == torch.uint8 else 2
        return torch.randint(high, (len(sizes), *shape), generator=generator).to(dtype)
    noise = torch.randn(*shape, len(sizes), generator=generator) * torch.tensor(sizes)
    return noise.movedim(-1, 0).to(dtype, memory_format=torch.contiguous_format)


def fingerprint(
    network: nn.Module,
    views: Views,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    "Random projections of what `network` gives for a few fixed inputs, small ones and large."
    generator = torch.Generator().manual_seed(0)
    x = upload(_inputs(shape, dtype, generator), device)
    with torch.random.fork_rng(devices=[]), evaluating(network), torch.no_grad():
        torch.default_generator.manual_seed(0)
        outputs: Tensor = network(views.plain(x)).cpu()
    directions = torch.randn(outputs.shape[1], 16, generator=generator)
    return (outputs.float().nan_to_num(0, 0, 0) @ directions).to(outputs.dtype)


def compute_alike(one: Tensor, other: Tensor) -> bool:
    "Whether two fingerprints agree, up to rounding."
    if one.shape != other.shape:
        return False
    tolerance = max(0.01, 10 * torch.finfo(one.dtype).eps, 10 * torch.finfo(other.dtype).eps)
    one = one.double().nan_to_num(0, 0, 0)
    other = other.double().nan_to_num(0, 0, 0)
    sizes = one.norm(dim=1)
    # An output that happens to be near zero is mostly rounding, so it borrows the next size up.
    sizes = sizes.maximum(sizes.sort().values[1])
    errors = (one - other).norm(dim=1)
    return bool((errors <= tolerance * sizes).all())
