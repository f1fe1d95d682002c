"""The models that users bring. Each is held to a simpler twin that must get the same update."""

import copy

import pytest
import torch
import torch.nn.functional as F
from oracles import Net, dense_solve, factors, flat, gradients, labels_for, mlp, raw_step, step
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from ocar_repro import KFAC
from ocar_repro._cpu.bands import Symmetric
from ocar_repro._curvature.kronecker import shifted_inverse


def assert_same_values(ours, theirs):
    assert_close([g.flatten() for g in ours.values()], [g.flatten() for g in theirs.values()])


@pytest.mark.usefixtures("float64")
class TestTwins:
    @pytest.mark.parametrize("fisher", ["exact", "probe"])
    @pytest.mark.parametrize(
        ("layer", "shape"),
        [
            (lambda: nn.Linear(4, 4), (5, 4)),
            (lambda: nn.Linear(4, 4), (5, 3, 4)),
            (lambda: nn.Conv1d(4, 4, 3, padding=1), (5, 4, 4)),
            (lambda: nn.Conv1d(4, 4, 3, padding=1), (4, 4)),
        ],
    )
    def test_in_place_activation_and_residual(self, layer, shape, fisher):
        layers, x = {"a": layer(), "b": layer(), "head": nn.Linear(4, 3)}, torch.randn(shape)
        in_place = Net(lambda m, x: m.head(m.b(h := m.a(x).relu_()).add_(h).relu_()), **layers)
        plain = Net(lambda m, x: m.head((m.b(h := m.a(x).relu()) + h).relu()), **layers)
        assert_close(step(in_place, x, fisher=fisher), step(plain, x, fisher=fisher))

    def test_input_overwritten_where_autograd_allows_it(self):
        layers = {"a": nn.Conv1d(2, 2, 1), "b": nn.Conv1d(2, 2, 3, 1, 1, padding_mode="circular")}
        in_place = Net(lambda m, x: (h := m.a(x)).add_(m.b(h)).flatten(1), **layers)
        plain = Net(lambda m, x: ((h := m.a(x)) + m.b(h)).flatten(1), **layers)
        x = torch.randn(3, 2, 4)
        assert_close(step(in_place, x), step(plain, x))

    @pytest.mark.parametrize("channels", [(4, 8, 2), (4, 4, 4)])
    def test_groups_are_separate_convolutions(self, channels):
        inputs, outputs, groups = channels
        conv, head = nn.Conv2d(inputs, outputs, 3, groups=groups), nn.Linear(outputs * 4, 3)
        parts = nn.ModuleList(
            nn.Conv2d(inputs // groups, outputs // groups, 3) for _ in range(groups)
        )
        for part, w, b in zip(
            parts, conv.weight.chunk(groups), conv.bias.chunk(groups), strict=True
        ):
            part.load_state_dict({"weight": w, "bias": b})

        def apart(m, x):
            pieces = [part(piece) for part, piece in zip(m.parts, x.chunk(groups, 1), strict=True)]
            return m.head(torch.cat(pieces, 1).flatten(1))

        x = torch.randn(5, inputs, 4, 4)
        ours = step(nn.Sequential(conv, nn.Flatten(), head), x)
        theirs = step(Net(apart, parts=parts, head=head), x)
        for kind in ("weight", "bias"):
            assert_close(
                ours[f"0.{kind}"], torch.cat([theirs[f"parts.{i}.{kind}"] for i in range(groups)])
            )

    @pytest.mark.filterwarnings("ignore:Using padding='same'")
    @pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
    def test_padding_is_explicit_padding(self, mode):
        padded, plain = (
            nn.Conv2d(2, 3, (2, 3), padding="same", padding_mode=mode),
            nn.Conv2d(2, 3, (2, 3)),
        )
        plain.load_state_dict(padded.state_dict())
        x, tail = torch.randn(3, 2, 4, 4), [nn.Flatten(), nn.Linear(48, 3)]
        explicit = F.pad(x, (1, 1, 0, 1), "constant" if mode == "zeros" else mode)
        assert_close(
            step(nn.Sequential(padded, *tail), x), step(nn.Sequential(plain, *tail), explicit)
        )

    @pytest.mark.parametrize("fisher", ["exact", "probe"])
    @pytest.mark.parametrize("positions", [6, 500])
    def test_linear_over_positions_is_a_pointwise_convolution(self, fisher, positions):
        linear, conv, head = nn.Linear(8, 4), nn.Conv1d(8, 4, 1), nn.Linear(4, 3)
        conv.load_state_dict({"weight": linear.weight[..., None], "bias": linear.bias})
        x = torch.randn(5, positions, 8)
        ours = step(
            Net(lambda m, x: m.head(m.a(x).tanh().mean(1)), a=linear, head=head), x, fisher=fisher
        )
        twin = Net(lambda m, x: m.head(m.a(x.mT).tanh().mean(2)), a=conv, head=head)
        assert_same_values(ours, step(twin, x, fisher=fisher))

    def test_channels_last(self):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 3))
        x, twin = (
            torch.randn(4, 2, 3, 3),
            copy.deepcopy(model).to(memory_format=torch.channels_last),
        )
        assert_close(step(twin, x.contiguous(memory_format=torch.channels_last)), step(model, x))

    def test_a_layer_called_twice_or_a_shared_weight_is_one_layer_over_two_positions(self):
        a, b, head = nn.Linear(3, 4, bias=False), nn.Linear(3, 4, bias=False), nn.Linear(8, 3)
        b.weight, x = a.weight, torch.randn(5, 2, 3)
        once = Net(lambda m, x: m.head(m.a(x).flatten(1).tanh()), a=a, head=head)

        def twice(m, x):
            return m.head(torch.cat([m.a(x[:, 0]), m.b(input=x[:, 1])], 1).tanh())

        assert_close(step(Net(twice, a=a, b=a, head=head), x), step(once, x))
        assert_close(step(Net(twice, a=a, b=b, head=head), x), step(once, x))

    def test_a_shared_weight_with_two_biases(self):
        a, b, joint, x = (
            nn.Linear(3, 4),
            nn.Linear(3, 4),
            nn.Linear(5, 4, bias=False),
            torch.randn(5, 2, 3),
        )
        b.weight = a.weight
        joint.weight.data = torch.column_stack([a.weight, a.bias, b.bias]).detach()
        ours = step(Net(lambda m, x: m.a(x[:, 0]).tanh() * m.b(x[:, 1]).tanh(), a=a, b=b), x)
        marked = torch.cat([x, torch.eye(2).expand(5, 2, 2)], 2)
        theirs = step(Net(lambda m, x: m.a(x).tanh().prod(1), a=joint), marked)
        assert_close(flat(a, ours.values()), theirs["a.weight"])

    @pytest.mark.parametrize("how", ["list", "cat", "accumulate"])
    def test_a_batch_in_two_parts(self, how):
        model, x = mlp(3, 4, 3), torch.randn(6, 3)
        whole, kfac = step(model, x), KFAC(model, fisher="exact")
        model.zero_grad()
        if how != "accumulate":
            parts = [model(x[:4]), model(x[4:])]
            kfac.update(parts if how == "list" else torch.cat(parts))
            F.cross_entropy(torch.cat(parts), labels_for(x)).backward()
        for part in x.split(4) if how == "accumulate" else ():
            kfac.update(logits := model(part))
            (F.cross_entropy(logits, labels_for(part), reduction="sum") / 6).backward()
        kfac.precondition()
        assert_close(gradients(model), whole)

    def test_an_unused_layer_is_skipped(self):
        body, x = mlp(3, 4, 3), torch.randn(5, 3)
        model = Net(lambda m, x: m.body(x), body=body, spare=nn.Linear(2, 2))
        kfac = KFAC(model, fisher="exact")
        assert_same_values(step(model, x, kfac), step(body, x))
        assert model.spare.weight.grad is None and "reaches them: spare" in repr(kfac)

    @pytest.mark.parametrize("fisher", ["exact", "probe"])
    @pytest.mark.parametrize("fill", [-torch.inf, -1000])
    def test_masked_rows_are_a_smaller_head(self, fill, fisher):
        wide, narrow, x = nn.Linear(4, 9), nn.Linear(4, 3), torch.randn(5, 4)
        narrow.load_state_dict({"weight": wide.weight[:3], "bias": wide.bias[:3]})
        masked = Net(lambda m, x: m.head(x).masked_fill(torch.arange(9) >= 3, fill), head=wide)
        ours = flat(wide, step(masked, x, fisher=fisher).values())
        assert_close(ours[:3], flat(narrow, step(narrow, x).values()))
        assert (ours[3:] == 0).all()

    @pytest.mark.parametrize("frozen", ["weight", "bias"])
    def test_a_partly_frozen_layer_uses_the_block_of_what_trains(self, frozen):
        model, x = mlp(3, 4, 3), torch.randn(5, 3)
        kfac = KFAC(model, fisher="exact")
        step(model, x, kfac)
        G, A = factors(kfac, "0")
        getattr(model[0], frozen).requires_grad_(False)
        ours, raw = step(model, x), raw_step(model, x)
        name, A = ("0.bias", A[3:, 3:]) if frozen == "weight" else ("0.weight", A[:3, :3])
        assert f"0.{frozen}" not in ours
        assert_close(ours[name].view(4, -1), dense_solve(G, A, raw[name].view(4, -1), 1e-3))

    @pytest.mark.parametrize("how", ["in place", "new module", "unmasked"])
    def test_a_growing_head_restarts_its_own_G_only(self, how):
        model = Net(lambda m, x: m.head(m.body(x).tanh())[:, : m.live], body=nn.Linear(3, 4))
        model.head, model.live, x = (
            nn.Linear(4, 10 if how == "unmasked" else 5),
            5,
            torch.randn(6, 3),
        )
        kfac = KFAC(model, fisher="exact", ema=0.25)
        step(model, torch.randn(6, 3), kfac)
        before, grown = {name: factors(kfac, name) for name in ("body", "head")}, nn.Linear(4, 10)
        model.live = 10
        if how == "new module":
            model.head = grown
        elif how == "in place":
            model.head.weight, model.head.bias = grown.weight, grown.bias
        fresh = KFAC(model, fisher="exact")
        step(model, x, fresh)
        assert step(model, x, kfac)["head.weight"][5:].abs().min() > 0
        for name in before:
            mixed = [0.75 * before[name][1] + 0.25 * factors(fresh, name)[1]]
            assert_close(factors(kfac, name)[1], mixed[0])
        assert_close(
            factors(kfac, "body")[0], 0.75 * before["body"][0] + 0.25 * factors(fresh, "body")[0]
        )
        assert_close(factors(kfac, "head")[0], factors(fresh, "head")[0])

    def test_a_large_factor_is_the_diagonal_of_the_full_one(self):
        model, x = mlp(3, 7, 6), torch.randn(5, 3)
        full, small = KFAC(model, fisher="exact"), KFAC(model, fisher="exact", max_factor_size=5)
        step(model, x, full)
        ours, raw = step(model, x, small), raw_step(model, x)
        for name, layer in [("0", model[0]), ("2", model[2])]:
            G, A = (f.diag().diag() if len(f) > 5 else f for f in factors(full, name))
            keys = [f"{name}.weight", f"{name}.bias"]
            expected = dense_solve(G, A, flat(layer, [raw[k] for k in keys]), 1e-3)
            assert_close(flat(layer, [ours[k] for k in keys]), expected)


