"""What each `ocar` command calls and prints.

A command's arguments are its options in `cli`. It imports what it needs when it runs, so that
`ocar --help` answers at once.
"""

import re
import shlex
import sys
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ocar_repro._build.user_code import arose_in_user_code
from ocar_repro._errors import UsageError

if TYPE_CHECKING:
    from ocar_repro._sweep.grid import Job

_SLURM_OPTIONS = (
    "partition",
    "account",
    "qos",
    "constraint",
    "mem",
    "time",
    "gpus",
    "no_wait",
    "sbatch",
    "setup",
)


def explain(error: BaseException) -> str | None:
    """The message, in one line, for a usage error; None for an error that keeps its traceback.

    That is a lack of memory, wherever it strikes. Or it is a `UsageError`, a file that cannot be
    used or divergence, unless it arose in a user's own code, where the traceback shows the place.
    """
    is_allocation = isinstance(error, RuntimeError) and re.search(
        "out of memory|can't allocate memory|ALLOC_FAILED", str(error)
    )
    if isinstance(error, MemoryError) or is_allocation:
        return "out of memory: lower --fleet or --jobs, or batch_size, replay_size or memory_size"
    is_usage = isinstance(error, UsageError | OSError | FloatingPointError)
    return str(error) if is_usage and not arose_in_user_code(error) else None


def _wc_acc_is_a_bound(result: dict[str, Any]) -> bool:
    return result["wc_acc"] is not None and bool(result["wc_acc_is_upper_bound"])


def _result_line(result: dict[str, Any], name_width: int) -> str:
    name = result["method"] if "method_code" in result["config"] else result["method"].upper()
    line = f"{name:{name_width}}"
    for metric in ("acc", "aaa", "wc_acc", "probed_acc"):
        cell = "-" if result[metric] is None else f"{result[metric]:.1f}"
        if metric == "wc_acc" and _wc_acc_is_a_bound(result):
            cell = f"<={cell}"
        line += cell.rjust(8)
    return f"{line}{result['train_seconds']:9.1f} s"


def _result_notes(result: dict[str, Any]) -> list[str]:
    notes = [f"Percent, as a mean over tasks ({result['tasks']} trained); seed {result['seed']}."]
    if result.get("online_acc") is not None:
        notes.append(f"Online accuracy, on each batch as it arrived: {result['online_acc']:.1f}.")
    if budget := result["config"].get("memory_mb"):
        notes.append(f"memory_mb={budget:g} left a buffer of {result['config']['memory_size']}.")
    if result.get("a_last") is not None:
        scores = f"A_last {result['a_last']:.1f}"
        if result["a_auc"] is not None:
            scores += f", A_auc {result['a_auc']:.1f}"
        notes.append(f"On the pooled test images of the classes seen: {scores}.")
    if _wc_acc_is_a_bound(result):
        notes.append(f"WC-Acc is an upper bound: --eval {result['eval']} misses some minima.")
        if result["eval"] == "tasks":
            notes.append("AAA is biased too: it sees only the end of each task.")
    return notes


def format_results(results: list[dict[str, Any]]) -> str:
    "A table of the results of runs on one stream, with notes on how to read it."
    width = max(10, *(len(result["method"]) for result in results))
    header = f"{'':{width}}{'Acc':>8}{'AAA':>8}{'WC-Acc':>8}{'Probed':>8}{'Training':>11}"
    lines = [_result_line(result, width) for result in results]
    return "\n".join([header, *lines, *_result_notes(results[-1])])


def methods(names: list[str], benchmark: str) -> None:
    "`ocar methods`: print each method's summary and default hyperparameters."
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
    "`ocar run`: train one method on one stream, and print its scores."
    from ocar_repro._run.runner import run

    result = run(**options)
    print(format_results([result]))
    print(f"Record: {options['out'] / 'result.json'}")


def predict(run: Path, images: list[Path], network: str | None, **options: Any) -> None:
    "`ocar predict`: print a saved learner's predictions as CSV."
    from ocar_repro._online.learner import OnlineLearner
    from ocar_repro._online.predictions import write_predictions

    learner = OnlineLearner.load(run, network, **options)
    write_predictions(learner, [path.expanduser() for path in images], sys.stdout)


def export(run: Path, out: Path, network: str | None, method: str | None) -> None:
    "`ocar export`: write a saved learner's predictor for `torch.export.load`."
    from ocar_repro._online.learner import OnlineLearner

    if out.suffix != ".pt2":
        raise UsageError(f"PyTorch expects an export's name to end in .pt2, unlike {out}")
    OnlineLearner.load(run, network, method=method, device="cpu").export(out)
    print(f"Open it with torch.export.load({str(out)!r}).module()")


