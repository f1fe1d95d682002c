"""Choosing a device, and refusing one that does not work.

`torch.cuda.is_available()` is also true for a card that is too old for PyTorch's kernels, so we
run one to find out.
"""

import os
import sys

import torch

from ocar_repro._errors import UsageError


def _run_a_kernel(device: torch.device) -> None:
    (torch.ones(1, device=device) + 1).cpu()


def _default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        _run_a_kernel(torch.device("cuda"))
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        print(f"Using the CPU, as PyTorch cannot run on this GPU ({reason})", file=sys.stderr)
        return torch.device("cpu")
    return torch.device("cuda")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    "The named device, if it works. By default CUDA if PyTorch can run on it, and else the CPU."
    if name is None:
        return _default_device()
    try:
        device = torch.device(str(name).lower())
        _run_a_kernel(device)
    except Exception as error:  # each backend fails in its own way
        present = ", ".join(["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))])
        raise UsageError(f"the device '{name}' is not available. Found: {present}") from error
    return device


def devices_like(device: torch.device) -> list[torch.device]:
    "Every GPU for a plain `cuda`, and otherwise just `device`."
    if device.type == "cuda" and device.index is None:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def memory_of(device: torch.device) -> float:
    "How many bytes `device` has in all, where that is known."
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return float("inf")
