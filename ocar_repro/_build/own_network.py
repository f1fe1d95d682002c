"""Splitting a user's classifier into `features` and `head`.

Its last declared layer need not be the last one called, so we run it once and see which `Linear`
produces the logits. The cut is made in a copy that shares the weights. Where the network does more
after that layer, such as dividing by a temperature or returning a dictionary, it is left whole, and
its features are read off as they enter the layer. Where it applies the layer at each position and
then picks one, as GPT-2 does, the layer is moved behind that choice.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ocar_repro._curvature.outputs import find_logits
from ocar_repro._curvature.tracing import walk
from ocar_repro._errors import UsageError
from ocar_repro._nn.inference import evaluating
from ocar_repro._nn.networks import Classifier, copy_of, is_trained


def _main_logits(output: Any) -> Tensor:
    "The network's logits, which must be a table of samples by classes."
    rule = "the network must return its logits, as a tensor of shape (samples, outputs)"
    try:
        (logits,) = find_logits(output, main_only=True)
    except TypeError:
        raise UsageError(rule) from None
    if logits.ndim != 2:
        raise UsageError(f"{rule}, and not {tuple(logits.shape)}")
    return logits


def _output_of(network: nn.Module, example: Tensor) -> Any:
    try:
        return network(example)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shape = tuple(example.shape)
        raise UsageError(f"the network cannot take a batch of shape {shape}: {error}") from error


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


def _only_pools(body: nn.Module, layer: nn.Linear, example: Tensor, shape: torch.Size) -> bool:
    "Whether the logits are the output of `layer` at one position, or its mean over several."
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(*shape[:-1], layer.in_features, generator=generator)
    weight = torch.randn(layer.out_features, layer.in_features, generator=generator)
    bias = torch.randn(layer.out_features, generator=generator)

    def pooled(planted: Tensor) -> Tensor:
        with layer.register_forward_hook(lambda _, __, y: planted.to(y, copy=True)):
            return _main_logits(_output_of(body, example)).cpu()

    logits = pooled(F.linear(inputs, weight, bias))
    try:  # pooling first and applying the layer afterwards must give the same
        expected = F.linear(pooled(inputs).to(weight), weight, bias)
    except (UsageError, RuntimeError):  # what follows the layer takes no other width
        return False
    tolerance = max(1e-3, 4 * torch.finfo(logits.dtype).eps) * expected.norm()
    return logits.shape == expected.shape and bool((logits - expected).norm() <= tolerance)


@torch.no_grad()
def _find_head(body: nn.Module, example: Tensor) -> tuple[str, bool]:
    "The name of the Linear behind the logits, and whether it can be applied after all the rest."
    linears = {m: name for name, m in body.named_modules() if isinstance(m, nn.Linear)}
    calls: list[tuple[Any, Tensor, int]] = []
    hooks = [
        m.register_forward_hook(lambda m, _, y: calls.append((m, y, y._version))) for m in linears
    ]
    output = _output_of(body, example)
    for hook in hooks:
        hook.remove()
    logits = _main_logits(output)
    advice = "it is called once, and only a temperature or a mean over positions may follow it"
    for layer, y, version in reversed(calls):
        if sum(other is layer for other, _, _ in calls) > 1:
            continue
        if y is output and y._version == version:
            return linears[layer], True
        if y.shape == logits.shape and _only_rescales(body, layer, example, y.shape):
            return linears[layer], False
        if y.ndim > 2 and y.shape[-1] == logits.shape[1]:
            if _only_pools(body, layer, example, y.shape):
                return linears[layer], True
        if y.shape == logits.shape and layer is calls[-1][0]:
            advice = "remove any softmax, sigmoid or other operation after it"
    raise UsageError(f"the network must end in an nn.Linear and return its logits: {advice}")


@torch.enable_grad()
def _require_independent_copies(body: nn.Module, example: Tensor) -> None:
    "Methods predict and teach with copies, which must not reach the weights that are trained."
    frozen = [parameter for parameter in body.parameters() if not parameter.requires_grad]
    logits = _main_logits(_output_of(copy_of(body, shared=frozen).eval(), example))
    nodes = walk(logits)[0] if logits.grad_fn else ()
    reached = {id(getattr(node, "variable", None)) for node in nodes}
    for name, parameter in body.named_parameters():
        if id(parameter) in reached:
            raise UsageError(
                f"a copy of the network still uses the original's {name}, through a global "
                "variable or a closure: reach each layer through self, in a method"
            )


def _sharing_state(network: nn.Module) -> nn.Module:
    "A copy with the same `state_dict` as `network`, even after `forward` has assigned a buffer."
    shared: list[object] = [*network.parameters(), *network.buffers()]
    for module in network.modules():
        if module._buffers.keys() - module._non_persistent_buffers_set:
            shared += [module._buffers, module._non_persistent_buffers_set]
    try:
        return copy_of(network, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(f"the network must allow copy.deepcopy: {error}") from error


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


def _own_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    "A contiguous copy: a network may write to its input, or `view` it, which channels last breaks."
    (x,) = inputs
    return x.clone() if x.is_contiguous() else x.contiguous()


def _main_output(_: nn.Module, __: object, output: Any) -> Tensor:
    return _main_logits(output)  # in training, some networks add auxiliary logits


def _cut_off(body: nn.Module, name: str, example: Tensor) -> bool:
    "Take out the layer of this `name`. Returns False if `body` calls it by another way too."
    layer = body.get_submodule(name)
    parent, _, child = name.rpartition(".")
    setattr(body.get_submodule(parent), child, nn.Identity())
    calls: list[None] = []
    with layer.register_forward_hook(lambda *_: calls.append(None)):
        with evaluating(body), torch.no_grad():
            body(example)
    if calls:  # through a closure, a plain list or a second name
        setattr(body.get_submodule(parent), child, layer)
    else:
        body.register_forward_hook(_main_output)
    return not calls


def _densify(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.layout != torch.strided:
        parameter.grad = parameter.grad.to_dense()


def densify_gradients(network: nn.Module) -> None:
    "Make an embedding's sparse gradients dense. A copy of `network` does not inherit this."
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_densify)


def split_off_head(network: nn.Module, example: Tensor, classes: int) -> Classifier:
    "A `Classifier` that shares the weights of `network`, which can take the batch `example`."
    if not isinstance(network, nn.Module) or isinstance(network, torch.jit.ScriptModule):
        raise UsageError(f"the network must be a plain nn.Module, not a {type(network).__name__}")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        with evaluating(network), torch.no_grad():
            network(_own_input(network, (example,)))
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError("every parameter of the network is frozen: leave at least the head free")
    body = _sharing_state(network)
    body.register_forward_pre_hook(_own_input, prepend=True)
    _require_independent_copies(body, example)
    with evaluating(body):
        name, is_last = _find_head(body, example)
    _set_training_modes(body)
    head = body.get_submodule(name)
    assert isinstance(head, nn.Linear)
    if head.out_features < classes:
        raise UsageError(f"the network has {head.out_features} outputs, for {classes} classes")
    densify_gradients(body)
    if is_last and name:
        is_last = _cut_off(body, name, example)
    if is_last:
        model = Classifier(body if name else nn.Identity(), head.in_features, classes)
    else:
        model = _Whole(_InputOf(body, name), head.in_features, classes)
    model.head = head
    return model


def has_finite_weights(model: nn.Module) -> Tensor:
    "Whether what trains in `model` is free of NaN and infinity. The answer stays on the device."
    checks = [
        tensor.isfinite().all()
        for module in model.modules()
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if is_trained(module, tensor)
    ]
    return torch.stack(checks).all() if checks else torch.tensor(True)
