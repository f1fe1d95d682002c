"""The process's settings during a run, and a description of where it ran.

A record names the software and the hardware, and nothing that identifies a person or a host.
"""

import functools
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from ocar_repro._cpu.allocator import keeping_freed_memory
from ocar_repro._cpu.training_kernel import served_steps
from ocar_repro._gpu.streams import driver_version


@contextmanager
def computing(threads: int | None) -> Iterator[None]:
    "For the block: gradients on, at most `threads` threads, and freed memory kept for reuse."
    served_steps()  # a bad value is refused now, not when the record is written
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with threadpool_limits(threads), torch.enable_grad(), keeping_freed_memory():
            yield
    finally:
        torch.set_num_threads(before)


def versions() -> dict[str, str | None]:
    "Versions of what computes a result, and our commit when it comes from git."
    found: dict[str, str | None] = {"python": platform.python_version(), "commit": None}
    found["ocar_repro"] = sys.modules["ocar_repro"].__version__
    for package in ("torch", "torchvision", "numpy", "scikit-learn"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = metadata.distribution("ocar_repro").read_text("direct_url.json")
        found["commit"] = json.loads(origin or "{}")["vcs_info"]["commit_id"]
    return found | {"commit": found["commit"] or _commit_of_clone()}


@functools.cache
def _commit_of_clone() -> str | None:
    "The commit of the clone that we run from, if its package is unchanged."
    root = Path(sys.modules["ocar_repro"].__path__[0]).parent
    git = partial(subprocess.check_output, cwd=root, text=True, stderr=subprocess.DEVNULL)
    with suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists() and not git(["git", "status", "--porcelain", "ocar_repro"]):
            return str(git(["git", "rev-parse", "HEAD"]).strip())
    return None


def hardware(device: torch.device) -> dict[str, Any]:
    "The processor, the device and the number of threads in use."
    cpu = platform.processor()
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "device": device.type,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "driver": driver_version() if device.type == "cuda" else None,
        "cpu": cpu,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "kernels": served_steps(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def peak_memory_mb() -> int | None:
    "The most host memory that this process has held, where the system tells."
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6)
