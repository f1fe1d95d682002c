"""The commands."""

import re
import shlex
import sys
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _table(results: list[dict[str, Any]]) -> str:
    width = max(10, *(len(r["method"]) for r in results))
    lines = [f"{'':{width}}{'Acc':>8}{'AAA':>8}{'WC-Acc':>8}{'Probed':>8}{'Training':>11}"]
    for r in results:
        cells = [
            "-" if r[m] is None else f"{r[m]:.1f}" for m in ("acc", "aaa", "wc_acc", "probed_acc")
        ]
        bound = r["wc_acc_is_upper_bound"] and r["wc_acc"] is not None
        cells[2] = ("<=" if bound else "") + cells[2]
        name = r["method"] if "method_code" in r["config"] else r["method"].upper()
        lines.append(
            f"{name:{width}}{''.join(c.rjust(8) for c in cells)}{r['train_seconds']:9.1f} s"
        )
    lines.append(f"Percent, as a mean over tasks ({r['tasks']} trained); seed {r['seed']}.")
    if r.get("a_last") is not None:
        curve = "" if r["a_auc"] is None else f", A_auc {r['a_auc']:.1f}"
        lines.append(
            f"On the pooled test images of the classes seen: A_last {r['a_last']:.1f}{curve}."
        )
    if bound:
        lines.append(f"WC-Acc is an upper bound: --eval {r['eval']} misses some minima.")
    if bound and r["eval"] == "tasks":
        lines.append("AAA is biased too: it sees only the end of each task.")
    return "\n".join(lines)


def methods(names: list[str], benchmark: str) -> None:
    from ocar_repro._build.config import TASK_KNOWLEDGE, configure
    from ocar_repro._methods.methods import METHODS

    for name in names or METHODS:
        config = configure(benchmark, name)
        summary = (config.method.build.__doc__ or "").strip().partition("\n")[0]
        values = config.hyperparameters.items()
        text = " ".join(f"{k}={'auto' if k in TASK_KNOWLEDGE else v}" for k, v in values)
        print(f"{config.method.name:11} {summary}")
        print(textwrap.fill(text, 80, initial_indent=" " * 12, subsequent_indent=" " * 12))
    print(f"Defaults for {config.benchmark}; auto is the stream's mean. Change them with --set.")


def run(**options: Any) -> None:
    from ocar_repro._run.runner import run

    print(_table([run(**options)]))
    print(f"Record: {options['out'] / 'result.json'}")


def predict(run: Path, images: list[Path], network: str | None, **options: Any) -> None:
    from ocar_repro._online.learner import OnlineLearner
    from ocar_repro._online.predictions import write_predictions

    learner = OnlineLearner.load(run, network, **options)
    write_predictions(learner, [place.expanduser() for place in images], sys.stdout)


def export(run: Path, out: Path, network: str | None, method: str | None) -> None:
    from ocar_repro._online.learner import OnlineLearner

    if out.suffix != ".pt2":
        raise ValueError(f"PyTorch expects an export's name to end in .pt2, unlike {out}")
    OnlineLearner.load(run, network, method=method, device="cpu").export(out)
    print(f"Open it with torch.export.load({str(out)!r}).module()")


def explain(error: BaseException) -> str | None:
    "One line for an error that the user can mend, and None for any other."
    is_allocation = isinstance(error, RuntimeError) and re.search(
        "out of memory|can't allocate memory|ALLOC_FAILED", str(error)
    )
    if isinstance(error, MemoryError) or is_allocation:
        return "out of memory: lower --fleet or --jobs, or batch_size, replay_size or memory_size"
    return str(error) if isinstance(error, ValueError | OSError | FloatingPointError) else None


