"""Folders, tensors and networks that users bring."""

import copy
import math
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from ocar_repro import run
from ocar_repro._data import storage
from ocar_repro._data.folder import load_folder
from ocar_repro._data.images import read_image
from ocar_repro._data.tensors import load_samples
from ocar_repro._methods.methods import METHODS
from ocar_repro.cli import main

QUICK = {"method": "er", "quiet": True, "no_probe": True, "device": "cpu"}
COLOUR, GREY, WHITE = (204, 102, 51), (102,) * 3, (255,) * 3


def scores(result):
    return [result[name] for name in ("acc", "aaa", "wc_acc", "test_accuracy")]


def transparent_palette():
    image = Image.new("P", (9, 9))
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "make", "seen"),
    [
        *[(f"x.{s}", lambda im: im, COLOUR) for s in ("JPG", "jpeg", "PNG", "webp", "bmp", "tif")],
        ("palette.gif", lambda im: im.quantize(), COLOUR),
        ("cmyk.jpg", lambda im: im.convert("CMYK"), COLOUR),
        ("lab.tif", lambda im: im.convert("LAB"), COLOUR),
        ("wide.png", lambda im: im.resize((90, 5)), COLOUR),
        ("grey.png", lambda _: Image.new("L", (9, 9), 102), GREY),
        ("bit.png", lambda _: Image.new("1", (9, 9), 1), WHITE),
        ("16.png", lambda _: Image.new("I;16", (9, 9), 102 * 257), GREY),
        ("16.tif", lambda _: Image.new("I;16B", (9, 9), 102 * 257), GREY),
        ("32.tif", lambda _: Image.new("I", (9, 9), int(0.4 * 2**31)), GREY),
        ("float.tif", lambda _: Image.new("F", (9, 9), 0.4), GREY),
        ("veiled.png", lambda _: Image.new("RGBA", (9, 9), (0, 0, 0, 153)), GREY),
        ("clear.png", lambda _: Image.new("LA", (9, 9)), WHITE),
        ("keyed.png", lambda _: transparent_palette(), WHITE),
    ],
)
def test_an_image_is_what_a_viewer_shows(name, make, seen, tmp_path):
    for label in ("a", "b"):
        (tmp_path / "set" / label).mkdir(parents=True)
        make(Image.new("RGB", (9, 9), COLOUR)).save(tmp_path / "set" / label / name)
    images = load_folder(tmp_path / "set", image_size=8).train_inputs
    assert images.shape == (2, 8, 8, 3) and (images - torch.tensor(seen)).abs().max() <= 4


def test_a_photograph_is_turned_upright(tmp_path):
    pixels, exif = np.zeros((200, 400, 3), np.uint8), Image.Exif()
    pixels[:, :200], exif[0x0112] = 255, 6  # its left is the top
    Image.fromarray(pixels).save(tmp_path / "x.jpg", exif=exif)
    seen = read_image(tmp_path / "x.jpg", 8)
    assert seen[:3].min() > 240 and seen[5:].max() < 15


@pytest.mark.parametrize("side", [10_001, 20_000])
def test_a_huge_image_is_refused_unread(side, png_tree, monkeypatch):
    path = png_tree / "train/apple/0.png"
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ValueError, match=r"apple.0\.png.*over 100 megapixels"):
        load_folder(png_tree)


@pytest.mark.parametrize("names", [("Train", "val"), ("train", "valid"), ("TRAIN", "Test")])
def test_splits_are_found_from_above_and_below(names, png_tree, tmp_path):
    expected, root = load_folder(png_tree).describe(), tmp_path / "outer/inner"
    for old, new in zip(("train", "test"), names, strict=True):
        shutil.copytree(png_tree / old, root / new)
    for litter in ("README.md", ".DS_Store", "__MACOSX/a/x.png", ".ipynb_checkpoints/x.png"):
        for folder in (root.parent, root, root / names[0], root / names[0] / "bed"):
            (folder / litter).parent.mkdir(parents=True, exist_ok=True)
            (folder / litter).write_text("not an image")
    for start in (root.parent, root, root / names[0]):
        assert load_folder(start).describe() == expected


def test_accents_match_across_systems(png_tree):
    for split, form in [("train", "NFC"), ("test", "NFD")]:
        name = unicodedata.normalize(form, "crème brûlée")
        (png_tree / split / "bed").rename(png_tree / split / name)
    assert load_folder(png_tree).classes == ["apple", "castle", "crème brûlée", "dolphin"]


