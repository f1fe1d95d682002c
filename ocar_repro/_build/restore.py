"""Rebuilding a saved learner's configuration and model.

A learner's file and a run's checkpoint both hold a configuration, a model spec and the method's
state, as tensors and plain values. Opening one never runs code that it names: a network from a
user's file, or a user's method, must be passed again.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build.config import Config, configure, known_settings
from ocar_repro._build.fingerprint import compute_alike, fingerprint
from ocar_repro._build.migrations import upgrade_config, upgrade_settings
from ocar_repro._build.named_network import NamedNetwork, expected_by, find_network
from ocar_repro._build.own_method import find_method
from ocar_repro._build.settings import choose
from ocar_repro._errors import UsageError
from ocar_repro._methods.growth import resize_head
from ocar_repro._methods.methods import METHODS
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.networks import Classifier, copy_of

_MAY_CHANGE = {"lr", "trust", "passes", "batch_size", "replay_size", "balance", "distill_weight"}
_MAY_CHANGE |= {"refresh_every", "refit_every", "average_rate", "look_back", "new_weight"}


def as_network(model: nn.Module | str) -> NamedNetwork:
    "The network that a module, or a name such as `timm:NAME`, stands for."
    if isinstance(model, str):
        return find_network(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f'the model must be an nn.Module or "timm:NAME", not {model!r:.60}')
    return NamedNetwork("own", partial(_itself, model), expected_by(model))


def _itself(model: nn.Module, classes: int) -> nn.Module:
    return model  # not a lambda, which a copy of the learner would share


def saved_config(
    saved: dict[str, Any],
    model: nn.Module | str | None,
    method: str | Callable[..., Any] | None,
    changes: Mapping[str, Any],
) -> Config:
    """The configuration of a `saved` learner, with the `changes` that a trained one allows.

    A model from timm is built by its name, with no download, since the file holds its weights.
    """
    flat = saved["config"]
    network = None
    if (name := flat.get("network", "")).startswith("timm:") and model in (None, name):
        network = find_network(name, pretrained=False)
    elif model is not None and name:
        network = as_network(model)
    elif name:
        raise UsageError("this learner has a network of your own: pass it again (--network)")
    elif model is not None:
        raise UsageError("this run trained one of our networks, so it takes no other")
    if network:
        network = replace(network, expects=saved["blueprint"]["expects"])
    is_ours = flat["method"] in METHODS and "method_code" not in flat
    if not is_ours and method is None:
        raise UsageError(f"this learner has your own method {flat['method']}: pass it (--method)")
    if is_ours and method is not None and find_method(method).name != flat["method"]:
        raise UsageError(f"this learner's method is {flat['method']}, and cannot be changed")
    method = method or flat["method"]
    known = known_settings(flat["benchmark"], find_method(method))
    settings = {k: v for k, v in flat.items() if k in known and k != "class_order"}
    settings = upgrade_settings(settings)
    for typed, value in changes.items():
        if (key := choose("setting", typed, known, known.keys() - _MAY_CHANGE)) not in _MAY_CHANGE:
            free = ", ".join(name for name in known if name in _MAY_CHANGE)
            raise UsageError(f"{key} cannot change once a learner has learnt. These can: {free}")
        settings[key] = value
    config = configure(flat["benchmark"], method, flat["seed"], settings=settings, network=network)
    return upgrade_config(config, flat)


def _require_same_shapes(model: Classifier, weights: Mapping[str, Any]) -> None:
    "Only the number of the head's outputs may differ."
    head = set(model.head.parameters())
    ours = model.state_dict(keep_vars=True)
    for name in sorted(ours.keys() | weights.keys()):
        shown = name.removeprefix("features.").removeprefix("network.")
        if (name in ours) != (name in weights):
            raise UsageError(f"the model is not the saved one: only one of them has {shown}")
        if isinstance(own := ours[name], Tensor):
            axes = slice(1 if own in head else 0, None)
            if own.shape[axes] != (shape := weights[name].shape)[axes]:
                raise UsageError(
                    f"the model is not the saved one: its {shown} has the shape "
                    f"{tuple(own.shape)}, not {tuple(shape)}"
                )


def _require_same_function(
    setup: Setup, weights: Mapping[str, Any], model_spec: dict[str, Any]
) -> None:
    twin = copy_of(setup.model)
    resize_head(twin.head, model_spec["outputs"])
    twin.load_state_dict(weights)
    now = fingerprint(twin, setup.views, *saved_form(model_spec), setup.device)
    if not compute_alike(model_spec["fingerprint"], now):
        raise UsageError(
            "the model has the saved one's shapes, but computes something else with its "
            "weights. If you changed it on purpose, pass check_network=False"
        )


def fit_to(setup: Setup, saved: dict[str, Any], holder: nn.Module | None, checks: bool) -> None:
    """Give the model the saved number of outputs, and any frozen weights.

    The model is the user's, so it is only touched once the saved weights are known to fit it.
    """
    model_spec = saved["blueprint"]
    weights: Mapping[str, Any] | None = model_spec["frozen"] or saved["learner"].get("model")
    if weights:
        _require_same_shapes(setup.model, weights)
        if checks and model_spec.get("fingerprint") is not None:
            _require_same_function(setup, weights, model_spec)
    resize_head(setup.model.head, model_spec["outputs"], holder)
    if model_spec["frozen"]:
        setup.model.load_state_dict(model_spec["frozen"])


def saved_form(model_spec: dict[str, Any]) -> tuple[tuple[int, ...], torch.dtype]:
    "The shape and dtype of one input."
    return tuple(model_spec["shape"]), getattr(torch, model_spec["dtype"])
