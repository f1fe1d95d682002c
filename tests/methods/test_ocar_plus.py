"""What `er-plus` and `ocar-plus` add to replay."""

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from ocar_repro._build.assembly import build_learner
from ocar_repro._build.config import configure
from ocar_repro._methods.predictors import kernel
from ocar_repro._methods.predictors.kernel_ridge import KernelRidgeHead
from ocar_repro._run.experiment import Experiment
from ocar_repro._run.request import load_data

CPU = torch.device("cpu")


def trained(benchmark, shape, batches=1, **settings):
    torch.manual_seed(0)
    config = configure(benchmark, "er-plus", settings={"passes": 1} | settings)
    learner = build_learner(config, shape, 10, CPU)
    for _ in range(batches):
        images = torch.randint(256, (10, *shape), dtype=torch.uint8)
        learner.observe(images, torch.arange(10))
    return learner, images


@pytest.mark.parametrize(
    ("benchmark", "shape", "mirror", "alike"),
    [
        ("cifar100", (32, 32, 3), True, True),
        ("cifar100", (32, 32, 3), False, False),
        ("digits", (8, 8, 1), True, False),
    ],
)
def test_mirror_images_score_alike_only_where_training_flips(benchmark, shape, mirror, alike):
    learner, images = trained(benchmark, shape, mirror=mirror)
    scores = learner.class_scores(images), learner.class_scores(images.flip(2))
    assert torch.allclose(*scores, atol=1e-4) == alike


def test_a_large_buffer_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(kernel, "MOST_ANCHORS", 40)
    learner, _ = trained("digits", (8, 8, 1), batches=10, refit_every=1)
    late = learner._predictor.snapshot.features(learner.setup.memory.images[50:])
    assert len(learner.setup.memory) == 100 and len(learner._predictor.head.anchors) == 40
    directions = torch.nn.functional.normalize(late.sqrt()) - learner._predictor.head.centre
    similarity = torch.nn.functional.normalize(directions) @ learner._predictor.head.anchors.T
    assert 10 <= (similarity > 0.9999).sum() <= 30


def test_without_a_buffer_the_averaged_head_predicts():
    learner, images = trained("digits", (8, 8, 1), batches=3, memory_size=0)
    assert_close(
        learner.class_scores(images),
        learner._predictor.snapshot.average.network(learner.setup.views.plain(images)),
    )


def test_reused_scores_are_those_of_evaluating_after_every_batch(monkeypatch):
    config = configure("digits", "ocar-plus", eval="every")
    reusing, anew = (Experiment(config, load_data(config, None), CPU, 3) for _ in range(2))
    reusing.scores_online = False
    calls, predict = [], reusing.learner.class_scores
    monkeypatch.setattr(reusing.learner, "class_scores", lambda x: calls.append(1) or predict(x))
    while not anew.is_finished:
        anew._validated = None
        anew.advance(), reusing.advance()
    pd.testing.assert_frame_equal(reusing.curve(), anew.curve())
    assert len(calls) < reusing.progress.batches / 2


def test_the_ablation_has_the_additions_of_ocar_plus_and_the_rest_of_er():
    er, ablation, ours = (configure("cifar100", m).flat() for m in ("er", "er-plus", "ocar-plus"))
    additions = {key: ours[key] for key in ablation.keys() - er.keys()}
    assert len(additions) == 6
    assert ablation == er | additions | {"method": "er-plus"}


def test_the_smallest_ridge_allowed_still_solves_a_buffer_of_duplicates():
    head, labels = KernelRidgeHead(0.7, 0.01, CPU), (torch.arange(2000) < 20).long()
    head.fit(torch.eye(2)[labels], labels, 2)
    assert_close(head(torch.eye(2)), torch.eye(2), atol=0.01, rtol=0)
    with pytest.raises(ValueError, match=r"ridge=0\.001"):
        configure("digits", "ocar-plus", settings={"ridge": 0.001})
