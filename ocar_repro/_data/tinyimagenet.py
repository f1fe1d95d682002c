"""Loading the standard `tiny-imagenet-200` folder (Stanford CS231n, from ImageNet).

It has 200 classes of 64-pixel images, a few of them grey. Its `test` folder has no labels, so the
flat `val` folder is the test set, labelled by `val_annotations.txt`. The line order of `wnids.txt`
numbers the classes. At 1.2 GB decoded, the training images stay on disk.
"""

import re
from collections import Counter
from pathlib import Path

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.downloads import Source
from ocar_repro._data.images import decode_split
from ocar_repro._data.listing import entries, list_classes, read_lines, subfolders
from ocar_repro._errors import UsageError

SOURCE = Source(
    "TinyImageNet",
    folders=("tiny-imagenet-200", "tinyimagenet"),
    markers=("wnids.txt",),
    archives={
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"
    },
    inner="tiny-imagenet-200",
    layout="wnids.txt, train and val",
)


def _list_validation(folder: Path) -> dict[str, list[Path]]:
    annotations = folder / "val_annotations.txt"
    if any(sub.name != "images" for sub in subfolders(folder)):  # sorted by a popular script
        return list_classes(folder)
    listing: dict[str, list[Path]] = {}
    for line in sorted(set(read_lines(annotations))):
        name, *rest = re.findall(r'[^\s,;"]+', line) or [""]  # as a spreadsheet saves it, too
        if not rest or not (folder / "images" / name).is_file():
            raise UsageError(f"{annotations} has a line that names no image and class: {line!r}")
        listing.setdefault(rest[0], []).append(folder / "images" / name)
    counts = Counter(path.name for paths in listing.values() for path in paths)
    for entry in entries(folder / "images"):
        if entry.name.endswith(".JPEG") and counts[entry.name] != 1:
            raise UsageError(f"{annotations} must name {entry.name} once: is the file cut short?")
    return listing


def load_tinyimagenet(folder: Path | None = None) -> Dataset:
    "Load TinyImageNet, with its validation images as the test set."
    place = SOURCE.locate(folder)
    classes = " ".join(read_lines(place / "wnids.txt")).split()
    train, test = list_classes(place / "train"), _list_validation(place / "val")
    counts = Counter(classes)
    if unmatched := [n for n in (*classes, *train) if counts[n] != 1 or n not in train]:
        raise UsageError(
            f"wnids.txt must list each folder of {place / 'train'} once: see {unmatched[0]}"
        )
    if unknown := sorted(set(test) - set(classes)):
        raise UsageError(
            f"{place / 'val'} or its val_annotations.txt has {unknown[0]!r}, which is no class"
        )
    train_inputs, train_labels = decode_split(place / "train", train, classes, 64, resize=False)
    test_inputs, test_labels = decode_split(place / "val", test, classes, 64, resize=False)
    found = f"{len(classes)} classes with {len(train_labels)} + {len(test_labels)} images"
    subset = SOURCE.shortfall(found, "200 classes with 100000 + 10000 images")
    return Dataset(train_inputs, train_labels, test_inputs, test_labels, classes, subset=subset)
