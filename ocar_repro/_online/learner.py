"""`OnlineLearner`, which trains a network from a user's own loop.

The trainer is built at the first batch, which shows the shape of the inputs. Each call checks all
of its arguments before it changes anything, so a refused batch leaves no trace.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ocar_repro._benchmarks.datasets import in_parts
from ocar_repro._build.config import Config, configure
from ocar_repro._build.device import choose_device
from ocar_repro._build.formats import read_saved
from ocar_repro._build.own_network import densify_gradients
from ocar_repro._build.restore import as_network, fit_to, saved_config
from ocar_repro._build.seeding import generator_lock
from ocar_repro._build.settings import checked, choose
from ocar_repro._build.trainer import Trainer
from ocar_repro._data.arrays import as_list
from ocar_repro._data.schema import Schema
from ocar_repro._errors import UsageError
from ocar_repro._gpu.host import upload
from ocar_repro._gpu.precision import full_precision
from ocar_repro._gpu.streams import synced_stream
from ocar_repro._methods.drift import DriftEnsemble
from ocar_repro._methods.growth import require_growable
from ocar_repro._nn.engine import engine_on
from ocar_repro._nn.networks import deep_copy
from ocar_repro._online.batching import Batch, smallest_batch
from ocar_repro._online.building import Builder, stream_for
from ocar_repro._online.draws import Draws
from ocar_repro._online.drift import DriftAdapter
from ocar_repro._online.export import exported
from ocar_repro._online.labels import outputs_for
from ocar_repro._online.lock import FairLock
from ocar_repro._online.saving import StreamState, save_learner, saved_state, writable
from ocar_repro._signals import deferred_handlers

_CHECK_EVERY = 128  # batches, on a GPU, where a check makes the host wait


class OnlineLearner:
    """Online continual learning: trains `model` in place on a stream, and predicts at any moment.

    The default method builds on Online Curvature-Aware Replay (Urettini and Carta, 2025).

    ```python
    learner = OnlineLearner(nn.Linear(2, 1), memory_size=100)
    learner.observe(torch.randn(50, 2) - 3, ["ash"] * 50)
    learner.observe(torch.randn(50, 2) + 3, ["birch"] * 50)
    learner.predict([[-3, -3], [3, 3]])  # ash, birch
    ```

    Args:
        model: A module that ends in a Linear, which grows with the classes. Or a Hugging Face
            encoder or classifier, or "timm:NAME". With None it is one of ours that suits the
            inputs, as in a run. `patch-ridge` needs none.
        method: A name from `ocar methods`, "file.py:function", or your own function.
        classes: The labels that the head's rows already stand for, in order.
        likelihood: "categorical", or "gaussian" for regression. Where the targets leave no doubt,
            they tell.
        drift: Follow concept drift, where the latest samples overrule earlier ones.
        seed: Fixes every random draw.
        device: By default where the model is, or for "timm:NAME", CUDA where present.
        graphs: On CUDA, replay each batch as a graph. The model must not wait for the device.
        settings: Those of a run, such as the replay buffer's `memory_size=500`, `freeze=True` or
            `lr=0.1`.
    """

    def __init__(
        self,
        model: nn.Module | str | None,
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
        network = None if model is None else as_network(model)
        config = configure(None, method, seed, settings=settings, network=network)
        self._prepare(config, model, device, graphs)
        state = self._state
        declared = state.labels.declare(as_list(classes), likelihood)
        if checked("drift", drift, bool):
            state.drift = DriftEnsemble()
        if declared or state.drift:
            state.likelihood = choose("likelihood", likelihood or "categorical", ["categorical"])
        elif likelihood:
            state.likelihood = choose("likelihood", likelihood, ["categorical", "gaussian"])
        if self._regresses:
            config.for_regression()  # refuses a method that only classifies

    def _prepare(self, config: Config, model: object, device: Any, graphs: bool) -> None:
        "Set up a learner that has seen nothing, for the constructor and for `load`."
        self._config = config
        self._model = model if isinstance(model, nn.Module) else None
        weights = list(model.parameters()) if isinstance(model, nn.Module) else []
        self._device = choose_device(device or (weights[0].device if weights else None))
        engine = engine_on(self._device, graphs)
        self._builder = Builder(config, self._model, self._device, engine)
        self._stream = stream_for(self, engine, self._device) if graphs else None
        self._lock = FairLock()
        self._draws = Draws()
        self._trainer: Trainer | None = None
        self._state = StreamState(self._builder.schema())
        self._step_interrupted = False
        self._is_finite = torch.tensor(True, device=self._device)

    def __repr__(self) -> str:
        kind = "regression" if self._regresses else f"{len(self._classes())} classes"
        return f"OnlineLearner({self._config.method.name}, {kind}, {self._state.batches} batches)"

    def __getstate__(self) -> dict[str, Any]:
        # A copy: pickling goes on after the lock is released, and multiprocessing shares tensors.
        return self._copied_attributes({id(self): self})

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        if self._trainer and not self._trainer.is_ours:
            densify_gradients(self._trainer.model)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(self._copied_attributes(memo))
        return twin

    def _copied_attributes(self, memo: dict[int, Any]) -> dict[str, Any]:
        "The attributes as they are between two batches, but for CUDA's graphs and stream."
        for uncopied in (self._stream, self._builder.engine.graphs):
            if uncopied is not None:
                memo[id(uncopied)] = None
        # A network may refer to its learner, which is then copied from inside one of its calls.
        with nullcontext() if self._lock.is_ours() else self._working():
            return deep_copy(vars(self), memo)

    @property
    def classes(self) -> list[int | str]:
        "The labels learnt so far, in the order of the columns of `predict_proba`."
        with deferred_handlers(keyboard_interrupt=False), self._lock:
            return self._classes()

    @property
    def columns(self) -> list[str] | None:
        "The names of the features, if they came in a table."
        return self._state.schema.columns

    @property
    def schema(self) -> Schema:
        "The schema of the inputs, which the first batch fixes. Print it to see what is expected."
        return self._state.schema

    @property
    def _regresses(self) -> bool:
        return self._state.likelihood == "gaussian"

    def _classes(self) -> list[int | str]:
        labels = self._state.labels.by_index
        order = self._trainer.learner.head_labels() if self._trainer else None
        return [labels[index] for index in order or labels] if labels else []

    @contextmanager
    def _working(self, learns: bool = False) -> Iterator[None]:
        """Hold the lock, with our own CUDA stream and precision whatever surrounds the call.

        A signal's handler runs once the lock is free, so it may use the learner.
        """
        with deferred_handlers(keyboard_interrupt=learns), self._lock:
            with synced_stream(self._stream), torch.inference_mode(False):
                with full_precision(self._device):
                    yield

    # Learning

    def observe(self, x: Any, y: Any) -> None:
        """Learn from a batch of any size.

        Args:
            x: A tensor, an array, a table, a tokenizer's output, or a list of PIL images or files.
            y: A label for each sample, as whole numbers or names, or the targets of a regression.
        """
        with self._working(learns=True):
            encoded = self._encode(x, y)
            batches = self._buffer(*encoded) if encoded else []
            if batches:  # under the same lock, so that no thread sees new classes before a step
                self._learn(*batches[0])
        for batch in batches[1:]:  # other threads, and signals, get in between these
            with self._working(learns=True):
                self._learn(*batch)

    def _encode(self, x: Any, y: Any) -> Batch | None:
        "The batch as tensors, or None if it is empty. Accepting it adds its new classes."
        state = self._state
        schema, inputs, values = state.schema.encode(x, y)
        if not values:
            return None
        self._require_finite(is_due=False)
        inputs = upload(inputs.clone() if inputs.is_inference() else inputs, self._device)
        known = len(state.labels.by_index)
        if trainer := self._trainer:
            setup = trainer.setup
        else:
            with generator_lock():
                setup = self._builder.setup(schema, max(known, outputs_for(values)))
        outputs = setup.model.head.out_features

        read = state.labels.read(values, outputs, state.likelihood)
        likelihood = read.likelihood
        new = read.new
        must_grow = known + len(new) > outputs
        if must_grow:
            require_growable(setup.model.head)
        if not trainer:
            with generator_lock():
                trainer = self._builder.trainer(setup, likelihood, list(state.labels.by_index))
        inputs = trainer.validate(inputs)
        if state.drift and trainer.learner.head_labels() is None:
            raise UsageError("drift=True needs probabilities, and this method gives labels only")

        # Every check has passed, so the learner may change.
        self._trainer = trainer
        state.schema = schema
        state.likelihood = likelihood
        state.labels.accept(read)
        if must_grow:
            trainer.grow_head(known + len(new), self._model)
        if new:
            state.queue.steps_since_new_class = 0
        return inputs, read.targets

    def _buffer(self, inputs: Tensor, targets: Tensor) -> list[Batch]:
        "Queue the samples, and return the batches that are ready to be learnt."
        assert self._trainer
        has_network = self._trainer.learner.has_network
        smallest = smallest_batch(self._trainer.setup.model) if has_network else 1
        if drift := self._drift():  # it follows each sample at once, even one that has to wait
            drift.learn(inputs, targets)
        batch_size = self._config.protocol.batch_size
        gathers = self._config.method.gathers
        return self._state.queue.add((inputs, targets), batch_size, smallest, gathers)

    def _learn(self, inputs: Tensor, targets: Tensor) -> None:
        assert self._trainer
        state = self._state
        self._trainer.setup.model.zero_grad()  # the user may have left gradients behind
        state.batches += 1
        state.queue.steps_since_new_class += 1
        self._step_interrupted = True  # and stays so, if the step raises
        with self._draws.sparing_threads(self._trainer, trains=True), torch.enable_grad():
            is_finite = self._trainer.observe(inputs.contiguous(), targets, state.batches)
        self._is_finite = self._is_finite & is_finite
        self._step_interrupted = False
        self._require_finite(is_due=state.batches % _CHECK_EVERY == 0)

    def _require_finite(self, is_due: bool = True) -> None:
        if (is_due or self._device.type != "cuda") and not self._is_finite:
            raise FloatingPointError(
                f"training diverged by batch {self._state.batches}: load a saved learner, or start "
                "again with a smaller lr"
            )

    def _drift(self) -> DriftAdapter | None:
        state = self._state
        if not (state.drift and self._trainer):
            return None
        class_count = max(state.labels.by_index) + 1
        return DriftAdapter(state.drift, self._trainer, class_count, is_trained=state.batches > 0)

    # Predicting

    def predict(self, x: Any) -> Any:
        "Predict each sample's most likely label, or its targets: a tensor or an array, like `x`."
        with self._predicting() as trainer:
            if self._regresses:
                values = self._apply(trainer, self._scores, x).squeeze(1)
                return _like(x, values.to(self._output_dtype()))
            return self._state.labels.decode(self._apply(trainer, self._class_indices, x), x)

    def predict_proba(self, x: Any) -> Any:
        "Class probabilities: for each sample, one for each of `classes`."
        if self._regresses:
            raise UsageError("this learner does regression, so it has no classes: use predict")
        with self._predicting() as trainer:
            logits = self._apply(trainer, self._scores, x).to(self._output_dtype())
            return _like(x, logits.softmax(1))

    def predict_with_confidence(self, x: Any) -> tuple[Any, Any]:
        "What `predict` gives, and each label's probability: None if the method has none."
        if self._regresses or not self._trained().learner.head_labels():
            return self.predict(x), None

        def index_and_confidence(inputs: Tensor) -> Tensor:
            scores = self._scores(inputs)
            indices = self._class_indices(inputs, scores)
            is_chosen = indices[:, None] == torch.tensor(trainer.learner.head_labels())
            return torch.stack([indices, scores.softmax(1).cpu().double()[is_chosen]], 1)

        with self._predicting() as trainer:
            indices, confidence = self._apply(trainer, index_and_confidence, x).T
            return self._state.labels.decode(indices.long(), x), _like(x, confidence.float())

    def _trained(self) -> Trainer:
        if not (self._trainer and self._state.batches):
            raise UsageError("the learner has learnt nothing yet: call observe first")
        if self._trainer.learner.head_labels() == []:
            raise UsageError("the method has learnt nothing yet, as it holds its batches back")
        self._require_finite()
        return self._trainer

    @contextmanager
    def _predicting(self) -> Iterator[Trainer]:
        with self._working(), torch.no_grad():
            trainer = self._trained()
            trains = trainer.learner.needs_finishing()  # GDumb fits when it is asked to predict
            with self._draws.sparing_threads(trainer, trains), trainer.seeded("evaluation"):
                yield trainer

    def _output_dtype(self) -> torch.dtype:
        if self._regresses and self.schema.target_dtype:
            return self.schema.target_dtype
        return self.schema.network.float_dtype

    def _scores(self, inputs: Tensor) -> Tensor:
        "Logits for the classes so far, or the targets of a regression."
        assert self._trainer
        if drift := self._drift():
            return drift.scores(inputs)
        learner = self._trainer.learner
        return learner.class_scores(inputs)[:, : len(learner.head_labels() or ())]

    def _class_indices(self, inputs: Tensor, scores: Tensor | None = None) -> Tensor:
        assert self._trainer
        if self._state.drift and scores is None:
            scores = self._scores(inputs)
        return self._trainer.learner.predict_on_device(inputs, scores).cpu()

    def _apply(self, trainer: Trainer, function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
        "`function` of the encoded `x`, in chunks that bound the memory."
        inputs = self.schema.encode_inputs(x)
        if not len(inputs):
            return function(trainer.encoded(_example_batch(trainer)))[:0]
        chunks = in_parts(inputs, torch.arange(len(inputs))) if len(inputs) > 1 else [inputs]
        return torch.cat([function(trainer.validate(upload(c, self._device))) for c in chunks])

    # Files

    def export(self, path: str | os.PathLike[str] | None = None) -> nn.Module:
        """Export a copy of the predictor on the CPU, as a module that needs only PyTorch.

        It gives a logit for each of `classes`, or the targets. Images have their channels first.
        With a `path`, it is also written there for `torch.export.load`.
        """
        if self._state.drift or self.schema.is_text:
            raise UsageError("a learner of text, or with drift=True, cannot be exported: use save")
        with self._predicting() as trainer:
            file = None if path is None else writable(path)

            def scores(inputs: Tensor) -> Tensor:
                return self._scores(trainer.encoded(inputs)).to(self._output_dtype())

            return exported(scores, _example_batch(trainer), self._classes(), file)

    def save(self, path: str | os.PathLike[str]) -> None:
        "Save all that `load` needs to go on. The file is written whole or not at all."
        with self._working():
            if not self._trainer:
                raise UsageError("the learner has seen nothing yet, so there is nothing to save")
            if self._step_interrupted:
                raise UsageError("the last batch was cut short: observe a whole one, and then save")
            self._is_finite = self._is_finite & self._trainer.has_finite_weights()
            self._require_finite()
            with self._draws.sparing_threads(self._trainer, trains=False):
                save_learner(self._trainer, self._state, path)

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
        """Load the learner that `save` wrote to `path`, or that of the run in that folder.

        Args:
            model: A network like the first one, which gets the saved weights. Ours and timm's
                are not needed.
            method: Your own method, if it was one.
            check_network: Refuse a `model` that computes something else with those weights.
            settings: New values for those that can change safely, such as `lr` or `passes`.
        """
        saved = read_saved(Path(path).expanduser())
        model_spec = saved["blueprint"]
        self = cls.__new__(cls)
        self._prepare(saved_config(saved, model, method, settings), model, device, graphs)
        self._state = saved_state(saved, self.schema, self._device)
        with self._working(), generator_lock():
            setup = self._builder.setup(self.schema, model_spec["outputs"])
            fit_to(setup, saved, self._model, check_network)
            class_indices = list(self._state.labels.by_index)
            self._trainer = self._builder.trainer(setup, saved["likelihood"], class_indices)
            self._trainer.restore(saved["learner"], model_spec)
        return self


def _example_batch(trainer: Trainer) -> Tensor:
    return torch.zeros(2, *trainer.shape, dtype=trainer.dtype, device=trainer.device)


def _like(x: Any, values: Tensor) -> Any:
    "`values` as a tensor if `x` is one, and otherwise as an array."
    if isinstance(x, Tensor):
        return values.to(x.device)
    if values.dtype == torch.bfloat16:  # NumPy has no such type
        values = values.float()
    return values.cpu().numpy()
