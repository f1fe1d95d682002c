"""What `er-max` and `ocar-max` add to replay."""

import pytest
import torch
from torch.testing import assert_close

from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure

CPU = torch.device("cpu")


def learner_of(method, benchmark="tensors", shape=(5,), **settings):
    dtype = torch.float32 if benchmark == "tensors" else torch.uint8
    config = configure(benchmark, method, settings=settings)
    return build_learner(config, shape, 6, CPU, dtype=dtype)


def train(learner, tasks, batches=40):
    random = torch.Generator().manual_seed(0)
    for task in range(tasks):
        labels = 2 * task + torch.arange(10) % 2
        for _ in range(batches):
            learner.observe(torch.randn(10, 5, generator=random) + labels[:, None], labels)
    return learner


def test_without_its_teacher_it_takes_the_steps_of_ocar_auto():
    shared = {"trust": 0.002, "memory_size": 30}
    pair = learner_of("ocar-max", distill_weight=0, **shared), learner_of("ocar-auto", **shared)
    ours, theirs = (train(learner, 2, 15).setup.model.state_dict() for learner in pair)
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("tasks", "alike"), [(1, True), (2, False)])
def test_the_teacher_is_silent_until_some_classes_have_passed(tasks, alike):
    pair = (learner_of("er-max", distill_weight=weight) for weight in (0, 5))
    ours, theirs = (train(learner, tasks).setup.model.head.weight for learner in pair)
    assert torch.equal(ours, theirs) == alike


@pytest.mark.parametrize("gentle", [True, False])
def test_gentle_crops_shift_half_as_far_and_add_no_black(gentle):
    learner = learner_of("er-max", "cifar100", (32, 32, 3), gentle_crops=gentle)
    images = torch.full((200, 32, 32, 3), 100, dtype=torch.uint8)
    images[:, 16] = 255
    views = learner.setup.views.augmented(images, torch.Generator().manual_seed(0))[:, 0]
    shifts = views[:, :, 16].argmax(1) - 16
    assert shifts.abs().max() == (2 if gentle else 4)
    assert len(views.unique()) == (2 if gentle else 3)


@pytest.mark.parametrize("benchmark", ["cifar100", "mnist"])
def test_the_ablation_has_the_additions_of_ocar_max_and_the_rest_of_er(benchmark):
    er, ablation, ours = (configure(benchmark, m).flat() for m in ("er", "er-max", "ocar-max"))
    additions = {key: ours[key] for key in ablation.keys() - er.keys()}
    assert len(additions) == 8
    assert ablation == er | additions | {"method": "er-max"}
