"""`check_method`: the checks that every method must pass, ours or a user's.

Each check feeds the same small stream of images to two learners, does something to one of them that
should not matter, and compares their weights and predictions bit for bit. The network starts with
one output, so its head has to grow.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ocar_repro._build.buffer_check import with_buffer_check
from ocar_repro._build.seeding import seeded
from ocar_repro._errors import UsageError
from ocar_repro._online.learner import OnlineLearner


def _network() -> nn.Module:
    with seeded(0, torch.device("cpu")):
        layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(36, 1))


def check_method(method: str | Callable[..., Any], **settings: Any) -> None:
    """Check a method, and raise an AssertionError that names the first rule which it breaks.

    Its head must grow with the classes. Saving and loading, predicting, and a batch that is
    refused must each change nothing. Stored logits and parts must follow the replay buffer.
    `settings` are those of an `OnlineLearner`.
    """
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(96) // 24 * 7
    x = (torch.randint(128, (96, 3, 8, 8), generator=generator) + 6 * y.view(-1, 1, 1, 1)).byte()
    Pair = tuple[OnlineLearner, nn.Module]

    def outcome(
        between: Callable[[OnlineLearner], Pair | None], build: Any = method
    ) -> list[Tensor]:
        options: dict[str, Any] = {"memory_size": 20, "augment": True} | settings
        model = _network()
        learner = OnlineLearner(model, build, **options)
        for index, batch in enumerate(zip(x.split(8), y.split(8), strict=True)):
            learner.observe(*batch)
            if index % 4 == 1 and (replacement := between(learner)):
                learner, model = replacement
        if len(list(model.parameters())[-1]) != 4 or sorted(learner.classes) != [0, 7, 14, 21]:
            raise AssertionError("a growing head: it must end with a row for each class")
        predictions = learner.predict_with_confidence(x)
        # A method that never trains the network need not save it.
        is_trained = not torch.equal(next(model.parameters()).cpu(), next(_network().parameters()))
        weights = model.parameters() if is_trained else ()
        return [*predictions, *weights]

    def resume(learner: OnlineLearner) -> Pair:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "learner.pt")
            learner.save(path)
            model = _network()
            return OnlineLearner.load(path, model, method=method), model

    def predict(learner: OnlineLearner) -> None:
        learner.predict(x)

    def refuse(learner: OnlineLearner) -> None:
        for bad in [(x[:8, :2], y[:8] + 1), (x[:2], [1, torch.nan]), (x[:8], y[:7] + 1)]:
            with suppress(UsageError):
                learner.observe(*bad)

    rules: dict[str, Callable[[OnlineLearner], Pair | None]] = {
        "running again": lambda _: None,
        "resuming": resume,
        "predicting": predict,
        "a bad batch": refuse,
    }
    try:
        expected = outcome(lambda _: None, with_buffer_check(method))
    except (RuntimeError, IndexError) as error:
        raise AssertionError(f"a growing head, or the step itself, fails: {error}") from error
    for rule, between in rules.items():
        message = f"{rule} changes the learner"
        torch.testing.assert_close(outcome(between), expected, rtol=0, atol=0, msg=message)