def two_data_sets(root):
    for name in ("one", "two"):
        shutil.copytree(root / "train", root.parent / "both" / name)
    return root.parent / "both"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda root: root / "train/apple", "Expected <class>/<image>"),
        (two_data_sets, "Expected <class>/<image>"),
        (lambda root: root / "absent", "is not a folder"),
        (lambda root: (root / "train").rename(root / "learn") and root, "Expected <class>/<image>"),
        (lambda root: (root / "train/eel").mkdir() or root, "eel holds no images"),
        (lambda root: (root / "test/bed").rename(root / "test/cot") and root, "images: cot"),
        (lambda root: (root / "test/bed/x.heic").write_text("?") and root, "x.heic"),
        (lambda root: (root / "train/bed/1.png").write_text("?") and root, "1.png"),
    ],
)
def test_a_bad_folder_gets_one_line_before_training(change, message, png_tree, tmp_path, capsys):
    out = tmp_path / "out"
    command = ["run", "--benchmark", "folder", "--data", str(change(png_tree)), "--out", str(out)]
    assert main(command) == 1 and not out.exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("memory_size", [0, 2, 50])
def test_long_tailed_classes_without_splits(memory_size, tmp_path):
    for shade, count in enumerate([3, 30, 300]):
        (folder := tmp_path / "set" / f"class {shade}").mkdir(parents=True)
        for index in range(count):
            Image.new("L", (5 + index % 3, 6), 100 * shade).save(folder / f"{index}.png")
    settings = {"tasks": 2, "image_size": 4, "memory_size": memory_size}
    result = run(benchmark="folder", data=tmp_path / "set", set=settings, quiet=True)
    assert [result["data"][f"{split}_images"] for split in ("train", "test")] == [266, 67]
    assert all(math.isfinite(result[name]) for name in ("acc", "aaa", "wc_acc", "probed_acc"))
    assert result["config"]["classes_per_task"] == 1.5


def test_images_on_disk_train_like_images_in_memory(png_tree, monkeypatch):
    shutil.rmtree(png_tree / "test")
    options = QUICK | {"benchmark": "folder", "no_probe": False, "set": "image_size=40 passes=1"}
    data = (png_tree / "train").rename(png_tree / "flat")
    in_memory = run(data=data, **options)
    monkeypatch.setattr(storage, "_LARGEST_IN_MEMORY", 0)
    assert isinstance(load_folder(data).test_inputs, storage.DiskImages)
    on_disk = run(data=data, **options)
    assert scores(on_disk) == scores(in_memory) and on_disk["data"] == in_memory["data"]


def blobs(labels, n=40, shape=(6,)):
    """Class k of `labels` is a cloud around the k-th of some fixed centres."""
    centres = torch.randn(10, *shape, generator=torch.Generator().manual_seed(1))
    index = torch.arange(n) % len(labels)
    return centres[index] + 0.3 * torch.randn(n, *shape), torch.tensor(labels)[index]


def test_every_kind_of_source_gives_the_same_run():
    x, y = blobs([0, 1, 2, 3], 200)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y.tolist(), strict=True)

    sources = [
        (x, y),
        [x.double().numpy(), y.tolist()],
        (x, y[:, None].float()),
        (x, [f"class {label}" for label in y]),
        Subset(TensorDataset(x, y, y), range(200)),
        list(Stream()),
        Stream(),
    ]
    first, *others = (run(data=source, **QUICK) for source in sources)
    assert first["acc"] > 80 and first["tasks"] == 2
    assert all(scores(other) == scores(first) for other in others)


def test_given_tasks_keep_their_order_and_labels_are_only_names():
    x, y = blobs([0, 1, 2, 3], 80)
    results = [
        run(data=[(x[y < 2], names[y[y < 2]]), TensorDataset(x[y > 1], names[y[y > 1]])], **QUICK)
        for names in (torch.arange(4), torch.tensor([7, 2, 0, 9]))
    ]
    assert results[1]["task_classes"] == [["7", "2"], ["0", "9"]]
    assert scores(results[0]) == scores(results[1])


@pytest.mark.parametrize("network", [None, lambda classes: nn.Linear(6, classes)])
def test_whole_numbers_are_features_for_a_network_without_an_embedding(network):
    x, y = blobs([0, 1, 2, 3], 400)
    counts = (100 * x).long() + 1_700_000_000
    whole, floats = (run(data=(v, y), network=network, **QUICK) for v in (counts, counts.double()))
    assert scores(whole) == scores(floats) and whole["acc"] > 80


def test_the_mean_is_by_task(capsys):
    x, y = blobs([0, 1], 100)
    tests = [(x[:10], y[:10]), (x[10:], 1 - y[10:])]
    result = run(data=[(x, y), (x, y)], test_data=tests, set="passes=10", **QUICK)
    assert result["test_accuracy"][-1] == [100, 0] and result["acc"] == 50


