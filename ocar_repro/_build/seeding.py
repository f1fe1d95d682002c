"""Seeding the random draws of a network and of a user's method."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards.

    Dropout and a user's method draw from them, and the user's own draws must not shift.
    """
    kind = device.type
    others = [] if kind == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=kind if others else "cuda"):
        torch.default_generator.manual_seed(seed)
        if others:
            module = torch.get_device_module(device)
            with module.device(device) if kind != "mps" else nullcontext():  # it has only one
                module.manual_seed(seed)
        yield
