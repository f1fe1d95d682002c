"""The schema of a user's data, which turns tensors, arrays, tables, images and text into tensors.

`run` reads its data through a `Schema` a sample at a time, and `OnlineLearner` a batch at a time.
Images come out with their channels last. Bytes stay bytes, and are normalised later. A table is
read by the names of its columns, which the first table fixes.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ocar_repro._data.arrays import as_list, as_tensor, require_bounded
from ocar_repro._data.frames import as_column, as_frame, counts_rows, matched, values_in
from ocar_repro._data.images import (
    Size,
    Span,
    as_viewed,
    read_image,
    require_size,
    resize_and_crop,
    sides,
    with_channels_last,
)
from ocar_repro._data.text import pack_tokens
from ocar_repro._errors import UsageError

_MOST_VALUES = 100_000_000  # in one sample of a run


@dataclass(frozen=True)
class NetworkInput:
    "What the network takes, as far as that is known before any data."

    float_dtype: torch.dtype = torch.float32
    takes_integers: bool = False  # it has an embedding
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

    `rules` holds all that `run` and `OnlineLearner` read differently:

    |                               | "run"                 | "online"                         |
    |-------------------------------|-----------------------|----------------------------------|
    | a column that counts the rows | left out              | refused in the first table       |
    | a new column in a later table | ignored               | refused, unless it counts rows   |
    | whole numbers stay whole      | if int32 or int64,    | if the network has an embedding  |
    |                               | and never in a table  |                                  |
    | values                        | finite in float32     | real, and below 1e12 in size     |
    | `image_size`, given floats    | refused               | ignored                          |
    | `image_size`, given bytes     | always made RGB       | the network's channels           |
    | PIL images, no `image_size`   | keep their size       | refused in the first batch       |
    | PIL images of floats          | one scale for the set | a scale for each                 |
    """

    rules: Literal["run", "online"]
    network: NetworkInput = NetworkInput()
    shape: tuple[int, ...] | None = None  # of one encoded input
    dtype: torch.dtype | None = None
    is_text: bool = False
    columns: list[str] | None = None  # a table's features
    left_out: Sequence[str] = ()  # its columns that only count the rows
    target_columns: list[str] | None = None
    target_dtype: torch.dtype | None = None  # float64, once targets have come in no 32-bit type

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
            "wide_targets": self.target_dtype is not None,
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
            target_dtype=torch.float64 if model_spec.get("wide_targets") else None,
        )

    def encode(self, x: Any, y: Any) -> tuple[Self, Tensor, list[Any]]:
        "Encode a training batch: the schema that it leaves, its inputs, and each sample's target."
        frame = as_frame(x)
        schema = self if frame is None else self.with_columns(frame, "x")
        inputs = schema._encode_batch(x, frame)
        if schema.shape is None:
            shape = tuple(inputs.shape[1:])
            schema = replace(
                schema, shape=shape, dtype=inputs.dtype, is_text=isinstance(x, Mapping)
            )
        schema, targets = schema._encode_targets(y)
        if len(inputs) != len(targets):
            raise UsageError(f"x has {len(inputs)} samples, and y has {len(targets)}")
        return schema, inputs, targets

    def encode_inputs(self, x: Any) -> Tensor:
        "Encode a batch to predict for. A table may have other columns beside the features."
        return self._encode_batch(x, as_frame(x))

    def encode_sample(self, sample: Any, scales: Mapping[str, Span]) -> Tensor:
        "Encode one input of a data set. `scales` holds the set's black and white for each mode."
        if isinstance(sample, Image.Image):
            require_size(sample)
            scale = scales.get(sample.mode)
            if size := self.network.image_size:
                return torch.tensor(resize_and_crop(sample, size, scale))
            if sample.mode != "L":
                sample = as_viewed(sample, scale)
        if isinstance(sample, Tensor):
            x = sample.detach().cpu()
        else:
            x = torch.from_numpy(np.array(sample))
        if not 0 < x.numel() <= _MOST_VALUES:
            raise UsageError(
                f"it has {x.numel():,} values, and must have from 1 to {_MOST_VALUES:,}"
            )
        return self._encode_array(x[None])[0]

    def with_columns(self, frame: Any, where: object) -> Self:
        """The schema once it has met a table to train on. Errors call the table `where`.

        A column that only counts the rows would give away the labels of a sorted table.
        """
        if self.columns:
            if self.rules == "online":
                _require_no_new_column(frame, self.columns, where)
            return self
        counters = [name for name in frame.columns if counts_rows(frame, name, where)]
        if counters and self.rules == "online":
            raise UsageError(f"the column {counters[0]!r} of {where} only counts the rows: drop it")
        features = [name for name in frame.columns if name not in counters]
        return replace(self, columns=features, left_out=counters)

    def encode_table(self, frame: Any, where: object) -> Tensor:
        "Encode a table as (rows, features), with the features in the schema's order."
        if self.columns is None:
            names = frame.columns
        else:
            names = matched(self.columns, frame.columns, where)
        values = values_in(frame, names, where)
        if self.rules == "online":
            require_bounded(values, str(where), columns=names)
        if self.network.takes_integers and all(frame.schema[name].is_integer() for name in names):
            return values.long()
        return values.to(self.network.float_dtype)

    def _encode_batch(self, x: Any, frame: Any) -> Tensor:
        if _is_image(x):
            raise UsageError("x must be a batch: put a single picture in a list")
        items = as_column(x)
        if frame is not None:
            batch = self.encode_table(frame, "x")
        elif isinstance(x, Mapping):
            batch = pack_tokens(x, self.network.max_tokens)
        elif isinstance(items, list | tuple) and items and _is_image(items[0]):
            batch = self._encode_images(items)
        else:
            batch = self._encode_array(as_tensor(x, "x"))
        shape = tuple(batch.shape[1:])
        is_like_before = shape == self.shape and batch.dtype == self.dtype
        if len(batch) and self.shape is not None and not is_like_before:
            raise UsageError(
                f"x must be a batch of {self._describe_inputs()}, as before, "
                f"not of {_describe(shape, batch.dtype)}"
            )
        return batch

    def _encode_array(self, x: Tensor) -> Tensor:
        if not x.ndim or 0 in x.shape[1:]:
            raise UsageError(f"x must be a batch of samples, and has the shape {tuple(x.shape)}")
        if x.dtype == torch.uint8 and x.ndim in (3, 4):
            return self._resize_bytes(with_channels_last(x))
        x = self._cast(x)
        if x.ndim == 4:
            return x.permute(0, 2, 3, 1)
        return x[:, None] if x.ndim == 1 else x

    def _cast(self, x: Tensor) -> Tensor:
        "Check numbers that are not images, and give them the network's type."
        if self.rules == "online":
            require_bounded(x, "x")
            stays_whole = self.network.takes_integers and not x.is_floating_point()
        elif self.network.image_size:
            raise UsageError("image_size resizes PIL and uint8 images only")
        else:
            stays_whole = x.dtype in (torch.int32, torch.int64)
        x = x.to(torch.long if stays_whole else self.network.float_dtype)
        if self.rules == "run" and not x.isfinite().all():
            raise UsageError("it holds NaN or infinity")
        return x

    def _resize_bytes(self, x: Tensor) -> Tensor:
        size = self.network.image_size
        if not (size and self.network.resizes_bytes and len(x)):
            return x
        if self.rules == "online" and x.shape[1:] == self.network.image_shape:
            return x
        images = [Image.fromarray(image.squeeze(2).numpy()) for image in x.cpu()]
        if self.rules == "online":
            return self._encode_images(images)
        return torch.from_numpy(np.stack([resize_and_crop(image, size) for image in images]))

    def _encode_images(self, images: Sequence[Any]) -> Tensor:
        "PIL images or files, at the size and with the channels of earlier batches."
        shape = self.network.image_shape if self.shape is None else self.shape
        if self.dtype not in (None, torch.uint8) or len(shape) != 3 or shape[2] not in (1, 3):
            taken = _describe(shape, self.dtype or torch.uint8)
            raise UsageError(f"this learner takes {taken}, and not pictures")
        height, width, channels = shape
        if not (height and width):
            raise UsageError("pictures need a common size: pass image_size=… to the learner")
        resample = self.network.interpolation
        arrays = []
        for index, image in enumerate(images):
            if not _is_image(image):
                raise UsageError(f"sample {index} of x is no picture, unlike the first")
            if isinstance(image, Image.Image):
                require_size(image)
                rgb = resize_and_crop(image, (height, width), resample=resample)
            else:
                rgb = read_image(Path(image).expanduser(), (height, width), resample=resample)
            converted = Image.fromarray(rgb).convert("RGB" if channels == 3 else "L")
            arrays.append(np.atleast_3d(np.asarray(converted)))
        return torch.from_numpy(np.stack(arrays))

    def _encode_targets(self, y: Any) -> tuple[Self, list[Any]]:
        "Each sample's label or regression targets. Several columns are matched by name."
        schema = self
        frame = as_frame(y)
        if frame is not None and len(frame.columns) > 1:
            columns = self.target_columns or frame.columns
            schema = replace(schema, target_columns=columns)
            names = matched(columns, frame.columns, "y")
            y = frame.select(names + [name for name in frame.columns if name not in names])
        if self.target_dtype is None and "32" not in str(getattr(y, "dtype", "")):
            schema = replace(schema, target_dtype=torch.float64)
        return schema, as_list(y)


def _require_no_new_column(frame: Any, columns: list[str], where: object) -> None:
    extra = set(frame.columns) - set(matched(columns, frame.columns, where))
    if new := [name for name in sorted(extra) if not counts_rows(frame, name, where)]:
        raise UsageError(f"{where} has a column {new[0]!r} that earlier batches lacked: drop it")


def _is_image(value: object) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike)


def _describe(shape: tuple[int, ...], dtype: torch.dtype | None) -> str:
    if len(shape) == 3:  # as the user has images, with their channels first
        shape = (shape[2], *shape[:2])
    return f"{str(dtype).removeprefix('torch.')} samples of shape {shape}"
