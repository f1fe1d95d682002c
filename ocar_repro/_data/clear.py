"""Loading CLEAR-10 (Lin et al., 2021) as a domain-incremental stream.

It has photographs of the same 11 classes in ten time buckets. Each bucket is a task, tested on its
own test images. The reference code scales the shorter side to 224 pixels and crops along the longer
one. Our stored images must share one shape, so we keep the central square at 256 pixels and crop
224 from that.

This loader has been tested on small made-up trees only. Its download, from the authors' copy on
Hugging Face, is untried. We know no checksums for that copy, so only the zip format's own guard it.
"""

import json
from pathlib import Path

import torch
from torch import Tensor

from ocar_repro._benchmarks.datasets import Dataset
from ocar_repro._data.downloads import Source, unreadable
from ocar_repro._data.images import decode
from ocar_repro._data.listing import (
    Listing,
    composed,
    label_files,
    list_classes,
    read_lines,
    subfolders,
)
from ocar_repro._data.storage import Images
from ocar_repro._errors import UsageError

_SITE = "https://huggingface.co/datasets/elvishelvis6/CLEAR-Continual_Learning_Benchmark"
SOURCE = Source(
    "CLEAR-10",
    folders=("clear", "clear10"),
    markers=("train*/class_names.txt",),
    archives={
        f"{_SITE}/resolve/main/clear10-train-image-only.zip": "",
        f"{_SITE}/resolve/main/clear10-test.zip": "",
    },
    inner=".",
    layout="train (or train_image_only) and test, each with class_names.txt and labeled_images",
)


def _list_buckets(split: Path) -> dict[int, Listing]:
    """The images of each bucket and class.

    `labeled_metadata.json` names a JSON file of image paths for each. Without it, we list
    `labeled_images/<bucket>/<class>/`.
    """

    def read(name: str) -> dict[str, dict[str, str]]:
        try:
            return dict(json.loads((split / name).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise unreadable(split / name, error) from error

    try:
        if not (split / "labeled_metadata.json").exists():
            return {int(f.name): list_classes(f) for f in subfolders(split / "labeled_images")}
        return {
            int(bucket): {
                composed(name): [split / entry["IMG_PATH"] for entry in read(file).values()]
                for name, file in classes.items()
            }
            for bucket, classes in read("labeled_metadata.json").items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot list the buckets of {split}: {reason}") from error


def _read(split: Path, buckets: list[Listing], classes: list[str]) -> tuple[Images, Tensor, Tensor]:
    paths, labels = zip(*(label_files(bucket, classes) for bucket in buckets), strict=True)
    domains = torch.repeat_interleave(torch.tensor([len(bucket) for bucket in paths]))
    return decode(split, [p for bucket in paths for p in bucket], 256), torch.cat(labels), domains


def load_clear(folder: Path | None = None) -> Dataset:
    "Load CLEAR-10's time buckets, in order."
    place = SOURCE.locate(folder)
    names = min(place.glob(SOURCE.markers[0]))
    classes = list(dict.fromkeys(map(composed, read_lines(names))))
    train, test = _list_buckets(names.parent), _list_buckets(place / "test")
    order = sorted(set(train) - {0})  # bucket 0 is set aside for pre-training
    if not order or order != sorted(set(test) - {0}):
        raise UsageError(f"{place} has training buckets {order} but test buckets {sorted(test)}")
    found_classes = {name for split in (train, test) for k in order for name in split[k]}
    if unmatched := sorted(found_classes ^ set(classes)):
        raise UsageError(f"{names} must list the classes of the buckets: see {unmatched[0]!r}")
    x, y, domains = _read(names.parent, [train[k] for k in order], classes)
    test_x, test_y, test_domains = _read(place / "test", [test[k] for k in order], classes)
    found = f"{len(order)} buckets of {len(classes)} classes"
    subset = SOURCE.shortfall(found, "10 buckets of 11 classes")
    return Dataset(x, y, test_x, test_y, classes, (domains, test_domains), subset)
