"""Compute and memory budgets: FLOPs, fractions of a pass, and `memory_mb`."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tape import TapeCapture
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ocar_repro import OnlineLearner, Part, Replay, UsageError, report, run, sweep, tune
from ocar_repro._build.assembly import build_learner, build_setup
from ocar_repro._build.config import configure
from ocar_repro._flops import FlopCount
from ocar_repro._gpu.graphs import Graphs
from ocar_repro._report.summary import summarise

CPU = torch.device("cpu")
QUICK = {"quiet": True, "no_probe": True, "threads": 1, "device": "cpu", "eval": "tasks"}
DIGITS = QUICK | {"benchmark": "digits"}


def test_a_run_on_one_layer_has_the_flops_of_a_count_by_hand():
    data = torch.randn(250, 7), torch.arange(250) % 2
    settings = {"tasks": 1, "validation": 0.5, "passes": 3}
    result = run(method="er", data=data, network=nn.Linear(7, 2), set=settings, **QUICK)
    rows = 3 * (10 + 9 * 20)  # of ten batches, the first has nothing to replay
    assert result["train_flops"] == 2 * (2 * 7 * 2) * rows  # forward, and the weight's gradient


def second_batch(method, counter, **settings):
    learner = build_learner(configure("cifar100", method, settings=settings), (32, 32, 3), 4, CPU)
    batch = torch.randint(256, (10, 32, 32, 3), dtype=torch.uint8), torch.arange(10) % 4
    learner.observe(*batch)
    with counter as count:
        learner.observe(*batch)
    return count


def test_our_kernels_count_as_pytorch_s_convolutions(monkeypatch, one_thread):
    ours = second_batch("derpp", FlopCount(), passes=1).flops  # which also evaluates in lanes
    monkeypatch.setenv("OCAR_KERNELS", "none")
    monkeypatch.setattr("ocar_repro._nn.inference.kernel", lambda: None)
    assert ours == second_batch("derpp", FlopCounterMode(display=False), passes=1).get_total_flops()


def test_attention_and_recurrent_layers_count_as_their_products():
    x = torch.randn(2, 3, 8, 16)
    lstm = nn.LSTM(16, 4, batch_first=True)
    with FlopCount() as fused:
        nn.functional.scaled_dot_product_attention(x, x, x)
        lstm(x[0])
    with FlopCounterMode(display=False) as plain, sdpa_kernel(SDPBackend.MATH):
        nn.functional.scaled_dot_product_attention(x, x, x)
    assert fused.flops == plain.get_total_flops() + 2 * 24 * 4 * 4 * (16 + 4)


def test_solves_count_and_work_outside_the_block_does_not():
    matrix = torch.eye(30)
    with FlopCount() as count:
        torch.cholesky_solve(torch.ones(30, 2), torch.linalg.cholesky(matrix))
    matrix @ matrix
    assert count.flops == 30**3 // 3 + 2 * 2 * 30**2


def test_the_curvature_and_a_teacher_add_to_er_s_flops():
    er, ocar, lwf = (run(method=m, **DIGITS)["train_flops"] for m in ("er", "ocar", "er-lwf"))
    assert er < lwf < 1.5 * er < ocar


def test_a_replayed_graph_counts_as_its_eager_step():
    counts = []
    for graphs in (None, Graphs(CPU, TapeCapture(CPU))):
        learner = build_learner(
            configure("digits", "er", settings={"passes": 1.5}), (8, 8, 1), 2, CPU
        )
        object.__setattr__(learner.setup.engine, "graphs", graphs)
        with FlopCount() as count:
            for _ in range(9):
                learner.observe(torch.zeros(10, 8, 8, 1, dtype=torch.uint8), torch.arange(10) % 2)
        counts.append(count.flops)
    assert graphs.replays["_passes"] > 4 and counts[0] == counts[1]


@given(st.integers(1, 500), st.integers(1, 300))
def test_the_first_batches_get_their_share_of_the_passes(hundredths, batches):
    config = configure("digits", "er", settings={"passes": hundredths / 100})
    setup = build_setup(config, (2, 2, 1), 2, CPU)
    assert sum(map(setup.steps, range(batches))) == math.ceil(Fraction(hundredths, 100) * batches)


def test_half_a_pass_halves_the_flops_and_resumes(tmp_path):
    whole, half = (run(method="ocar", set={"passes": p}, **DIGITS) for p in (1.0, 0.5))
    assert whole["config"]["passes"] == 1 and type(whole["config"]["passes"]) is int
    assert half["train_flops"] / whole["train_flops"] == pytest.approx(0.5, abs=0.02)
    for stop in (1, None):
        options = {"set": {"passes": 0.5}, "out": tmp_path, "stop_after_task": stop}
        resumed = run(method="ocar", **options, **DIGITS)
    assert (resumed["acc"], resumed["train_flops"]) == (half["acc"], half["train_flops"])


@pytest.mark.parametrize(
    ("method", "budget"),
    [("er", 0.1), ("derpp", 0.1), ("er-lwf", 0.2), ("ocar", 0.5), ("er-plus", 0.5)],
)
def test_a_learner_fills_its_budget_and_no_more(method, budget):
    result = run(method=method, set={"memory_mb": budget}, **DIGITS)
    assert 0.9 * budget < result["kept_mb"] <= budget


def test_a_budget_changes_nothing_but_the_buffer_s_size(tmp_path):
    for stop in (2, None):
        options = {"set": {"memory_mb": 0.09}, "out": tmp_path, "stop_after_task": stop}
        bounded = run(method="er", **options, **DIGITS)
    plain = run(method="er", set={"memory_size": bounded["config"]["memory_size"]}, **DIGITS)
    assert bounded["test_accuracy"] == plain["test_accuracy"]
    assert len(OnlineLearner.load(tmp_path).classes) == 10


def test_what_cannot_fit_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(
        UsageError, match=r"ocar does not fit in memory_mb=0\.1: it keeps 0\.\d+ MB"
    ):
        run(method="ocar", set={"memory_mb": 0.1}, out=tmp_path / "run", **DIGITS)
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match="memory_size cannot be set too"):
        run(method="er", set={"memory_mb": 1, "memory_size": 5}, **DIGITS)


def test_a_method_that_outgrows_its_budget_gives_no_result():
    class Hoard(Part):
        def end(self, batches):
            self.kept = torch.zeros(10**5 * (batches > 100))

    with pytest.raises(UsageError, match=r"has grown to .* over memory_mb=0\.1"):
        run(
            method=lambda s: Replay(s, 0.1, tracks={"a": Hoard()}), set={"memory_mb": 0.1}, **DIGITS
        )


def test_runs_under_one_budget_share_a_table(tmp_path):
    options = {
        "benchmark": "digits",
        "stop_after_task": 2,
        "quiet": True,
        "set": {"memory_mb": 0.1},
    }
    assert tune("derpp", trials=1, out=tmp_path / "study", **options)
    runs = sweep(["er", "derpp"], out=tmp_path / "runs", tuned=[tmp_path / "study"], **options)
    assert runs["config.memory_size"].nunique() == 2
    (table,) = summarise(tmp_path / "runs")
    assert table.title == "digits, 2 of 5 tasks, memory_mb=0.1"
    assert "Training (GFLOPs)" in (report(tmp_path / "runs") / "report.md").read_text("utf-8")
