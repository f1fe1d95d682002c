"""Logging a run's evaluations to TensorBoard, through the callback that users have too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ocar_repro._errors import UsageError


def require_tensorboard(out: object) -> None:
    "Refuse, before a run starts, logs that could not be written."
    if out is None:
        raise UsageError("tensorboard=True writes into the run's folder: pass out too")
    if find_spec("tensorboard") is None:
        raise UsageError("these logs need TensorBoard: pip install tensorboard")


@contextmanager
def logging_to(folder: Path, batches: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    "A callback that logs to `folder`, for a run that has done `batches` already."
    from torch.utils.tensorboard import SummaryWriter

    # A resumed run repeats the batches since its checkpoint, so their earlier events are dropped.
    with SummaryWriter(str(folder), purge_step=batches + 1, flush_secs=10) as writer:

        def log(evaluation: dict[str, Any]) -> None:
            split = evaluation["split"]
            batch = evaluation["batch"]
            writer.add_scalar(f"accuracy/{split}", evaluation["accuracy"], batch)
            for task, accuracy in enumerate(evaluation["task_accuracy"], 1):
                writer.add_scalar(f"{split}/task_{task:02}", accuracy, batch)

        yield log
