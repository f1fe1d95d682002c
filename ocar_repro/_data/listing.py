"""Listing the images in folders of classes, so that each counts once.

A file is an image by its suffix. The list includes formats that Pillow may lack, such as HEIC, so
that those are refused by name and not skipped in silence.
"""

import os
import re
import unicodedata
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ocar_repro._data.storage import MOST_CLASSES, MOST_IMAGES
from ocar_repro._errors import UsageError

_IMAGE = re.compile(
    r".+\.(png|jpe?g|jpe|jfif|webp|bmp|tiff?|gif|p[pgbn]m|jp2|avif|hei[cf])", re.I | re.S
)
_OTHER_PICTURE = re.compile(r".+\.(tga|jxl|j2k|exr|hdr|pfm|dcm|psd|dng|cr[23]|nef|arw)", re.I)
_DOCUMENT = re.compile(r"readme|licen[cs]e|.+\.(md|txt|csv|json|xml|ya?ml|pdf|py|zip)", re.I)
_LITTER = (".", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
DEEPEST = 32  # folders within folders
Listing = Mapping[str, Sequence[Path]]  # the files of each class


def composed(name: str) -> str:
    "`name` in Unicode's NFC form, since macOS and Linux spell accents differently."
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    "What `folder` holds, less what operating systems, editors and our own figures leave behind."
    with os.scandir(folder) as found:
        kept = [e for e in found if not (e.name.startswith(_LITTER) or _FIGURE.fullmatch(e.name))]
    return sorted(kept, key=lambda entry: (composed(entry.name), entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _is_image(entry: os.DirEntry[str]) -> bool:
    return bool(_IMAGE.fullmatch(entry.name)) and not _is_folder(entry)


def holds_images(folder: Path) -> bool:
    "Whether images lie in `folder` itself."
    return any(map(_is_image, entries(folder)))


def read_lines(path: Path) -> list[str]:
    "The lines of a list of names, without blank ones."
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from error
    return [line.strip() for line in lines if line.strip()]


def require_target(path: Path) -> None:
    "Refuse a broken link, which may stand for a whole class on a disk that is not mounted."
    if path.is_symlink() and not os.path.exists(path) and not _DOCUMENT.fullmatch(path.name):
        raise UsageError(f"the link {path} leads nowhere ({path.readlink()}). Mend or remove it")


_FIGURE = re.compile(r"table\d+-(metrics|tasks)\.png|ablation\d+-\w+\.png|stability_gap\.png")
_MARKS = {"checkpoint.pt", "curve.csv", "study.log", "report.tex", ".lock"}
_MOST_PLOTS = 4


def _is_output(folder: Path, depth: int = 0) -> bool | None:
    "True for a folder of ours, False for one with data, and None for one with neither."
    found = entries(folder)
    marked = any(os.path.lexists(folder / name) for name in _MARKS)
    most_images = _MOST_PLOTS if marked else 0
    if depth > DEEPEST or sum(map(_is_image, found)) > most_images:
        return False
    for entry in found:
        if entry.is_symlink() and not os.path.isfile(entry):
            return False
        if entry.is_dir():
            if (below := _is_output(Path(entry), depth + 1)) is False:
                return False
            marked = marked or bool(below)
    # A sweep makes these before it has written anything into them.
    return marked or bool(re.fullmatch(r"logs|seed\d+", folder.name)) or None


def is_output(folder: Path) -> bool:
    """Whether `folder` holds only runs, sweeps, studies or reports, by the files that we write.

    `--out` may lie inside `--data`. Such a folder is never a class, even with a few plots saved in
    it.
    """
    return bool(os.access(folder, os.R_OK | os.X_OK) and _is_output(folder))


def _is_above(target: str, folder: Path) -> bool:
    return folder.resolve().is_relative_to(target)


def subfolders(folder: Path) -> list[Path]:
    "The folders in `folder`, less ours and the links that lead back up."
    found = (Path(entry) for entry in entries(folder) if _is_folder(entry))
    return [p for p in found if not (_is_above(os.path.realpath(p), folder) or is_output(p))]


@dataclass(frozen=True)
class _Place:
    "A file or folder that a walk has met."

    path: Path
    real: str  # without links
    split: int
    label: str | None = None  # None for the split itself
    links: int = 0
    depth: int = 0


@dataclass
class _Walk:
    """A walk through some splits that follows links, since a split is often made of them.

    A link may also lead back up, or to something that we have already, in another class or in the
    other split. So we first take everything that needs no link, then what needs one, and so on.
    Whatever is met for the second time is left out.
    """

    splits: Sequence[Path]
    listings: list[dict[str, list[Path]]]
    waiting: deque[_Place] = field(default_factory=deque)
    met: dict[str, tuple[str | None, int]] = field(default_factory=dict)  # the label and links
    left_out: list[str] = field(default_factory=list)

    def visit_all(self) -> None:
        while self.waiting:
            place = self.waiting.popleft()
            self.visit(place, place.path.is_dir())

    def visit(self, place: _Place, is_folder: bool) -> None:
        if place.real in self.met:
            label, links = self.met[place.real]
            if links == place.links and None not in (label, place.label) and label != place.label:
                raise UsageError(f"{place.path} leads to {place.real}, which is in {label} too")
            self.left_out.append(f"{place.path} (a second way to {place.real})")
            return
        self.met[place.real] = place.label, place.links
        if len(self.met) > MOST_IMAGES:
            raise UsageError(f"{self.splits[0]} holds over {MOST_IMAGES:,} images and folders")
        if place.depth > DEEPEST:
            raise UsageError(f"{place.path} lies over {DEEPEST} folders deep")
        listing = self.listings[place.split]
        if place.label is not None:
            images = listing.setdefault(place.label, [])
            if not is_folder:
                images.append(place.path)
        if len(listing) > MOST_CLASSES:
            raise UsageError(f"{self.splits[place.split]} holds over {MOST_CLASSES:,} classes")
        if is_folder:
            for entry in entries(place.path):
                self._meet(entry, place)

    def _meet(self, entry: os.DirEntry[str], parent: _Place) -> None:
        path = parent.path / entry.name
        is_link = entry.is_symlink()
        is_folder = _is_folder(entry)
        if is_link:
            require_target(path)
        real = os.path.realpath(path) if is_link else os.path.join(parent.real, entry.name)
        label = parent.label or composed(entry.name)
        place = _Place(path, real, parent.split, label, parent.links + is_link, parent.depth + 1)
        if not is_folder and not _IMAGE.fullmatch(entry.name):
            if _OTHER_PICTURE.fullmatch(entry.name):
                self.left_out.append(f"{path} (a format that is not read)")
        elif not is_folder and not entry.is_file():
            raise UsageError(f"cannot read the image {path}: it is not a regular file")
        elif not is_folder and parent.label is None:
            self.left_out.append(f"{path} (in no class folder)")
        elif is_link and is_folder and any(_is_above(real, f) for f in (parent.path, *self.splits)):
            self.left_out.append(f"{path} (a link back to {real})")
        elif is_folder and is_output(path):
            if holds_images(path):
                self.left_out.append(f"{path} (the folder of a run)")
        elif is_link:
            self.waiting.append(place)
        else:
            self.visit(place, is_folder)


def list_splits(*splits: Path) -> list[dict[str, list[Path]]]:
    "The images of each `<class>` folder in each of `splits`, in the order of their names."
    walk = _Walk(splits, [{} for _ in splits])
    walk.waiting += (_Place(split, os.path.realpath(split), n) for n, split in enumerate(splits))
    walk.visit_all()
    notes = "; ".join(walk.left_out[:3])
    if len(walk.left_out) > 3:
        notes += f"; and {len(walk.left_out) - 3} more"
    for split, listing in zip(splits, walk.listings, strict=True):
        empty = [
            f"the class folder {split / name} holds no images"
            for name in listing
            if not listing[name]
        ]
        if empty or not listing:
            fault = empty[0] if empty else f"{split} holds no <class>/<image> folders"
            raise UsageError(fault + (f". Left out: {notes}" if notes else ""))
    if notes:
        warnings.warn(f"left out of the data: {notes}", stacklevel=2)
    return [
        {name: sorted(listing[name], key=_in_order) for name in sorted(listing)}
        for listing in walk.listings
    ]


def _in_order(path: Path) -> str:
    return composed(str(path)).replace(os.sep, "\0")  # folder by folder


def list_classes(split: Path) -> dict[str, list[Path]]:
    "The images of each `<class>` folder in one split."
    return list_splits(split)[0]


def label_files(listing: Listing, classes: Sequence[str]) -> tuple[list[Path], Tensor]:
    "The files in the order of `classes`, with their labels."
    if unknown := sorted(set(listing) - set(classes)):
        listed = ", ".join(unknown[:5]) + (", …" if len(unknown) > 5 else "")
        raise UsageError(f"these classes have test images but no training images: {listed}")
    counts = torch.tensor([len(listing.get(name, ())) for name in classes])
    paths = [path for name in classes for path in listing.get(name, ())]
    return paths, torch.repeat_interleave(counts)


def list_images(place: Path) -> list[Path]:
    "The file `place`, or the images in and below that folder."
    if not place.is_dir():
        if not place.exists():
            raise FileNotFoundError(f"there is no file or folder {place}")
        return [place]
    walk = _Walk([place], [{}])
    walk.waiting.append(_Place(place, os.path.realpath(place), 0, label="all"))
    walk.visit_all()
    if not (images := walk.listings[0]["all"]):
        raise UsageError(f"{place} holds no images")
    if walk.left_out:
        warnings.warn(f"{len(walk.left_out)} left out, such as {walk.left_out[0]}", stacklevel=2)
    return sorted(images, key=_in_order)
