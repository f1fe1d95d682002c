"""What `er-max` and `ocar-max` add to replay."""

import copy

import pytest
import torch
from torch.testing import assert_close

from ocar_repro import check_method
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


@pytest.mark.parametrize("steady", [False, True])
def test_the_scores_are_those_of_all_the_heads(steady):
    learner, x = learner_of("er-max", steady=steady), torch.randn(7, 5)
    first, experts = copy.deepcopy(learner.setup.model.features), learner._predictor.experts
    average = train(learner, 2, 21)._predictor.snapshot.average.network
    fitted = experts.head(average.features(x)) + (experts.steady(first(x)) if steady else 0)
    assert_close(learner.class_scores(x), 0.3 * average(x)[:, :4] + 10 * fitted)


def test_without_any_classifier_the_averaged_head_counts_once():
    learner, x = train(learner_of("er-max", memory_size=0, steady=False), 2, 21), torch.randn(7, 5)
    assert_close(learner.class_scores(x), learner._predictor.snapshot.average.network(x))


@pytest.mark.parametrize("benchmark", ["cifar100", "mnist"])
def test_the_ablation_has_the_additions_of_ocar_max_and_the_rest_of_er(benchmark):
    er, ablation, ours = (configure(benchmark, m).flat() for m in ("er", "er-max", "ocar-max"))
    additions = {key: ours[key] for key in ablation.keys() - er.keys()}
    assert len(additions) == 9
    assert ablation == er | additions | {"method": "er-max"}


def test_beside_a_large_buffer_the_kernel_keeps_a_small_one_of_every_class(monkeypatch):
    monkeypatch.setattr("ocar_repro._methods.predictors.ensemble.MOST_ANCHORS", 30)
    learner = train(learner_of("ocar-max", memory_size=1_000_000), 3, 21)
    anchors = learner._predictor.experts.head.memory
    assert len(learner.setup.memory) == 630 and anchors.labels.bincount().tolist() == [5] * 6
    check_method("ocar-max", memory_size=50, passes=1)


@pytest.mark.parametrize("side", [32, 40])  # with the compiled kernel, and without
def test_inner_features_are_the_means_of_four_blocks_and_then_the_network_s_own(side):
    learner = learner_of("er-max", "cifar100", (side, side, 3))
    images, network = (
        torch.randint(256, (3, side, side, 3), dtype=torch.uint8),
        learner._predictor.snapshot.frozen,
    )
    x = learner.setup.views.plain(images)
    stem, body = network.features.stem(x), network.features.body
    means = [body[:blocks](stem).mean((2, 3)) for blocks in (4, 5, 6, 7)]
    expected = torch.cat([*means, network.features(x)], 1)
    assert_close(learner._predictor.snapshot.features(images), expected, atol=1e-4, rtol=0)
    assert_close(learner._predictor.snapshot.reader(x), expected)
