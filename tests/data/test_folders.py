"""The reader of image folders: layouts, links, our own output, scales and sizes."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import unicodedata
import warnings
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import ImageFolder

from ocar_repro import run
from ocar_repro._data import images, listing
from ocar_repro._data.folder import load_folder
from ocar_repro.cli import main

QUICK = {"method": "er", "quiet": True, "no_probe": True, "device": "cpu", "benchmark": "folder"}
WITH_FIXTURES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def dot(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (1, 1), shade).save(path, "png")


def contents(dataset):
    """The class and the shade of each image, for each split."""
    return [
        [(dataset.classes[y], int(x[0, 0, 0])) for x, y in zip(*split, strict=True)]
        for split in [
            (dataset.train_inputs, dataset.train_labels),
            (dataset.test_inputs, dataset.test_labels),
        ]
    ]


SPLITS = [
    ("train", "test"),
    ("Training", "Validation"),
    ("training_set", "test_set"),
    ("training_set/training_set", "test_set/test_set"),
    ("seg_train/seg_train", "seg_test/seg_test"),
    ("seg_train", "seg_test"),
    ("train/train", "test/test"),
    ("train/images", "val/images"),
    ("TrainData", "TestData"),
    ("trainset", "valset"),
    ("train2017", "val2017"),
    ("Train Images", "eval"),
    ("pets-train", "pets-val"),
]
NAMES = st.text("abB1 _-é$[*'\n猫", min_size=1, max_size=4).filter(lambda name: name.strip())
PLACES = st.lists(st.lists(NAMES, max_size=2), min_size=1, max_size=3)  # the folders above a file
LITTER = [".DS_Store", "._1.png", "Thumbs.db", "__MACOSX/1.png", "run/curve.csv", "notes.txt"]


@WITH_FIXTURES
@given(
    st.sampled_from(SPLITS),
    st.dictionaries(NAMES, st.tuples(PLACES, PLACES), min_size=2, max_size=4),
    st.randoms(use_true_random=False),
)
def test_a_random_tree_gives_each_image_once_in_its_class(tmp_path, splits, tree, random):
    home = Path(tempfile.mkdtemp(dir=tmp_path))
    root, expected, files = home / "data", [[], []], []
    for name, places in tree.items():
        for side, split in enumerate(splits):
            spelled = unicodedata.normalize(random.choice(["NFC", "NFD"]), name)
            for folders in places[side]:
                suffix = random.choice(["png", "PNG", "jpg"])
                files.append(root.joinpath(split, spelled, *folders, f"{len(files)}.{suffix}"))
                dot(files[-1], len(files))
                expected[side].append((name, len(files)))
    clean = contents(load_folder(root, image_size=1))
    assert list(map(sorted, clean)) == list(map(sorted, expected))

    tops = [root / split for split in splits]
    folders = sorted({p for f in files for p in f.parents if any(map(p.is_relative_to, tops))})
    for folder in random.sample(folders, 3):
        (litter := folder / random.choice(LITTER)).parent.mkdir(exist_ok=True)
        litter.touch()
    if outside := random.random() < 0.5:  # a file or a folder lives elsewhere, behind a link
        moved = random.choice(files + folders)
        moved.symlink_to(moved.rename(home / "elsewhere"))
    links = 0 if outside else random.randrange(5)
    for index in range(links):  # further ways to what is there already, and loops
        target = random.choice([*files, *folders, root, home])
        (random.choice(folders) / f"link{index}{target.suffix * target.is_file()}").symlink_to(
            target
        )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert contents(load_folder(root, image_size=1)) == clean
    assert any("left out" in str(warning.message) for warning in said) == bool(links)


@WITH_FIXTURES
@given(st.dictionaries(NAMES, st.sets(NAMES, min_size=1, max_size=3), min_size=2, max_size=4))
def test_the_order_is_torchvision_s(tmp_path, tree):
    root = Path(tempfile.mkdtemp(dir=tmp_path))
    for name, stems in tree.items():
        for stem in stems:
            dot(root / name / f"{stem}.png")
    found = listing.list_classes(root)
    paths, labels = listing.label_files(found, list(found))
    assert list(zip(map(str, paths), labels.tolist(), strict=True)) == ImageFolder(root).samples


@pytest.mark.parametrize("splits", SPLITS)
@pytest.mark.parametrize("inner", ["", "day 1/morning"])
def test_other_names_and_nested_classes_are_the_same_data(splits, inner, png_tree, tmp_path):
    root = tmp_path / "outer/archive"
    for old, new in zip(("train", "test"), splits, strict=True):
        for folder in (png_tree / old).iterdir():
            shutil.copytree(folder, root / new / folder.name / inner)
    dot(root / "seg_pred/seg_pred/1.png")
    assert load_folder(root.parent).describe() == load_folder(png_tree).describe()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", ["", "day1", "2024-05-01", "images"])
def test_classes_named_like_splits_stay_classes(inner, tmp_path):
    names = ["bullet_train", "bus", "test_tube"] + ["train"] * (inner != "images")
    for name in names:
        for index in range(2):
            dot(tmp_path / "set" / name / inner / f"{index}.png")
    assert load_folder(tmp_path / "set", image_size=1).classes == names


def test_an_unlabelled_test_folder_gives_way_to_val(png_tree):
    expected = load_folder(png_tree).describe()
    (png_tree / "test").rename(png_tree / "val")
    dot(png_tree / "test/unknown/1.png")
    assert load_folder(png_tree).describe() == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("train/cat/day1 train/cat/day2", "only the class cat"),
        ("train1/a train1/b train2/a train2/b", "could be the split"),
        ("training_set test_set", "is a split"),
        ("pets/cat pets/dog flowers/rose flowers/iris", "is a class or holds classes"),
        (f"a b/{'x/' * 40}", "over 32 folders deep"),
    ],
)
def test_a_layout_that_could_be_misread_is_refused(paths, message, tmp_path):
    for path in paths.split():
        dot(tmp_path / "set" / path / "1.png")
    with pytest.raises(ValueError, match=message):
        load_folder(tmp_path / "set")


@pytest.mark.parametrize("name", ["train/eel", "train/bed/9.png", "train/bed/more", "val", "test"])
@pytest.mark.parametrize("loops", [False, True])
def test_a_link_that_leads_nowhere_is_named(name, loops, png_tree):
    shutil.rmtree(link := png_tree / name, ignore_errors=True)
    link.symlink_to(link if loops else png_tree / "unmounted")
    with pytest.raises(ValueError, match=f"{link.name} leads nowhere"):
        load_folder(png_tree)


def test_links_cannot_give_an_image_two_classes_or_both_splits(png_tree, tmp_path):
    shutil.rmtree(png_tree / "test")
    (png_tree / "test").symlink_to("train")
    with pytest.raises(ValueError, match="a second way to"):
        load_folder(png_tree)
    (png_tree / "test").unlink()
    dot(tmp_path / "pool/1.png")
    for name in ("apple", "bed"):
        (png_tree / "train" / name / "x.png").symlink_to(tmp_path / "pool/1.png")
    with pytest.raises(ValueError, match="is in apple too"):
        load_folder(png_tree)


@pytest.mark.parametrize("name", ["train/loose.png", "train/bed/scan.dcm"])
def test_a_picture_that_is_left_out_is_named(name, png_tree):
    expected = load_folder(png_tree).describe()
    dot(png_tree / name)
    with pytest.warns(UserWarning, match=Path(name).name):
        assert load_folder(png_tree).describe() == expected


def test_a_pipe_is_refused_and_not_waited_for(png_tree):
    os.mkfifo(png_tree / "train/bed/pipe.png")
    with pytest.raises(ValueError, match=r"pipe\.png: it is not a regular file"):
        load_folder(png_tree)


@pytest.mark.parametrize("out", ["out", "runs/er/first", "apple/run", ".", "bed"])
def test_a_run_inside_the_data_resumes(out, png_tree):
    data = (png_tree / "train").rename(png_tree / "flat")
    options = QUICK | {"data": data, "out": data / out, "set": "image_size=4"}
    first = run(**options, stop_after_task=1)
    assert run(**options)["data"] == first["data"]


def test_no_folder_of_ours_is_a_class(png_tree, capsys):
    data = (png_tree / "train").rename(png_tree / "flat")
    expected = load_folder(data).describe()
    common = ["--benchmark=folder", f"--data={data}", "--set=image_size=4", "--method=er"]
    assert main(["tune", *common, "--trials=1", f"--out={data / 'study'}"]) == 0
    assert main(["run", *common, "--no-probe", f"--out={data / 'grid/er/seed0'}"]) == 0
    for folder in ("grid/ocar/seed0", "new/logs", "logs"):  # as a sweep leaves them at its start
        (data / folder).mkdir(parents=True)
    dot(data / "grid/er/seed0/my plot.png")
    assert main(["report", str(data)]) == 0
    shutil.copytree(data / "report", data / "apple/report")
    assert load_folder(data).describe() == expected


def tiffs(root, arrays):
    for index, array in enumerate(arrays):
        for split in ("train", "test"):
            (folder := root / split / "ab"[index * 2 // len(arrays)]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(np.array([array, array])).save(folder / f"{index:02}.tif")
    return root


@pytest.mark.parametrize(
    ("dtype", "rows", "seen"),
    [
        ("f4", [[0.8, 1.0], [0.8, 1.05]], [204, 204]),
        ("f4", [[0.8, np.inf], [0.8, np.nan]], [204, 204]),
        ("f4", [[0.8, -9999], [0.4, 0]], [204, 102]),
        ("f4", [[1.0, 1.0], [1.0, 2.5]], [102, 102]),
        ("f4", [[-1.0, 1.0], [0.6, 0.6]], [0, 204]),
        ("f4", [[102, 200], [102, 60000]], None),
        ("f4", [[0.8, 1.0], [204, 255]], None),
        ("f4", [[0.8, 1.0]] * 19 + [[0.8, 1e6]], None),
        ("i4", [[102, 200], [51, 60]], [102, 51]),
        ("i4", [[26214, 65535], [26214, 70000]], [102, 102]),
    ],
)
def test_a_set_of_floats_has_one_scale(dtype, rows, seen, tmp_path):
    root = tiffs(tmp_path / "set", np.array(rows, dtype))
    if seen is None:
        with pytest.raises(ValueError, match=rf"{len(rows) - 1:02}\.tif has values up to"):
            load_folder(root, image_size=2)
    else:
        assert [shade for _, shade in contents(load_folder(root, image_size=2))[0]] == seen


def test_the_splits_share_the_scale_and_a_frame_that_may_have_another_is_named(tmp_path):
    root = tiffs(tmp_path / "set", np.full((20, 2), 204, "f4"))
    Image.new("F", (2, 2), 3.0).save(root / "test/a/00.tif")
    assert contents(load_folder(root, image_size=2))[1][:2] == [("a", 3), ("a", 204)]
    Image.new("F", (2, 2), 1.0).save(root / "test/a/00.tif")
    with pytest.raises(ValueError, match=r"1 of 40 images are black, such as \S*00\.tif"):
        load_folder(root, image_size=2)


@pytest.mark.parametrize("mode", ["I;16", "F", "RGBA", "P", "CMYK"])
def test_strips_give_the_whole_picture(mode, monkeypatch):
    random = np.random.default_rng(0)
    image = Image.frombytes(mode, (7, 9), random.bytes(7 * 9 * 4))
    if mode == "P":
        image.putpalette(random.bytes(768))
        image.info["transparency"] = image.getpixel((0, 8))
    whole = images.as_viewed(image).tobytes()
    monkeypatch.setattr(images, "_STRIP", 15)
    assert images.as_viewed(image).tobytes() == whole


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_large_image_takes_under_20_bytes_a_pixel(tmp_path):
    for name, mode in [("1.png", "I;16"), ("2.tif", "F"), ("3.png", "RGBA")]:
        Image.new(mode, (3000, 3000)).save(tmp_path / name, compress_level=1)
    script = """
