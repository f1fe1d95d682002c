"""The `ocar` command: its options, error messages and exit status.

A usage error gets one line on stderr, and any other error its traceback. What each command does is
in `_commands`.
"""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from ocar_repro import __version__
from ocar_repro import _commands as commands
from ocar_repro._build.user_code import arose_in_user_code

_METHOD_HELP = "from `ocar methods`, or your own as file.py:function or package:function"
# All that `--benchmark` takes and lists. The presets would make the help wait for PyTorch.
BENCHMARKS = {
    "class-incremental": [
        "cifar100",
        "cifar100-wide",
        "cifar10",
        "tinyimagenet",
        "mnist",
        "digits",
    ],
    "domain-incremental": ["clear", "rotated-mnist"],
    "your own data": ["folder", "csv"],
}
_RESUMABLE = (commands.demo, commands.run, commands.sweep, commands.tune, commands.run_fleet)


def _path(text: str) -> Path:
    try:
        Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text} starts with no known home folder") from None
    return Path(text)


# Keywords of `add_argument`.
_FOLDER: dict[str, Any] = {"type": _path, "metavar": "DIR"}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}

_Add = Callable[..., object]  # a command's `add_argument`


def _count(most: int = 10_000) -> dict[str, Any]:
    "Keywords of `add_argument` for a whole number from 1 to `most`."

    def count(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"expected a whole number from 1 to {most}, not {text!r}"
            )
        return int(text)

    return {"type": count, "metavar": "N"}


# Options that several commands share.


def _add_benchmark(add: _Add) -> None:
    listed = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in BENCHMARKS.items())
    add("--benchmark", metavar="NAME", help=f"{listed} (default: cifar100, unless --data tells)")


def _add_configuration(add: _Add) -> None:
    _add_benchmark(add)
    usual = "$OCAR_DATA, then the user's cache folder"
    add("--data", **_FOLDER, help=f"a path or file.py:function (default: {usual})")
    add("--network", metavar="NAME", help="timm:NAME, or your own as file.py:function")
    settings = "hyperparameters and protocol, as in lr=1e-3 or memory_size=500 (replay buffer size)"
    add("--set", **_SEVERAL, metavar="KEY=VALUE", help=settings)


def _add_evaluation(add: _Add) -> None:
    add("--stop-after-task", **_count(), help="a larger N later continues the run")
    schedules = "evaluation schedule: every (batch, as in the paper), sparse (default) or tasks"
    add("--eval", default="sparse", metavar="WHEN", help=schedules)
    add("--no-probe", action="store_true", help="skip the linear probe at the end")
    add("--log-steps", action="store_true", help="measure each step, into the run's steps.csv")


def _add_device(add: _Add) -> None:
    add("--device", metavar="D", help="cpu, cuda, cuda:1, ... (default: CUDA where present)")


def _add_hardware(add: _Add) -> None:
    _add_device(add)
    threads = "CPU threads (default: 1 in a sweep, else PyTorch's choice)"
    add("--threads", **_count(1024), help=threads)
    add("--graphs", action="store_true", help="on a GPU, run each batch's update as a CUDA graph")


def _add_fleet(add: _Add) -> None:
    add("--fleet", **_count(32), help="runs that share a GPU (default: 8 with --graphs, else 1)")


def _add_saved_run(add: _Add) -> None:
    add("run", type=_path, metavar="RUN", help="a run's folder, or a saved learner")
    add("--network", metavar="FILE:NAME", help="your own network, if the run had one")
    add("--method", metavar="FILE:NAME", help="your own method, if the run had one")


# The options of each command.


def _demo_options(add: _Add) -> None:
    add("--out", **_FOLDER, default=Path("ocar-demo"), help="default: ocar-demo")


def _run_options(add: _Add) -> None:
    add("--method", default="ocar", metavar="NAME", help=f"{_METHOD_HELP} (default: ocar)")
    add("--seed", default=0, metavar="N", help="fixes the stream and initial weights (default: 0)")
    add("--out", **_FOLDER, required=True, help="for the results and the checkpoint")
    add("--quiet", action="store_true", help="show no progress bar")
    add("--tensorboard", action="store_true", help="log each evaluation to DIR/tensorboard")
    _add_configuration(add)
    _add_evaluation(add)
    _add_hardware(add)


def _predict_options(add: _Add) -> None:
    _add_saved_run(add)
    add("images", type=_path, nargs="+", metavar="IMAGES", help="files or folders")
    _add_device(add)


def _export_options(add: _Add) -> None:
    _add_saved_run(add)
    add("out", type=_path, metavar="FILE", help="for torch.export.load, as in model.pt2")


def _methods_options(add: _Add) -> None:
    add("names", nargs="*", metavar="NAME", help="default: all of ours")
    _add_benchmark(add)


def _slurm_options(add: _Add) -> None:
    add("--slurm", action="store_true", help="submit a job array, with the options below")
    for name in ("partition", "account", "qos", "constraint"):
        add(f"--{name}", metavar="NAME", help="as for sbatch")
    add("--time", metavar="LIMIT", help="as for sbatch; then a job requeues (default: 4:00:00)")
    add("--gpus", metavar="[TYPE:]N", help="for each job (default: none)")
    add("--mem", metavar="SIZE", help="for each job, as in 8G")
    add("--sbatch", **_SEVERAL, metavar="KEY=VALUE", help="other options, as in exclude=node7")
    add("--setup", action="append", metavar="LINE", help="a shell line to start each job with")
    add("--no-wait", action="store_true", help="return once the jobs are submitted")


