"""Splitting a user's classifier into `features` and `head`.

Its last declared layer need not be the last one called, so we run it once and see which `Linear`
produces the logits. The cut is made in a copy that shares the weights. Where the network does more
after that layer, such as dividing by a temperature or returning a dictionary, it is left whole, and
its features are read off as they enter the layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._curvature.outputs import find_logits
from ocar_repro._nn.inference import evaluating
from ocar_repro._nn.networks import Classifier, copy_of
from ocar_repro._errors import UsageError


_ENDING = (
    "the network must end in an nn.Linear and return its logits: remove any softmax, sigmoid or "
    "other activation after it"
)


def _main_logits(output: Any) -> Tensor:
    "The network's logits, which must be a table of samples by classes."
    try:
        (logits,) = find_logits(output, main_only=True)
    except TypeError:
        raise UsageError(_ENDING) from None
    if logits.ndim != 2:
        raise UsageError(_ENDING)
    return logits


class _InputOf(nn.Module):
    "What the layer called `name` receives when `network` runs."

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network = network
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        received: list[Tensor] = []
        layer = self.network.get_submodule(self.name)
        with layer.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            self.network(x)
        return received[-1]


class _Whole(Classifier):
    "A classifier whose logits come from the whole network, which does more after its head."

    def forward(self, x: Tensor) -> Tensor:
        return _main_logits(self.features.get_submodule("network")(x))


def _only_rescales(body: nn.Module, layer: nn.Module, example: Tensor, shape: torch.Size) -> bool:
    "Whether the logits are the output of `layer`, up to a positive scale and a shift of each row."
    shape = shape if shape[1] > 1 else torch.Size([shape[0], 8])  # as it will be, once grown
    planted = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with layer.register_forward_hook(lambda _, __, y: planted.to(y, copy=True)):
        logits = _main_logits(body(example)).float().cpu()
    ours, theirs = (z - z.mean(1, keepdim=True) for z in (planted, logits))
    return bool(ours.flatten() @ theirs.flatten() > 0.9999 * ours.norm() * theirs.norm())


@torch.no_grad()
def _find_head(body: nn.Module, example: Tensor) -> tuple[str, bool]:
    "The name of the Linear behind the logits, and whether the network returns its output as it is."
    linears = {m: name for name, m in body.named_modules() if isinstance(m, nn.Linear)}
    calls: list[tuple[Any, Tensor, int]] = []
    hooks = [
        m.register_forward_hook(lambda m, _, y: calls.append((m, y, y._version))) for m in linears
    ]
    try:
        output = body(example)
    except (RuntimeError, TypeError, IndexError, AssertionError) as error:
        shape = tuple(example.shape)
        raise UsageError(f"the network cannot take a batch of shape {shape}: {error}") from error
    for hook in hooks:
        hook.remove()
    logits = _main_logits(output)
    for layer, y, version in reversed(calls):
        is_single = sum(other is layer for other, _, _ in calls) == 1
        if y is output and y._version == version and is_single:
            return linears[layer], True
        if y.shape == logits.shape and is_single and _only_rescales(body, layer, example, y.shape):
            return linears[layer], False
    raise UsageError(_ENDING)


def _set_training_modes(body: nn.Module) -> None:
    """Switch a network that was loaded for inference to training, but keep what is frozen frozen.

    A module whose parameters are all frozen keeps its mode. If it has running statistics it is put
    in eval mode, so that they do not move either. A layer without parameters goes with the one
    before it.
    """
    is_for_inference = not body.training
    follows_frozen = None
    for module in body.modules():
        trains = [parameter.requires_grad for parameter in module.parameters()]
        is_frozen = not any(trains) if trains else bool(follows_frozen)
        if not is_frozen:
            module.training |= is_for_inference
        elif list(module.buffers(recurse=False)) and follows_frozen is not False:
            module.training = False
        if list(module.parameters(recurse=False)):
            follows_frozen = is_frozen


def _contiguous(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()  # many networks call `view`, which channels last would break


def _main_output(_: nn.Module, __: object, output: Any) -> Tensor:
    return _main_logits(output)  # in training, some networks add auxiliary logits


def _densify(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.layout != torch.strided:
        parameter.grad = parameter.grad.to_dense()


def split_off_head(network: nn.Module, example: Tensor, classes: int) -> Classifier:
    "A `Classifier` that shares the weights of `network`, which can take the batch `example`."
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise UsageError(f"the network must be a plain nn.Module, not a {type(network).__name__}")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with evaluating(network), torch.no_grad():
            network(example.contiguous())
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError("every parameter of the network is frozen: leave at least the head free")
    body = copy_of(network, shared=(*network.parameters(), *network.buffers()))
    body.register_forward_pre_hook(_contiguous)
    with evaluating(body):
        name, is_last = _find_head(body, example)
    _set_training_modes(body)
    head = body.get_submodule(name)
    assert isinstance(head, nn.Linear)
    if head.out_features < classes:
        raise UsageError(f"the network has {head.out_features} outputs, for {classes} classes")
    for parameter in body.parameters():
        if parameter.requires_grad:  # an embedding may give sparse gradients
            parameter.register_post_accumulate_grad_hook(_densify)
    if is_last and name:
        parent, _, child = name.rpartition(".")
        setattr(body.get_submodule(parent), child, nn.Identity())
        body.register_forward_hook(_main_output)
    if is_last:
        model = Classifier(body if name else nn.Identity(), head.in_features, classes)
    else:
        model = _Whole(_InputOf(body, name), head.in_features, classes)
    model.head = head
    return model


def has_finite_weights(model: nn.Module) -> Tensor:
    "Whether `model` is free of NaN and infinity. The answer stays on the device."
    weights = [w for w in model.state_dict().values() if isinstance(w, Tensor)]
    return torch.stack([w.isfinite().all() for w in weights]).all()