def run_fleet(
    runs: list[dict[str, Any]], device: str | None, threads: int | None, quiet: bool
) -> None:
    "`ocar _fleet`: several runs in one process. Each of `runs` holds the options of `ocar run`."
    from ocar_repro._build.config import configure
    from ocar_repro._build.device import choose_device
    from ocar_repro._run import machine
    from ocar_repro._run.execution import run_together
    from ocar_repro._run.request import Request

    chosen = choose_device(device or runs[0]["device"])

    def request(options: dict[str, Any]) -> Request:
        config = configure(
            options["benchmark"],
            options["method"],
            options["seed"],
            options["eval"],
            options["set"],
            options["network"],
        )
        return Request(
            config,
            chosen,
            options["data"],
            out=options["out"],
            stop=options["stop_after_task"],
            probe=not options["no_probe"],
            quiet=quiet,
            graphs=options["graphs"],
            tensorboard=options["tensorboard"],
            log_steps=options["log_steps"],
        )

    requests = [request(options) for options in runs]
    failed = 0
    with machine.computing(threads or runs[0]["threads"]):
        for index, outcome in run_together(requests):
            out = runs[index]["out"]
            if not isinstance(outcome, Exception):
                print(f"\n{format_results([outcome])}\nRecord: {out / 'result.json'}", flush=True)
                continue
            message = explain(outcome)
            if not message:
                traceback.print_exception(outcome)
            # A sweep finds each run's message in the shared log by this prefix.
            print(f"\nocar: {out}: {message or repr(outcome)}", file=sys.stderr)
            failed += 1
    if failed:
        raise ChildProcessError(f"{failed} of {len(runs)} runs failed")


def _fleet_size(asked: int | None, graphs: bool, is_on_gpu: bool) -> int:
    return asked or (8 if graphs and is_on_gpu else 1)  # eager runs would only wait for the host


def demo(out: Path) -> None:
    "`ocar demo`: ER and OCAR on class-incremental digits, with a plot of the stability gap."
    import matplotlib.pyplot as plt
    from matplotlib.figure import Figure

    from ocar_repro._run.records import load_runs
    from ocar_repro._run.runner import run
    from ocar_repro.plots import plot_stability_gap, use_style

    out = out.expanduser()
    methods = ("er", "ocar")
    print("Handwritten digits, two classes at a time, each image seen in one batch only.")
    results = [
        run(benchmark="digits", method=m, eval="every", out=out / m, threads=1) for m in methods
    ]
    print(format_results(results))
    runs = load_runs(out)
    picture = out / "stability_gap.png"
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
    "`ocar bench`: time ER and OCAR on one batch of the CIFAR-100 protocol."
    from ocar_repro._build.device import choose_device
    from ocar_repro._run import bench, machine

    if max(classes) > 100:
        raise UsageError("--classes can be at most CIFAR-100's 100")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
    chosen = choose_device(device)
    size = _fleet_size(fleet, graphs, chosen.type == "cuda")
    with machine.computing(threads), bench.ready(chosen):
        timings = []
        for n in dict.fromkeys(classes):
            timings += bench.race(bench.our_contenders(n, chosen, graphs), n, rounds, chosen)
        if size > 1:
            timings += bench.race_fleet(max(classes), rounds, chosen, size, graphs)
        hardware = machine.hardware(chosen)
    print(bench.summarise(timings).round(2).to_string())
    for name, gain in bench.gains(timings).items():
        print(f"{name}: {gain:.2f}×")
    print(", ".join(f"{key}: {value}" for key, value in hardware.items() if value))
    if out:
        bench.save(timings, hardware | {"graphs": graphs and chosen.type == "cuda"}, out)


def _method_names(arguments: list[str]) -> list[str]:
    "The methods that `--methods` lists with commas or spaces, with `all` spelt out."
    from ocar_repro._methods.methods import METHODS

    names: list[str] = []
    for name in map(str.strip, ",".join(arguments).split(",")):
        if name == "all":
            names += METHODS
        elif name:
            names.append(name)
    if not names:
        raise UsageError("--methods names no method")
    return names


def _unfinished(planned: list["Job"], logs: Path) -> list["Job"]:
    "The jobs that are still to run, after a line that counts them."
    from ocar_repro._sweep.grid import unfinished

    waiting = unfinished(planned)
    print(f"{len(planned)} runs, {len(planned) - len(waiting)} finished. Logs: {logs}", flush=True)
    return waiting


def _conclude_sweep(failures: dict[str, str], runs: int, out: Path) -> None:
    if failures:
        listed = "".join(f"\n  {name}: {why}" for name, why in failures.items())
        raise ChildProcessError(f"{len(failures)} of {runs} runs failed:{listed}")
    print(f"All finished. Next: ocar report {shlex.quote(str(out))}")


