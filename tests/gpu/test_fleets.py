"""Several runs in one process, for a sweep, a search and `make gpu`."""

import importlib.util
import json
import math
import os
import signal
import sys
import time

import pytest
import torch
from tape import TapeCapture

from ocar_repro import Replay, load_runs, plots, run
from ocar_repro._build.config import configure
from ocar_repro._run import bench
from ocar_repro._run.execution import run_alone, run_together
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.request import Request, load_data
from ocar_repro._sweep import slurm
from ocar_repro.cli import main

CPU = torch.device("cpu")
SHORT = ["--benchmark", "digits", "--device", "cpu", "--stop-after-task", "1", "--threads", "1"]
MEMBERS = [("ocar", 0), ("er", 1), ("ocar-plus", 0), ("ocar", 0)]


def requests(folder, device, graphs=False, members=MEMBERS, **data):
    benchmark = "tensors" if data else "digits"
    return [
        Request(
            configure(benchmark, method, seed, "every"),
            device,
            **data,
            out=folder / str(index),
            stop=2,
            graphs=graphs,
        )
        for index, (method, seed) in enumerate(members)
    ]


def outcome_of(request):
    weights = torch.load(request.out / "checkpoint.pt", map_location="cpu")["learner"]["model"]
    result = json.loads((request.out / "result.json").read_text())
    scores = [result[key] for key in ("acc", "probed_acc")]
    return (request.out / "curve.csv").read_text(), scores, [w.tolist() for w in weights.values()]


def assert_fleet_equals_alone(fleet, alone):
    results = dict(run_together(fleet))
    for index, (member, single) in enumerate(zip(fleet, alone, strict=True)):
        assert results[index]["engine"]["fleet"] == len(fleet)
        assert run_alone(single)["engine"]["fleet"] == 1
        assert outcome_of(member) == outcome_of(single)
    return results


def pictures():
    generator, y = torch.Generator().manual_seed(0), torch.arange(600) % 4
    patterns = torch.randint(64, (4, 3, 32, 32), generator=generator)
    return (patterns[y] + torch.randint(192, (600, 3, 32, 32), generator=generator)).byte(), y


@pytest.mark.usefixtures("one_thread")
def test_a_replayed_run_in_a_fleet_gives_what_it_gives_eagerly_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("ocar_repro._nn.engine.capture_on", TapeCapture)
    fleet, alone = requests(tmp_path / "a", CPU, graphs=True), requests(tmp_path / "b", CPU)
    results = assert_fleet_equals_alone(fleet, alone)
    assert all(result["engine"]["replayed_batches"] > 25 for result in results.values())


@pytest.mark.gpu
def test_on_a_gpu_a_fleet_gives_what_each_run_gives_alone(tmp_path):
    data = pictures()
    both = (requests(tmp_path / n, torch.device("cuda"), True, data=data) for n in "ab")
    results = assert_fleet_equals_alone(*both)
    assert all(result["engine"]["graphs"] for result in results.values())


@pytest.mark.gpu
def test_on_a_gpu_a_fleet_s_solves_leave_each_other_alone(tmp_path):
    """The runs share one cuSOLVER handle. With one seed, a mixed-up solve would look right."""
    members = [(method, seed) for seed in range(4) for method in ("ocar", "ocar-max")]
    both = [requests(tmp_path / n, torch.device("cuda"), True, members) for n in "ab"]
    for request in (*both[0], *both[1]):
        values = request.config.hyperparameters
        values |= {key: 1 for key in ("refresh_every", "refit_every") if key in values}
    results = assert_fleet_equals_alone(*both)
    assert not any(result["engine"]["failed_factorisations"] for result in results.values())


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["ocar", "derpp", "ocar-plus"])
def test_on_a_gpu_a_resumed_run_of_graphs_equals_an_unbroken_one(method, tmp_path):
    options = {"device": torch.device("cuda"), "graphs": True, "members": [(method, 0)]}
    (broken,), (whole,) = (requests(tmp_path / n, **options, data=pictures()) for n in "ab")
    turns = iter(range(99))
    assert not list(run_together([broken], lambda: next(turns) == 15))
    for request in (broken, whole):
        assert dict(run_together([request]))[0]["engine"]["graphs"]
    assert outcome_of(broken) == outcome_of(whole)


@pytest.mark.usefixtures("one_thread")
def test_scores_and_losses_may_be_read_late(monkeypatch):
    config, experiments = configure("digits", "ocar", eval="every"), []
    for may_wait in (True, False):
        experiments.append(experiment := Experiment(config, load_data(config, None), CPU))
        experiment.may_wait = may_wait
        for _ in range(30):
            experiment.advance()
    prompt, late = experiments
    assert len(late.progress.curve) < len(prompt.progress.curve)
    assert late.curve().equals(prompt.curve())
    late.setup.model.head.weight.data.fill_(math.inf)
    for _ in range(3):
        late.advance()
    with pytest.raises(FloatingPointError, match="loss at batch 31"):
        late.state()


