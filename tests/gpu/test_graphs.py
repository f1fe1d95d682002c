"""A replayed batch is the eager batch. The CPU replays a tape, and a GPU its own graphs."""

import copy
from abc import ABC

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tape import TapeCapture
from torch import nn
from torch.testing import assert_close

from ocar_repro import Classifier, Replay, on_host, run
from ocar_repro._build.assembly import apply_method, build_learner, build_setup
from ocar_repro._build.config import configure
from ocar_repro._gpu.graphs import Graphs
from ocar_repro._methods import buffer
from ocar_repro._methods.methods import METHODS
from ocar_repro._run import bench

CPU = torch.device("cpu")
OFTEN = {
    "er-lwf": {"teacher_every": 4},
    "ocm": {"teacher_every": 4},
    "lpr": {"refresh_passes": 4},
    "mir": {"replay_size": 3, "candidates": 6},
    "gdumb": {"epochs": 2, "fit_batch_size": 4},
    "derpp": {"logit_weight": 1},
    "er-plus": {"refit_every": 2},
    "er-max": {"filters": 20},
    "ocar-max": {"refresh_every": 2, "filters": 20},
    "ocar": {"refresh_every": 2, "damping_growth": 1e-4},
    "ocar-auto": {"refresh_every": 2},
    "ocar-ace": {"refresh_every": 2},
    "ocar-derpp": {"refresh_every": 2, "logit_weight": 1e-3},
    "ocar-plus": {"refresh_every": 2, "refit_every": 2},
}
EAGER = "onpro", "ranpac", "patch-ridge", "er-ewc", "er-mkd", "mose"
CASES = [(method, OFTEN.get(method, {})) for method in METHODS if method not in EAGER]
CASES += [("ocar", OFTEN["ocar"] | {"fisher": "exact"}), ("ocar", {"refresh_every": 1})]
each_method = pytest.mark.parametrize(("method", "settings"), CASES)


@pytest.fixture
def tapes(monkeypatch):
    monkeypatch.setattr("ocar_repro._nn.engine.capture_on", TapeCapture)
    monkeypatch.setenv("OCAR_KERNELS", "none")  # a tape cannot see them


