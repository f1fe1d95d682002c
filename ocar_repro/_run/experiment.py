"""The training loop, built from a configuration and a data set, and its state for a checkpoint."""

from dataclasses import replace
from typing import Any

import torch

from ocar_repro._benchmarks.datasets import Dataset, in_parts
from ocar_repro._benchmarks.experiment import (
    Progress,
    TrainingLoop,
    linear_probe_accuracy,
    require_finite,
)
from ocar_repro._build.assembly import build_setup
from ocar_repro._build.config import Config, Network
from ocar_repro._build.fingerprint import compute_alike
from ocar_repro._build.frozen import encoded
from ocar_repro._build.trainer import Trainer
from ocar_repro._gpu.host import upload
from ocar_repro._methods.step_log import StepLog
from ocar_repro._run.budget import affordable_buffer_size, with_buffer_size
from ocar_repro._run.sizes import on_device, require_room
from ocar_repro._run.stream import settle


class Experiment(TrainingLoop):
    """One method on one stream, up to task `stop`. If not `tested`, test scores are NaN.

    Under `memory_mb`, a run that goes on passes the `buffer_size` that it began with.
    """

    trainer: Trainer

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        device: torch.device,
        stop: int | None = None,
        network: Network | None = None,
        tested: bool = True,
        graphs: bool = False,
        step_log: StepLog | None = None,
        buffer_size: int | None = None,
    ) -> None:
        config, tasks = settle(config, dataset, stop)
        is_ours = network is None and config.network is None
        require_room(config, dataset, device, is_our_network=is_ours)
        shape = tuple(dataset.train_inputs.shape[1:])
        dtype = dataset.train_inputs.dtype
        setup = build_setup(config, shape, len(dataset.classes), device, dtype, network, graphs)
        if config.extras.memory_mb:
            if buffer_size is None:
                rows = torch.cat(tasks[0].batches)
                buffer_size = affordable_buffer_size(config, setup, dataset, rows)
            config, setup = with_buffer_size(config, setup, buffer_size)
            require_room(config, dataset, device, is_our_network=is_ours)
        trainer = Trainer(config, replace(setup, step_log=step_log), is_ours)
        if dtype == torch.long:
            _validate_tokens(dataset, trainer)
        if trainer.encoder:
            dataset = encoded(dataset, trainer.encoder, device)
        super().__init__(
            trainer,
            on_device(dataset, device),
            tasks,
            device,
            tested=tested,
            is_mixed="mixed_tasks" in config.options,
            label_delay=config.extras.label_delay,
            scores_online=tested and _scores_online(config),
            schedule=config.eval,
            is_blurry=bool(config.extras.blurry),
        )
        self.config = config
        self.setup = trainer.setup

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        "The learner's state and the progress. A diverged learner is refused, so none is saved."
        self.settle()
        require_finite(self.trainer.has_finite_weights(), "weights", self.progress.batches)
        return self.trainer.learner_state(), vars(self.progress)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        "Go on from `checkpoint`, unless its network computed something else with these weights."
        model_spec = checkpoint.get("blueprint", {})
        self.trainer.restore(checkpoint["learner"], model_spec)
        then = model_spec.get("fingerprint")
        now = self.trainer.fingerprint()
        if then is not None and now is not None and not compute_alike(then, now):
            raise FileExistsError(
                "the run's network computed something else than this one. Choose another --out"
            )
        self.progress = Progress(**checkpoint["progress"])
        self._validated = None
        self._test_hits = None

    def probed_accuracy(self) -> float:
        "The accuracy of a linear probe on the network's features."
        setup = self.setup
        return linear_probe_accuracy(
            self, setup.model.features, setup.views, self.config.seed, setup.engine.half
        )


def _scores_online(config: Config) -> bool:
    "It costs a prediction for each batch, which for some methods is more than their training."
    return config.eval == "every" or config.extras.is_harder or config.extras.online_accuracy


def _validate_tokens(dataset: Dataset, trainer: Trainer) -> None:
    for inputs in (dataset.train_inputs, dataset.test_inputs):
        for part in in_parts(inputs, torch.arange(len(inputs))):
            trainer.validate(upload(part, trainer.device))
