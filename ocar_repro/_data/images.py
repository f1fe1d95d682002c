"""Decoding any image file into the RGB picture that a viewer shows.

Pillow's `convert("RGB")` is not enough. It ignores a camera's rotation tag and a colour profile,
clips 16-bit grey to white, and uncovers whatever lies under transparent pixels. Each of those is
silent, and would be learnt from.
"""

import io
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ocar_repro._data.listing import Listing, label_files
from ocar_repro._data.storage import Images, cached
from ocar_repro._errors import UsageError

Span = tuple[float, float]  # the lowest and highest values, or those of black and white
WHITES = {"F": (1, 255, 2**16 - 1), "I": (255, 2**16 - 1, 2**31 - 1)}  # by Pillow's mode
_STRIP = 1_000_000  # pixels


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    "Each strip's top row and pixels. Working on a megapixel at a time keeps the copies small."
    rows = max(1, _STRIP // image.width)
    for top in range(0, image.height, rows):
        box = 0, top, image.width, min(top + rows, image.height)
        yield top, image if rows >= image.height else image.crop(box)


def span_of(image: Image.Image) -> Span:
    "The range of an image's finite values, widened to include 0."
    low = high = 0.0
    for _, strip in _strips(image):
        values = np.nan_to_num(np.asarray(strip), posinf=0, neginf=0)
        low, high = min(low, float(values.min())), max(high, float(values.max()))
    return low, high


def scale_for(mode: str, low: float, high: float) -> Span:
    """The values of black and white, for floats or 32-bit integers from `low` to `high`.

    White is the first usual level that `high` exceeds by no more than a quarter. If that level is
    so high that everything would be nearly black, white is `high` itself. Black is 0, unless the
    values lie on both sides of it.
    """
    white = next((level for level in WHITES[mode] if high <= 1.25 * level), high)
    if white > WHITES[mode][0] and high < white / 32:
        white = high
    # A value far below the rest, such as -9999, marks a missing pixel.
    black = low if -2 * white <= low < -white / 4 else 0
    return black, white


def common_scales(spans: Mapping[str, Mapping[str, Span]]) -> dict[str, Span]:
    """For each mode, one scale for all the images that its `spans` name.

    With a guess for each file, one bright pixel would change the meaning of all the others. If the
    one scale turns some files black, they cannot have been written on it, and the set is refused.
    """
    scales = {}
    for mode, named in spans.items():
        highs = {name: high for name, (_, high) in named.items()}
        brightest = max(highs, key=lambda name: highs[name])
        scales[mode] = scale_for(mode, min(low for low, _ in named.values()), highs[brightest])
        white = scales[mode][1]
        dark = [name for name, high in highs.items() if 0 < high < white / 128]
        if dim := [name for name in dark if scale_for(mode, 0, highs[name])[1] < white]:
            raise UsageError(
                f"{brightest} has values up to {highs[brightest]:g}, and on that scale {len(dim)} "
                f"of {len(named)} images are black, such as {dim[0]}. Save them all on one scale"
            )
    return scales


_MOST_PIXELS = 100_000_000
_MANY_PIXELS = 16_000_000
_ONE_LARGE_IMAGE = threading.RLock()  # so that memory does not grow with the number of threads


def _in_srgb(image: Image.Image, scale: Span, profile: bytes | None) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        black, white = scale
        values = np.nan_to_num(np.asarray(image, dtype=np.float64)).clip(black, white) - black
        image = Image.fromarray((255 * values / (white - black)).round().astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # a viewer also ignores a broken profile
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    return image.convert("RGB")


def require_size(image: Image.Image) -> None:
    "Refuse an image that is empty or over 100 megapixels."
    if not 0 < image.width * image.height <= _MOST_PIXELS:
        fault = "over 100 megapixels" if image.width * image.height else "empty"
        raise UsageError(f"it is {image.width}×{image.height} pixels, which is {fault}")


def as_viewed(image: Image.Image, scale: Span | None = None) -> Image.Image:
    "`image` upright, in sRGB with 8 bits a channel, on a white background."
    profile = image.info.get("icc_profile")
    image = ImageOps.exif_transpose(image) or image
    if image.mode not in WHITES:
        scale = 0, 2**16 - 1
    scale = scale or scale_for(image.mode, *span_of(image))
    if image.width * image.height <= _STRIP:
        return _in_srgb(image, scale, profile)
    viewed = Image.new("RGB", image.size)
    for top, strip in _strips(image):
        viewed.paste(_in_srgb(strip, scale, profile), (0, top))
    return viewed


Size = int | Sequence[int]  # of a square, or the height and the width


def sides(size: Size) -> tuple[int, int]:
    "The height and the width."
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def resize_and_crop(
    image: Image.Image, size: Size, scale: Span | None = None, resample: str = "bicubic"
) -> np.ndarray:
    "Resize and centre-crop `image` to `size`, as RGB bytes."
    method = Image.Resampling[resample.upper()]
    return np.asarray(ImageOps.fit(as_viewed(image, scale), sides(size)[::-1], method))


def with_channels_last(images: Tensor) -> Tensor:
    "A batch of byte images, whose channels may be first, last or absent."
    if images.ndim == 3:
        return images[..., None]
    are_first = images.shape[3] not in (1, 3, 4) or images.shape[1] in (1, 3)
    return images.permute(0, 2, 3, 1) if are_first else images


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    "The image, of which only the header has been read. Any error names the file."
    try:
        with Image.open(path) as image:
            require_size(image)
            yield image
    except Image.DecompressionBombError:
        raise UsageError(f"cannot read the image {path}: it is over 100 megapixels") from None
    except Exception as error:  # damaged bytes can raise almost anything
        raise UsageError(f"cannot read the image {path}: {error}") from error


def read_image(
    path: Path,
    size: Size,
    resize: bool = True,
    scales: Mapping[str, Span] | None = None,
    resample: str = "bicubic",
) -> np.ndarray:
    "Read a file as (height, width, 3) bytes. `scales` holds the data set's scale for each mode."
    with _opened(path) as image:
        if not resize and image.size != (size, size):
            raise UsageError(f"it is {image.width}×{image.height} pixels, not {size}×{size}")
        height, width = sides(size)
        image.draft(None, (2 * width, 2 * height))  # a JPEG can be decoded at a smaller scale
        with _ONE_LARGE_IMAGE if image.width * image.height > _MANY_PIXELS else nullcontext():
            return resize_and_crop(image, size, (scales or {}).get(image.mode), resample)


def spans_of(pictures: Iterable[Any]) -> dict[str, dict[str, Span]]:
    "For each mode that needs a scale, the span of each PIL image or file. Few formats have one."
    spans: dict[str, dict[str, Span]] = {}
    for index, picture in enumerate(pictures):
        is_open = isinstance(picture, Image.Image)
        if is_open or picture.suffix.lower() in (".tif", ".tiff", ".pgm", ".pnm", ".ppm"):
            with nullcontext(picture) if is_open else _opened(picture) as image:
                if image.mode in WHITES:
                    name = f"sample {index} of x" if is_open else str(picture)
                    spans.setdefault(image.mode, {})[name] = span_of(image)
    return spans


def decode(
    key: Path, paths: Sequence[Path], size: Size, resize: bool = True, resample: str = "bicubic"
) -> Images:
    "Decode all the images in `paths`, and cache them under `key`."

    def arrays() -> Iterator[np.ndarray]:
        with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit
            scales = common_scales(spans_of(paths))
            step = min(256, 1 + 32_000_000 // max(sides(size)) ** 2)
            for start in range(0, len(paths), step):
                yield from pool.map(
                    lambda p: read_image(p, size, resize, scales, resample),
                    paths[start : start + step],
                )

    return cached((str(key), resize, resample), paths, (len(paths), *sides(size), 3), arrays)


def decode_split(
    key: Path, listing: Listing, classes: Sequence[str], size: int, resize: bool = True
) -> tuple[Images, Tensor]:
    "Decode the images of `listing`, and give the index of each one's class among `classes`."
    paths, labels = label_files(listing, classes)
    return decode(key, paths, size, resize), labels