@pytest.mark.usefixtures("one_thread")
def test_a_signal_saves_the_whole_fleet(tmp_path, monkeypatch):
    advance, fleet = Experiment.advance, requests(tmp_path, CPU)

    def interrupted(experiment):
        if (experiment.config.method.name, experiment.progress.batches) == ("er", 5):
            signal.raise_signal(signal.SIGTERM)
        advance(experiment)

    monkeypatch.setattr(Experiment, "advance", interrupted)
    with pytest.raises(SystemExit):
        list(run_together(fleet))
    saved = [torch.load(r.out / "checkpoint.pt")["progress"]["batches"] for r in fleet]
    assert saved == [6, 6, 5, 5]


def test_a_second_ctrl_c_stops_in_the_middle_of_a_batch(tmp_path, capfd):
    class Impatient(Replay):
        def observe(self, images, labels):
            if self.batches_seen() == 3:
                signal.raise_signal(signal.SIGINT)
                assert "saving" in capfd.readouterr().err
                signal.raise_signal(signal.SIGINT)
                pytest.fail("the batch went on")
            return super().observe(images, labels)

    with pytest.raises(KeyboardInterrupt):
        run(benchmark="digits", method=lambda s: Impatient(s, 0.1), out=tmp_path, quiet=True)
    assert torch.load(tmp_path / "checkpoint.pt", "cpu")["progress"]["batches"] == 0


def test_a_run_that_diverges_does_not_stop_its_fleet(tmp_path, capsys):
    command = ["sweep", *SHORT, "--methods", "er,er-ace,derpp", "--set", "er-ace:lr=1e20"]
    assert main([*command, "--fleet", "3", "--jobs", "1", "--out", str(tmp_path)]) == 1
    assert "1 of 3 runs failed:\n  er-ace seed 0: training diverged" in capsys.readouterr().err
    runs = load_runs(tmp_path)
    assert runs[["method", "engine.fleet"]].values.tolist() == [["derpp", 3], ["er", 3]]


def test_slurm_gets_a_fleet_for_each_gpu(tmp_path, monkeypatch):
    commands = {"squeue": "", "sbatch": f'cp "$1" "{tmp_path}/script"; echo Submitted batch job 7'}
    for name, text in (commands | {"srun": "", "sacct": ""}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    arrays, map_array = [], slurm.submitit.SlurmExecutor.map_array
    monkeypatch.setattr(
        slurm.submitit.SlurmExecutor,
        "map_array",
        lambda self, task, array: arrays.extend(array) or map_array(self, task, array),
    )
    command = ["sweep", *SHORT, "--methods", "er", "--seeds", "0-9", "--graphs", "--no-probe"]
    command += ["--slurm", "--gpus", "1", "--no-wait", "--sbatch", "exclude=node7", "exclusive"]
    assert main([*command, "--setup", "module load cuda", "--out", str(tmp_path / "grid")]) == 0
    script = (tmp_path / "script").read_text()
    assert "--array=0-1" in script and "wckey" not in script
    assert all(part in script for part in ("--exclude=node7", "--exclusive\n", "module load cuda"))
    assert main(arrays[1]) == 0 and sorted(load_runs(tmp_path / "grid")["seed"]) == [5, 6, 7, 8, 9]


def test_a_search_in_a_fleet_resumes_even_from_half_a_line(tmp_path, capsys):
    def trials(name, count):
        command = ["tune", *SHORT, "--method", "er", "--fleet", "3", "--metric", "aaa"]
        assert main([*command, "--trials", str(count), "--out", str(tmp_path / name)]) == 0
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("trial")]

    first, journal = trials("a", 2), tmp_path / "a/study.log"
    journal.write_bytes(journal.read_bytes()[:-40])  # as a full disk leaves it
    (tmp_path / "a/study.log.lock").touch()
    assert first[:1] + trials("a", 4) == trials("b", 4)
    assert not list(tmp_path.glob("*/trial*"))


