"""`run`: check the options of one run, and execute it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ocar_repro._build.config import Network, configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.settings import Settings, checked
from ocar_repro._errors import UsageError
from ocar_repro._limits import Tasks, Workers
from ocar_repro._run import machine
from ocar_repro._run.execution import run_alone
from ocar_repro._run.request import Request, benchmark_for
from ocar_repro._run.tensorboard import require_tensorboard


def run(
    *,
    benchmark: str | None = None,
    method: str | Callable[..., Any] = "ocar",
    seed: int = 0,
    data: Any = None,
    test_data: Any = None,
    validation_data: Any = None,
    network: Network | str | None = None,
    out: str | os.PathLike[str] | None = None,
    stop_after_task: int | None = None,
    eval: str = "sparse",
    set: Settings = None,
    device: str | torch.device | None = None,
    threads: int | None = None,
    no_probe: bool = False,
    quiet: bool = False,
    graphs: bool = False,
    on_evaluation: Callable[[dict[str, Any]], object] | None = None,
    tensorboard: bool = False,
    log_steps: bool = False,
) -> dict[str, Any]:
    """Train `method` on `benchmark`, and return what `result.json` holds.

    Args:
        benchmark: By default "cifar100"; "csv" for a .csv file, and "tensors" for data in memory.
        method: A name from `ocar methods`, "file.py:function", or your own function.
        seed: Fixes the stream, the first weights and every random draw.
        data: A folder or a CSV file; a pair (x, y), or a Dataset, DataLoader or iterator of those;
            or a list of such data, one for each task. Or "file.py:function", which returns such
            data, or a dict of `data`, `test_data` and `validation_data`.
        test_data: Like `data`. Without it, a fifth of each class is held out.
        validation_data: Like `data`. Without it, the share `validation` of each task is held out.
        network: A module that ends in a Linear, which is copied. Or a function from the number
            of classes to such a module, which is trained in place. Or "timm:NAME" or
            "file.py:function", which also set the images' size and normalisation.
        out: Where the run is saved, and resumes from. Without it, no record is written.
        stop_after_task: End early. A larger number later continues the run.
        eval: When to score the validation sets: "every" batch, "sparse", or at the ends of "tasks".
        set: Settings, as a dict or a list of `key=value` strings.
        device: By default CUDA where present, and otherwise the CPU.
        threads: Of the CPU. By default PyTorch's choice.
        no_probe: Skip the linear probe at the end.
        quiet: Show no progress bar.
        graphs: On CUDA, replay each batch as a graph where the method and the network allow it.
        on_evaluation: Called after each evaluation with a dict of its `split` ("validation" or
            "test"), `batch`, `task`, mean `accuracy` and `task_accuracy`, in percent.
        tensorboard: Log each evaluation to the folder `tensorboard` in `out`.
        log_steps: Measure each gradient step, and log it to `steps.csv` in `out`.

    Example:

    ```python
    result = run(benchmark="digits", method="ocar", set={"lr": 0.05}, out="runs/first")
    print(result["acc"], result["aaa"])
    ```

    The same call again resumes the run, or returns its stored result.
    """
    network_name = network if isinstance(network, str) else None
    config = configure(benchmark or benchmark_for(data), method, seed, eval, set, network_name)
    place = choose_device(device)
    if tensorboard:
        require_tensorboard(out)
    if log_steps and out is None:
        raise UsageError("log_steps writes into the run's folder: pass out")
    if not (on_evaluation is None or callable(on_evaluation)):
        raise UsageError(f"on_evaluation must be a function, not {on_evaluation!r:.60}")
    stop = None if stop_after_task is None else checked("stop_after_task", stop_after_task, Tasks)
    threads = None if threads is None else checked("threads", threads, Workers)
    request = Request(
        config,
        place,
        data=data,
        test_data=test_data,
        validation_data=validation_data,
        network=None if isinstance(network, str) else network,
        out=None if out is None else Path(out),
        stop=stop,
        probe=not no_probe,
        quiet=quiet,
        graphs=graphs,
        on_evaluation=on_evaluation,
        tensorboard=tensorboard,
        log_steps=log_steps,
    )
    with machine.computing(threads):
        return run_alone(request)