def test_21_images_get_three_batches_of_passes():
    sizes, network = [], nn.Linear(6, 2)
    network.register_forward_hook(lambda _, x, y: sizes.append(len(y)) if y.grad_fn else None)
    data = blobs([0, 1], 22)  # one is held out for validation
    run(data=data, test_data=data, network=network, set="memory_size=0", **QUICK)
    assert sizes == [2] + [10] * 6 + [1] * 3  # the first pass tries a copy of the network


class Quirky(nn.Module):
    """Its head is declared first, it calls `view`, it drops out, and one layer is frozen."""

    def __init__(self, classes=4):
        super().__init__()
        self.out, self.drop, self.unused = nn.Linear(12, classes), nn.Dropout(0.2), nn.Linear(2, 2)
        self.frozen = nn.Conv2d(3, 3, 1).requires_grad_(False)
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.out(self.drop(self.body(self.frozen(x)).view(len(x), -1)))


@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in ("iid", "ranpac", "patch-ridge")]
)
def test_every_method_takes_the_user_s_network_on_domains_and_resumes(method, tmp_path):
    x, y = blobs([5, 3], 30, (3, 4, 4))
    network, data = Quirky(), [(x, y), (x.flip(2), y)]
    before = copy.deepcopy(network.state_dict())
    options = QUICK | {"method": method, "data": data, "network": network, "set": "passes=1"}
    run(**options, out=tmp_path / "a", stop_after_task=1)
    run(**options, out=tmp_path / "a")
    run(**options, out=tmp_path / "b", eval="every")
    a, b = (torch.load(tmp_path / name / "checkpoint.pt")["learner"]["model"] for name in "ab")
    torch.testing.assert_close(a, b, rtol=0, atol=0)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(a["features.frozen.weight"], before["frozen.weight"])
    assert not torch.equal(a["features.body.0.weight"], before["body.0.weight"])


def test_a_built_network_is_trained_in_place_and_is_part_of_the_run(tmp_path):
    (x, y), network = blobs([0, 1], 200, (3, 4, 4)), Quirky(2)
    names = run(data=(x, y), network=lambda _: network, out=tmp_path, **QUICK)["head_classes"]
    assert [int(names[row]) for row in network.eval()(x).argmax(1)] == y.tolist()
    for other in (None, Quirky(3)):
        with pytest.raises(FileExistsError, match="network is"):
            run(data=(x, y), network=other, out=tmp_path, **QUICK)


def test_pictures_of_mixed_sizes_and_random_transforms():
    pictures = [(Image.new("L" if n % 2 else "RGB", (5 + n, 5)), n % 2) for n in range(6)]
    with pytest.raises(ValueError, match=r"sample 1 .*image_size"):
        load_samples(pictures)
    assert load_samples(pictures, image_size=4).train_inputs.shape == (4, 4, 4, 3)

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(3), index % 2

    assert load_samples(Noisy(X)).describe() == load_samples(Noisy(X)).describe()


X, Y = torch.ones(20, 6), torch.arange(20) % 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X}, "must be a pair"),
        ({"data": (X, Y[1:])}, "20 inputs but 19 labels"),
        ({"data": (X[:0], Y[:0])}, "is empty"),
        ({"data": (X / 0, Y)}, "sample 0 .* holds inf"),
        ({"data": (X, X)}, "one whole number"),
        ({"data": (X, Y + 0.5)}, "one whole number"),
        ({"data": (X.long().view(20, 1, 2, 3), Y)}, "inputs are integers"),
        ({"data": TensorDataset(X)}, "not a pair"),
        ({"test_data": (X, Y + 1)}, "class 2 has test images"),
        ({"test_data": (X[:, 1:], Y)}, "differ in shape"),
        ({"test_data": (X, 0 * Y), "set": "tasks=2"}, r"\(1\) has nothing to test on"),
        ({"data": [(X, Y)] * 2, "test_data": (X, Y)}, "same number of tasks"),
        ({"data": [(X, Y)] * 2, "set": "tasks=3"}, "comes in 2 tasks"),
        ({"benchmark": "digits"}, "takes a path"),
        ({"network": nn.Linear(5, 2)}, r"batch of shape \(2, 6\)"),
        ({"network": nn.Linear(6, 1)}, "1 outputs, for 2 classes"),
        ({"network": nn.Sequential(nn.Linear(6, 2), nn.Softmax(1))}, "remove any softmax"),
        ({"method": "scr"}, "must be images"),
        ({"method": "ocm"}, "square images"),
    ],
)
def test_bad_tensors_and_networks_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        run(**QUICK | {"data": (X, Y)} | options)
