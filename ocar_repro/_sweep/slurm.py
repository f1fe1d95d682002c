"""A sweep on Slurm: a job array that survives pre-emption and time limits.

submitit writes the batch script, and has Slurm send SIGUSR2 shortly before the time limit. A run
defers that signal until it has saved, and submitit then requeues the job. Pre-emption comes as
SIGTERM, on which a run also saves, and there Slurm requeues it. Either way the job starts the same
command again, which resumes.

Each run's job id is noted beside its log, so a second sweep waits for a job that is still in the
queue, and does not submit it twice.
"""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit

from ocar_repro._errors import UsageError
from ocar_repro._sweep.grid import Job, command_of, in_fleets
from ocar_repro._sweep.local import error_message

_POLL_SECONDS = 15


class _Task(submitit.helpers.Checkpointable):
    "What an element of the array runs. submitit requeues it with the same arguments."

    def __init__(self, main: Callable[[list[str]], int]) -> None:
        self.main = main

    def __call__(self, arguments: list[str]) -> None:
        if status := self.main(arguments):
            raise SystemExit(status)


def parse_minutes(text: str) -> int:
    "Minutes in a time limit of one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."
    if not re.fullmatch(r"(\d{1,9}-)?\d{1,9}(:\d{1,9}){0,2}", text):
        raise UsageError(f"bad time {text!r}: write minutes, or as in 4:00:00 or 1-12")
    days, _, clock = text.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(n * unit for n, unit in zip(fields, units, strict=False))
    if seconds < 180:
        raise UsageError(
            f"--time {text} leaves no time to train: a job stops 90 s before its limit"
        )
    return math.ceil(seconds / 60)


def sbatch_options(
    *, time: str | None, gpus: str | None, sbatch: list[str] | None, **others: Any
) -> dict[str, Any]:
    "Options of `sbatch` as submitit takes them, from those of `ocar sweep`."
    additional: dict[str, str | bool] = {}
    for text in sbatch or ():
        key, _, value = text.lstrip("-").partition("=")
        additional[key] = value or True
    options = others | {
        "time": parse_minutes(time or "4:00:00"),
        "gres": None if gpus in (None, "0") else f"gpu:{gpus}",
        "additional_parameters": additional,
    }
    return {key: value for key, value in options.items() if value}


def _queued() -> set[str] | None:
    "The ids of our jobs that have not ended; None if Slurm does not answer."
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def submit(
    jobs: Sequence[Job],
    main: Callable[[list[str]], int],
    logs: Path,
    fleet_size: int,
    options: dict[str, Any],
) -> dict[str, str]:
    """Submit the `jobs` that are not queued already, a fleet to each element of the array.

    An element calls `main` with its arguments, and `options` come from `sbatch_options`.
    Returns the Slurm id of each job, by its name.
    """
    if not shutil.which("sbatch"):
        raise FileNotFoundError("--slurm needs sbatch, which is not on the PATH")
    if (queued := _queued()) is None:
        raise ConnectionError("Slurm does not answer: try squeue")
    id_files = {job.name: job.file_in(logs, "job") for job in jobs}
    ids = {name: file.read_text() for name, file in id_files.items() if file.exists()}
    new = [job for job in jobs if ids.get(job.name) not in queued]
    if not new:
        return ids
    executor = submitit.SlurmExecutor(logs, max_num_timeout=1000)
    # Some clusters refuse the wckey that submitit sets by default.
    executor.update_parameters(job_name="ocar", wckey=None, **options)
    fleets = in_fleets(new, fleet_size)
    commands = [[*command_of(fleet), "--quiet"] for fleet in fleets]
    try:
        handles = executor.map_array(_Task(main), commands)
    except submitit.core.utils.FailedJobError as error:
        raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
    for fleet, handle in zip(fleets, handles, strict=True):
        for job in fleet:
            ids[job.name] = handle.job_id
            id_files[job.name].write_text(handle.job_id)
    return ids


def wait(jobs: Sequence[Job], ids: dict[str, str], logs: Path) -> dict[str, str]:
    "Wait until the jobs have left the queue. Returns each one's last error message, by its name."
    while (queued := _queued()) is None or queued & set(ids.values()):
        time.sleep(_POLL_SECONDS)
    errors = [(job, logs / f"{ids[job.name]}_0_log.err") for job in jobs]
    return {job.name: f"{error_message(log, job)} (see {log})" for job, log in errors}
