"""`patch-ridge`, through the interfaces that users call."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ocar_repro import OnlineLearner, UsageError, run
from ocar_repro._methods.predictors.patches import PatchFeatures

pytestmark = pytest.mark.usefixtures("one_thread")


def stripes(count, shape, seed=0):
    """Noise with stripes that run across or down, and a third class without any."""
    random = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % 3
    _, height, width = shape
    across = (torch.arange(height)[:, None] * 8 // height % 2).expand(height, width)
    down = (torch.arange(width) * 8 // width % 2).expand(height, width)
    patterns = torch.stack([across, down, 0 * down])
    noise = torch.randint(100, (count, *shape), generator=random)
    return (noise + 120 * patterns[y][:, None]).byte(), y


def learner(**settings):
    return OnlineLearner(None, "patch-ridge", filters=12, **settings)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 32), (3, 70, 41), (7, 20, 20), (1, 9, 300)])
@pytest.mark.parametrize("floats", [False, True])
def test_it_takes_any_size_and_any_channels_and_predicts_from_the_first_batch(shape, floats):
    x, y = stripes(90, shape)
    x = 1e3 * x.float() - 5e4 if floats else x
    ours = learner()
    ours.observe(x[:1], y[:1])
    assert ours.predict(x[:3]).tolist() == [0, 0, 0]
    ours.observe(x[1:60], y[1:60])
    assert (ours.predict(x[60:]) == y[60:]).float().mean() > 0.9


def test_after_the_warm_up_the_order_of_the_stream_does_not_matter():
    x, y = stripes(400, (1, 8, 8))
    weights = []
    for order in (y[260:].argsort(stable=True), (-y[260:]).argsort(stable=True)):
        ours = learner()
        ours.observe(x[:260], y[:260])
        ours.observe(x[260:][order], y[260:][order])
        classifier = ours._trainer.learner.classifier
        weights.append(classifier.ridge.weights)
    features = classifier.features(x.permute(0, 2, 3, 1).to(weights[0].device)).double().cpu()
    gram = features.T @ features + 100 * torch.eye(features.shape[1])
    offline = torch.linalg.solve(gram, features.T @ F.one_hot(y).double())
    for ours in weights:  # the first images count too
        assert_close(ours.cpu(), offline, atol=1e-5, rtol=0)


def test_its_file_holds_the_images_of_the_warm_up_and_then_none(tmp_path):
    x, y = stripes(260, (1, 8, 8))
    ours = learner()
    for rows, held in [(slice(0, 250), 250), (slice(250, 260), 0)]:
        ours.observe(x[rows], y[rows])
        ours.save(tmp_path / "learner.pt")
        contents = (tmp_path / "learner.pt").read_bytes()
        assert sum(image.numpy().tobytes() in contents for image in x) == held
    twin = OnlineLearner.load(tmp_path / "learner.pt")
    assert torch.equal(twin.predict_proba(x), ours.predict_proba(x))


@pytest.mark.parametrize("value", [0, 200])
def test_blank_images_at_the_start_do_no_harm(value):
    x, y = stripes(300, (3, 16, 16))
    ours = learner()
    ours.observe(torch.full_like(x[:20], value), y[:20])
    assert ours.predict_proba(x[:5]).isfinite().all()
    ours.observe(x[:270], y[:270])
    assert (ours.predict(x[270:]) == y[270:]).float().mean() > 0.9


def test_its_export_gives_its_probabilities_for_a_batch_of_any_size():
    x, y = stripes(40, (3, 40, 24))
    ours = learner(augment=True)
    ours.observe(x, y)
    module = ours.export()
    for count in (1, 7):
        assert_close(module(x[:count]).softmax(1), ours.predict_proba(x[:count]), atol=1e-4, rtol=0)


def test_vectors_are_refused_with_the_method_to_use():
    with pytest.raises(UsageError, match=r"takes images.*ranpac"):
        learner().observe(torch.randn(4, 5), [0, 1, 0, 1])


def test_a_run_computes_each_image_s_features_once_and_probes_no_network(tmp_path, monkeypatch):
    counts = []
    pooled = PatchFeatures._pooled
    monkeypatch.setattr(
        PatchFeatures, "_pooled", lambda self, x: counts.append(len(x)) or pooled(self, x)
    )
    options = {"benchmark": "digits", "method": "patch-ridge", "set": {"filters": 30}}
    result = run(**options, eval="every", out=tmp_path, quiet=True)
    # The warm-up starts again a few times, and the online accuracy takes the stream once more.
    assert sum(counts) < 2 * 1797 + 1150
    assert result["acc"] > 95 and result["probed_acc"] is None and result["kept_mb"] < 0.3
    counts.clear()
    assert run(**options, eval="every", out=tmp_path, quiet=True) == result and not counts
    uncached = "ocar_repro._methods.predictors.patches.cached"
    monkeypatch.setattr(uncached, lambda compute, inputs, key: compute(inputs))
    sparse = [run(**options, eval="tasks", quiet=True)["test_accuracy"], result["test_accuracy"]]
    assert sparse[0] == sparse[1]
