"""A user's own network."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._nn.inference import evaluating
from ocar_repro._nn.networks import Classifier, copy_of


_ENDING = (
    "the network must end in an nn.Linear and return its logits: remove any softmax, sigmoid or "
    "other activation after it"
)


def _logits_in(output: Any) -> Tensor:
    "The logits in a tensor, a dictionary, a Hugging Face output or a tuple."
    if isinstance(output, Mapping):
        named = [key for key in ("logits", "out", "output") if key in output]
        if not named and len(output) != 1:
            raise ValueError(f"the network returns {list(output)}: call its logits 'logits'")
        output = output[(named or list(output))[0]]
    output = getattr(output, "logits", output)
    output = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise ValueError(_ENDING)
    return output


class _InputOf(nn.Module):
    "What the layer called `name` receives when `network` runs."

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name

    def forward(self, x: Tensor) -> Tensor:
        received: list[Tensor] = []
        layer = self.network.get_submodule(self.name)
        with layer.register_forward_pre_hook(lambda _, inputs: received.append(inputs[0])):
            self.network(x)
        return received[-1]


class _Whole(Classifier):
    def forward(self, x: Tensor) -> Tensor:
        return _logits_in(self.features.get_submodule("network")(x))


def _only_rescales(body: nn.Module, layer: nn.Module, example: Tensor, shape: torch.Size) -> bool:
    "Whether the logits are the output of `layer`, up to a positive scale and a shift of each row."
    shape = shape if shape[1] > 1 else torch.Size([shape[0], 8])  # as it will be, once grown
    made_up = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with layer.register_forward_hook(lambda _, __, y: made_up.to(y, copy=True)):
        logits = _logits_in(body(example)).float().cpu()
    ours, theirs = (z - z.mean(1, keepdim=True) for z in (made_up, logits))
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
        raise ValueError(f"the network cannot take a batch of shape {shape}: {error}") from error
    for hook in hooks:
        hook.remove()
    logits = _logits_in(output)
    for layer, y, version in reversed(calls):
        is_single = sum(other is layer for other, _, _ in calls) == 1
        if y is output and y._version == version and is_single:
            return linears[layer], True
        if y.shape == logits.shape and is_single and _only_rescales(body, layer, example, y.shape):
            return linears[layer], False
    raise ValueError(_ENDING)


def _set_training_modes(body: nn.Module) -> None:
    is_for_inference, follows_frozen = not body.training, None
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
    return _logits_in(output)  # in training, some networks add auxiliary logits


def _densify(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.layout != torch.strided:
        parameter.grad = parameter.grad.to_dense()


def split_off_head(network: nn.Module, example: Tensor, classes: int) -> Classifier:
    "A `Classifier` that shares the weights of `network`, which can take the batch `example`."
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise ValueError(f"the network must be a plain nn.Module, not a {type(network).__name__}")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with evaluating(network), torch.no_grad():
            network(example.contiguous())
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ValueError("every parameter of the network is frozen: leave at least the head free")
    body = copy_of(network, shared=(*network.parameters(), *network.buffers()))
    body.register_forward_pre_hook(_contiguous)
    with evaluating(body):
        name, is_last = _find_head(body, example)
    _set_training_modes(body)
    head = body.get_submodule(name)
    assert isinstance(head, nn.Linear)
    if head.out_features < classes:
        raise ValueError(f"the network has {head.out_features} outputs, for {classes} classes")
    for parameter in body.parameters():
        if parameter.requires_grad:  # an embedding may give sparse gradients
            parameter.register_post_accumulate_grad_hook(_densify)
    if is_last and name:
        parent, _, child = name.rpartition(".")
        setattr(body.get_submodule(parent), child, nn.Identity())
        body.register_forward_hook(_main_output)
    features = (body if name else nn.Identity()) if is_last else _InputOf(body, name)
    model = (Classifier if is_last else _Whole)(features, head.in_features, classes)
    model.head = head
    return model