def _sweep_locally(
    options: dict[str, Any], logs: Path, jobs: int | None, fleet: int | None
) -> None:
    from ocar_repro._sweep import grid, local

    slots = local.local_slots(jobs, options.pop("device"), options.pop("threads"))
    planned = grid.plan(**options)
    failures: dict[str, str] = {}
    if waiting := _unfinished(planned, logs):
        is_on_gpu = slots[0][0].startswith("--device=cuda")
        size = _fleet_size(fleet, options["graphs"], is_on_gpu)
        failures = local.run_locally(waiting, slots, logs, size)
    _conclude_sweep(failures, len(planned), options["out"])


def _sweep_on_slurm(
    options: dict[str, Any],
    logs: Path,
    jobs: int | None,
    fleet: int | None,
    main: Callable[[list[str]], int],
    no_wait: bool,
    **cluster: Any,
) -> None:
    from ocar_repro._sweep import grid, slurm

    threads = options["threads"] or 1
    options = options | {"threads": threads}
    planned = grid.plan(**options)
    failures: dict[str, str] = {}
    if waiting := _unfinished(planned, logs):
        sbatch = slurm.sbatch_options(cpus_per_task=threads, array_parallelism=jobs, **cluster)
        size = _fleet_size(fleet, options["graphs"], "gres" in sbatch)
        ids = slurm.submit(waiting, main, logs, size, sbatch)
        arrays = " ".join(sorted({job_id.partition("_")[0] for job_id in ids.values()}))
        print(f"Slurm has them as {arrays}. They go on if this command is stopped.", flush=True)
        if no_wait:
            return
        messages = slurm.wait(waiting, ids, logs)
        for job in grid.plan(**options):
            if not job.is_finished:
                failures[job.name] = messages.get(job.name, "its record changed")
    _conclude_sweep(failures, len(planned), options["out"])


def sweep(
    methods: list[str],
    seeds: list[str],
    jobs: int | None,
    fleet: int | None,
    slurm: bool,
    main: Callable[[list[str]], int],
    **options: Any,
) -> None:
    "`ocar sweep`: run a grid of methods and seeds. `main` is what a Slurm job calls."
    from ocar_repro._sweep.grid import parse_seeds

    cluster = {key: options.pop(key) for key in _SLURM_OPTIONS}
    given = [key for key, value in cluster.items() if value]
    if given and not slurm:
        raise UsageError(f"--{given[0].replace('_', '-')} needs --slurm")
    options["methods"] = _method_names(methods)
    options["seeds"] = parse_seeds(",".join(seeds))
    logs = options["out"].expanduser().resolve() / "logs"
    if slurm:
        _sweep_on_slurm(options, logs, jobs, fleet, main, **cluster)
    else:
        _sweep_locally(options, logs, jobs, fleet)


def tune(
    benchmark: str,
    method: str,
    seed: str,
    set: list[str] | None,
    data: Path | None,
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
    "`ocar tune`: search a method's hyperparameters, and print the best as `--set` takes them."
    from ocar_repro._build.config import configure, known_settings
    from ocar_repro._build.device import choose_device
    from ocar_repro._build.settings import choose
    from ocar_repro._run import machine
    from ocar_repro._run.request import load_data
    from ocar_repro._sweep import tuning

    config = configure(benchmark, method, seed, tuning.SCHEDULE_FOR[metric], set, network)
    space = tuning.search_space(config, search)
    if left_out := tuning.not_searched(config, space):
        print(
            f"Searching {', '.join(space)}, and not {', '.join(left_out)}. "
            "To choose, give --search a key=low:high for each.",
            file=sys.stderr,
        )
    chosen = choose_device(device)
    with machine.computing(threads):
        score, values = tuning.tune(
            config,
            load_data(config, data),
            chosen,
            space=space,
            tasks=stop_after_task,
            metric=metric,
            trials=trials,
            out=out.expanduser(),
            fleet=_fleet_size(fleet, graphs, chosen.type == "cuda"),
            graphs=graphs,
            tell=lambda line: print(line, flush=True),
        )
    print(f"The best validation {metric} is {score:.1f}, with")
    known = known_settings(config.benchmark, config.method)
    fixed = [text for text in set or () if choose("", text.partition("=")[0], known) not in values]
    print(f"--tuned {shlex.quote(str(out))} in ocar sweep, or anywhere with")
    print(shlex.join(["--set", *fixed, *tuning.as_words(values).split()]))


def report(folder: Path, out: Path | None, baseline: str | None) -> None:
    "`ocar report`: write the tables and figures of the runs in `folder`, and print the tables."
    from ocar_repro._report.report import report

    out = report(folder, out=out, baseline=baseline)
    print(f"Markdown, LaTeX, CSV and figures: {out}")