def test_other_parameters_keep_their_raw_gradient_and_are_listed():
    def forward(m, tokens):
        h = m.layer_norm(m.embedding(tokens) + m.position)
        h = m.attention(h, h, h)[0].mean(1)
        return m.tied(m.normalised(m.covered(m.batch_norm(h))))

    model = Net(
        forward,
        embedding=nn.Embedding(7, 4),
        position=nn.Parameter(torch.randn(3, 4)),
        layer_norm=nn.LayerNorm(4),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        batch_norm=nn.BatchNorm1d(4),
        covered=nn.Linear(4, 4),
        normalised=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        tied=nn.Linear(4, 7, bias=False),
    )
    model.tied.weight = model.embedding.weight
    x, kfac = torch.randint(7, (5, 3)), KFAC(model)
    ours, raw = step(model, x, kfac), raw_step(model, x)
    unchanged = [name for name in raw if torch.equal(ours[name], raw[name])]
    assert set(raw) - set(unchanged) == {"covered.weight", "covered.bias"}
    assert "raw gradient: " + ", ".join(unchanged) in repr(kfac)


def test_a_frozen_backbone_stays_bit_identical():
    model, x = mlp(3, 4, 3), torch.randn(5, 3)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model)
    step(model, x)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert torch.equal(model[0].weight, before[0].weight)
    assert not torch.equal(model[2].weight, before[2].weight)


