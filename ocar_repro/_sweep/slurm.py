"""Sweeping on Slurm."""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit

from ocar_repro._sweep.grid import Job, command_of, in_fleets
from ocar_repro._sweep.local import last_words

_POLL_SECONDS = 15


class _Task(submitit.helpers.Checkpointable):
    def __init__(self, main: Callable[[list[str]], int]) -> None:
        self.main = main

    def __call__(self, arguments: list[str]) -> None:
        if status := self.main(arguments):
            raise SystemExit(status)


def parse_minutes(text: str) -> int:
    "A time limit in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise ValueError(f"bad time {text!r}: write minutes, or as in 4:00:00 or 1-12")
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
    if seconds < 180:
        raise ValueError(
            f"--time {text} leaves no time to train: a job stops 90 s before its limit"
        )
    return math.ceil(seconds / 60)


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
    **sbatch: Any,
) -> dict[str, str]:
    """Queue the `jobs` that are not queued already, a fleet to each element of the array.

    Returns the id of each.
    """
    if not shutil.which("sbatch"):
        raise FileNotFoundError("--slurm needs sbatch, which is not on the PATH")
    if (queued := _queued()) is None:
        raise ConnectionError("Slurm does not answer: try squeue")
    notes = {job.name: job.file_in(logs, "job") for job in jobs}
    ids = {name: note.read_text() for name, note in notes.items() if note.exists()}
    if new := [job for job in jobs if ids.get(job.name) not in queued]:
        executor = submitit.SlurmExecutor(logs, max_num_timeout=1000)
        given = {key: value for key, value in sbatch.items() if value}
        executor.update_parameters(job_name="ocar", wckey=None, **given)  # some clusters refuse one
        fleets = in_fleets(new, fleet_size)
        try:
            handles = executor.map_array(_Task(main), [[*command_of(f), "--quiet"] for f in fleets])
        except submitit.core.utils.FailedJobError as error:
            raise ValueError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
        for fleet, handle in zip(fleets, handles, strict=True):
            for job in fleet:
                ids[job.name] = handle.job_id
                notes[job.name].write_text(handle.job_id)
    return ids


def wait(jobs: Sequence[Job], ids: dict[str, str], logs: Path) -> dict[str, str]:
    "Block until the jobs have left the queue. Returns each one's last words."
    while (queued := _queued()) is None or queued & set(ids.values()):
        time.sleep(_POLL_SECONDS)
    errors = [(job, logs / f"{ids[job.name]}_0_log.err") for job in jobs]
    return {job.name: f"{last_words(log, job)} (see {log})" for job, log in errors}
