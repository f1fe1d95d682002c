"""A sweep on one machine: a queue of jobs, and a process for each core or GPU.

These networks are too small to keep several threads busy, so the fastest use of a machine is one
single-threaded run for each core, or one fleet of runs for each GPU. Each is a process of its own,
so a crash takes no other with it. On Ctrl-C or SIGTERM all are asked to save, and we wait for them.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from ocar_repro._build.device import choose_device, devices_like
from ocar_repro._gpu.fleet import DeviceFailure
from ocar_repro._signals import deferred_signals
from ocar_repro._sweep.grid import Job, command_of, in_fleets


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def local_slots(jobs: int | None, device: str | None, threads: int | None) -> list[list[str]]:
    "The slots of the pool: `--device` and `--threads` for each process that runs at once."
    chosen = choose_device(device)
    threads = threads or 1
    if chosen.type == "cpu":
        devices = ["cpu"] * max(1, _cores() // threads)
    else:
        devices = list(map(str, devices_like(chosen)))
    slots = range(jobs or len(devices))
    return [[f"--device={devices[n % len(devices)]}", f"--threads={threads}"] for n in slots]


def error_message(log: Path, job: Job) -> str:
    "The error message of `job`, from the log that it may share with the rest of its fleet."
    lines = log.read_text("utf-8", "replace").strip().splitlines() if log.exists() else []
    if not lines:
        return "it stopped without a message"
    prefix = f"ocar: {job.folder}: "
    if own := [line for line in lines if line.startswith(prefix)]:
        return own[-1].removeprefix(prefix)
    messages = [line for line in lines[-5:] if line.startswith("ocar: ")]
    return (messages or lines)[-1].removeprefix("ocar: ")


class _Worker:
    "A process that runs a fleet of jobs, and writes to the log of the first."

    def __init__(self, fleet: list[Job], options: list[str], logs: Path) -> None:
        self.fleet = fleet
        self.log = fleet[0].file_in(logs, "log")
        command = [sys.executable, "-P", "-m", "ocar_repro", *command_of(fleet), *options]
        with self.log.open("wb") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file)

    def failures(self) -> dict[str, str]:
        "Why each job failed. The exit status says whether any did, and the runs' folders which."
        status = self.process.returncode
        if status == 0:
            return {}
        failures = {}
        for job in self.fleet:
            if not job.is_finished:
                why = f"killed by signal {-status}" if status < 0 else error_message(self.log, job)
                failures[job.name] = f"{why} (see {self.log})"
        return failures

    def to_retry(self, failures: dict[str, str]) -> list[Job]:
        "The jobs that a broken device stopped. Run alone, only the one that broke it will fail."
        if len(self.fleet) == 1:
            return []
        return [job for job in self.fleet if DeviceFailure.SIGN in failures.get(job.name, "")]


def run_locally(
    jobs: Sequence[Job], slots: Sequence[list[str]], logs: Path, fleet_size: int = 1
) -> dict[str, str]:
    "Run `jobs`, a fleet in each slot at a time. Returns the reason for each failure, by job name."
    waiting = in_fleets(jobs, fleet_size, len(slots))
    running: dict[int, _Worker] = {}
    failures: dict[str, str] = {}
    logs.mkdir(parents=True, exist_ok=True)
    with deferred_signals() as signals, tqdm(total=len(jobs), unit="run", disable=None) as bar:
        try:
            while (waiting or running) and not signals:
                for slot, options in enumerate(slots):
                    if waiting and slot not in running:
                        running[slot] = _Worker(waiting.pop(0), options, logs)
                time.sleep(0.1)
                for slot, worker in list(running.items()):
                    if worker.process.poll() is None:
                        continue
                    del running[slot]
                    failed = worker.failures()
                    retried = worker.to_retry(failed)
                    for job in retried:
                        del failed[job.name]
                        waiting.append([job])
                    failures |= failed
                    bar.update(len(worker.fleet) - len(retried))
        finally:
            for worker in running.values():
                worker.process.terminate()
            for worker in running.values():
                worker.process.wait()
    return failures