@pytest.mark.parametrize("mode", [True, False])
def test_batch_norm_keeps_its_mode_and_statistics(mode):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).train(mode), nn.Linear(4, 3))
    twin, x = copy.deepcopy(model), torch.randn(5, 3)
    step(model, x)
    twin(x)
    assert model[1].training == mode
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fisher", ["exact", "probe"])
@pytest.mark.parametrize("case", ["one sample", "one live class", "rank one", "zeros", "certain"])
def test_singular_factors_give_a_finite_descent(case, fisher):
    body, x = mlp(200, 30, 4), torch.randn(1 if case == "one sample" else 8, 200)
    x = {"rank one": 1e3 * x[:, :1].expand(8, 200), "zeros": 0 * x}.get(case, x)
    finish = {
        "one live class": lambda z: z.masked_fill(torch.arange(4) > 0, -1000),
        "certain": lambda z: z + torch.tensor([95.0, 0, 0, 0]),
    }.get(case, lambda z: z)
    model = Net(lambda m, x: finish(m.body(x)), body=body)
    ours, raw = step(model, x, damping=1e-12, fisher=fisher), raw_step(model, x)
    assert all(g.isfinite().all() for g in ours.values())
    assert sum((ours[name].double() * raw[name]).sum() for name in raw) > 0