def test_out_of_memory_is_one_line_that_says_what_to_lower(tmp_path, capsys, monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\nAnd more")

    monkeypatch.setattr(Experiment, "advance", exhausted)
    assert main(["run", *SHORT, "--quiet", "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory: lower --fleet" in line


@pytest.mark.usefixtures("one_thread")
def test_the_fleet_s_benchmark_times_every_run(monkeypatch):
    monkeypatch.setattr(bench, "ROUND", 1)
    monkeypatch.setattr(bench, "_MEAN_VALIDATION", 2)
    stand_in = bench.mid_stream("gdumb", 2, CPU)  # it only stores
    stand_in.class_scores = lambda images: torch.zeros(len(images), 2)
    monkeypatch.setattr(bench, "mid_stream", lambda *_: stand_in)
    monkeypatch.setattr(bench, "now", lambda _: stand_in.batches_seen())  # a batch takes 1 s
    timings = bench.race_fleet(2, 1, CPU, 3, graphs=False)
    assert [(row["runs"], row["seconds"]) for row in timings] == [(1, 1), (3, 1)]
    assert list(bench.gains(timings).values()) == [1]


@pytest.fixture
def make_gpu(request):
    spec = importlib.util.spec_from_file_location("gpu", request.config.rootpath / "tools/gpu.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.usefixtures("one_thread")
def test_make_gpu_stops_in_time_resumes_and_leaves_records(make_gpu, tmp_path, monkeypatch, capsys):
    rows = [row for group in make_gpu.priorities() for row in group]
    names = {*make_gpu.METHODS, *make_gpu.VARIANTS} - {"ranpac"}
    assert len(rows) == len(set(rows)) == 5 * len(names)
    monkeypatch.setattr(make_gpu, "priorities", lambda: [[("er", 0), ("ocar-exact", 1)]])
    ticks = iter(range(10**6))
    monkeypatch.setattr(make_gpu, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    options = tmp_path / "results", tmp_path / "runs", CPU, False, 2
    make_gpu.run_table(*options, deadline=20, benchmark="digits")
    assert "2 runs are left" in capsys.readouterr().out
    assert torch.load(tmp_path / "runs/digits/er/seed0/checkpoint.pt")["progress"]["batches"] == 10
    assert make_gpu.run_table(*options, deadline=math.inf, benchmark="digits") == []
    runs = load_runs(tmp_path / "results")
    assert runs["config.fisher"].tolist()[1] == "exact" and set(runs["eval"]) == {"every"}
    assert len(plots.plot_stability_gap(runs).lines) >= 2


SUITE = """import pytest
@pytest.mark.gpu
def test_graph(): open("calls", "a").write("."); {graph}
@pytest.mark.gpu
def test_fleet(): {fleet}
"""


@pytest.mark.parametrize(
    ("graph", "fleet", "trusted"),
    [
        ("pass", "pass", [True, True]),
        ("pass", "raise KeyboardInterrupt", [True, False]),  # as at the deadline
        ("pytest.skip()", "pytest.skip()", [False, False]),
        ("pass", "pass\nimport absent", [False, False]),
    ],
)
def test_make_gpu_trusts_only_what_passed(make_gpu, tmp_path, monkeypatch, graph, fleet, trusted):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_a.py").write_text(SUITE.format(graph=graph, fleet=fleet))
    (tmp_path / "tests/test_b.py").write_text("import absent")

    def test():
        outcomes = make_gpu.run_tests(tmp_path, tmp_path, CPU, time.monotonic() + 1e4, tmp_path)
        return [make_gpu.is_trusted(feature, outcomes) for feature in ("graph", "fleet")]

    assert test() == trusted
    if all(trusted):  # a pass is kept, but not across an edit or for another card
        assert all(test()) and (tmp_path / "calls").read_text() == "."
        (tmp_path / "tests/test_b.py").write_text("")
        assert all(test()) and (tmp_path / "calls").read_text() == ".."
        monkeypatch.setattr(make_gpu.machine, "hardware", lambda _: {"gpu": "another"})
        assert all(test()) and (tmp_path / "calls").read_text() == "..."


def test_a_sweep_takes_a_fleet_that_broke_the_device_one_run_at_a_time(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "from ocar_repro._gpu.fleet import DeviceFailure\n"
        "def breaks(setup): raise DeviceFailure(DeviceFailure.SIGN)"
    )
    command = ["sweep", *SHORT, "--methods", f"er,{tmp_path}/mine.py:breaks", "--no-probe"]
    assert main([*command, "--fleet", "2", "--jobs", "1", "--out", str(tmp_path / "runs")]) == 1
    assert "1 of 2 runs failed:\n  mine.py:breaks seed 0: CUDA failed" in capsys.readouterr().err
    assert load_runs(tmp_path / "runs")[["method", "engine.fleet"]].values.tolist() == [["er", 1]]


def test_make_gpu_has_the_protocol_of_other_papers(make_gpu):
    config = make_gpu.config_of(("ocar-max-wide", 0), "cifar100")
    protocol = config.protocol
    assert (protocol.tasks, protocol.replay_size, protocol.passes) == (10, 64, 1)
    assert (config.benchmark, config.method.name) == ("cifar100-wide", "ocar-max")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would start")
def test_make_gpu_says_when_there_is_no_gpu(make_gpu, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit, match="needs a CUDA device"):
        make_gpu.main()
