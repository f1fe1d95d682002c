"""The schema of a user's data, which turns tensors, arrays, tables, images and text into tensors.

`run` reads its data through a `Schema` a sample at a time, and `OnlineLearner` a batch at a time.
Images come out with their channels last. Bytes stay bytes, and are normalised later. A table is
read by the names of its columns, which the first table fixes.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ocar_repro._data.arrays import LARGEST, LARGEST_UNSCALED, as_list, as_tensor, require_bounded
from ocar_repro._data.frames import as_column, as_frame, counters_in, matched, values_in
from ocar_repro._data.images import (
    Size,
    Span,
    as_viewed,
    common_scales,
    read_image,
    require_size,
    resize_and_crop,
    sides,
    spans_of,
    with_channels_last,
)
from ocar_repro._data.text import pack_tokens
from ocar_repro._errors import UsageError

_MOST_VALUES = 100_000_000  # in one sample of a run


@dataclass(frozen=True)
class NetworkInput:
    "What the network takes, as far as that is known before any data."

    float_dtype: torch.dtype = torch.float32
    takes_integers: bool | None = False  # None, if it is not built yet: `build_setup` decides
    image_size: Size | None = None
    resizes_bytes: bool = False  # arrays of bytes too, and not only PIL images and files
    channels: int = 3
    interpolation: str = "bicubic"
    max_tokens: int = 512

    @property
    def image_shape(self) -> tuple[int, ...]:
        "Height, width and channels. The sides are 0 if there is no `image_size`."
        return *sides(self.image_size or 0), self.channels


@dataclass(frozen=True)
class Schema:
    """The form of the inputs and targets, inferred from the first data and required of the rest.

    A schema never changes. What infers something returns a new one, which the caller keeps only if
    it accepts the data, so a refused batch leaves no trace.
    """

    network: NetworkInput = NetworkInput()
    shape: tuple[int, ...] | None = None  # of one encoded input
    dtype: torch.dtype | None = None
    is_text: bool = False
    columns: list[str] | None = None  # a table's features
    left_out: Sequence[str] = ()  # its columns that only count the rows
    target_columns: list[str] | None = None
    target_dtype: torch.dtype | None = None  # of a regression's predictions
    scales: Mapping[str, Span] = field(default_factory=dict)  # of pictures of floats, by mode

    def __str__(self) -> str:
        parts = [self._describe_inputs()]
        if self.columns:
            parts.append(f"columns {self.columns}")
        if self.left_out:
            parts.append(f"left out {list(self.left_out)}")
        if self.target_columns:
            parts.append(f"targets {self.target_columns}")
        return f"Schema({'; '.join(parts)})"

    def _describe_inputs(self) -> str:
        if self.shape is None:
            return "no data yet"
        return "tokenized texts" if self.is_text else _describe(self.shape, self.dtype)

    def state_dict(self) -> dict[str, Any]:
        "What a learner's file holds of the schema. The trainer saves `shape` and `dtype`."
        return {
            "columns": self.columns,
            "target_columns": self.target_columns,
            "is_text": self.is_text,
            "wide_targets": self.target_dtype == torch.float64,
            "left_out": list(self.left_out),
            "scales": dict(self.scales),
        }

    def with_state(self, model_spec: Mapping[str, Any]) -> Self:
        "The schema that a saved learner or a run's checkpoint describes."
        dtype = getattr(torch, model_spec["dtype"])
        return replace(
            self,
            network=replace(self.network, takes_integers=dtype == torch.long),
            shape=tuple(model_spec["shape"]),
            dtype=dtype,
            is_text=model_spec.get("is_text", False),
            columns=model_spec.get("columns"),
            target_columns=model_spec.get("target_columns"),
            target_dtype=torch.float64 if model_spec.get("wide_targets") else torch.float32,
            left_out=model_spec.get("left_out", ()),
            scales=model_spec.get("scales", {}),
        )

    def encode(self, x: Any, y: Any) -> tuple[Self, Tensor, list[Any]]:
        "Encode a training batch: the schema that it leaves, its inputs, and each sample's target."
        frame = as_frame(x)
        schema = self if frame is None else self.with_columns(frame, "x")
        if scales := common_scales(spans_of(_pictures_in(x))):  # the first such pictures fix them
            schema = replace(schema, scales=scales | dict(self.scales))
        inputs = schema.encode_inputs(x if frame is None else frame)
        if schema.shape is None:
            shape = tuple(inputs.shape[1:])
            is_text = isinstance(x, Mapping)
            schema = replace(schema, shape=shape, dtype=inputs.dtype, is_text=is_text)
        schema, targets = schema._encode_targets(y)
        if len(inputs) != len(targets):
            raise UsageError(f"x has {len(inputs)} samples, and y has {len(targets)}")
        return schema, inputs, targets

    def encode_sample(self, sample: Any) -> Tensor:
        "Encode one input of a data set."
        if isinstance(sample, Image.Image):
            return self._encode_images([sample])[0]
        x = as_tensor(sample, "it").cpu()
        if not 0 < x.numel() <= _MOST_VALUES:
            raise UsageError(
                f"it has {x.numel():,} values, and must have from 1 to {_MOST_VALUES:,}"
            )
        return self._encode_array(x[None], "it")[0]

    def with_columns(self, frame: Any, where: object) -> Self:
        """The schema once it has met a table to train on. Errors call the table `where`.

        A column that only counts the rows would give away the labels of a sorted table.
        """
        if self.columns:
            known = {*matched(self.columns, frame.columns, where), *self.left_out}
            extra = [name for name in frame.columns if name not in known]
            if new := set(extra) - set(counters_in(frame, extra, where)):
                raise UsageError(f"{where} has a column {min(new)!r} that earlier batches lacked")
            return self
        counters = counters_in(frame, frame.columns, where)
        if not (features := [name for name in frame.columns if name not in counters]):
            raise UsageError(f"{where} has no features: no column that does more than count rows")
        return replace(self, columns=features, left_out=counters)

    def encode_table(self, frame: Any, where: object) -> Tensor:
        "Encode a table as (rows, features), with the features in the schema's order."
        names = matched(self.columns, frame.columns, where) if self.columns else frame.columns
        values = values_in(frame, names, where)
        require_bounded(values, str(where), columns=names)
        if self.network.takes_integers and all(frame.schema[name].is_integer() for name in names):
            return values.long()
        return self._cast(values)

    def encode_inputs(self, x: Any) -> Tensor:
        "Encode a batch of inputs. A table may have other columns beside the features."
        if _is_image(x):
            raise UsageError("x must be a batch: put a single picture in a list")
        if (frame := as_frame(x)) is not None:
            batch = self.encode_table(frame, "x")
        elif isinstance(x, Mapping):
            batch = pack_tokens(x, self.network.max_tokens)
        elif pictures := _pictures_in(x):
            batch = self._encode_images(pictures)
        else:
            batch = self._encode_array(as_tensor(x, "x"), "x")
        shape = tuple(batch.shape[1:])
        is_like_before = shape == self.shape and batch.dtype == self.dtype
        if len(batch) and self.shape is not None and not is_like_before:
            raise UsageError(
                f"x must be a batch of {self._describe_inputs()}, as before, "
                f"not of {_describe(shape, batch.dtype)}"
            )
        return batch

    def _encode_array(self, x: Tensor, what: str) -> Tensor:
        if not x.ndim or 0 in x.shape[1:]:
            raise UsageError(f"x must be a batch of samples, and has the shape {tuple(x.shape)}")
        network = self.network
        if x.dtype == torch.uint8 and x.ndim in (3, 4):
            x = with_channels_last(x)
            if network.resizes_bytes and len(x) and x.shape[1:] != network.image_shape:
                return self._encode_images([Image.fromarray(i.squeeze(2).numpy()) for i in x.cpu()])
            return x
        if network.resizes_bytes and self.shape is None:
            raise UsageError("image_size resizes PIL and uint8 images only")
        require_bounded(x, what, LARGEST_UNSCALED if x.ndim > 3 else LARGEST)
        x = self._cast(x)
        if x.ndim == 4:
            return x.permute(0, 2, 3, 1)
        return x[:, None] if x.ndim == 1 else x

    def _cast(self, x: Tensor) -> Tensor:
        "Images get the network's type. Features keep their precision until they are scaled."
        takes_integers = self.network.takes_integers
        if takes_integers is None:
            takes_integers = x.dtype in (torch.int32, torch.int64)
        if takes_integers and not x.is_floating_point():
            return x.long()
        if self.dtype and self.dtype.is_floating_point:
            return x.to(self.dtype)
        if x.ndim > 3:
            return x.to(self.network.float_dtype)
        dtype = torch.float64 if x.itemsize > 4 or x.dtype == torch.int32 else torch.float32
        return x.to(torch.promote_types(dtype, self.network.float_dtype))

    def _encode_images(self, images: Sequence[Any]) -> Tensor:
        "PIL images or files, at the size and with the channels of earlier batches."
        shape = self.network.image_shape if self.shape is None else self.shape
        if self.dtype not in (None, torch.uint8) or len(shape) != 3 or shape[2] not in (1, 3):
            taken = _describe(shape, self.dtype or torch.uint8)
            raise UsageError(f"this learner takes {taken}, and not pictures")
        for mode, spans in spans_of(images).items():
            white = self.scales.get(mode, (0, math.inf))[1]
            if bright := [name for name, (_, high) in spans.items() if high > 1.25 * white]:
                raise UsageError(
                    f"{bright[0]} goes far beyond {white:g}, which was white in the first "
                    "pictures: convert them all to uint8"
                )
        arrays = [np.atleast_3d(np.asarray(self._as_picture(image, shape))) for image in images]
        if len({array.shape for array in arrays}) > 1:
            raise UsageError("pictures need a common size: pass image_size=… to the learner")
        return torch.from_numpy(np.stack(arrays))

    def _as_picture(self, image: Any, shape: tuple[int, ...]) -> Image.Image:
        "A PIL image or a file with this `shape`. If that has no sides, an image keeps its own."
        height, width, channels = shape
        resample = self.network.interpolation
        if isinstance(image, Image.Image):
            require_size(image)
            scale = self.scales.get(image.mode)
            if not height:
                return image if image.mode == "L" else as_viewed(image, scale)
            rgb = resize_and_crop(image, (height, width), scale, resample)
        elif height:
            rgb = read_image(image, (height, width), scales=self.scales, resample=resample)
        else:
            raise UsageError("image files need a size: pass image_size=… to the learner")
        return Image.fromarray(rgb).convert("RGB" if channels == 3 else "L")

    def _encode_targets(self, y: Any) -> tuple[Self, list[Any]]:
        "Each sample's label or regression targets. Several columns are matched by name."
        schema = self
        frame = as_frame(y)
        if frame is not None and len(frame.columns) > 1:
            columns = self.target_columns or frame.columns
            schema = replace(schema, target_columns=columns)
            names = matched(columns, frame.columns, "y")
            y = frame.select(names + [name for name in frame.columns if name not in names])
        is_narrow = "float32" in str(getattr(y, "dtype", "")).lower()
        dtype = torch.float32 if is_narrow else torch.float64
        dtype = torch.promote_types(dtype, self.target_dtype or self.network.float_dtype)
        return replace(schema, target_dtype=dtype), as_list(y)


def _pictures_in(x: Any) -> list[Any]:
    "The PIL images and the paths in `x`, if it is a batch of those."
    items = as_column(x)
    if not (isinstance(items, list | tuple) and items and _is_image(items[0])):
        return []
    if others := [index for index, item in enumerate(items) if not _is_image(item)]:
        raise UsageError(f"sample {others[0]} of x is no picture, unlike the first")
    return [item if isinstance(item, Image.Image) else Path(item).expanduser() for item in items]


def _is_image(value: object) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike)


def _describe(shape: tuple[int, ...], dtype: torch.dtype | None) -> str:
    if len(shape) == 3:  # as the user has images, with their channels first
        shape = (shape[2], *shape[:2])
    return f"{str(dtype).removeprefix('torch.')} samples of shape {shape}"
