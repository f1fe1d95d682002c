"""Which inputs are features to be scaled, and which networks keep units of their own."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._methods.setup import Setup
from ocar_repro._nn.inference import evaluating
from ocar_repro._nn.scaling import Mode, is_new


def float_dtype_of(network: nn.Module | None) -> torch.dtype:
    "The type of the `network`'s first weights. Our own networks have float32."
    weights = () if network is None else network.parameters()
    return next((w.dtype for w in weights if w.is_floating_point()), torch.float32)


def has_embedding(network: nn.Module) -> bool:
    "Whether some of the `network`'s inputs may be indices."
    return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.modules())


def are_features(inputs: Tensor, network: nn.Module | None) -> bool:
    "Whether `inputs` are vectors or sequences of numbers, and not images or the network's indices."
    if network is None or inputs.is_floating_point() or inputs.ndim > 3:
        return inputs.ndim <= 3
    with suppress(RuntimeError), evaluating(network), torch.no_grad():
        if not has_embedding(network):
            network(inputs)  # raises, unless it takes whole numbers
        return False
    return True


@torch.no_grad()
def _prepares_its_inputs(setup: Setup) -> bool:
    """Whether the first layer with weights is frozen, or does not get the inputs' own values.

    Inputs that are all alike stay so through slicing, reshaping, pooling and padding with zeros.
    """
    calls: list[tuple[nn.Module, Any]] = []
    with ExitStack() as hooks, evaluating(setup.model):
        for layer in (m for m in setup.model.modules() if list(m.parameters(recurse=False))):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *call: calls.append(call)))
        shape = setup.memory.images.shape[1:]
        setup.model(setup.views.plain(torch.full((2, *shape), 0.75, device=setup.device)))
    first, arguments = calls[0]
    if not (arguments and isinstance(received := arguments[0], Tensor) and received.any()):
        return True
    is_frozen = not any(weight.requires_grad for weight in first.parameters())
    return is_frozen or not bool(((received[received != 0] - 0.75).abs() < 1e-4).all())


def scaling_mode(setup: Setup, has_classes: bool) -> Mode:
    "Whether the features are scaled. For a regressor, its first targets may have to tell."
    model = setup.model
    stated = ("pretrained_cfg", "name_or_path")  # by timm and by Hugging Face
    is_pretrained = any(getattr(m, name, None) for m in model.modules() for name in stated)
    if is_pretrained or has_embedding(model) or _prepares_its_inputs(setup):
        return "off"
    if is_new(model):
        return "on"
    if has_classes or any(b.any() for name, b in model.named_buffers() if "running_mean" in name):
        return "off"
    return "undecided" if setup.likelihood == "gaussian" else "on"
