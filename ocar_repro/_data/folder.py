"""Loading a user's folder of images, and telling its splits from its classes.

The danger is a silent misreading: `train` and `test` taken for two classes, or two data sets for
two classes. Under a split, every folder is a class, however deep its images lie. Without splits
there must be a sign that the folders are classes, or the layout is refused.
"""

import re
import warnings
from pathlib import Path

import torch

from ocar_repro._benchmarks.datasets import Dataset, choose_test_set
from ocar_repro._data.images import decode
from ocar_repro._data.listing import (
    DEEPEST,
    composed,
    entries,
    holds_images,
    label_files,
    list_splits,
    require_target,
    subfolders,
)
from ocar_repro._data.storage import subset
from ocar_repro._errors import UsageError
from ocar_repro._limits import Resampling, Sides

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev")
_FILLER = r"(?:data|set|split|images?|imgs?)"
_LAYOUT = "Expected <class>/<image>, or train/<class>/<image> and test/<class>/<image>"


def _words(name: str) -> list[str]:
    "The words of `name` in lower case, without those that say nothing."
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = (re.sub(f"{_FILLER}+$", "", word) for word in re.findall(r"[^\W\d_]+", spaced))
    return [word for word in words if word]


def _rest(name: str, roles: tuple[str, ...]) -> list[str] | None:
    "The words beside the one of `roles`, or None if `name` has none of those."
    words = _words(name)
    return [w for w in words if w not in roles] if set(words) & set(roles) else None


def _named(folder: Path, roles: tuple[str, ...], others: tuple[str, ...]) -> list[list[Path]]:
    """The folders in `folder` that are named as one of `roles`, in groups of equal claim.

    A class such as `bullet_train` has a split's word in its name too. So the rest of the name must
    say nothing, as in `training_set`, or be shared with the other split, as in `seg_train` and
    `seg_test`.
    """
    found = [Path(entry) for entry in entries(folder)]
    shared = [[], *(_rest(path.name, others) for path in found)]
    named = [p for p in found if (rest := _rest(p.name, roles)) is not None and rest in shared]
    for path in named:
        require_target(path)
    named = [path for path in named if path.is_dir() and subfolders(path)]
    exact = [[path for path in named if path.name.lower() == role] for role in roles]
    # A class called `train_2` may have folders in it, but then it has images beside them.
    loose = [path for path in named if not holds_images(path)]
    return exact + [[path for path in loose if role in _words(path.name)] for role in roles]


def _only(paths: list[Path]) -> Path:
    if len({path.resolve() for path in paths}) > 1:
        raise UsageError(f"both {paths[0]} and {paths[1].name} could be the split. {_LAYOUT}")
    return paths[0]


def _unwrapped(split: Path) -> Path:
    "An archive often leaves the classes in `train/train` or `train/images`."
    for _ in range(DEEPEST):
        below = subfolders(split)
        if len(below) != 1 or not subfolders(below[0]):
            break
        if set(_words(below[0].name)) - {*_words(split.name), *_TRAIN, *_TEST}:
            break
        if not re.search(r"[^\W\d_]", below[0].name):  # a class with a number for a name
            break
        split = below[0]
    return split


def _test_for(train: Path, folder: Path) -> Path | None:
    "The test split in `folder`. One with a single folder that is no class has no labels."
    classes = {composed(sub.name) for sub in subfolders(train)}

    def is_labelled(split: Path) -> bool:
        names = {composed(sub.name) for sub in subfolders(split)}
        return len(names) > 1 or bool(names & classes)

    for group in _named(folder, _TEST, _TRAIN):
        if labelled := [split for split in map(_unwrapped, group) if is_labelled(split)]:
            return _only(labelled)
    return None


_SESSION = re.compile(
    r"(day|week|session|batch|part|take|cam|camera|video|clip)[-_ ]?\d+|\d{4}-\d\d.*|20\d{6}", re.I
)


def _holds_classes(folder: Path) -> bool:
    """Whether the folders in `folder` are classes.

    `pets/cat/day1` and `both/pets/cat` have the same shape. So some class must hold images itself,
    or in `images`, or all the inner folders must be named like days or sessions.
    """
    below = subfolders(folder)
    if any(holds_images(sub) or (sub / "images").is_dir() for sub in below):
        return True
    return _hold_sessions(below)


