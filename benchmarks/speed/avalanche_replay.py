"""ER on Avalanche, as lean as it goes: our network, images in memory, no metrics, no loggers."""

import warnings

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset
from avalanche.training import ClassBalancedBuffer, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from torch import nn
from torch.utils.data import TensorDataset
from torchvision import transforms

from ocar_repro._nn.networks import slim_resnet18
from ocar_repro._run import bench

AUGMENT = transforms.Compose(
    [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ConvertImageDtype(torch.float32),
        transforms.Normalize((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), inplace=True),
    ]
)


def avalanche_replay(classes: int, batches: int, device: torch.device) -> bench.Contender:
    images, labels = bench.noise(4000 + 10 * batches, classes, torch.device("cpu"))
    source = TensorDataset(images.permute(0, 3, 1, 2), labels)
    # Its buffer adds a task label to each example, so the stream needs one too.
    data = _make_taskaware_classification_dataset(
        source, transform=AUGMENT, targets=labels.tolist(), task_labels=0
    )
    rows = torch.arange(len(labels)).split([4000] + [10] * batches)
    # Online learning in Avalanche is a stream of experiences, each of one batch.
    stream = iter(
        benchmark_from_datasets(train=[data.subset(r.tolist()) for r in rows]).train_stream
    )

    model = slim_resnet18((32, 32, 3), classes).to(device)
    model.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    memory = ClassBalancedBuffer(2000, adaptive_size=True)
    with warnings.catch_warnings(action="ignore"):  # that nothing is logged
        strategy = Naive(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.059873),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=10,
            train_epochs=3,
            device=device,
            plugins=[ReplayPlugin(2000, batch_size_mem=10, storage_policy=memory)],
            evaluator=EvaluationPlugin(loggers=[]),
        )
    memory.post_adapt(strategy, next(stream))
    sizes = []
    model.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))

    def observe(*_: torch.Tensor) -> None:
        sizes.clear()
        with warnings.catch_warnings(action="ignore"):  # of deprecations within Avalanche
            strategy.train(next(stream), num_workers=0, pin_memory=False)
        assert sizes == [20, 20, 20], f"not the protocol's passes: {sizes}"

    return bench.Contender(observe)