def test_a_failed_factorisation_falls_back_on_the_diagonal():
    good, indefinite = [[2.0, 1], [1, 2]], [[1.0, 9], [9, 3]]
    inverses = shifted_inverse(
        Symmetric.of(torch.tensor([good, indefinite])), torch.ones(2)
    ).dense()
    assert_close(inverses[0], torch.tensor([[3.0, -1], [-1, 3]]) / 8)
    assert_close(inverses[1], torch.tensor([[0.5, 0], [0, 0.25]]))
    wide, failures = torch.eye(300)[None], torch.tensor(0)
    wide[0, 0, -1] = wide[0, -1, 0] = 9  # which only the last band shows to be indefinite
    inverse = shifted_inverse(Symmetric.of(wide), torch.ones(1), failures)
    assert failures == 1 and torch.equal(inverse.dense()[0], torch.eye(300) / 2)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian", "bernoulli"])
def test_the_probe_is_one_backward_pass_at_any_width(likelihood):
    model, passes = mlp(5, 16, 500), []
    kfac = KFAC(model, likelihood=likelihood)
    hidden = model[:2](torch.randn(4, 5))
    hidden.register_hook(passes.append)
    kfac.update(model[2](hidden))
    assert len(passes) == 1


def test_a_head_of_50000_classes_stays_small():
    model = mlp(8, 16, 50_000)
    kfac = KFAC(model)
    assert all(g.isfinite().all() for g in step(model, torch.randn(4, 8), kfac).values())
    stored = kfac.state_dict()["curvature"].values()
    megabytes = sum(t.numel() * 4 for t in tree_leaves(list(stored))) / 1e6
    assert megabytes < 1 and f"{megabytes:.3g} MB" in repr(kfac)
    assert "diagonal only: G of 2" in repr(kfac)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "vit"])
def test_torchvision_models_train_unchanged(name):
    from torchvision import models

    if name == "vit":
        model = models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=4)
    else:
        model = models.get_model(name, num_classes=4)
    x, kfac = torch.randn(8, 3, 32, 32), KFAC(model, damping=0.1)
    assert "diagonal" not in repr(kfac)  # ResNet-18's 4608 × 4608 factors are kept whole
    sgd, losses = torch.optim.SGD(model.parameters(), 1e-3), []
    for index in range(3):
        torch.manual_seed(0)  # the same dropout, so that the losses compare
        logits = model(x)
        losses.append(F.cross_entropy(logits, labels_for(logits)))
        if index == 0 or name == "vit":
            kfac.update(logits)
        losses[-1].backward()
        kfac.precondition()
        sgd.step()
        sgd.zero_grad()
    assert losses[-1] < losses[0] and "until an update" not in repr(kfac)