def _sweep_options(add: _Add) -> None:
    add("--methods", **_SEVERAL, required=True, metavar="A,B", help=f"{_METHOD_HELP}; or all")
    add("--seeds", nargs="+", default=["0"], metavar="LIST", help="as in 0-4 or 0,7 (default: 0)")
    add("--vary", **_SEVERAL, metavar="KEY=A,B", help="an ablation: run each value of a setting")
    add("--tuned", **_SEVERAL, **_FOLDER, help="use the hyperparameters that ocar tune found there")
    add("--tensorboard", action="store_true", help="log each evaluation in its run's folder")
    add("--out", **_FOLDER, required=True, help="gets <method>/seed<N> and logs")
    add("--jobs", **_count(), help="processes at once (default: one for each core or GPU)")
    _slurm_options(add)
    _add_configuration(add)
    _add_evaluation(add)
    _add_hardware(add)
    _add_fleet(add)


def _tune_options(add: _Add) -> None:
    add("--method", default="ocar", metavar="NAME", help=f"{_METHOD_HELP} (default: ocar)")
    add("--seed", default=100, metavar="N", help="not one of those that you report (default: 100)")
    add("--out", **_FOLDER, required=True, help="for the study; the same command resumes")
    add("--trials", **_count(), default=30, help="in all (default: 30)")
    add("--stop-after-task", **_count(), help="default: 4")
    metrics = "final accuracy (acc, the default) or average anytime accuracy, on validation data"
    add("--metric", choices=["acc", "aaa"], default="acc", help=metrics)
    ranges = "the search space (default: a range around each real hyperparameter)"
    add("--search", **_SEVERAL, metavar="KEY=LOW:HIGH", help=ranges)
    _add_configuration(add)
    _add_hardware(add)
    _add_fleet(add)


def _report_options(add: _Add) -> None:
    add("folder", **_FOLDER)
    add("--out", **_FOLDER, help="default: DIR/report")
    add("--baseline", metavar="NAME", help="of the paired differences (default: er)")


def _bench_options(add: _Add) -> None:
    add("--classes", **_count(), nargs="+", default=[5, 100], help="default: 5 100")
    add("--rounds", **_count(), default=5, help="of five batches each (default: 5)")
    add("--out", type=_path, metavar="FILE", help="also write the timings as JSON")
    _add_hardware(add)
    _add_fleet(add)


_COMMANDS: list[tuple[Callable[..., None], Callable[[_Add], None], str]] = [
    (commands.demo, _demo_options, "ER and OCAR on class-incremental digits, with no download"),
    (commands.run, _run_options, "train one method on one stream; the same command resumes"),
    (commands.predict, _predict_options, "print the path, label and confidence of images, as CSV"),
    (commands.export, _export_options, "write a run's predictor as a module for plain PyTorch"),
    (commands.methods, _methods_options, "list the methods with their hyperparameters"),
    (commands.sweep, _sweep_options, "run a grid of methods and seeds; the same command resumes"),
    (commands.tune, _tune_options, "search hyperparameters on the first tasks' validation data"),
    (commands.report, _report_options, "tables and figures of the runs in a folder"),
    (commands.bench, _bench_options, "time one batch of the CIFAR-100 protocol, for ER and OCAR"),
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("ocar", description="Online Curvature-Aware Replay, for continual learning.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    for function, add_options, summary in _COMMANDS:
        name = function.__name__
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(function=function)
        add_options(sub.add_argument)

    def parse_run(text: str) -> dict[str, Any]:
        return vars(parser.parse_args(json.loads(text)))

    fleet = subparsers.add_parser("_fleet")  # for sweeps alone, so the help does not list it
    fleet.set_defaults(function=commands.run_fleet)
    fleet.add_argument("runs", nargs="+", type=parse_run)
    fleet.add_argument("--device")
    fleet.add_argument("--threads", type=int)
    fleet.add_argument("--quiet", action="store_true")
    return parser


@contextmanager
def _writing_utf8() -> Iterator[None]:
    "A stream would otherwise refuse signs such as ≤ on Windows, or a file name that is not text."
    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                errors = "surrogateescape" if stream.errors == "strict" else stream.errors
                stack.callback(stream.reconfigure, encoding=stream.encoding, errors=stream.errors)
                stream.reconfigure(encoding="utf-8", errors=errors)
        yield


def _benchmark(name: str | None, data: Path | None) -> str:
    from ocar_repro._build.settings import choose
    from ocar_repro._run.request import benchmark_for

    if name is None:
        return benchmark_for(data)
    in_memory = ["tensors"]  # which goes with data from a function
    return choose("benchmark", name, chain(*BENCHMARKS.values(), in_memory), in_memory)


def _tell(message: object, *_: object, **__: object) -> None:
    "Print a line on stderr. The further arguments let it stand in for `warnings.showwarning`."
    print(f"ocar: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `ocar` command with `arguments`, by default the process's, and return its status.

    That is 0 for success, 1 for a usage error, and 128 plus the signal's number
    when stopped. Options that cannot be parsed raise `SystemExit` with the status 2.
    """
    with _writing_utf8():
        options = vars(_parser().parse_args(arguments))
        function = options.pop("function")
        if function is commands.sweep:
            options["main"] = main
        stopped = "stopped. The same command continues." if function in _RESUMABLE else "stopped."
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _tell
                if "benchmark" in options:
                    options["benchmark"] = _benchmark(options["benchmark"], options.get("data"))
                function(**options)
        except KeyboardInterrupt:
            _tell(stopped)
            return 130
        except SystemExit as error:
            if arose_in_user_code(error):
                raise
            _tell(stopped)  # by SIGTERM, once the checkpoint is written
            return 143
        except BrokenPipeError:  # the reader has enough, as in `ocar predict … | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except Exception as error:
            message = commands.explain(error)
            if message is None:
                raise
            _tell(message)
            return 1
    return 0
