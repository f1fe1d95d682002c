"""The ranges of settings, as type annotations that `--set` checks a value against.

Each has an upper limit far above real use, so that a slip of the keyboard is refused at once.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field


def _whole_if_it_is(number: float) -> float:
    return int(number) if number.is_integer() else number


Positive = Annotated[float, Field(gt=0, lt=1e30, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, lt=1e30, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Size = Annotated[int, Field(ge=0, le=10**9)]
Seed = Annotated[int, Field(ge=0, le=2**128)]
Tasks = Annotated[int, Field(ge=1, le=10_000)]
Repeats = Annotated[int, Field(ge=1, le=10_000)]
Passes = Annotated[float, Field(gt=0, le=10_000), AfterValidator(_whole_if_it_is)]
BatchSize = Annotated[int, Field(ge=1, le=65_536)]
ReplaySize = Annotated[int, Field(ge=0, le=65_536)]
MemorySize = Annotated[int, Field(ge=0, le=20_000_000)]
Workers = Annotated[int, Field(ge=1, le=1024)]
Side = Annotated[int, Field(ge=1, le=2048)]
Sides = tuple[Side, Side] | Side  # the height and the width, or those of a square
Resampling = Literal["bicubic", "bilinear", "nearest", "lanczos"]
