"""A picture -> the pieces that go to the device: whole, as windows, or as grids of tiles for the device to cut."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuret.decode.missing import filled, might_be_missing, with_gaps
from gpuret.decode.pixels import Encoding
from gpuret.decode.raster import Array, Raster, to_numpy
from gpuret.decode.rules import WHOLE_AREA, Rules
from gpuret.pipeline.windows import as_parts
from gpuret.runtime.errors import ImageError


class TooSmall(ImageError):
    """A picture is smaller than a tile, or than the method can describe."""


class Grid(NamedTuple):
    """Boxes of one size that start every `step` pixels: `down` rows of them, and `across` in each."""

    height: int
    width: int
    step: int = 1
    down: int = 1
    across: int = 1

    @property
    def boxes(self) -> int:
        """How many boxes there are."""
        return self.down * self.across


class Piece(NamedTuple):
    """The same part of each of B pictures. It gives `grid.boxes` rows for each."""

    pixels: Array
    """(B, windows, H, W, C). A grid of several boxes has one window, which they cover."""
    encoding: Encoding
    grid: Grid
    top: int = 0
    left: int = 0
    part: int = 0
    """A large box comes in several pieces, numbered from 0, whose features are pooled."""
    weight: int = 1
    """How much this piece counts among those."""
    origins: np.ndarray = np.empty(0)
    """Once pieces have been packed into one, (B * grid.boxes,) of ORIGIN: the boxes of each, row by row."""

    @property
    def row_pixels(self) -> int:
        """The pixels that the method sees for one row."""
        _, windows, height, width, _ = self.pixels.shape
        return self.grid.height * self.grid.width if self.grid.boxes > 1 else windows * height * width

    @property
    def pixels_described(self) -> int:
        """Pixels that the method will see, which overlapping tiles make more than there are."""
        return len(self.pixels) * self.grid.boxes * self.row_pixels


def _runs(length: int, side: int, step: int, reach_edge: bool, longest: int) -> list[tuple[int, int]]:
    """Along one axis, the start and the number of tiles of each evenly spaced run."""
    count = (length - side) // step + 1
    runs = [(first * step, min(longest, count - first)) for first in range(0, count, longest)]
    if reach_edge and (length - side) % step:
        runs.append((length - side, 1))
    return runs


def cut(
    raster: Raster,
    encoding: Encoding,
    rules: Rules,
    min_side: int,
    query: bool,
    most_pixels: int,
    framings: tuple[str, ...],
) -> Iterator[Piece]:
    """The pieces of a picture or a batch. Grids are kept to about `most_pixels` for each picture.

    A query is always covered to its edges by tiles, and may be smaller than a tile. Raises TooSmall.
    """
    height, width = raster.pixels.shape[-3:-1]
    tile = rules.tile
    least = tile if tile and not query else min_side
    if min(height, width) < least:
        why = "one tile" if least == tile else "the method"
        raise TooSmall(f"too small: {width}x{height}, and {why} needs at least {least}x{least}")

    def one_box(box: Raster, grid: Grid, top: int, left: int) -> Iterator[Piece]:
        for number, part in enumerate(as_parts(box, encoding, rules.max_area, min_side, framings)):
            yield Piece(part.pixels, part.encoding, grid, top, left, number, part.weight)

    if not tile:
        yield from one_box(raster, Grid(height, width), 0, 0)
        return
    h, w, step = min(tile, height), min(tile, width), rules.stride or tile
    reach_edge = query or rules.edges
    most_tiles = 1 if h * w > (rules.max_area or WHOLE_AREA) else max(1, most_pixels // (h * w))
    columns = _runs(width, w, step, reach_edge, most_tiles)
    for top, down in _runs(height, h, step, reach_edge, max(1, most_tiles // columns[0][1])):
        # A streamed picture decodes a strip once for all its pieces.
        strip = raster.region(slice(top, top + (down - 1) * step + h), slice(None))
        for left, across in columns:
            pixels, grid = strip[:, :, left : left + (across - 1) * step + w], Grid(h, w, step, down, across)
            if grid.boxes > 1:
                yield Piece(pixels[:, None], encoding, grid, top, left)
            else:
                yield from one_box(replace(raster, pixels=pixels), grid, top, left)


def without_gaps(piece: Piece, no_data: tuple[float, ...]) -> Iterator[Piece | None]:
    """One picture's piece as it is or, if pixels are missing, its boxes filled in; None for each mostly missing."""
    if not might_be_missing(piece.pixels, piece.encoding, no_data):
        yield piece
        return
    gray = with_gaps(np.moveaxis(to_numpy(piece.pixels)[0], -1, 1), piece.encoding, no_data)
    height, width, step, down, across = piece.grid
    for i, j in np.ndindex(down, across):
        top, left = i * step, j * step
        box = filled(gray[..., top : top + height, left : left + width])
        if box is None:
            yield None
        else:
            pixels = np.moveaxis(box, 1, -1)[None]
            corner = piece.top + top, piece.left + left
            yield Piece(pixels, Encoding(), Grid(height, width), *corner, piece.part, piece.weight)
