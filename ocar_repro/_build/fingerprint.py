"""What a network computes."""

import torch
from torch import Tensor, nn

from ocar_repro._gpu.host import upload
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import evaluating


def _probes(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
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
    generator = torch.Generator().manual_seed(0)
    x = upload(_probes(shape, dtype, generator), device)
    with torch.random.fork_rng(devices=[]), evaluating(network), torch.no_grad():
        torch.default_generator.manual_seed(0)
        outputs: Tensor = network(views.plain(x)).cpu()
    directions = torch.randn(outputs.shape[1], 16, generator=generator)
    return (outputs.float().nan_to_num(0, 0, 0) @ directions).to(outputs.dtype)


def compute_alike(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:
        return False
    tolerance = max(0.01, 10 * torch.finfo(one.dtype).eps, 10 * torch.finfo(other.dtype).eps)
    one, other = one.double().nan_to_num(0, 0, 0), other.double().nan_to_num(0, 0, 0)
    sizes = one.norm(dim=1)  # an output that happens to be near zero is mostly rounding
    return bool(
        ((one - other).norm(dim=1) <= tolerance * sizes.maximum(sizes.sort().values[1])).all()
    )