def _fleet(
    runs: list[dict[str, Any]], device: str | None, threads: int | None, quiet: bool
) -> None:
    "What a sweep starts on each GPU: the options of several `ocar run` commands."
    from ocar_repro._build.config import configure
    from ocar_repro._build.device import choose_device
    from ocar_repro._run import machine
    from ocar_repro._run.runner import Request, run_together

    place, failed = choose_device(device or runs[0]["device"]), 0
    requests = [
        Request(
            configure(o["benchmark"], o["method"], o["seed"], o["eval"], o["set"], o["network"]),
            place,
            o["data"],
            out=o["out"],
            stop=o["stop_after_task"],
            probe=not o["no_probe"],
            quiet=quiet,
            graphs=o["graphs"],
            tensorboard=o["tensorboard"],
        )
        for o in runs
    ]
    with machine.computing(threads or runs[0]["threads"]):
        for index, outcome in run_together(requests):
            out = runs[index]["out"]
            if not isinstance(outcome, Exception):
                print(f"\n{_table([outcome])}\nRecord: {out / 'result.json'}", flush=True)
                continue
            if not explain(outcome):
                traceback.print_exception(outcome)
            print(f"\nocar: {out}: {explain(outcome) or repr(outcome)}", file=sys.stderr)
            failed += 1
    if failed:
        raise ChildProcessError(f"{failed} of {len(runs)} runs failed")


def _fleet_size(asked: int | None, graphs: bool, is_on_gpu: bool) -> int:
    return asked or (8 if graphs and is_on_gpu else 1)  # eager runs would only wait for the host


