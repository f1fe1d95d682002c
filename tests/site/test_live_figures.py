"""The arithmetic of the site's live figures, run by Node.js, against the package's."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from ocar_repro import Classifier, Memory, Ocar, Replay, Setup, Views
from ocar_repro._cpu.bands import Symmetric
from ocar_repro._curvature.kronecker import shifted_inverse

LIVE, CPU = Path(__file__).parents[2] / "nbs/live", torch.device("cpu")
pytestmark = [
    pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js"),
    pytest.mark.usefixtures("float64"),
]


def node(body, **values):
    """What the JavaScript `body` returns, as tensors. It sees the modules as M and L."""
    script = 'import * as M from "./maths.mjs"; import * as L from "./learner.mjs";'
    script += "".join(f"const {name} = {json.dumps(value)};" for name, value in values.items())
    script += f"console.log(JSON.stringify((() => {{ {body} }})()));"
    command = ["node", "--input-type=module"]
    printed = subprocess.check_output(command, input=script, cwd=LIVE, text=True)
    return [torch.tensor(part, dtype=torch.float64) for part in json.loads(printed)]


@pytest.mark.parametrize(("centre", "level"), [([0.3, 0.35], 0.15), ([-1.2, 1.7], 0.005)])
def test_the_contours_are_those_of_the_kl_and_of_its_hessian(centre, level):
    body = "return [M.equalKl(c, level), M.ellipse(M.gaussianFisher(c), c, level)]"
    (contour, ellipse), centre = node(body, c=centre, level=level), torch.tensor(centre)

    def kl(other):
        return kl_divergence(Normal(*centre), Normal(*other))

    steps, levels = ellipse - centre, torch.full((96,), level)
    assert_close(kl(contour.T), levels)
    assert_close((steps @ hessian(kl, centre) * steps).sum(1) / 2, levels)


@pytest.mark.parametrize("damping", [0.001, 1.0, 1000.0])
def test_the_damped_step_is_the_package_s_and_every_road_ends_at_the_minimum(damping):
    body = "return [M.OLD, M.NEW, M.dampedStep([0.2, -0.1], tau), M.road(tau).at(-1)]"
    old, new, step, end = node(body, tau=damping)
    theta, goal = torch.tensor([0.2, -0.1]), torch.tensor([1.0, -1.0])
    fisher = Symmetric.of(((new + 5 * old) / 2)[None])
    (inverse,) = shifted_inverse(fisher, torch.tensor([damping])).dense()
    assert_close(step, -inverse @ (new @ (theta - goal) + old @ theta) / 2)
    assert_close(end, torch.linalg.solve(new + old, new @ goal), atol=0.01, rtol=0)


@pytest.mark.parametrize("damping", [0.0, 5.0])
def test_the_readout_is_the_old_loss_on_the_exact_flow(damping):
    old, new, ours = node("return [M.OLD, M.NEW, M.oldLossHalfway(tau)]", tau=damping)
    goal = torch.tensor([1.0, -1.0])
    rate = torch.linalg.solve(new + 5 * old + 2 * damping * torch.eye(2), new + old)
    end = torch.linalg.solve(new + old, new @ goal)
    times = torch.linspace(0, 5 * (1 + damping), 20_000)
    path = end - torch.linalg.matrix_exp(-times[:, None, None] * rate) @ end
    new_loss = ((path - goal) @ new * (path - goal)).sum(1)
    theta = path[new_loss < new_loss[0] / 2][0]
    assert_close(ours, theta @ old @ theta / 2, rtol=0.01, atol=0)


@pytest.mark.parametrize("damping", [None, 0.003, 0.1])
def test_the_racers_take_the_package_s_steps_through_three_tasks(damping):
    model = Classifier(nn.Sequential(nn.Linear(2, 16), nn.Tanh()), 16, 6)

    def layers():
        both = model.features[0], model.head
        return [torch.cat([layer.weight, layer.bias[:, None]], 1).detach() for layer in both]

    x, y = torch.randn(24, 2), torch.arange(24) % 2 + torch.arange(24) // 8 * 2
    ours = node(
        """const learner = new L.Learner(layers, 0.1, damping);
        for (let n = 0; n < 24; n += 4) learner.step(all.slice(n, n + 4), all.slice(0, n));
        return [...learner.layers, all.map(({ x }) => learner.predict(x))]""",
        layers=[layer.tolist() for layer in layers()],
        damping=damping,
        all=[{"x": point, "y": label} for point, label in zip(x.tolist(), y.tolist(), strict=True)],
    )
    memory = Memory(99, (2,), CPU, torch.Generator(), x.dtype)
    setup = Setup(
        model, memory, Views([0], [1], 0, False, CPU), 1, 99, 1, lambda _: torch.Generator()
    )
    options = {"damping_growth": 0, "classes_per_task": 2, "fisher": "exact", "refresh_every": 1}
    learner = Replay(setup, 0.1, preconditioner=damping and Ocar(setup, damping, **options))
    for batch in zip(x.split(4), y.split(4), strict=True):
        learner.observe(*batch)
    assert_close(ours, [*layers(), learner.predict(x).double()])


@pytest.mark.parametrize("size", [0, 8, 30])
def test_the_race_s_memory_is_shared_out_as_the_package_s(size):
    body = """const race = new L.Race({ rate: 0.1, damping: 0.1, memorySize: size, seed: 0 });
        while (!race.isOver) race.advance();
        return [race.memory.map(({ y }) => y)]"""
    memory = Memory(size, (), CPU, torch.Generator())
    memory.offer(torch.zeros(600).byte(), torch.arange(600) % 6, classes=6)
    assert node(body, size=size)[0].tolist() == sorted(memory.labels.tolist())
