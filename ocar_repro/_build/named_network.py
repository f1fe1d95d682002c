"""Networks named as `timm:NAME` or `file.py:function`, and the preprocessing that they expect.

A model from timm says what it expects in its `pretrained_cfg`, and a user's model may set the same
attribute. Images are stored at their own size and resized on their way into the network, which
keeps the replay buffer small.
"""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ocar_repro._build.own_method import find_method
from ocar_repro._data.images import sides
from ocar_repro._errors import UsageError
from ocar_repro._methods.baselines.distortions import grey
from ocar_repro._nn.augment import Views
from ocar_repro._nn.inference import extract_features
from ocar_repro._nn.networks import use_channels_last


@dataclass(frozen=True)
class NamedNetwork:
    "A network that can be built again from its name, for any number of classes."

    name: str  # as a record holds it
    build: Callable[[int], nn.Module] = field(compare=False)
    expects: dict[str, Any]  # size, mean and std, where the network says
    earlier_name: str | None = field(default=None, compare=False)  # up to release d455b8f


def expected_by(network: object) -> dict[str, Any]:
    "The preprocessing that the network's `pretrained_cfg` asks for, if it has one."
    stated = getattr(network, "pretrained_cfg", None) or {}
    expects: dict[str, Any] = {
        key: [float(value) for value in stated[key]] for key in ("mean", "std") if key in stated
    }
    if "input_size" in stated:
        height, width = map(int, stated["input_size"][-2:])
        expects["size"] = height if height == width else [height, width]
    if stated.get("interpolation") == "bilinear":
        expects["interpolation"] = "bilinear"
    layers = network.modules() if isinstance(network, nn.Module) else ()
    if stated and next((m.in_channels for m in layers if isinstance(m, nn.Conv2d)), 3) == 1:
        expects["channels"] = 1
        expects |= {key: [fmean(expects[key])] for key in ("mean", "std") if key in expects}
    return expects


def _with_linear_head(network: Any, classes: int, pretrained: bool) -> nn.Module:
    "timm gives the features, whatever its own head was. A trained 1×1 convolution is kept."
    old = network.get_classifier()
    is_trained = pretrained and network.pretrained_cfg.get("num_classes") == classes
    if isinstance(old, nn.Linear) and getattr(network, "head_dist", None) is None:
        return cast(nn.Module, network)
    patches = getattr(getattr(network, "patch_embed", None), "img_size", None)
    channels, *size = network.pretrained_cfg["input_size"]
    x = torch.rand(1, channels, *(patches or size))
    before = extract_features(network, x, torch.clone)
    network.reset_classifier(0)
    head = nn.Linear(extract_features(network, x, torch.clone).shape[1], classes)
    joined = nn.Sequential(network, head)
    vars(joined)["pretrained_cfg"] = network.pretrained_cfg
    if is_trained and isinstance(old, nn.Conv2d):
        head.load_state_dict({"weight": old.weight.flatten(1), "bias": old.bias})
    if is_trained and not torch.allclose(
        extract_features(joined, x, torch.clone), before, atol=1e-3
    ):
        raise UsageError(
            "its trained head is not one Linear, and cannot be kept: leave out classes"
        )
    return joined


def _from_timm(name: str, pretrained: bool, classes: int) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise UsageError(f"timm:{name} needs timm: pip install timm") from None
    try:
        network: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=classes)
        network = _with_linear_head(network, classes, pretrained)
    except Exception as error:  # the hub and the network each fail in their own way
        if timm.is_model(name) or ":" in name:
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(f"cannot load timm:{name}: {reason}") from error
        nearest = " or ".join(difflib.get_close_matches(name, timm.list_pretrained()))
        hint = f" Did you mean {nearest}?" if nearest else ""
        raise UsageError(f"timm has no model {name!r}.{hint}") from error
    use_channels_last(network)
    return network


def find_network(text: str, pretrained: bool = True) -> NamedNetwork:
    "The network that `text` names: `timm:NAME`, or `file.py:function` or `package:function`."
    source, colon, name = (part.strip() for part in text.partition(":"))
    if not (colon and name):
        raise UsageError(f"write the network as timm:NAME or file.py:function, not {text!r}")
    build: Callable[[int], nn.Module]
    earlier = None
    if source.lower() == "timm":
        recorded = f"timm:{name}"
        build = partial(_from_timm, name, pretrained)
        sample = partial(_from_timm, name, False, 2)
    else:
        found = find_method(text)
        takes_classes = bool(inspect.signature(found.build).parameters)
        build = found.build if takes_classes else lambda _: found.build()
        recorded = f"{found.name}@{found.code}"
        earlier = f"{found.name}@{found.earlier_code}"
        sample = partial(build, 2)
    with torch.random.fork_rng(devices=[]):
        return NamedNetwork(recorded, build, expected_by(sample()), earlier)


class NetworkViews(Views):
    """The crops and flips of `views`, with the size and normalisation that a network `expects`.

    Floats are taken as ready for the network. Only the user's own `input_size` resizes them too.
    """

    def __init__(self, views: Views, expects: dict[str, Any], input_size: int | None) -> None:
        mean = expects.get("mean") or (views._mean / 255).tolist()
        std = expects.get("std") or (views._std / 255).tolist()
        super().__init__(mean, std, views.pad, views.flip, views._mean.device)
        self._float_size = input_size
        self._size = input_size or expects.get("size")
        self._mode = expects.get("interpolation", "bicubic")
        self._is_grey = expects.get("channels") == 1

    def _input(self, images: Tensor) -> Tensor:
        x = super()._input(images)
        is_bytes = images.dtype == torch.uint8
        if self._is_grey and is_bytes:
            x = grey(x)[:, :1]
        size = self._size if is_bytes else self._float_size
        if size is None or x.shape[2:] == sides(size):
            return x
        resized: Tensor = F.interpolate(x, sides(size), mode=self._mode, antialias=True)
        return resized