import pathlib, re, sys
from ocar_repro._data.images import read_image
def kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
for path in pathlib.Path(sys.argv[1]).glob("?.*"):
    read_image(path, 32)
print(kilobytes("VmHWM") - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    assert 1024 * grown < 20 * 3000**2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "bmp", "tiff", "gif", "ppm"])
def test_an_image_that_was_cut_short_is_named_or_whole(kind, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    (path := tmp_path / f"x.{kind}").write_bytes(data := file.getvalue())
    whole = images.read_image(path, 16)
    for keep in range(0, len(data), 23):
        path.write_bytes(data[:keep])
        try:
            assert (images.read_image(path, 16) == whole).all()
        except ValueError as error:
            assert path.name in str(error)


def test_a_set_that_cannot_fit_is_refused_before_it_is_decoded(png_tree, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(300e6))
    monkeypatch.setattr(images, "read_image", None)
    with pytest.raises(ValueError, match=r"32 images of 2048×2048×3 take 0\.4 GB.*image_size"):
        load_folder(png_tree, image_size=2048)


@pytest.mark.parametrize(("name", "message"), [("IMAGES", "images and"), ("CLASSES", "classes")])
def test_a_folder_past_a_limit_is_refused(name, message, png_tree, monkeypatch):
    monkeypatch.setattr(listing, f"MOST_{name}", 3)
    with pytest.raises(ValueError, match=f"holds over 3 {message}"):
        load_folder(png_tree)
