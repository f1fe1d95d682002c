"""Sweeping on one machine."""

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


def local_slots(jobs: int | None, device: str | None, threads: int | None) -> list[list[str]]:
    "The options of each process that runs at once."
    place, threads = choose_device(device), threads or 1
    if place.type == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        devices = ["cpu"] * max(1, (cores or 1) // threads)
    else:
        devices = list(map(str, devices_like(place)))
    slots = range(jobs or len(devices))
    return [[f"--device={devices[n % len(devices)]}", f"--threads={threads}"] for n in slots]


def last_words(log: Path, job: Job) -> str:
    "Why `job` failed, from the log that it may share with the rest of its fleet."
    lines = log.read_text("utf-8", "replace").strip().splitlines() if log.exists() else []
    prefix = f"ocar: {job.folder}: "
    if own := [line for line in lines if line.startswith(prefix)]:
        return own[-1].removeprefix(prefix)
    ours = [line for line in lines[-5:] if line.startswith("ocar: ")]
    return (ours or lines or ["it stopped without a message"])[-1].removeprefix("ocar: ")


def _failures(fleet: Sequence[Job], log: Path, status: int) -> dict[str, str]:
    text = log.read_text("utf-8", "replace")
    failed = [
        job for job in fleet if status and f"Record: {job.folder / 'result.json'}" not in text
    ]
    killed = f"killed by signal {-status}" if status < 0 else ""
    return {job.name: f"{killed or last_words(log, job)} (see {log})" for job in failed}


def _start(arguments: list[str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("wb") as file:
        command = [sys.executable, "-P", "-m", "ocar_repro", *arguments]
        return subprocess.Popen(command, stdout=file, stderr=file)


def run_locally(
    jobs: Sequence[Job], slots: Sequence[list[str]], logs: Path, fleet_size: int = 1
) -> dict[str, str]:
    "Run `jobs`, a fleet in each slot at a time. Returns why each one that failed did."
    waiting, failures = in_fleets(jobs, fleet_size, len(slots)), dict[str, str]()
    running: dict[int, tuple[list[Job], Path, subprocess.Popen[bytes]]] = {}
    logs.mkdir(parents=True, exist_ok=True)
    with deferred_signals() as signals, tqdm(total=len(jobs), unit="run", disable=None) as bar:
        try:
            while (waiting or running) and not signals:
                for slot, options in enumerate(slots):
                    if slot not in running and waiting:
                        fleet = waiting.pop(0)
                        log = fleet[0].file_in(logs, "log")
                        running[slot] = fleet, log, _start([*command_of(fleet), *options], log)
                time.sleep(0.1)
                for slot, (fleet, log, process) in list(running.items()):
                    if (status := process.poll()) is not None:
                        del running[slot]
                        failed = _failures(fleet, log, status)
                        # Any of a fleet may have broken the device. Alone, only that one fails.
                        again = [j for j in fleet if DeviceFailure.SIGN in failed.get(j.name, "")]
                        again = again if len(fleet) > 1 else []
                        waiting += [[job] for job in again]
                        for job in again:
                            del failed[job.name]
                        failures |= failed
                        bar.update(len(fleet) - len(again))
        finally:
            for _, _, process in running.values():
                process.terminate()
            for _, _, process in running.values():
                process.wait()
    return failures
