"""Slow, plain computations that share no code with the package, and one step of the package."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from ocar_repro import KFAC


def flat(layer, tensors):
    """A layer's weight-shaped and bias-shaped tensors as one matrix, the bias last."""
    return torch.column_stack([t.reshape(len(layer.weight), -1) for t in tensors])


def outcomes(row, likelihood):
    """Chances and values, such that the Fisher is the sum of chance × ∇value ∇valueᵀ."""
    if likelihood == "categorical":
        return [(log_p.exp(), log_p) for log_p in row.log_softmax(0)]
    if likelihood == "bernoulli":
        return [(log_p.exp(), log_p) for log_p in F.logsigmoid(torch.cat([row, -row]))]
    return [(torch.tensor(1.0), mean) for mean in row]


def fisher_block(layer, outputs, likelihood="categorical", weights=None):
    """The layer's block of the Fisher, from one autograd gradient for each sample and output."""
    parameters, total = list(layer.parameters()), 0
    for n, row in enumerate(outputs):
        for chance, value in outcomes(row, likelihood):
            score = flat(layer, torch.autograd.grad(value, parameters, retain_graph=True)).flatten()
            total += (1 if weights is None else weights[n]) * chance.detach() * score.outer(score)
    return total / len(outputs)


def linear_factors(model, x, layer, arrange=lambda z: z, likelihood="categorical"):
    """G and A of a Linear or a 1 × 1 convolution, from one gradient for each prediction's output.

    `arrange` must put the outputs last.
    """
    seen = []
    hook = layer.register_forward_hook(lambda _, inputs, s: seen.append((inputs[0], s)))
    predictions = arrange(model(x)).flatten(0, -2)
    hook.remove()
    ((a, s),), axis = seen, 1 if hasattr(layer, "kernel_size") else -1
    G, a = 0, a.detach().movedim(axis, -1).flatten(0, -2)
    for row in predictions:
        for chance, value in outcomes(row, likelihood):
            (g,) = torch.autograd.grad(value, s, retain_graph=True)
            g = g.movedim(axis, -1).flatten(0, -2)
            G += chance.detach() * g.T @ g
    a = a if layer.bias is None else F.pad(a, (0, 1), value=1.0)
    return G / len(a), a.T @ a / len(predictions)


def measured_factors(model, outputs, name, *weights, repeats=1, class_axis=None, **options):
    """The factors of layer `name` after `repeats` updates on `outputs()`."""
    kfac = KFAC(model, **{"fisher": "exact"} | options)
    logits = outputs()
    for _ in range(repeats):
        kfac.update(logits, *weights, class_axis=class_axis)
    kfac.precondition()
    return factors(kfac, name)


def dense_solve(G, A, gradient, damping):
    pi = (A.diag().mean() / G.diag().mean()).sqrt()
    G = G + damping**0.5 / pi * torch.eye(len(G))
    A = A + damping**0.5 * pi * torch.eye(len(A))
    block = torch.kron(G.contiguous(), A.contiguous())
    return torch.linalg.solve(block, gradient.flatten()).view_as(gradient)


def factors(kfac, name):
    stored = kfac.state_dict()["curvature"][name]
    return stored["G"].squeeze(0), stored["A"].squeeze(0)


def labels_for(logits):
    return torch.arange(logits.shape[:-1].numel(), device=logits.device) % 2


def step(model, x, kfac=None, **options):
    """The preconditioned gradients of one batch, by name. The weights are not changed."""
    kfac = kfac or KFAC(model, **{"fisher": "exact"} | options)
    model.zero_grad()
    logits = model(x)
    kfac.update(logits)
    F.cross_entropy(logits.flatten(0, -2), labels_for(logits)).backward()
    kfac.precondition()
    return gradients(model)


def raw_step(model, x):
    model.zero_grad()
    logits = model(x)
    F.cross_entropy(logits.flatten(0, -2), labels_for(logits)).backward()
    return gradients(model)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


class Net(torch.nn.Module):
    """Named layers and a function that calls them."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def mlp(*widths):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers[:-1])


class Attention(torch.nn.Module):
    """Residual self-attention on (samples, positions, width), which ignores `padding` as keys."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value = (torch.nn.Linear(width, width) for _ in range(3))

    def forward(self, h, padding=None):
        scores = self.query(h) @ self.key(h).mT
        if padding is not None:
            scores = scores.masked_fill(padding[:, None], -torch.inf)
        return h + scores.softmax(-1) @ self.value(h)
