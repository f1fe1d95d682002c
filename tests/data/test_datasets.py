"""Torch Datasets that users bring: class names, random transforms and targets."""

import random
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_diabetes
from torch.utils import data as torch_data
from torch.utils.data import ChainDataset, ConcatDataset, Subset, random_split
from torchvision.datasets import ImageFolder

from ocar_repro import run
from ocar_repro._benchmarks.datasets import choose_test_set
from ocar_repro._data import tensors
from ocar_repro._data.tensors import load_samples

SHADES = {"a": 10, "b": 20, "c": 30, "d": 40}


@pytest.fixture
def folder(tmp_path):
    def make(classes, **options):
        for name in classes:
            (tmp_path / classes / name).mkdir(parents=True, exist_ok=True)
            for index in range(5):
                Image.new("L", (2, 2), SHADES[name]).save(
                    tmp_path / classes / name / f"{index}.png"
                )
        return ImageFolder(tmp_path / classes, **options)

    return make


def names_by_shade(dataset):
    images = torch.cat([dataset.train_inputs, dataset.test_inputs])[:, 0, 0, 0].tolist()
    labels = torch.cat([dataset.train_labels, dataset.test_labels]).tolist()
    return {(dataset.classes[label], shade) for label, shade in zip(labels, images, strict=True)}


class Wrapper(torch_data.Dataset):
    def __init__(self, subset, step=1, offset=0):
        self.subset, self.step, self.offset = subset, step, offset

    def __len__(self):
        return len(self.subset) // self.step

    def __getitem__(self, index):
        x, y = self.subset[index * self.step]
        return x, y + self.offset


class Stream(torch_data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source[index] for index in range(len(self.source)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda d: d,
        lambda d: Subset(d, torch.arange(len(d)).flip(0)),
        lambda d: Subset(ConcatDataset([d, d]), range(-len(d), 0)),
        lambda d: Wrapper(random_split(d, [1.0])[0]),
        lambda d: Wrapper(d, step=2),
        lambda d: ChainDataset([Stream(d)]),
        lambda d: ImageFolder(d.root, target_transform=torch.tensor),
    ],
)
def test_classes_are_matched_and_reported_by_name(wrap, folder):
    whole, part, first, second = (wrap(folder(names)) for names in ("abcd", "bd", "ab", "cd"))
    for data, test_data in [
        (whole, part),
        ([first, second], None),
        ([first, second], [first, second]),
    ]:
        assert names_by_shade(load_samples(data, test_data)) == set(SHADES.items())
    with pytest.raises(ValueError, match="class d has test images"):
        load_samples(first, part)


def test_the_parts_of_one_dataset_are_matched_by_name(folder):
    parts = [folder("ab"), folder("bcd")]
    for data in (
        parts[0] + parts[1],
        Wrapper(parts[0] + parts[1]),
        ChainDataset(list(map(Stream, parts))),
    ):
        assert names_by_shade(load_samples(data)) == set(SHADES.items())
    with pytest.raises(ValueError, match="wrap each part"):
        load_samples(Wrapper(parts[0] + parts[1], step=2))


def test_a_test_folder_without_one_class_scores_in_full(folder):
    options = {"method": "er", "quiet": True, "no_probe": True, "set": "tasks=1 passes=200 lr=0.1"}
    result = run(data=folder("abd"), test_data=folder("d"), **options)
    assert result["acc"] == 100 and sorted(result["task_classes"][0]) == ["a", "b", "d"]


def test_labels_that_the_user_changed_are_kept(folder):
    for second in (folder("cd", target_transform=lambda y: y + 2), Wrapper(folder("cd"), offset=2)):
        found = names_by_shade(load_samples([folder("ab"), second]))
        assert found == {("a", 10), ("b", 20), ("2", 30), ("3", 40)}
    found = names_by_shade(load_samples(folder("abcd", target_transform=lambda y: y // 2)))
    assert found == {("0", 10), ("0", 20), ("1", 30), ("1", 40)}


def test_bare_numbers_take_the_names_unless_those_disagree(folder):
    named, bare = folder("ab"), list(folder("ab"))
    assert load_samples(named, bare).describe() == load_samples(bare, bare).describe()
    assert load_samples(bare, named).classes == ["a", "b"]
    with pytest.raises(ValueError, match="label 0 is the class a in one Dataset and c"):
        load_samples(named + folder("cd"), bare)


class Noisy(torch_data.Dataset):
    def __init__(self, generator, draw):
        self.transforms, self.draw = [{"generator": generator}], draw

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return np.array([float(self.draw(self.transforms[0]["generator"]))]), index % 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: random, lambda g: g.gauss()),
        (lambda: np.random, lambda g: g.randn()),
        (lambda: torch, lambda g: g.rand(())),
        (random.Random, lambda g: g.random()),
        (np.random.default_rng, lambda g: g.random()),
        (np.random.RandomState, lambda g: g.randn()),
        (torch.Generator, lambda g: torch.rand((), generator=g)),
    ],
)
def test_random_transforms_give_the_same_data(make, draw):
    one, other = Subset(Noisy(make(), draw), range(10)), Noisy(make(), draw)
    first = load_samples(one)
    random.random(), np.random.rand(), torch.rand(1)
    assert len(first.train_inputs.unique()) == 8
    assert first.describe() == load_samples(one).describe() == load_samples(other).describe()


