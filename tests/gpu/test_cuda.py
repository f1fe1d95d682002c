"""What a first use of a GPU meets. `make test` runs this on the pretend device."""

import copy
import gc
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ocar_repro import KFAC, OCAROptimizer, OnlineLearner, run
from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._gpu import precision
from ocar_repro._gpu.fleet import DeviceFailure, round_robin
from ocar_repro._gpu.graphs import Graphs, capture_on
from ocar_repro._gpu.streams import on_stream, own_stream
from ocar_repro._methods.methods import METHODS
from ocar_repro._run import sizes
from ocar_repro._run.request import load_data
from ocar_repro.cli import main

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_thread")]
CUDA = torch.device("cuda")
OFTEN = {
    "gdumb": {"epochs": 2, "fit_batch_size": 5},
    "lpr": {"refresh_passes": 2},
    "mir": {"replay_size": 2},
    "er-lwf": {"teacher_every": 2},
    "ocm": {"teacher_every": 2, "replay_size": 4},
    "onpro": {"first_task_batches": 2, "replay_size": 4},
}


def pictures(n=60):
    generator, y = torch.Generator().manual_seed(0), torch.arange(n) * 4 // n
    patterns = torch.randint(192, (4, 3, 8, 8), generator=generator)
    return (patterns[y] + torch.randint(64, (n, 3, 8, 8), generator=generator)).byte(), y


def cnn(classes=1):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AvgPool2d(3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, classes))


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Watching(TorchDispatchMode):
    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.look(op, [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)])
        return result


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "iid"])  # which is ER
def test_each_method_runs_and_resumes_on_the_other_device(method, graphs, tmp_path):
    settings = {"passes": 1, "tasks": 4, "batch_size": 4, "memory_size": 20, "freeze": False}
    options = {"data": pictures(80), "method": method, "set": settings | OFTEN.get(method, {})}
    options |= {"out": tmp_path, "quiet": True, "no_probe": True, "graphs": graphs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if graphs else "error", UserWarning)
        for tasks, device in [(1, None), (2, "cpu"), (4, None)]:
            result = run(**options, stop_after_task=tasks, device=device)
            assert result["hardware"]["device"] == (device or "cuda") and result["tasks"] == tasks
    assert result["engine"]["graphs"] == (
        graphs and method not in ("onpro", "ranpac", "patch-ridge", "er-ewc", "er-mkd", "mose")
    )


# OnPro reads its prototypes back, to choose what to replay.
@pytest.mark.parametrize("method", [name for name in METHODS if name != "onpro"])
def test_a_batch_reads_nothing_back(method):
    config = configure("folder", method, settings={"passes": 1} | OFTEN.get(method, {}))
    learner = build_learner(config, (8, 8, 3), 4, CUDA, network=cnn)
    x, y = pictures()
    batches = list(zip(x.permute(0, 2, 3, 1).contiguous().cuda().split(6), y.split(6), strict=True))
    if method in ("er-max", "ocar-max", "patch-ridge"):  # a warm-up fits the filters on the host
        learner.observe(batches[0][0].repeat(43, 1, 1, 1), batches[0][1].repeat(43))
    with never_waiting():
        losses = [learner.observe(*batch) for batch in batches]
        with pytest.raises(RuntimeError, match="synchronizing"):
            float(losses[0])
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("method", ["ocar-auto", "ocar-max", "ranpac", "patch-ridge", "regression"])
def test_the_online_learner_agrees_with_the_cpu_and_moves_there(method, tmp_path):
    x, y = pictures()
    method, y = ("ocar-auto", y + 0.5) if method == "regression" else (method, y)
    on_cpu, on_card = OnlineLearner(cnn(), method), OnlineLearner(cnn().cuda(), method)
    on_cpu.observe(x, y), on_card.observe(x.cuda(), y.cuda())
    on_card.save(tmp_path / "card.pt"), on_cpu.save(tmp_path / "cpu.pt")
    moved = OnlineLearner.load(tmp_path / "card.pt", cnn())
    back = OnlineLearner.load(tmp_path / "cpu.pt", cnn(), device="cuda")
    assert on_card.predict(x.cuda()).is_cuda and on_card.predict(x).is_cpu
    scores = []
    for learner in (on_cpu, on_card, moved, back):
        learner.observe(x[::6], y[::6])
        scores.append((learner.predict if y.is_floating_point() else learner.predict_proba)(x))
    assert_close(scores[1:], scores[:1] * 3, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "method", ["ocar-auto", "ocar-max", "er-plus", "scr", "ranpac", "patch-ridge", "regression"]
)
def test_an_export_predicts_as_the_learner_and_needs_no_gpu(method):
    x, y = pictures()
    method, y = ("ocar-auto", y + 0.5) if method == "regression" else (method, y)
    learner = OnlineLearner(cnn().cuda(), method)
    learner.observe(x, y)
    module = learner.export()

    def look(op, tensors):
        assert not any(t.is_cuda for t in tensors), op

    with Watching(look):
        scores = module(x)
    if y.is_floating_point():
        assert_close(scores[:, 0], learner.predict(x), atol=0.01, rtol=0)
    else:
        assert_close(scores.softmax(1), learner.predict_proba(x), atol=0.01, rtol=0)


