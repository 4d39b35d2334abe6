"""The rules by which an index turns any picture into pixels. Queries follow the same rules."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from gpuret.runtime.errors import require
from gpuret.runtime.options import check_fields

Positive = Annotated[int, Meta(ge=1)]
Range = tuple[float, float]
"""The values that stand for black and white."""
Box = tuple[int, int, int, int]
"""Left, top, width and height."""
WINDOW = 512
WHOLE_AREA = 1 << 22
"""The most pixels that a method is given at once for one row, unless `max_area` is larger."""
MAX_OVERLAP = 16


@dataclass(frozen=True)
class Rules:
    """How pictures are cut, shrunk and scaled before a method sees them."""

    tile: Positive | None = None
    """Cut each picture into squares of this side."""
    stride: Positive | None = None
    """Start a tile this often."""
    edges: bool = True
    """Where tiles stop short of the right or bottom edge, add overlapping ones that end there."""
    gray: bool = False
    max_side: Positive | None = None
    """Shrink larger pictures to this longer side."""
    value_range: Range | None = None
    bands: tuple[Annotated[int, Meta(ge=0)], ...] | None = None
    """One or three bands to use, counted from 0."""
    pages: Literal["all", "first"] = "all"
    """Which pages of a TIFF are pictures."""
    max_area: Annotated[int, Meta(ge=WINDOW * WINDOW)] | None = None
    """Sample a picture with more pixels, by evenly spread windows of this total area. Without it every pixel counts."""
    max_pixels: Positive = 1 << 30
    """A file that claims more pixels is refused."""
    no_data: float | None = None
    """A value that stands for a missing pixel, besides any that a file declares."""
    bright_strays: bool = False
    """Also take lone values far above the range, such as 65535 among 12-bit pixels, for missing ones."""

    def __post_init__(self) -> None:
        check_fields(self)
        low, high = self.value_range or (0, 1)
        require(-math.inf < low < high < math.inf, f"range {low:g}:{high:g} must be finite, with LO below HI")
        require(math.isfinite(self.no_data or 0), "NaN and infinity are always missing; leave out no_data")
        require(self.bands is None or len(self.bands) in (1, 3), f"bands={self.bands} must name 1 or 3 bands")
        require(self.edges or self.tile, "leaving out the edges needs tile; a whole picture is seen to its edges")
        if self.stride:
            require(self.tile, "stride needs tile, the side of the tiles that overlap")
            assert self.tile
            least = -(-self.tile // MAX_OVERLAP)
            require(least <= self.stride <= self.tile, f"stride={self.stride} must be from {least} to {self.tile}")

    def shrunk_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width at which a picture is cut."""
        return fitted_size(height, width, self.max_side) if self.max_side else (height, width)

    def box_on_disk(self, box: Box, height: int, width: int) -> Box:
        """A box in a picture as it was cut -> the same part of the picture of that height and width on disk."""
        shrunk_height, shrunk_width = self.shrunk_size(height, width)
        left, right = (round(x * width / shrunk_width) for x in (box[0], box[0] + box[2]))
        top, bottom = (round(y * height / shrunk_height) for y in (box[1], box[1] + box[3]))
        return left, top, right - left, bottom - top


def fitted_size(height: int, width: int, side: int) -> tuple[int, int]:
    """The size of the same shape whose longer side is at most `side`."""
    longer = max(height, width, side)
    return max(1, round(height * side / longer)), max(1, round(width * side / longer))