def _hold_sessions(folders: list[Path]) -> bool:
    inner = [path.name for folder in folders for path in subfolders(folder)]
    return bool(inner) and all(map(_SESSION.fullmatch, inner))


def _find_splits(root: Path, depth: int = 0) -> tuple[Path, Path | None]:
    "The training split and any test split, from `root` or from a level too high or too low."
    below = subfolders(root)
    is_train = root.name.lower() in _TRAIN
    trains = [] if is_train and _holds_classes(root) else _named(root, _TRAIN, _TEST)
    group = next(filter(None, trains), None)
    others = [sub for sub in below if _rest(sub.name, _TRAIN + _TEST) is None]
    # Beside `bus/day1`, `train/day1` is a vehicle.
    if group and not (_hold_sessions(group) and _hold_sessions(others)):
        train = _unwrapped(_only(group))
        return train, _test_for(train, root)
    if is_train and (len(below) > 1 or _holds_classes(root)):  # one level too low
        return root, _test_for(root, root.parent)
    if len(below) == 1 and subfolders(below[0]) and depth < DEEPEST:  # one level too high
        return _find_splits(below[0], depth + 1)
    for entry in entries(root):
        require_target(Path(entry))
    if len(below) > 1 and not _holds_classes(root) and subfolders(below[0]):
        raise UsageError(
            f"cannot tell whether {below[0]} is a class or holds classes. If it is one, move the "
            f"classes into {root / 'train'}. {_LAYOUT}"
        )
    if len(below) < 2 or not _holds_classes(root):
        raise UsageError(f"found no folders of images of two or more classes in {root}. {_LAYOUT}")
    _require_classes(below)
    return root, None


def _require_classes(folders: list[Path]) -> None:
    "Refuse splits among `folders`, such as a `train` and a `test` that hold bare images."
    trains = [_rest(folder.name, _TRAIN) for folder in folders]
    for folder in folders:
        if folder.name.lower() in _TEST[:5] and _holds_classes(folder):
            raise UsageError(f"{folder} is a split, but no train/<class> is beside it. {_LAYOUT}")
        if (rest := _rest(folder.name, _TEST)) is not None and rest in trains:
            raise UsageError(f"{folder} is a split, but no train/<class> is beside it. {_LAYOUT}")


def load_folder(
    folder: Path | None = None, *, image_size: Sides = 32, interpolation: Resampling = "bicubic"
) -> Dataset:
    "Load the `<class>/<image>` folders in `folder`, with or without splits above them."
    if folder is None:
        raise UsageError(f"the folder benchmark needs --data DIR. {_LAYOUT}")
    require_target(folder.expanduser())
    if not (root := folder.expanduser().resolve()).is_dir():
        raise FileNotFoundError(f"--data {folder} is not a folder. {_LAYOUT}")
    train, test = _find_splits(root)
    for sub in subfolders(train):
        if not holds_images(sub) and any(_named(sub, _TRAIN, _TEST)):
            raise UsageError(f"{sub} is a data set, not a class. {_LAYOUT}")
    listings = list_splits(train, test) if test else list_splits(train)
    if len(classes := list(listings[0])) < 2:
        raise UsageError(f"{train} holds only the class {classes[0]}. {_LAYOUT}")
    paths, each = zip(*(label_files(listing, classes) for listing in listings), strict=True)
    # Both splits at once, so that they share one scale and one check of the disk's room.
    images = decode(
        train, [path for split in paths for path in split], image_size, True, interpolation
    )
    labels = torch.cat(each)
    if not test and _rest(train.name, _TRAIN) is not None:
        warnings.warn(
            f"no test/<class> goes with {train}: holding out a fifth of it. If there is one, "
            "pass the folder that holds both",
            stacklevel=2,
        )
    held = torch.arange(len(labels)) >= len(each[0]) if test else choose_test_set(labels)
    return Dataset(
        subset(images, ~held), labels[~held], subset(images, held), labels[held], classes
    )
