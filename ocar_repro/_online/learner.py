"""The online learner."""

import copy
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ocar_repro._build.assembly import build_setup
from ocar_repro._build.config import Config, configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.formats import LEARNER_FORMAT, read_saved
from ocar_repro._build.restore import as_network, fit_to, saved_config
from ocar_repro._build.settings import checked, choose
from ocar_repro._build.trainer import Trainer
from ocar_repro._data.storage import in_parts
from ocar_repro._files import save_tensors
from ocar_repro._gpu.host import upload
from ocar_repro._gpu.precision import full_precision
from ocar_repro._gpu.streams import on_stream, own_stream, synced_stream
from ocar_repro._methods.drift import DriftEnsemble
from ocar_repro._methods.growth import require_growable
from ocar_repro._methods.setup import Setup
from ocar_repro._nn.engine import Engine, engine_on
from ocar_repro._online.export import exported
from ocar_repro._online.inputs import Reader, as_list, reader_for
from ocar_repro._online.labels import Labels, as_targets, likelihood_of, outputs_for
from ocar_repro._online.text import FromTokens
from ocar_repro._online.turns import FairLock, ctrl_c_put_off

_CHECK_EVERY = 128  # batches, on a GPU, where a check makes the host wait


class OnlineLearner:
    """Trains `model` in place on a stream, a batch at a time, and predicts at any moment.

    Args:
        model: A module that ends in a Linear, which grows with the classes. Or a Hugging Face
            encoder or classifier, or "timm:NAME".
        method: A name from `ocar methods`, "file.py:function", or your own function.
        classes: The labels that the head's rows already stand for, in order.
        likelihood: "categorical", or "gaussian" for regression. Where the targets leave no doubt,
            they tell.
        drift: Predict what comes next, where the latest samples are the truth.
        seed: Fixes every random draw.
        device: By default where the model is, or for "timm:NAME", CUDA where present.
        graphs: On CUDA, replay each batch as a graph. The model must not wait for the device.
        settings: Those of a run, such as `memory_size=500`, `freeze=True` or `lr=0.1`.
    """

    _likelihood: str | None  # until the first targets tell

    def __init__(
        self,
        model: nn.Module | str,
        method: str | Callable[..., Any] = "ocar-max",
        *,
        classes: Sequence[int | str] = (),
        likelihood: str | None = None,
        drift: bool = False,
        seed: int = 0,
        device: str | torch.device | None = None,
        graphs: bool = False,
        **settings: Any,
    ) -> None:
        config = configure(None, method, seed, settings=settings, network=as_network(model))
        self._prepare(config, model, device, graphs)
        numbers, named = self._labels.read(as_list(classes))
        if len(named) < len(numbers):
            raise ValueError("classes names a label twice")
        self._labels.enter(named)
        self._present = DriftEnsemble() if checked("drift", drift, bool) else None
        if likelihood or named or self._present:
            kinds = ["categorical"] if named or self._present else ["categorical", "gaussian"]
            self._likelihood = choose("likelihood", likelihood or "categorical", kinds)
        self._labels.sightings = None if likelihood or named else {}
        if self._likelihood == "gaussian":
            config.for_regression()  # or refuse at once

    def _prepare(self, config: Config, model: object, device: Any, graphs: bool) -> None:
        self._config, self._turns = config, FairLock()
        self._model = model if isinstance(model, nn.Module) else None
        weights = list(model.parameters()) if isinstance(model, nn.Module) else []
        self._device = choose_device(device or (weights[0].device if weights else None))
        self._read = reader_for(config, self._model)
        self._engine = engine_on(self._device, graphs)
        self._stream = _stream_for(self, self._engine, self._device) if graphs else None
        self._labels, self._batches, self._quiet, self._is_torn = Labels({}), 0, 0, False
        self._trainer: Trainer | None = None
        self._likelihood = None
        self._waiting: tuple[Tensor, Tensor] | None = None
        self._is_finite = torch.tensor(True, device=self._device)

    @property
    def classes(self) -> list[int | str]:
        "The labels learnt so far, in the order of the columns of `predict_proba`."
        with self._turns:
            return self._classes()

    def _classes(self) -> list[int | str]:
        names, order = self._labels.by_number, self._trainer and self._trainer.learner.head_labels()
        return [names[number] for number in order or names] if names else []

    @property
    def columns(self) -> list[str] | None:
        "The names of the features, if they came in a table."
        return self._read.columns

    def observe(self, x: Any, y: Any) -> None:
        """Learn from a batch of any size.

        Args:
            x: A tensor, an array, a table, a tokenizer's output, or a list of PIL images or files.
            y: A label for each sample, as whole numbers or names, or the targets of a regression.
        """
        with self._working(), ctrl_c_put_off():
            parts = self._admit(x, y)
            if parts:  # with the new classes that it brings
                self._learn(*parts[0])
        for part in parts[1:]:
            with self._working(), ctrl_c_put_off():
                self._learn(*part)

    def _admit(self, x: Any, y: Any) -> list[tuple[Tensor, Tensor]]:
        "Check the whole batch. Only then take it in, and cut it into the parts to learn now."
        read = copy.copy(self._read)
        inputs, values = read(x, learning=True), read.targets(y)
        if len(inputs) != len(values):
            raise ValueError(f"x has {len(inputs)} samples, and y has {len(values)}")
        if not values:
            return []
        self._require_finite(is_due=False)
        inputs = upload(inputs.clone() if inputs.is_inference() else inputs, self._device)
        trainer, named = self._trainer, len(self._labels.by_number)
        setup = trainer.setup if trainer else self._build(read, max(named, outputs_for(values)))
        outputs = setup.model.head.out_features
        likelihood = self._likelihood or likelihood_of(values, outputs)
        if likelihood == "gaussian":
            targets, new = as_targets(values, outputs), dict[int, int | str]()
        else:
            targets, new = self._labels.read(values)
        sightings = self._labels.sighted(values, outputs) if likelihood == "categorical" else None
        if named + len(new) > outputs:
            require_growable(setup.model.head)
        trainer = trainer or self._new_trainer(setup, likelihood)
        inputs = trainer.validate(inputs)
        if self._present and trainer.learner.head_labels() is None:
            raise ValueError("drift=True needs probabilities, and this method gives labels only")

        self._trainer, self._likelihood, self._read = trainer, likelihood, read
        self._labels.enter(new, sightings)
        if named + len(new) > outputs:
            trainer.grow_head(named + len(new), self._model)
        self._quiet = 0 if new else self._quiet
        return self._in_parts(trainer, inputs, targets)

    def _build(self, read: Reader, outputs: int) -> Setup:
        assert read.form
        config = self._config
        if read.is_text and config.network and (model := self._model):
            config = replace(
                config, network=replace(config.network, build=lambda _: FromTokens(model))
            )
        outputs = 1 if self._model else outputs  # the user's head is taken as it is
        setup = build_setup(config, read.form[0], outputs, self._device, read.form[1])
        return setup if read.is_text else replace(setup, engine=self._engine)

    def _new_trainer(self, setup: Setup, likelihood: str) -> Trainer:
        config = self._config.for_regression() if likelihood == "gaussian" else self._config
        trainer = Trainer(config, replace(setup, likelihood=likelihood), not config.network)
        trainer.learner.declare_labels(list(self._labels.by_number))
        return trainer

    def _in_parts(self, trainer: Trainer, inputs: Tensor, targets: Tensor) -> list[Any]:
        size = self._config.protocol.batch_size
        fewest = company = 2 if _normalises_batches(trainer.setup.model) else 1
        if len(inputs) == 1 and self._config.method.gathers:
            size *= 2  # a step on a small network costs the same for twenty samples as for ten
            company = max(fewest, min(size, 1 + self._quiet // 3))
        if self._present:
            self._follow(self._present, inputs, targets)
        if self._waiting:
            inputs, targets = map(torch.cat, zip(self._waiting, (inputs, targets), strict=True))
        self._waiting = (inputs.clone(), targets) if len(inputs) < company else None
        if self._waiting:
            return []
        parts = min(math.ceil(len(inputs) / size), len(inputs) // fewest)
        return list(zip(inputs.tensor_split(parts), targets.tensor_split(parts), strict=True))

    def _learn(self, inputs: Tensor, targets: Tensor) -> None:
        assert self._trainer
        self._trainer.setup.model.zero_grad()  # the user may have left gradients behind
        self._batches, self._quiet, self._is_torn = self._batches + 1, self._quiet + 1, True
        with torch.enable_grad():
            is_finite = self._trainer.observe(inputs.contiguous(), targets, self._batches)
        self._is_finite, self._is_torn = self._is_finite & is_finite, False
        self._require_finite(is_due=self._batches % _CHECK_EVERY == 0)

    def _require_finite(self, is_due: bool = True) -> None:
        if (is_due or self._device.type != "cuda") and not self._is_finite:
            raise FloatingPointError(
                f"training diverged by batch {self._batches}: load a saved learner, or start "
                "again with a smaller lr"
            )

    def _follow(self, present: DriftEnsemble, inputs: Tensor, labels: Tensor) -> None:
        for part, y in zip(inputs.split(256), labels.split(256), strict=True):
            for x, network, label in zip(*self._for_present(part), y.tolist(), strict=True):
                present.learn(x, network, label)

    @torch.no_grad()
    def _for_present(self, inputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        "The `inputs` as short vectors, and the network's probability for each label's number."
        assert self._trainer
        learner, flat = self._trainer.learner, inputs.flatten(1).float().cpu()
        chances = torch.zeros(len(inputs), max(self._labels.by_number) + 1)
        if self._batches and (order := learner.head_labels()):
            chances[:, order] = (
                learner.class_scores(inputs)[:, : len(order)].softmax(1).float().cpu()
            )
        short = flat if flat.shape[1] <= 512 else F.adaptive_avg_pool1d(flat, 512)
        return short.numpy(), chances.numpy()

    def predict(self, x: Any) -> Any:
        "The most likely label of each sample, or its targets: a tensor or an array, like `x`."
        with self._predicting() as trainer:
            if self._likelihood == "gaussian":
                values = self._apply(trainer, self._scores, x).squeeze(1)
                return _like(x, values.to(self._read.target_type or self._read.floats))
            return self._labels.name(self._apply(trainer, self._numbers, x), x)

    def predict_proba(self, x: Any) -> Any:
        "For each sample, a probability for each of `classes`."
        if self._likelihood == "gaussian":
            raise ValueError("this learner does regression, so it has no classes: use predict")
        with self._predicting() as trainer:
            return _like(x, self._apply(trainer, self._scores, x).to(self._read.floats).softmax(1))

    def predict_with_confidence(self, x: Any) -> tuple[Any, Any]:
        "What `predict` gives, and each label's probability: None if the method has none."
        if self._likelihood == "gaussian" or not self._learnt().learner.head_labels():
            return self.predict(x), None

        def both(inputs: Tensor) -> Tensor:
            numbers = self._numbers(inputs, scores := self._scores(inputs))
            is_chosen = numbers[:, None] == torch.tensor(trainer.learner.head_labels())
            return torch.stack([numbers, scores.softmax(1).cpu().double()[is_chosen]], 1)

        with self._predicting() as trainer:
            numbers, chances = self._apply(trainer, both, x).T
            return self._labels.name(numbers.long(), x), _like(x, chances.float())

    def _learnt(self) -> Trainer:
        if not (self._trainer and self._batches):
            raise ValueError("the learner has learnt nothing yet: call observe first")
        self._require_finite()
        return self._trainer

    def _scores(self, inputs: Tensor) -> Tensor:
        "Logits for the classes so far, or the targets of a regression."
        assert self._trainer
        learner = self._trainer.learner
        if not self._present:
            return learner.class_scores(inputs)[:, : len(learner.head_labels() or ())]
        mixed = np.stack(list(map(self._present.chances, *self._for_present(inputs))))
        return torch.from_numpy(mixed[:, learner.head_labels()]).log()

    def _numbers(self, inputs: Tensor, scores: Tensor | None = None) -> Tensor:
        assert self._trainer
        scores = self._scores(inputs) if self._present and scores is None else scores
        return self._trainer.learner.predict_on_device(inputs, scores).cpu()

    def _apply(self, trainer: Trainer, function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
        inputs = self._read(x)
        if not len(inputs):
            return function(trainer.encoded(self._example(trainer)))[:0]
        parts = in_parts(inputs, torch.arange(len(inputs))) if len(inputs) > 1 else [inputs]
        return torch.cat([function(trainer.validate(upload(part, self._device))) for part in parts])

    @contextmanager
    def _predicting(self) -> Iterator[Trainer]:
        with self._working(), torch.no_grad(), (trainer := self._learnt()).seeded("evaluation"):
            yield trainer

    @contextmanager
    def _working(self) -> Iterator[None]:
        "A turn, with our own stream and arithmetic whatever surrounds the call."
        with self._turns, synced_stream(self._stream), torch.inference_mode(False):
            with full_precision(self._device):
                yield

    def _example(self, trainer: Trainer) -> Tensor:
        return torch.zeros(2, *trainer.shape, dtype=trainer.dtype, device=self._device)

    def export(self, path: str | os.PathLike[str] | None = None) -> nn.Module:
        """A copy of the predictor on the CPU, as a module that needs only PyTorch.

        It gives a logit for each of `classes`, or the targets. Images have their channels first.
        With a `path`, it is also written there for `torch.export.load`.
        """
        if self._present or self._read.is_text:
            raise ValueError("a learner of text, or with drift=True, cannot be exported: use save")
        with self._predicting() as trainer:
            file = None if path is None else _writable(path)
            wide = self._read.target_type if self._likelihood == "gaussian" else None

            def scores(inputs: Tensor) -> Tensor:
                return self._scores(trainer.encoded(inputs)).to(wide or self._read.floats)

            return exported(scores, self._example(trainer), self._classes(), file)

    def save(self, path: str | os.PathLike[str]) -> None:
        "Write all that `load` needs to go on, whole or not at all."
        with self._working():
            if not (trainer := self._trainer):
                raise ValueError("the learner has seen nothing yet, so there is nothing to save")
            if self._is_torn:
                raise ValueError("the last batch was cut short: observe a whole one, and then save")
            self._is_finite = self._is_finite & trainer.has_finite_weights()
            self._require_finite()
            contents = {
                "format": LEARNER_FORMAT,
                "config": trainer.config.flat(),
                "blueprint": trainer.model_spec() | self._read.state_dict(),
                "learner": trainer.learner_state(),
                "labels": self._labels.by_number,
                "sightings": self._labels.sightings,
                "batches": self._batches,
                "quiet": self._quiet,
                "likelihood": self._likelihood,
                "waiting": self._waiting,
                "present": self._present and self._present.state_dict(),
            }
            save_tensors(contents, _writable(path))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module | str | None = None,
        *,
        method: str | Callable[..., Any] | None = None,
        device: str | torch.device | None = None,
        graphs: bool = False,
        check_network: bool = True,
        **settings: Any,
    ) -> Self:
        """The learner that `save` wrote to `path`, or that of the run in that folder.

        Args:
            model: A network like the first one, which gets the saved weights. Ours and timm's
                are not needed.
            method: Your own method, if it was one.
            check_network: Refuse a `model` that computes something else with those weights.
            settings: New values for those that can change safely, such as `lr` or `passes`.
        """
        saved, self = read_saved(Path(path).expanduser()), cls.__new__(cls)
        self._prepare(saved_config(saved, model, method, settings), model, device, graphs)
        self._labels, model_spec = (
            Labels(saved["labels"], saved.get("sightings")),
            saved["blueprint"],
        )
        self._read.load_state_dict(model_spec)
        with self._working():
            setup = self._build(self._read, model_spec["outputs"])
            fit_to(setup, saved, self._model, check_network)
            self._trainer = self._new_trainer(setup, saved["likelihood"])
            self._trainer.restore(saved["learner"], model_spec)
        self._likelihood, self._batches = saved["likelihood"], saved["batches"]
        self._quiet, waiting = saved.get("quiet", 0), saved["waiting"]
        self._waiting = waiting and (waiting[0].to(self._device), waiting[1])
        self._present = DriftEnsemble() if saved.get("present") else None
        if self._present:
            self._present.load_state_dict(saved["present"])
        return self

    def __repr__(self) -> str:
        kind = "regression" if self._likelihood == "gaussian" else f"{len(self._classes())} classes"
        return f"OnlineLearner({self._config.method.name}, {kind}, {self._batches} batches)"


def _stream_for(owner: object, engine: Engine, device: torch.device) -> torch.cuda.Stream | None:
    "A stream for as long as `owner` lives, which is given back once the graphs are freed."
    held = ExitStack()
    stream = held.enter_context(own_stream(device))

    def give_back() -> None:
        with held, on_stream(stream):
            engine.forget()

    weakref.finalize(owner, give_back).atexit = False
    return stream


def _normalises_batches(model: nn.Module) -> bool:
    return any(
        isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in model.modules()
    )


def _like(x: Any, values: Tensor) -> Any:
    if isinstance(x, Tensor):
        return values.to(x.device)
    return (values.float() if values.dtype == torch.bfloat16 else values).cpu().numpy()


def _writable(path: str | os.PathLike[str]) -> Path:
    if (file := Path(path).expanduser()).is_dir():
        raise IsADirectoryError(f"{file} is a folder: name a file")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
