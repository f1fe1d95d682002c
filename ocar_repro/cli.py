"""The command line."""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ocar_repro import __version__
from ocar_repro import _commands as commands

_BENCHMARKS = "cifar100 (default), tinyimagenet, clear, mnist, rotated-mnist, digits, folder or csv"
_OWN = "from `ocar methods`, or your own as file.py:function or package:function"


def _number(most: int) -> dict[str, Any]:
    def count(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"expected a whole number from 1 to {most}, not {text!r}"
            )
        return int(text)

    return {"type": count, "metavar": "N"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("ocar", description="Online Curvature-Aware Replay.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, summary: str) -> Any:
        name = function.__name__
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(function=function)
        return sub.add_argument

    folder, number = {"type": Path, "metavar": "DIR"}, _number(10_000)
    several = {"nargs": "+", "action": "extend"}

    demo = command(commands.demo, "ER and OCAR on a small stream of digits, with no download")
    demo("--out", **folder, default=Path("ocar-demo"), help="default: ocar-demo")

    run = command(commands.run, "train one method on one stream; the same command resumes")
    run("--method", default="ocar", metavar="NAME", help=f"{_OWN} (default: ocar)")
    run("--seed", default=0, metavar="N", help="fixes the stream and first weights (default: 0)")
    run("--out", **folder, required=True, help="for the record and the checkpoint")
    run("--quiet", action="store_true", help="show no progress bar")
    run("--tensorboard", action="store_true", help="log each evaluation to DIR/tensorboard")

    predict = command(commands.predict, "print the path, label and confidence of images, as CSV")
    export = command(commands.export, "write a run's predictor as a module that needs only PyTorch")
    for add in (predict, export):
        add("run", type=Path, metavar="RUN", help="a run's folder, or a saved learner")
        add("--network", metavar="FILE:NAME", help="your own network, if the run had one")
        add("--method", metavar="FILE:NAME", help="your own method, if the run had one")
    predict("images", type=Path, nargs="+", metavar="IMAGES", help="files or folders")
    predict("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: CUDA where present)")
    export("out", type=Path, metavar="FILE", help="for torch.export.load, as in model.pt2")

    methods = command(commands.methods, "list the methods with their hyperparameters")
    methods("names", nargs="*", metavar="NAME", help="default: all of ours")

    sweep = command(commands.sweep, "run a grid of methods and seeds; the same command resumes")
    sweep("--methods", **several, required=True, metavar="A,B", help=f"{_OWN}; or all")
    sweep("--seeds", nargs="+", default=["0"], metavar="LIST", help="as in 0-4 or 0,7 (default: 0)")
    sweep(
        "--vary", **several, metavar="KEY=A,B", help="run each value of a setting, as an ablation"
    )
    sweep("--tuned", **several, type=Path, metavar="DIR", help="use what ocar tune found there")
    sweep("--tensorboard", action="store_true", help="log each evaluation in its run's folder")
    sweep("--out", **folder, required=True, help="gets <method>/seed<N> and logs")
    sweep("--jobs", **_number(10_000), help="processes at once (default: one for each core or GPU)")
    sweep("--slurm", action="store_true", help="submit a job array, with the options below")
    for name in ("partition", "account", "qos", "constraint"):
        sweep(f"--{name}", metavar="NAME", help="as for sbatch")
    sweep("--time", metavar="LIMIT", help="as for sbatch; then a job requeues (default: 4:00:00)")
    sweep("--gpus", metavar="[TYPE:]N", help="for each job (default: none)")
    sweep("--mem", metavar="SIZE", help="for each job, as in 8G")
    sweep("--sbatch", **several, metavar="KEY=VALUE", help="other options, as in exclude=node7")
    sweep("--setup", action="append", metavar="LINE", help="a shell line to start each job with")
    sweep("--no-wait", action="store_true", help="return once the jobs are submitted")

    tune = command(commands.tune, "search hyperparameters on the first tasks' validation data")
    tune("--method", default="ocar", metavar="NAME", help=f"{_OWN} (default: ocar)")
    tune(
        "--seed",
        default=100,
        metavar="N",
        help="keep it apart from those you report (default: 100)",
    )
    tune("--out", **folder, required=True, help="for the study; the same command resumes")
    tune("--trials", **number, default=30, help="in all (default: 30)")
    tune("--stop-after-task", **number, help="default: 4")
    tune(
        "--metric", choices=["acc", "aaa"], default="acc", help="on validation data (default: acc)"
    )
    tune("--search", **several, metavar="KEY=LOW:HIGH", help="default: around each real default")

    report = command(commands.report, "tables and figures of the runs in a folder")
    report("folder", **folder)
    report("--out", **folder, help="default: DIR/report")
    report("--baseline", metavar="NAME", help="of the paired differences (default: er)")

    bench = command(commands.bench, "time one batch of the CIFAR-100 protocol, for ER and OCAR")
    bench("--classes", **number, nargs="+", default=[5, 100], help="default: 5 100")
    bench("--rounds", **number, default=5, help="of five batches each (default: 5)")
    bench("--out", type=Path, metavar="FILE", help="also write the timings as JSON")

    for add in (run, methods, sweep, tune):
        add("--benchmark", default="cifar100", metavar="NAME", help=_BENCHMARKS)
    for add in (run, sweep, tune):
        add("--data", metavar="DIR", help="default: $OCAR_DATA, then the user's cache folder")
        add("--network", metavar="NAME", help="timm:NAME, or your own as file.py:function")
        add("--set", **several, metavar="KEY=VALUE", help="change settings, as in lr=1e-3")
    for add in (run, sweep):
        add("--stop-after-task", **number, help="a larger N later continues the run")
        schedules = "every (the paper's), sparse (default) or tasks"
        add("--eval", default="sparse", metavar="WHEN", help=schedules)
        add("--no-probe", action="store_true", help="skip the linear probe at the end")
    for add in (run, sweep, tune, bench):
        add("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: CUDA where present)")
        threads = "CPU threads (default: 1 in a sweep, else PyTorch's choice)"
        add("--threads", **_number(1024), help=threads)
    for add in (run, sweep, tune, bench):
        add("--graphs", action="store_true", help="on CUDA, replay each batch as a graph")
    for add in (sweep, tune, bench):
        add(
            "--fleet",
            **_number(32),
            help="runs that share a GPU (default: 8 with --graphs, else 1)",
        )

    def run_options(text: str) -> dict[str, Any]:
        return vars(parser.parse_args(json.loads(text)))

    fleet = subparsers.add_parser("_fleet")  # for sweeps alone, so the help does not list it
    fleet.set_defaults(function=commands._fleet)
    fleet.add_argument("runs", nargs="+", type=run_options)
    fleet.add_argument("--device")
    fleet.add_argument("--threads", type=int)
    fleet.add_argument("--quiet", action="store_true")
    return parser


@contextmanager
def _writing_utf8() -> Iterator[None]:
    "A redirected stream on Windows would otherwise refuse signs such as ≤."
    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
                stack.callback(stream.reconfigure, encoding=stream.encoding, errors=stream.errors)
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        yield


@_writing_utf8()
def main(arguments: Sequence[str] | None = None) -> int:
    "Run the `ocar` command, and return its exit status."
    options = vars(_parser().parse_args(arguments))
    function = options.pop("function")
    options |= {"main": main} if function is commands.sweep else {}

    def tell(message: object, *_: object, **__: object) -> None:
        print(f"ocar: {message}", file=sys.stderr)

    resumes = function in (commands.demo, commands.run, commands.sweep, commands.tune)
    stopped = "stopped." + " The same command continues." * (resumes or function is commands._fleet)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = tell
            function(**options)
    except KeyboardInterrupt:
        tell(stopped)
        return 130
    except SystemExit:  # SIGTERM, once the checkpoint is written
        tell(stopped)
        return 143
    except BrokenPipeError:  # the reader has enough, as in `ocar predict … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (line := commands.explain(error)) is None:
            raise
        tell(line)
        return 1
    return 0
