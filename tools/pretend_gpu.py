"""Run a command on a pretend CUDA device, which is first built if need be.

python tools/pretend_gpu.py .venv/bin/ocar demo
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
SUPPORT = ROOT / "tests/support"
TORCH = "2.13.0+cpu"  # the stand-in reaches into PyTorch, so it is held to one version
HOME = ROOT / f".tools/torch-{TORCH}"


def build() -> Path:
    source, torch = SUPPORT / "pretend_cuda/backend.cpp", HOME / "torch"
    library = HOME / f"pretend-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}.so"
    if not (installed := HOME / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--upgrade", "--target", HOME, f"torch=={TORCH}"], check=True)
        installed.touch()
    if not library.exists():
        flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include"]
        flags += [f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, *flags, "-o", draft := f"{library}.draft"], check=True)
        os.replace(draft, library)
    return library


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--if-possible", action="store_true", help="succeed without a device")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        HOME.parent.mkdir(exist_ok=True)
        with FileLock(HOME.parent / "pretend.lock"):
            library = build()
    except (OSError, subprocess.CalledProcessError):
        print(
            "The pretend CUDA device could not be built, so its tests did NOT run. It needs Linux, "
            f"g++ and torch=={TORCH}: CONTRIBUTING.md says where pip finds that.",
            file=sys.stderr,
        )
        return int(not options.if_possible)
    paths = [HOME, SUPPORT / "pretend_cuda", SUPPORT, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ["PRETEND_CUDA"] = str(library)
    # Python only prints an error in sitecustomize, and the command would then pass on the CPU.
    probe = "import torch; torch.zeros(1, device='cuda')"
    if subprocess.call([sys.executable, "-c", probe]):
        return 1
    return subprocess.call(options.command)


if __name__ == "__main__":
    sys.exit(main())
