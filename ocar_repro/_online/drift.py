"""Concept drift: what `drift=True` puts between a method and a `DriftEnsemble`."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ocar_repro._build.trainer import Trainer
from ocar_repro._methods.drift import DriftEnsemble

_MOST_FEATURES = 512  # longer inputs are pooled, for the ensemble's nearest neighbours
_CHUNK = 256  # samples in one forward pass


@dataclass(frozen=True)
class DriftAdapter:
    "Feeds an `ensemble` with inputs and with the probabilities that a `trainer`'s method gives."

    ensemble: DriftEnsemble
    trainer: Trainer
    class_count: int
    is_trained: bool  # before its first step, the method gives every class 0

    def learn(self, inputs: Tensor, labels: Tensor) -> None:
        "Update the ensemble a sample at a time, before the method has trained on the samples."
        if not self.ensemble.seen:
            memory_size = self.trainer.config.protocol.memory_size
            self.ensemble.capacity = np.array(min(memory_size, int(self.ensemble.capacity)))
        for chunk, y in zip(inputs.split(_CHUNK), labels.split(_CHUNK), strict=True):
            features, probabilities = self._evidence(chunk)
            for x, network, label in zip(features, probabilities, y.tolist(), strict=True):
                self.ensemble.learn(x, network, label)

    def scores(self, inputs: Tensor) -> Tensor:
        "The ensemble's log-probabilities, in the order of the method's head."
        features, probabilities = self._evidence(inputs)
        mixed = np.stack(list(map(self.ensemble.chances, features, probabilities)))
        return torch.from_numpy(mixed[:, self.trainer.learner.head_labels()]).log()

    @torch.no_grad()
    def _evidence(self, inputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        "The `inputs` as short vectors, and the method's probability for each class index."
        learner = self.trainer.learner
        features = inputs.flatten(1).cpu().to(torch.promote_types(inputs.dtype, torch.float32))
        if features.shape[1] > _MOST_FEATURES:
            features = F.adaptive_avg_pool1d(features, _MOST_FEATURES)
        probabilities = torch.zeros(len(inputs), self.class_count)
        if self.is_trained and (order := learner.head_labels()):
            logits = learner.class_scores(inputs)[:, : len(order)]
            probabilities[:, order] = logits.softmax(1).float().cpu()
        return features.numpy(), probabilities.numpy()
