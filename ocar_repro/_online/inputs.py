"""A user's inputs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ocar_repro._build.config import Config
from ocar_repro._build.restore import saved_form
from ocar_repro._data.frames import (
    as_column,
    as_frame,
    counts_rows,
    features_of,
    matched,
    unmasked,
    values_in,
)
from ocar_repro._data.images import (
    Size,
    as_square,
    read_image,
    require_size,
    sides,
    with_channels_last,
)
from ocar_repro._online.text import longest_text, packed

_LARGEST = 1e12  # K-FAC sums squares of the inputs, which must stay finite in float32


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense()
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        values = unmasked(values)
        array = np.array(values.toarray() if hasattr(values, "toarray") else values, order="C")
        return torch.from_numpy(array.astype(float) if array.dtype == object else array)
    except (ValueError, TypeError, RuntimeError) as error:
        kind = type(values).__name__
        raise ValueError(f"{what} must be numbers of one shape, and this {kind} is not") from error


def as_list(y: Any) -> list[Any]:
    frame = as_frame(y)
    values = unmasked(as_column(y)) if frame is None else frame.rows()
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        raise ValueError(f"y must have a label for each sample, as in [{values!r:.40}]")
    return [v[0] if isinstance(v, list | tuple) and len(v) == 1 else v for v in values]


def require_ordinary(
    values: Tensor, what: str, largest: float = _LARGEST, columns: list[str] | None = None
) -> None:
    if values.is_complex():
        raise ValueError(f"{what} holds complex numbers")
    if values.is_floating_point() and values.numel() and not float(values.abs().max()) < largest:
        place = (~(values.abs().float() < largest)).nonzero()[0].tolist()
        what = f"the column {columns[place[1]]!r} of {what}" if columns else what
        raise ValueError(
            f"sample {place[0]} of {what} holds {values[tuple(place)].item():g}: "
            f"values must be finite and below {largest:g} in size"
        )


def _is_picture(value: object) -> bool:
    return isinstance(value, Image.Image | str | os.PathLike)


@dataclass
class Reader:
    floats: torch.dtype
    takes_integers: bool
    picture_size: Size | None
    resizes_bytes: bool = False
    expects: dict[str, Any] = field(default_factory=dict)
    longest_text: int = 512
    form: tuple[tuple[int, ...], torch.dtype] | None = None
    is_text: bool = False
    columns: list[str] | None = None
    target_columns: list[str] | None = None
    target_type: torch.dtype | None = None  # float64, if the targets came so

    def __call__(self, x: Any, learning: bool = False) -> Tensor:
        "With `learning`, the reader notes what it did not know yet."
        if _is_picture(x):
            raise ValueError("x must be a batch: put a single picture in a list")
        items = as_column(x)
        if (frame := as_frame(x)) is not None:
            batch = self._table(frame, learning)
        elif isinstance(x, Mapping):
            batch = packed(x, self.longest_text)
        elif isinstance(items, list | tuple) and items and _is_picture(items[0]):
            batch = self._pictures(items)
        else:
            batch = self._numbers(as_tensor(x, "x"))
        form = tuple(batch.shape[1:]), batch.dtype
        if len(batch) and self.form and form != self.form:
            before = "tokenized texts" if self.is_text else _describe(*self.form)
            raise ValueError(f"x must be a batch of {before}, as before, not of {_describe(*form)}")
        if learning and not self.form:
            self.form, self.is_text = form, isinstance(x, Mapping)
        return batch

    def _table(self, frame: Any, learning: bool) -> Tensor:
        names = matched(self.columns, frame.columns, "x") if self.columns else frame.columns
        if learning and (extra := set(frame.columns) - set(names)):
            if odd := [name for name in sorted(extra) if not counts_rows(frame, name, "x")]:
                raise ValueError(f"x has a column {odd[0]!r} that earlier batches lacked: drop it")
        elif learning and not self.columns:
            if counters := features_of(frame, "x")[1]:
                raise ValueError(f"the column {counters[0]!r} of x only counts the rows: drop it")
            self.columns = names
        values = values_in(frame, names, "x")
        require_ordinary(values, "x", columns=names)
        is_whole = self.takes_integers and all(frame.schema[name].is_integer() for name in names)
        return values.to(torch.long if is_whole else self.floats)

    def targets(self, y: Any) -> list[Any]:
        if (frame := as_frame(y)) is not None and len(frame.columns) > 1:
            self.target_columns = self.target_columns or frame.columns
            names = matched(self.target_columns, frame.columns, "y")
            y = frame.select(names + [name for name in frame.columns if name not in names])
        if not self.target_type and "32" not in str(getattr(y, "dtype", "")):
            self.target_type = torch.float64
        return as_list(y)

    def state_dict(self) -> dict[str, Any]:
        names = {"columns": self.columns, "target_columns": self.target_columns}
        return names | {"is_text": self.is_text, "wide_targets": bool(self.target_type)}

    def load_state_dict(self, model_spec: dict[str, Any]) -> None:
        self.form, self.is_text = saved_form(model_spec), model_spec.get("is_text", False)
        self.columns, self.target_columns = map(model_spec.get, ["columns", "target_columns"])
        self.target_type = torch.float64 if model_spec.get("wide_targets") else None
        self.takes_integers = self.form[1] == torch.long

    def _numbers(self, x: Tensor) -> Tensor:
        if not x.ndim or 0 in x.shape[1:]:
            raise ValueError(f"x must be a batch of samples, and has the shape {tuple(x.shape)}")
        if x.dtype == torch.uint8 and x.ndim in (3, 4):
            x = with_channels_last(x)
            if self.resizes_bytes and len(x) and x.shape[1:] != self._picture_shape():
                return self._pictures([Image.fromarray(i.squeeze(2).numpy()) for i in x.cpu()])
            return x
        require_ordinary(x, "x")
        x = x.long() if self.takes_integers and not x.is_floating_point() else x.to(self.floats)
        return x.permute(0, 2, 3, 1) if x.ndim == 4 else x[:, None] if x.ndim == 1 else x

    def _picture_shape(self) -> tuple[int, ...]:
        return *sides(self.picture_size or 0), self.expects.get("channels", 3)

    def _pictures(self, pictures: Any) -> Tensor:
        shape, dtype = self.form or (self._picture_shape(), torch.uint8)
        if dtype != torch.uint8 or len(shape) != 3 or shape[2] not in (1, 3):
            assert self.form
            raise ValueError(f"this learner takes {_describe(*self.form)}, and not pictures")
        if not (shape[0] and shape[1]):
            raise ValueError("pictures need a common size: pass image_size=… to the learner")
        resample = self.expects.get("interpolation", "bicubic")
        size, mode, arrays = (shape[0], shape[1]), "RGB" if shape[2] == 3 else "L", []
        for index, picture in enumerate(pictures):
            if not _is_picture(picture):
                raise ValueError(f"sample {index} of x is no picture, unlike the first")
            if isinstance(picture, Image.Image):
                require_size(picture)
                fitted = as_square(picture, size, resample=resample)
            else:
                fitted = read_image(Path(picture).expanduser(), size, resample=resample)
            arrays.append(np.atleast_3d(np.asarray(Image.fromarray(fitted).convert(mode))))
        return torch.from_numpy(np.stack(arrays))


def reader_for(config: Config, model: nn.Module | None) -> Reader:
    layers, weights = (list(model.modules()), model.parameters()) if model else ([], ())
    floats = next((p.dtype for p in weights if p.is_floating_point()), torch.float32)
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers)
    size, expects = (
        config.options.get("image_size"),
        config.network.expects if config.network else {},
    )
    resizes = bool(size) and config.benchmark in (None, "tensors")
    size = size or config.extras.input_size or expects.get("size")
    return Reader(floats, embeds, size, resizes, expects, longest_text(model))


def _describe(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    shape = (shape[2], *shape[:2]) if len(shape) == 3 else shape
    return f"{str(dtype).removeprefix('torch.')} samples of shape {shape}"
