"""A configuration."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import nn

from ocar_repro._build.extras import ADAM_RATE, Extras
from ocar_repro._build.named_network import NamedNetwork, find_network
from ocar_repro._build.own_method import Method, find_method
from ocar_repro._build.presets import BENCHMARKS, Protocol, preset_of
from ocar_repro._build.settings import Settings, checked, choose, keywords, pairs
from ocar_repro._benchmarks.arrangement import Arrangement
from ocar_repro._methods.methods import METHODS
from ocar_repro._limits import Seed
from ocar_repro._benchmarks.metrics import SCHEDULES


Network = nn.Module | Callable[[int], nn.Module]
_RESERVED = {"benchmark", "method", "seed", "eval", "network", "method_code", "mixed_tasks"}
_RESERVED |= {"tasks", "batch_size", "validation", "memory_size", "short_batch"}
_OF_A_RUN = {"tasks", "validation", "short_batch", *keywords(Arrangement)}
TASK_KNOWLEDGE = {"classes_per_task", "teacher_every", "first_task_batches"}
# Up to release d455b8f. A run that began under one goes on with it.
EARLIER_DEFAULTS = {name: {"refresh_every": 5} for name in ("ocar", "ocar-ace", "ocar-derpp")}


@dataclass(frozen=True)
class Config:
    "Everything that decides a run's curve, apart from the data and a network without a name."

    benchmark: str | None  # an online learner has none
    method: Method
    seed: int
    eval: str
    protocol: Protocol
    hyperparameters: dict[str, Any]
    options: dict[str, Any]  # of the benchmark's loader and views
    given: frozenset[str] = field(compare=False)  # the keys that the user set
    extras: Extras = field(default_factory=Extras)
    network: NamedNetwork | None = None
    classes_per_task: float = field(default=5.0, compare=False)  # follows from the data

    def flat(self) -> dict[str, Any]:
        named: dict[str, Any] = {"benchmark": self.benchmark, "method": self.method.name}
        named |= {"seed": self.seed, "eval": self.eval}
        named |= {"method_code": self.method.code} if self.method.code else {}
        named |= {"network": self.network.name} if self.network else {}
        flat = named | self.options | asdict(self.protocol) | self.extras.changed()
        flat |= {key: getattr(self.extras, key) for key in preset_of(self.benchmark).extras}
        flat = {key: flat[key] for key in flat if self.benchmark or key not in _OF_A_RUN}
        flat |= self.hyperparameters
        return dict(json.loads(json.dumps(flat)))

    def for_regression(self) -> "Config":
        if (defaults := self.method.regression) is None:
            able = (name for name in METHODS if find_method(name).regression is not None)
            raise ValueError(
                f"{self.method.name} only classifies: for regression use {', '.join(able)}"
            )
        kept = self.given | ({"lr"} if self.extras.optimizer == "adam" else set())
        values = {name: value for name, value in defaults.items() if name not in kept}
        return replace(self, hyperparameters=self.hyperparameters | values)

    def continuing(self, stored: Mapping[str, Any], given: Iterable[str]) -> "Config":
        """With any earlier default that the `stored` configuration began under.

        `given` names the settings that its user chose. Earlier releases did not record those.
        """
        earlier = {} if self.method.code else EARLIER_DEFAULTS.get(self.method.name, {})
        kept = {
            key: value
            for key, value in earlier.items()
            if stored.get(key) == value and key not in {*self.given, *given}
        }
        return replace(self, hyperparameters=self.hyperparameters | kept)

    def options_of(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {name: self.options[name] for name in keywords(function)}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or (isinstance(value, int | float | str) and value != float("inf"))


def known_settings(benchmark: str | None, method: Method) -> dict[str, inspect.Parameter]:
    shared = keywords(Protocol) | keywords(Extras) | preset_of(benchmark).options()
    return shared | keywords(method.build, after=1)


def configure(
    benchmark: str | None,
    method: str | Callable[..., Any],
    seed: int | str = 0,
    eval: str = "sparse",
    settings: Settings = None,
    network: str | NamedNetwork | None = None,
) -> Config:
    benchmark = None if benchmark is None else choose("benchmark", benchmark, BENCHMARKS)
    found = find_method(method)
    preset, own = preset_of(benchmark), keywords(found.build, after=1)
    if reserved := _RESERVED & own.keys():
        raise ValueError(f"{found.name} cannot have a hyperparameter named {min(reserved)}")
    for_data = preset.options()
    values, options = (
        {name: p.default for name, p in group.items() if _is_plain(p.default)}
        for group in (own, for_data)
    )
    values |= preset.tuned.get(found.name, {})
    protocol, known, given = asdict(preset.protocol), known_settings(benchmark, found), set()
    extras: dict[str, Any] = {**preset.extras, **({"freeze": True} if found.freezes else {})}
    for key, value in pairs(settings):
        key = choose(f"setting of {found.name}", key, known)
        groups = (own, values), (for_data, options), (protocol, protocol)
        target = next((target for names, target in groups if key in names), extras)
        value = checked(key, value, known[key].annotation)
        if key in given and target[key] != value:
            raise ValueError(f"{key} is set twice, to {target[key]} and to {value}: keep one")
        target[key] = value
        given.add(key)
    for name, p in own.items():
        if p.default is inspect.Parameter.empty and name not in values.keys() | TASK_KNOWLEDGE:
            raise ValueError(f"{found.name} has no default for {name}: pass --set {name}=…")
    values |= {name: None for name in own if name in TASK_KNOWLEDGE and name not in values}
    if not benchmark and (idle := (given & _OF_A_RUN) - own.keys()):
        raise ValueError(f"{min(idle)} is a setting of a run's stream, and here that is yours")
    if not benchmark and (unknown := [k for k in TASK_KNOWLEDGE if values.get(k, 0) is None]):
        raise ValueError(f"{found.name} has no default for {min(unknown)}: pass one")
    seed = int(checked("seed", seed, Seed))
    schedule = choose("evaluation schedule", eval, SCHEDULES)
    if extras.get("optimizer") == "adam" and "lr" in values.keys() - given:
        values["lr"] = ADAM_RATE
    named = find_network(network) if isinstance(network, str) else network
    if named and benchmark in ("folder", "csv"):  # photos are resized once, as the network wants
        wants = {"image_size": extras.get("input_size") or named.expects.get("size")}
        wants |= {"interpolation": named.expects.get("interpolation")}
        options |= {key: value for key, value in wants.items() if value and key not in given}
    settled = Protocol(**protocol), values, options, frozenset(given), Extras(**extras)
    return Config(benchmark, found, seed, schedule, *settled, named)