def test_kfac_agrees_with_the_cpu_whatever_the_switch(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    (x, y), steps, seen = pictures(), [], set()

    def look(op, _):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            seen.add(torch.backends.cuda.matmul.fp32_precision)

    for device in ("cpu", "cuda"):
        kfac = KFAC(model := cnn(4).to(device), damping=0.1, seed=0)
        logits = model(x.to(device) / 255)
        F.cross_entropy(logits, y.to(device)).backward(retain_graph=True)
        seen.clear()
        with Watching(look):
            kfac.update(logits), kfac.precondition()
        steps.append([p.grad.cpu() for p in model.parameters()])
    assert seen == {"ieee"} and torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert_close(*steps, atol=0.01, rtol=0.05)


def test_the_demo(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [float(row[1]) > 80 for row in rows if row[0] in ("ER", "OCAR")] == [True, True]
    assert '"device": "cuda"' in (tmp_path / "ocar/result.json").read_text()


def test_a_token_out_of_range_never_reaches_the_device(tmp_path):
    model = nn.Sequential(nn.EmbeddingBag(5, 3), nn.Linear(3, 2))
    learner, x = OnlineLearner(copy.deepcopy(model).cuda()), torch.arange(40).view(20, 2) % 5
    learner.observe(x, y := x[:, 0] % 2)
    for wrong in (x + 1, x - 1):
        for call, arguments in [(learner.observe, (wrong, y)), (learner.predict, (wrong,))]:
            with pytest.raises(ValueError, match="rows 0 to 4"):
                call(*arguments)
        with pytest.raises(ValueError, match="rows 0 to 4"):
            run(data=(wrong, y), network=model, quiet=True)
    learner.save(tmp_path / "learner.pt")


@pytest.mark.parametrize("method", [*METHODS, "regression"])
def test_no_float64_goes_to_a_device_that_has_none(method, monkeypatch):
    monkeypatch.setattr(precision, "_WITHOUT_FLOAT64", {"cuda"})
    x, y = pictures(24)
    method, y = ("ocar-auto", y + 0.5) if method == "regression" else (method, y)

    def look(op, tensors):
        assert not any(t.is_cuda and t.dtype == torch.float64 for t in tensors), op

    learner = OnlineLearner(cnn().cuda(), method, passes=1, **OFTEN.get(method, {}))
    with Watching(look):
        learner.observe(x, y)
        assert learner.predict(x).shape == y.shape


def test_learners_with_graphs_never_share_a_stream():
    kept = OnlineLearner(nn.Linear(2, 2), device="cuda", graphs=True)
    for _ in range(40):
        other = OnlineLearner(nn.Linear(2, 2), device="cuda", graphs=True)
        assert other._stream.stream_id != kept._stream.stream_id
    other.observe(torch.randn(200, 2), [0, 1] * 100)
    capture = other._builder.engine.graphs.capture
    assert capture.graphs
    del other
    assert not capture.graphs
    with pytest.raises(ValueError, match=r"streams of cuda.* are in use"):
        [OnlineLearner(nn.Linear(2, 2), device="cuda", graphs=True) for _ in range(32)]
    gc.collect()


def test_a_failed_capture_drops_every_graph_and_names_its_cause():
    def waits(x):
        return x * x.item()

    graphs, x = Graphs(CUDA, capture_on(CUDA)), torch.tensor(2.0)
    with own_stream(CUDA) as stream, on_stream(stream):
        assert [graphs(torch.neg, x) for _ in range(3)] == [-2] * 3 and graphs.capture.graphs
        graphs(waits, x)
        with pytest.raises(ValueError, match=r"captured \(.*(capturing|cannot be captured)"):
            graphs(waits, x)
        assert not graphs.capture.graphs and graphs(torch.neg, x) == -2


def test_a_broken_device_stops_the_fleet_unsaved_and_blames_no_run(monkeypatch):
    saved = []

    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nAnd more")

    def steps(fails):
        try:
            yield
            if fails:
                monkeypatch.setattr(torch.cuda, "synchronize", broken)
                broken()
            yield
        except GeneratorExit:
            saved.append(fails)

    with pytest.raises(DeviceFailure, match=r"illegal memory access was encountered\)"):
        next(round_robin([(CUDA, steps(fails)) for fails in (False, True, False)]))
    assert not saved


def test_a_table_with_outliers_scores_as_on_the_cpu():
    generator, y = torch.Generator().manual_seed(0), torch.arange(400) % 4
    x = torch.randn(400, 4, generator=generator) + 4 * torch.eye(4)[y]
    x[::40, 0] = 1e7  # beyond float16
    options = {"data": (x, y), "method": "ocar-max", "quiet": True, "no_probe": True}
    on_cpu, on_card = (run(**options, eval="tasks", device=device) for device in ("cpu", "cuda"))
    assert on_card["engine"]["evaluation_precision"] == "as in training"
    assert on_card["acc"] == pytest.approx(on_cpu["acc"], abs=3) and on_cpu["acc"] > 85


@pytest.mark.parametrize(
    ("side", "dtype", "half"),
    [(32, torch.uint8, True), (32, torch.float32, False), (8, torch.uint8, False)],
)
def test_half_precision_is_for_8_bit_images_on_our_resnets(side, dtype, half):
    learner = build_learner(configure("tensors", "er"), (side, side, 3), 4, CUDA, dtype=dtype)
    assert learner.setup.engine.half == half


def test_predictions_are_uploaded_and_made_in_chunks_sized_after_resizing():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4)).cuda()
    learner, largest = OnlineLearner(network, "er", input_size=128), {}
    learner.observe(*pictures(10))

    def look(_, tensors):
        for tensor in (t for t in tensors if t.is_cuda and t.ndim == 4):
            largest[tensor.dtype] = max(largest.get(tensor.dtype, 0), len(tensor))

    with Watching(look):
        learner.predict(pictures(4200)[0])
    assert largest == {torch.uint8: 4096, torch.float32: 2**24 // (3 * 128 * 128)}


@pytest.mark.parametrize("fits", [False, True])
def test_images_on_disk_move_to_a_card_that_has_room(fits, png_tree, monkeypatch):
    monkeypatch.setattr("ocar_repro._data.storage._LARGEST_IN_MEMORY", 0)
    dataset = load_data(configure("folder", "er"), png_tree)
    images = dataset.train_inputs[torch.arange(24)]
    monkeypatch.setattr(sizes, "memory_of", lambda _: 10 * images.nbytes + (1 if fits else -1))
    assert sizes.on_device(dataset, torch.device("cpu")).train_inputs is dataset.train_inputs
    moved = sizes.on_device(dataset, CUDA).train_inputs[torch.arange(24)]
    assert moved.is_cuda == fits and moved.cpu().equal(images)


def test_the_optimiser_and_its_readings_agree_with_the_cpu_and_move_there():
    def learn(model, optimizer):
        logits = model(x.to(model[0].weight))
        optimizer.update(logits, new=4)
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.arange(8, device=logits.device) % 4).backward()
        optimizer.step()
        v = dict(model.named_parameters())
        return [*v.values(), optimizer.kfac.quadratic(v), optimizer.kfac.logdet()]

    x, on_cpu = torch.randn(8, 300), nn.Sequential(nn.Linear(300, 4))
    learn(on_cpu, first := OCAROptimizer(on_cpu, 0.1, 2))
    on_card = copy.deepcopy(on_cpu).cuda()
    (second := OCAROptimizer(on_card)).load_state_dict(first.state_dict())
    options = {"check_device": False, "rtol": 1e-3, "atol": 1e-4}
    v = dict(on_cpu.named_parameters())
    solved = second.kfac.solve({name: p.cuda() for name, p in v.items()})
    assert_close(solved, first.kfac.solve(v), **options)
    assert_close(learn(on_card, second), learn(on_cpu, first), **options)
    first.load_state_dict(second.state_dict())
    assert_close(learn(on_cpu, first), learn(on_card, second), **options)
