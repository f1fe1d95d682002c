"""Saved learners."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build.config import Config, configure, known_settings
from ocar_repro._build.fingerprint import compute_alike, fingerprint
from ocar_repro._build.named_network import NamedNetwork, expected_by, find_network
from ocar_repro._build.own_method import find_method
from ocar_repro._build.settings import choose
from ocar_repro._methods.growth import resize_head
from ocar_repro._methods.methods import METHODS
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.networks import copy_of


_MAY_CHANGE = {"lr", "trust", "passes", "batch_size", "replay_size", "balance", "distill_weight"}
_MAY_CHANGE |= {"refresh_every", "refit_every", "average_rate", "look_back", "new_weight"}


def as_network(model: nn.Module | str) -> NamedNetwork:
    if isinstance(model, str):
        return find_network(model)
    if not isinstance(model, nn.Module):
        raise ValueError(f'the model must be an nn.Module or "timm:NAME", not {model!r:.60}')
    return NamedNetwork("own", partial(_itself, model), expected_by(model))


def _itself(model: nn.Module, classes: int) -> nn.Module:
    return model  # not a lambda, which a copy of the learner would share


def saved_config(
    saved: dict[str, Any],
    model: nn.Module | str | None,
    method: str | Callable[..., Any] | None,
    changes: Mapping[str, Any],
) -> Config:
    flat, network = saved["config"], None
    if (name := flat.get("network", "")).startswith("timm:") and model in (None, name):
        network = find_network(name, pretrained=False)
    elif model is not None and name:
        network = as_network(model)
    elif name:
        raise ValueError("this learner has a network of your own: pass it again (--network)")
    elif model is not None:
        raise ValueError("this run trained one of our networks, so it takes no other")
    if network:
        network = replace(network, expects=saved["blueprint"]["expects"])
    is_ours = flat["method"] in METHODS and "method_code" not in flat
    if not is_ours and method is None:
        raise ValueError(f"this learner has your own method {flat['method']}: pass it (--method)")
    if is_ours and method is not None and find_method(method).name != flat["method"]:
        raise ValueError(f"this learner's method is {flat['method']}, and cannot be changed")
    method = method or flat["method"]
    known = known_settings(flat["benchmark"], find_method(method))
    settings = {k: v for k, v in flat.items() if k in known and k != "class_order"}
    settings = {
        key: value
        for key, value in settings.items()
        if value is not None or key not in ("likelihood", "image_size")
    }
    for typed, value in changes.items():
        if (key := choose("setting", typed, known)) not in _MAY_CHANGE:
            free = ", ".join(name for name in known if name in _MAY_CHANGE)
            raise ValueError(f"{key} cannot change once a learner has learnt. These can: {free}")
        settings[key] = value
    config = configure(flat["benchmark"], method, flat["seed"], settings=settings, network=network)
    if "freeze" not in flat:  # which is the default of some methods
        config = replace(config, extras=replace(config.extras, freeze=False))
    return config


def fit_to(setup: Setup, saved: dict[str, Any], holder: nn.Module | None, checks: bool) -> None:
    "Give the model the saved number of outputs, and any frozen weights."
    model = setup.model
    model_spec, head = saved["blueprint"], set(model.head.parameters())
    weights: Mapping[str, Any] | None = model_spec["frozen"] or saved["learner"].get("model")
    ours = model.state_dict(keep_vars=True)
    for name in sorted(ours.keys() | weights.keys()) if weights else ():
        assert weights is not None
        shown = name.removeprefix("features.").removeprefix("network.")
        if (name in ours) != (name in weights):
            raise ValueError(f"the model is not the saved one: only one of them has {shown}")
        if isinstance(own := ours[name], Tensor):
            axes = slice(own in head, None)
            if own.shape[axes] != (shape := weights[name].shape)[axes]:
                raise ValueError(
                    f"the model is not the saved one: its {shown} has the shape "
                    f"{tuple(own.shape)}, not {tuple(shape)}"
                )
    if checks and weights and (then := model_spec.get("fingerprint")) is not None:
        resize_head((twin := copy_of(model)).head, model_spec["outputs"])
        twin.load_state_dict(weights)
        if not compute_alike(
            then, fingerprint(twin, setup.views, *saved_form(model_spec), setup.device)
        ):
            raise ValueError(
                "the model has the saved one's shapes, but computes something else with its "
                "weights. If you changed it on purpose, pass check_network=False"
            )
    resize_head(model.head, model_spec["outputs"], holder)
    if model_spec["frozen"]:
        model.load_state_dict(model_spec["frozen"])


def saved_form(model_spec: dict[str, Any]) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(model_spec["shape"]), getattr(torch, model_spec["dtype"])