def small_learner(method, settings, device, graphs, side=16):
    """A convolution with more patches than K-FAC samples, BatchNorm, crops and flips."""
    settings = {"passes": 2, "memory_size": 20} | settings
    config = configure("folder", method, settings=settings)
    setup = build_setup(config, (side, side, 3), 6, device, graphs=graphs)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    model = Classifier(nn.Sequential(*layers, nn.AvgPool2d(side // 2), nn.Flatten()), 16, 6)
    object.__setattr__(setup, "model", model.to(device, memory_format=torch.channels_last))
    learner = apply_method(config, setup)
    if method == "ocm" and device.type == "cpu":
        learner.adam.param_groups[0]["fused"] = True  # the CPU's way to count steps in a tensor
    return learner


def batches(count, side=16, switch=6):
    generator = torch.Generator().manual_seed(0)
    for index in range(count):
        images = torch.randint(256, (10, side, side, 3), dtype=torch.uint8, generator=generator)
        yield images, torch.randint(3, (10,), generator=generator) + 3 * (index >= switch)


def comparable(state):
    if isinstance(state, dict):
        return {k: comparable(v) for k, v in state.items() if not isinstance(v, str | None)}
    return [comparable(item) for item in state] if isinstance(state, list) else state


def assert_replays_the_eager_run(learners, stream, device, **tolerance):
    outputs = [[], []]
    for index, (images, labels) in enumerate(stream):
        for learner, seen in zip(learners, outputs, strict=True):
            seen.append(learner.observe(images.to(device), labels))
            if not learner.scored_at_end_only or index % 7 == 6:
                with torch.no_grad():
                    seen.append(learner.class_scores(images.to(device)))
            if index == 9:
                learner.load_state_dict(copy.deepcopy(learner.state_dict()))
    assert_close(*outputs, **tolerance)
    assert_close(*(comparable(learner.state_dict()) for learner in learners), **tolerance)
    eager, replayed = learners[0].setup.engine.graphs, learners[1].setup.engine.graphs.replays
    assert not eager and replayed["_passes"] + replayed["fit_batch"] >= 12
    assert replayed["extract_features"]


@pytest.mark.usefixtures("tapes", "one_thread")
@each_method
def test_a_replay_gives_the_eager_bits(method, settings):
    learners = [small_learner(method, settings, CPU, graphs) for graphs in (False, True)]
    assert_replays_the_eager_run(learners, batches(24), CPU, rtol=0, atol=0)


@pytest.mark.usefixtures("tapes")
@pytest.mark.parametrize(("method", "settings"), [case for case in CASES if case[0] != "ocm"])
def test_no_tensor_of_the_host_enters_a_graph(method, settings):
    meta = torch.device("meta")
    # A ridge is never in a graph, and its warm-up reads values.
    no_ridge = {"steady": False} if method.endswith("-max") else {}
    learner = small_learner(method, settings | {"passes": 1} | no_ridge, meta, graphs=True)
    for images, labels in batches(8, switch=1):
        learner.observe(images.to(meta), labels)
    learner.class_scores(images.to(meta))
    replays = learner.setup.engine.graphs.replays
    assert replays["_passes"] + replays["fit_batch"]


@pytest.mark.usefixtures("tapes", "one_thread")
def test_the_slim_resnet_is_replayed_too():
    config = configure("cifar100", "ocar", settings={"passes": 1, "replay_size": 2})
    learners = [build_learner(config, (32, 32, 3), 3, CPU, graphs=graphs) for graphs in (0, 1)]
    for images, labels in batches(4, side=32):
        assert_close(*(learner.observe(images, labels) for learner in learners), rtol=0, atol=0)
    assert_close(*(learner.setup.model.state_dict() for learner in learners), rtol=0, atol=0)
    assert learners[1].setup.engine.graphs.replays["_passes"] == 2


@pytest.mark.usefixtures("tapes", "one_thread")
def test_a_buffer_that_grows_is_followed(monkeypatch):
    monkeypatch.setattr(buffer, "_FIRST_SLOTS", 1)
    settings = {"memory_size": 500, "logit_weight": 1}
    learners = [small_learner("derpp", settings, CPU, graphs) for graphs in (False, True)]
    assert_replays_the_eager_run(learners, batches(24), CPU, rtol=0, atol=0)
    assert len(learners[1].setup.memory) == 240


@pytest.mark.gpu
@each_method
def test_on_a_gpu_a_graph_gives_the_eager_result(method, settings):
    device = torch.device("cuda")
    passes, size = (1, 3) if method == "ocm" else (2, 10)  # it has 32 views of each image
    few = {"passes": passes, "batch_size": size, "memory_size": 20, "replay_size": 4}
    config = configure("cifar100", method, settings=few | settings)
    stream = ((x[:size], y[:size]) for x, y in batches(24, 32))
    with bench.ready(device):
        learners = [build_learner(config, (32, 32, 3), 6, device, graphs=g) for g in (0, 1)]
        if method == "ocm":  # Adam rounds differently when it counts its steps on the device
            learners[0].adam.param_groups[0]["capturable"] = True
        try:
            assert_replays_the_eager_run(learners, stream, device, rtol=1e-4, atol=1e-5)
        finally:
            learners[1].setup.engine.graphs.forget()


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=30))
def test_any_order_of_decisions_asks_the_host_once_and_in_order(decisions):
    def outputs(graphs):
        asked = []

        def ask(position):
            asked.append(position)
            size = decisions[asked.count(0) - 1][position]
            return torch.full((size,), len(asked), dtype=(torch.int16, torch.float64)[position])

        def step(x):
            first = on_host(lambda: ask(0), CPU)
            return x + first.sum() + (on_host(lambda: ask(1), CPU).sum() if len(first) else 0)

        return [graphs(step, torch.tensor(n / 2)) for n in range(len(decisions))], asked

    assert_close(outputs(Graphs(CPU, TapeCapture(CPU))), outputs(lambda step, x: step(x)))


def counting(setup, *, declared: bool = False, asks: bool = True):
    """Its loss grows with a counter of its own."""
    count = [0]

    def tick():
        count[0] += 1
        return torch.tensor(count[0] / 100)

    def loss(step):
        weight = on_host(tick, step.logits.device) if asks else float(tick())
        return weight * F.cross_entropy(step.logits, step.labels)

    return Replay(setup, 0.1, loss, capturable=declared)


@pytest.mark.usefixtures("tapes")
def test_a_user_s_method_is_replayed_only_if_it_says_so():
    options = {"benchmark": "digits", "method": counting, "stop_after_task": 1, "quiet": True}
    options |= {"graphs": True, "no_probe": True, "eval": "every", "device": "cpu"}
    eager, replayed = (run(**options, set={"declared": declared}) for declared in (False, True))
    assert not eager["engine"]["graphs"] and replayed["engine"]["replayed_batches"] > 15
    assert eager["aaa"] == replayed["aaa"]
    with pytest.raises(ValueError, match=r"could not be captured.*Without --graphs"):
        run(**options, set={"declared": True, "asks": False})


def test_a_step_that_hides_a_decision_is_refused():
    calls, graphs = [], Graphs(CPU, TapeCapture(CPU))

    def step(x):
        calls.append(x)
        return x * on_host(lambda: 2) if len(calls) == 1 else x

    graphs(step, torch.ones(1))
    with pytest.raises(ValueError, match="must go through on_host"):
        graphs(step, torch.ones(1))


@pytest.mark.usefixtures("tapes")
def test_the_graphs_of_past_class_counts_are_dropped():
    learner, alive = small_learner("er", {}, CPU, graphs=True), []
    for images, labels in batches(9):
        learner.observe(images, labels)
        alive.append(learner.setup.engine.graphs.capture.alive)
    assert alive[5:] == [1, 0, 1, 1]


def test_no_built_in_method_overrides_an_underscore_name():
    private = {name for name in dir(Replay) if name[0] == "_" and name[:2] != "__"} - set(dir(ABC))
    for method in METHODS:
        kind = type(build_learner(configure("digits", method), (8, 8, 1), 10, CPU))
        if issubclass(kind, Replay):
            assert [name for name in private if getattr(kind, name) != getattr(Replay, name)] == []
