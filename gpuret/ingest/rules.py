"""The rules by which an index turns any picture into pixels. Queries follow the same rules."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gpuret.runtime.errors import require
from gpuret.runtime.options import check_fields

Positive = Annotated[int, Meta(ge=1)]
Range = tuple[float, float]
WINDOW = 512


@dataclass(frozen=True)
class Rules:
    tile: Positive | None = None
    """Cut each picture into squares of this side."""
    gray: bool = False
    max_side: Positive | None = None
    """Shrink larger pictures to this longer side."""
    value_range: Range | None = None
    """The values that stand for black and white."""
    bands: tuple[Annotated[int, Meta(ge=0)], ...] | None = None
    """One or three bands to use, counted from 0."""
    max_area: Annotated[int, Meta(ge=WINDOW * WINDOW)] = 1 << 22
    """A picture with more pixels is described by evenly spread windows of this total area."""
    max_pixels: Positive = 1 << 30
    """A file that claims more pixels is refused."""

    def __post_init__(self) -> None:
        check_fields(self)
        low, high = self.value_range or (0, 1)
        require(-math.inf < low < high < math.inf, f"range {low:g}:{high:g} must be finite, with LO below HI")
        require(self.bands is None or len(self.bands) in (1, 3), f"bands={self.bands} must name 1 or 3 bands")


def usual_range(low: float, high: float, kind: str) -> Range:
    """The conventional range that values seen between `low` and `high` most likely belong to."""
    tops = [255.0, 1023.0, 4095.0, 16383.0, 65535.0]
    slack = 1.0
    if kind == "float":  # filtering and resampling overshoot
        tops, slack = [1.0, *tops], 1.25
    top = next((top for top in tops if high <= top * slack), None)
    if high <= low:
        return 0.0, top or abs(high)
    if top is None or low < -top / 4 or high - low < top / 32:
        return low, high
    return 0.0, top