def demo(out: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.figure import Figure

    from ocar_repro._run.records import load_runs
    from ocar_repro._run.runner import run
    from ocar_repro.plots import plot_stability_gap, use_style

    out, methods = out.expanduser(), ("er", "ocar")
    print("Handwritten digits, two classes at a time, each image seen in one batch only.")
    results = [
        run(benchmark="digits", method=m, eval="every", out=out / m, threads=1) for m in methods
    ]
    print(_table(results))
    runs, picture = load_runs(out), out / "stability_gap.png"
    with plt.rc_context():
        use_style()
        figure = Figure(figsize=(7.5, 3.2))
        ours = runs[runs["path"].isin([str(out / method) for method in methods])]
        plot_stability_gap(ours, ax=figure.subplots())
        figure.savefig(picture, dpi=150)
    print(f"The first task's accuracy over the stream: {picture}")


def bench(
    classes: list[int],
    rounds: int,
    device: str | None,
    threads: int | None,
    out: Path | None,
    fleet: int | None,
    graphs: bool,
) -> None:
    from ocar_repro._build.device import choose_device
    from ocar_repro._run import bench, machine

    if max(classes) > 100:
        raise ValueError("--classes can be at most CIFAR-100's 100")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    place = choose_device(device)
    size = _fleet_size(fleet, graphs, place.type == "cuda")
    with machine.computing(threads), bench.ready(place):
        timings = []
        for n in classes:
            timings += bench.race(bench.our_contenders(n, place, graphs), n, rounds, place)
        if size > 1:
            timings += bench.race_fleet(max(classes), rounds, place, size, graphs)
        hardware = machine.hardware(place)
    print(bench.summarise(timings).round(2).to_string())
    for name, gain in bench.gains(timings).items():
        print(f"{name}: {gain:.2f}×")
    print(", ".join(f"{key}: {value}" for key, value in hardware.items() if value))
    if out:
        bench.save(timings, hardware | {"graphs": graphs and place.type == "cuda"}, out)


_SLURM_OPTIONS: tuple[str, ...] = (
    "partition",
    "account",
    "qos",
    "constraint",
    "mem",
    "time",
    "gpus",
    "no_wait",
)
_SLURM_OPTIONS += ("sbatch", "setup")


def sweep(
    methods: list[str],
    seeds: list[str],
    out: Path,
    jobs: int | None,
    fleet: int | None,
    slurm: bool,
    main: Callable[[list[str]], int],
    **options: Any,
) -> None:
    from ocar_repro._methods.methods import METHODS
    from ocar_repro._sweep import grid, local

    cluster, logs = {k: options.pop(k) for k in _SLURM_OPTIONS}, out.expanduser().resolve() / "logs"
    if not slurm and (stray := [key for key, value in cluster.items() if value]):
        raise ValueError(f"--{stray[0].replace('_', '-')} needs --slurm")
    typed = [name.strip() for name in ",".join(methods).split(",") if name.strip()]
    names = [name for word in typed for name in (METHODS if word == "all" else [word])]
    if not names:
        raise ValueError("--methods names no method")
    options |= {"methods": names, "seeds": grid.parse_seeds(",".join(seeds)), "out": out}
    if slurm:
        options["threads"] = options["threads"] or 1
    else:
        slots = local.local_slots(jobs, options.pop("device"), options.pop("threads"))
    planned = grid.plan(**options)
    waiting = [job for job in planned if not job.is_finished]
    print(f"{len(planned)} runs, {len(planned) - len(waiting)} finished. Logs: {logs}", flush=True)
    failures: dict[str, str] = {}
    if waiting and slurm:
        from ocar_repro._sweep.slurm import parse_minutes, submit, wait

        gpus, no_wait = cluster.pop("gpus"), cluster.pop("no_wait")
        others = [text.lstrip("-").partition("=") for text in cluster.pop("sbatch") or ()]
        cluster["additional_parameters"] = {key: value or True for key, _, value in others}
        cluster["time"] = parse_minutes(cluster["time"] or "4:00:00")
        cluster |= {"gres": gpus not in (None, "0") and f"gpu:{gpus}", "array_parallelism": jobs}
        size = _fleet_size(fleet, options["graphs"], bool(cluster["gres"]))
        ids = submit(waiting, main, logs, size, cpus_per_task=options["threads"], **cluster)
        arrays = " ".join(sorted({job.partition("_")[0] for job in ids.values()}))
        print(f"Slurm has them as {arrays}. They go on if this command is stopped.", flush=True)
        if no_wait:
            return
        words = wait(waiting, ids, logs)
        unfinished = [job.name for job in grid.plan(**options) if not job.is_finished]
        failures = {name: words.get(name, "its record changed") for name in unfinished}
    elif waiting:
        size = _fleet_size(fleet, options["graphs"], slots[0][0].startswith("--device=cuda"))
        failures = local.run_locally(waiting, slots, logs, size)
    if failures:
        listed = "".join(f"\n  {name}: {why}" for name, why in failures.items())
        raise ChildProcessError(f"{len(failures)} of {len(planned)} runs failed:{listed}")
    print(f"All finished. Next: ocar report {shlex.quote(str(out))}")


def tune(
    benchmark: str,
    method: str,
    seed: str,
    set: list[str] | None,
    data: str | None,
    network: str | None,
    device: str | None,
    threads: int | None,
    search: list[str] | None,
    stop_after_task: int | None,
    metric: str,
    trials: int,
    out: Path,
    fleet: int | None,
    graphs: bool,
) -> None:
    from ocar_repro._build.config import configure, known_settings
    from ocar_repro._build.device import choose_device
    from ocar_repro._build.settings import choose
    from ocar_repro._run import machine
    from ocar_repro._run.runner import load_data
    from ocar_repro._sweep import tuning

    schedule = "sparse" if metric == "aaa" else "tasks"
    config = configure(benchmark, method, seed, schedule, set, network)
    space, place = tuning.search_space(config, search), choose_device(device)
    with machine.computing(threads):
        score, values = tuning.tune(
            config,
            load_data(config, data),
            place,
            space=space,
            tasks=stop_after_task,
            metric=metric,
            trials=trials,
            out=out.expanduser(),
            fleet=_fleet_size(fleet, graphs, place.type == "cuda"),
            graphs=graphs,
            tell=lambda line: print(line, flush=True),
        )
    print(f"The best validation {metric} is {score:.1f}, with")
    known = known_settings(config.benchmark, config.method)
    fixed = [word for word in set or () if choose("", word.partition("=")[0], known) not in values]
    print(f"--tuned {shlex.quote(str(out))} in ocar sweep, or anywhere with")
    print(shlex.join(["--set", *fixed, *tuning.as_words(values).split()]))


def report(folder: Path, out: Path | None, baseline: str | None) -> None:
    from ocar_repro._report.report import write_report

    out = (out or folder / "report").expanduser()
    print(write_report(folder.expanduser(), out, baseline))
    print(f"Markdown, LaTeX, CSV and figures: {out}")
