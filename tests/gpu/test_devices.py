"""Meta tensors hold no values, so a step that runs on them never reads one back to the host."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ocar_repro import choose_device, run
from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._cpu.compiler import compile_c
from ocar_repro._methods.methods import METHODS
from ocar_repro._nn.engine import Engine
from ocar_repro._run import bench
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.request import load_data


def tensors_in(state):
    if isinstance(state, dict):
        return [t for key, value in state.items() if key != "random" for t in tensors_in(value)]
    if isinstance(state, list):
        return [t for value in state for t in tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []


def trained(benchmark, method, device, batches=2, **settings):
    shape = (32, 32, 3) if benchmark == "cifar100" else (8, 8, 1)
    config = configure(benchmark, method, settings={"passes": 1} | settings)
    learner, generator = build_learner(config, shape, 10, torch.device(device)), torch.Generator()
    for index in range(batches):
        images = torch.randint(256, (10, *shape), dtype=torch.uint8, generator=generator)
        loss = learner.observe(images.to(device), torch.arange(10) % 3 + 3 * (index > 0))
    return learner, loss


WITH_PATCHES = "er-max", "ocar-max", "patch-ridge"
# OnPro reads its prototypes back, to choose what to replay.
NEVER_WAIT = [method for method in METHODS if method not in ("onpro", *WITH_PATCHES)]


@pytest.mark.parametrize(
    ("benchmark", "method"),
    [("cifar100", "ocar"), ("cifar100", "lpr"), *[("digits", m) for m in NEVER_WAIT]],
)
def test_a_batch_stays_on_the_device_and_never_waits(benchmark, method):
    exact = {"fisher": "exact"} if method == "ocar" and benchmark == "digits" else {}
    eager = {"lpr": {"refresh_passes": 1}, "ocm": {"teacher_every": 1}, "mir": {"replay_size": 2}}
    eager["er-lwf"] = eager["ocm"]
    learner, loss = trained(benchmark, method, "meta", 3, **exact | eager.get(method, {}))
    state = learner.state_dict()
    placed = [loss, state["memory"]["images"], *tensors_in(state["model"])]
    curvature = tensors_in(state.get("preconditioner"))
    assert bool(curvature) == method.startswith(("ocar", "lpr", "er-foof"))
    assert all(tensor.is_meta for tensor in placed + curvature)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("method", WITH_PATCHES)
def test_a_patch_ridge_never_waits_after_its_warm_up(method, monkeypatch):
    warm, _ = trained("digits", method, "cpu", batches=26)
    monkeypatch.setattr("ocar_repro._methods.predictors.ensemble.is_new", lambda _: True)
    config = configure("digits", method, settings={"passes": 1})
    learner = build_learner(config, (8, 8, 1), 10, torch.device("meta"))
    learner.load_state_dict(warm.state_dict())
    images = torch.empty(10, 8, 8, 1, dtype=torch.uint8, device="meta")
    assert learner.observe(images, torch.arange(10) % 7).is_meta
    assert learner.class_scores(images).is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_cuda_learns_what_the_cpu_does(method):
    few = {"replay_size": 2} if method in ("ocm", "onpro") else {}  # each has 32 views
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        learners = [trained("cifar100", method, device, **few)[0] for device in ("cpu", "cuda")]
    cpu, cuda = (
        learner.setup.model.state_dict()
        if learner.has_network
        else learner.classifier.ridge.weights
        for learner in learners
    )
    # On one CPU, a change in the last bits of its first weights moves OCAR-DER++ by over 5e-3.
    atol = 1e-2 if method == "ocar-derpp" else 5e-3
    assert_close(cuda, cpu, rtol=0.02, atol=atol, check_device=False)


@pytest.mark.gpu
def test_cuda_benchmark_runs():
    device = torch.device("cuda")
    table = bench.summarise(bench.race(bench.our_contenders(5, device), 5, 1, device))
    assert len(table) == 7 and (table["ms a batch"] > 0).all()


@pytest.mark.gpu
@pytest.mark.real_data
def test_half_precision_scores_within_a_tenth_of_a_point():
    config, device = configure("cifar100", "er", eval="tasks"), torch.device("cuda")
    experiment = Experiment(config, load_data(config, None), device, 1, tested=False)
    while not experiment.is_finished:
        experiment.advance()
    rows = torch.cat(experiment.tasks[0].batches)
    images, labels = experiment.train[0][rows], experiment.train[1][rows]
    learner, accuracies = experiment.learner, []
    for half in (True, False):
        learner.setup = replace(learner.setup, engine=Engine(half=half))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            guesses = [learner.predict(images.roll(shift, 2)) for shift in range(-2, 3)]
        accuracies.append(100 * (torch.stack(guesses) == labels).float().mean())
    assert accuracies[1] > 40 and abs(accuracies[0] - accuracies[1]) < 0.1


def test_half_precision_rounds_the_features_and_returns_float32():
    learner, _ = trained("cifar100", "er", "cpu", batches=1)
    images, features = torch.randint(256, (2, 32, 32, 3)).byte(), learner.setup.model.features
    full = learner.evaluate_network(features, images)
    learner.setup = replace(learner.setup, engine=Engine(half=True))
    half = learner.evaluate_network(features, images)
    assert half.dtype == torch.float32 and 0 < (half - full).norm() < 0.01 * full.norm()


def test_a_card_without_kernels_gives_way_to_the_cpu_in_one_line(monkeypatch, capsys):
    def ones(*sizes, device):
        raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert choose_device().type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert "Using the CPU" in line and "no kernel image" in line
    with pytest.raises(ValueError, match="'cuda' is not available"):
        choose_device("cuda")


def test_no_kernel_is_compiled_on_windows(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    monkeypatch.setattr("subprocess.run", lambda *_, **__: pytest.fail("a compiler was started"))
    assert compile_c("int one(void) { return 1; }") is None


def test_failed_factorisations_reach_the_record(monkeypatch):
    def failing(matrix):
        return matrix, torch.ones(len(matrix), dtype=torch.int32)

    options = {"benchmark": "digits", "stop_after_task": 1, "no_probe": True, "quiet": True}
    options |= {"set": {"refresh_every": 1, "lr": 1e-3}, "device": "cpu", "eval": "tasks"}
    assert run(**options)["engine"]["failed_factorisations"] == 0
    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    count = run(**options)["engine"]["failed_factorisations"]
    assert count >= 20 * 6 and count % 6 == 0  # two factors for each of three layers, each batch