def test_the_user_s_generators_go_on_as_they_were():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        own = np.random.default_rng(1)
        between(
            Noisy(own, lambda g: g.random() + random.random() + np.random.rand() + torch.rand(()))
        )
        return own.random(), random.random(), np.random.rand(), torch.rand(())

    assert draws(load_samples) == draws(lambda _: None)
    seeded = load_samples(source := Noisy(np.random.default_rng(7), lambda g: g.random()), source)
    assert seeded.train_inputs.flatten().tolist() == pytest.approx(
        np.random.default_rng(7).random(10)
    )


def test_a_generator_out_of_reach_is_announced():
    with pytest.warns(UserWarning, match="neither repeated nor resumed"):
        load_samples(Noisy(None, lambda _: np.random.default_rng().random()))


DIABETES = load_diabetes().target


@pytest.mark.parametrize(
    "y",
    [
        DIABETES,
        DIABETES.astype(int),
        DIABETES / 7,
        DIABETES[:, None],
        np.stack([DIABETES, DIABETES], 1),
        np.arange(100.0) * 5000,
        np.random.default_rng(0).normal(500, 50, 3000).round(),
    ],
)
def test_continuous_targets_are_refused(y):
    x = np.ones((len(y), 2))
    for splits in [((x, y),), ((x[::2], y[::2]), (x[1::2], y[1::2]))]:
        with pytest.raises(ValueError, match=r'OnlineLearner\(model, likelihood="gaussian"'):
            load_samples(*splits)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "y",
    [
        np.arange(600) % 300 * 7,
        np.arange(600.0) % 300,
        np.arange(100).repeat(1 + 30 // np.arange(1, 101)),  # a long tail
        np.arange(600) % 300 + 1000,
        np.random.default_rng(0).binomial(100, 0.5, 600) * (np.arange(600) > 0),  # a bell, and 0
        DIABETES.astype(int).astype(str),
    ],
)
def test_many_small_classes_are_not_taken_for_continuous_targets(y):
    assert len(load_samples((np.ones((len(y), 2)), y)).classes) == len(set(y))


@pytest.mark.parametrize("size", [None, 2])
def test_pictures_of_floats_share_one_scale(size):
    def pictures(*corners):
        return [(Image.fromarray(np.array([[0.8, c]] * 2, "f4")), 0) for c in corners]

    dataset = load_samples(pictures(1, 1.05), pictures(0.9), image_size=size)
    assert dataset.train_inputs[:, 0, 0, 0].tolist() == [204, 204]
    dataset = load_samples(pictures(1, 1), pictures(2), image_size=size)
    assert dataset.train_inputs[:, 0, 0, 0].tolist() == [102, 102]
    with pytest.raises(ValueError, match="sample 0 in the test data has values up to 255"):
        load_samples(pictures(1, 1), pictures(255), image_size=size)


def test_data_past_a_limit_is_refused_at_once(monkeypatch):
    x, y = torch.zeros(1, 3), torch.zeros(1)
    for data, message in [
        ((x.expand(10**8, 3), y.expand(10**8)), "over 20,000,000 samples"),
        ((x[:, :1].expand(1, 10**9), y), "1,000,000,000 values"),
        ((x[:, :0], y), "0 values"),
        ([(x, y)] * 10_001, "limit is 10,000"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_samples(data)
    monkeypatch.setattr(tensors, "MOST_CLASSES", 2)
    with pytest.raises(ValueError, match="3 classes"):
        load_samples((torch.zeros(3, 2), torch.arange(3)))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1e9))
    with pytest.raises(ValueError, match=r"take 12\.6 GB.*image_size"):
        load_samples([(Image.new("L", (1, 1)), 0)] * 1000, image_size=2048)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60))
def test_the_held_out_rows_are_the_first_of_each_group_in_one_shuffle(groups):
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0)).tolist()
    held = choose_test_set(torch.tensor(groups) * 10**9).tolist()
    for group in set(groups):
        marks = [held[row] for row in order if groups[row] == group]
        count = 0 if len(marks) == 1 else max(1, round(len(marks) / 5))
        assert marks == [True] * count + [False] * (len(marks) - count)
