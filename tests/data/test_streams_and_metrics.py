"""Streams and metrics, against their definitions."""

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ocar_repro._benchmarks import metrics
from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._benchmarks.streams import make_stream


@given(st.lists(st.integers(3, 30), min_size=1, max_size=7), st.integers(1, 12), st.data())
def test_a_stream_yields_each_image_once(sizes, batch_size, data):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    dataset = Dataset(labels, labels, labels, labels, list(map(str, sizes)))
    tasks, seed = data.draw(st.integers(1, len(sizes))), data.draw(st.integers(0, 99))
    stream = make_stream(dataset, tasks=tasks, batch_size=batch_size, validation=0.1, seed=seed)
    assert sorted(c for task in stream for c in task.classes) == list(range(len(sizes)))
    for task in stream:
        assert sorted(torch.cat([*task.batches, task.validation]).tolist()) == task.test.tolist()
        assert set(labels[task.test].tolist()) == set(task.classes)
        assert all(len(batch) == batch_size for batch in task.batches[:-1])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_metrics_follow_their_definitions(lengths, random):
    rows, means, lowest = [], [], {}
    for k, length in enumerate(lengths, 1):
        for _ in range(length):
            scores = [random.randint(0, 100) for _ in range(k)]
            means.append(sum(scores) / k)
            rows += [(len(means), k, task, score) for task, score in enumerate(scores, 1)]
            lowest = {
                task: min(score, lowest.get(task, 100)) for task, score in enumerate(scores[:-1])
            }
    curve = pd.DataFrame(rows, columns=metrics.CURVE_COLUMNS)
    worst = scores[-1] / k + (1 - 1 / k) * sum(lowest.values()) / max(1, k - 1)
    assert metrics.average_anytime_accuracy(curve) == pytest.approx(sum(means) / len(means))
    assert metrics.worst_case_accuracy(curve) == pytest.approx(worst)
    for schedule in ("sparse", "tasks"):
        assert metrics.worst_case_accuracy(metrics.subsample(curve, schedule)) >= worst - 1e-9
