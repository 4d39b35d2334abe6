"""Pieces of many pictures, packed into a few arrays. A parcel is what a worker hands over at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuret.decode.pixels import Encoding
from gpuret.decode.ranges import Evidence
from gpuret.decode.raster import Array, array_module
from gpuret.pipeline.tiling import Grid, Piece
from gpuret.sources.listing import Listing

ORIGIN = np.dtype(
    [
        ("number", np.int64),  # the picture's, within its job
        ("page", np.int32),
        ("top", np.int32),  # the box, in the picture as it was cut
        ("left", np.int32),
        ("height", np.int32),
        ("width", np.int32),
        ("picture_height", np.int32),  # upright, before any shrinking
        ("picture_width", np.int32),
    ]
)
"""Where a row comes from."""

Allocate = Callable[[Sequence[int], np.dtype], np.ndarray]
_PLAIN = Encoding()


class Stack(NamedTuple):
    """B pieces of one shape and type."""

    pixels: Array
    """(B, windows, C, H, W) as stored, in any memory order."""
    encoding: Encoding
    grid: Grid
    origins: np.ndarray
    """(B * grid.boxes,) of ORIGIN: each piece's boxes, row by row."""

    @property
    def row_pixels(self) -> int:
        """The pixels that the method sees for one row."""
        _, windows, _, height, width = self.pixels.shape
        return self.grid.height * self.grid.width if self.grid.boxes > 1 else windows * height * width


@dataclass
class Parcel:
    """Pixels, and the pictures whose last piece is here or was in an earlier parcel."""

    stacks: list[Stack]
    finished: Listing
    """Its sources are None, or for a picture that gave no rows the reason in words."""
    is_last: bool = False
    """Whether the reader has stopped. Pictures of its run that are not finished were not begun."""
    needs_ranges: Evidence | None = None
    """The deep picture at which it stopped, if it did so for want of the job's value ranges."""
    pixel_count: int = 0
    give_back: Callable[[], None] | None = None

    @property
    def is_borrowed(self) -> bool:
        """Whether its pixels lie in a worker's slot."""
        return self.give_back is not None

    def detach(self) -> None:
        """Copy borrowed pixels, and release their slot."""
        if self.is_borrowed:
            self.stacks = [stack._replace(pixels=stack.pixels.copy(order="K")) for stack in self.stacks]
            self.release()

    def release(self) -> None:
        """Call this once the pixels are no longer needed, so that the slot can be filled again."""
        give_back, self.give_back = self.give_back, None
        if give_back:
            give_back()


class Packer:
    """Collects pieces by shape, up to `most_pixels` and `most_bytes` unless a single piece is larger.

    If `as_floats`, plain 8-bit pixels are packed as float32 planes, which a CPU can use as they lie.
    """

    def __init__(self, most_pixels: int, most_bytes: int, as_floats: bool) -> None:
        self.most_pixels, self.most_bytes, self.as_floats = most_pixels, most_bytes, as_floats
        self.pixel_count = self._bytes = 0
        self._groups: dict[tuple[Any, ...], tuple[list[Array], list[tuple[int, ...]]]] = {}

    def has_room(self, piece: Piece) -> bool:
        """Whether a piece fits beside those already taken."""
        return not self._groups or (
            self.pixel_count + piece.pixels_described <= self.most_pixels
            and self._bytes + piece.pixels.nbytes <= self.most_bytes
        )

    def add(self, number: int, piece: Piece, page: int, size: Sequence[int]) -> None:
        """Take a piece of the pictures numbered from `number`, whose height and width are `size`."""
        pixels, grid = piece.pixels, piece.grid
        kind = pixels.shape[1:], pixels.dtype, pixels.device, piece.encoding, grid
        arrays, origins = self._groups.setdefault(kind, ([], []))
        arrays.append(pixels)
        origins.append((number, page, piece.top, piece.left, grid.height, grid.width, *size))
        self.pixel_count += piece.pixels_described
        self._bytes += pixels.nbytes

    def pack(self, allocate: Allocate) -> list[Stack]:
        """Copy all pieces into arrays from `allocate`, and start afresh."""
        floats = self.as_floats and self.pixel_count <= self.most_pixels
        stacks = [
            Stack(
                _stacked(arrays, allocate, floats and encoding == _PLAIN), encoding, grid, _rows(arrays, origins, grid)
            )
            for (*_, encoding, grid), (arrays, origins) in self._groups.items()
        ]
        self._groups, self.pixel_count, self._bytes = {}, 0, 0
        return stacks


def _stacked(arrays: list[Array], allocate: Allocate, floats: bool) -> Array:
    """Arrays (b, windows, H, W, C) -> a new (B, windows, C, H, W), in the memory order that is quickest to copy."""
    first, xp = arrays[0], array_module(arrays[0])
    if xp is not np:
        return xp.cat([x.movedim(-1, 2) for x in arrays])
    count, (windows, height, width, bands) = sum(map(len, arrays)), first.shape[1:]
    dtype = np.dtype(np.float32) if floats else first.dtype.newbyteorder("=")
    if floats or abs(first.strides[-1]) > abs(first.strides[-2]):
        out = allocate((count, windows, bands, height, width), dtype)
        return np.concatenate([x.transpose(0, 1, 4, 2, 3) for x in arrays], out=out, casting="unsafe")
    out = allocate((count, windows, height, width, bands), dtype)
    return np.concatenate(arrays, out=out, casting="unsafe").transpose(0, 1, 4, 2, 3)


def _rows(arrays: list[Array], origins: list[tuple[int, ...]], grid: Grid) -> np.ndarray:
    """An origin for each piece -> one for each box of each of its pictures."""
    rows, counts = np.array(origins, ORIGIN), list(map(len, arrays))
    if sum(counts) > len(rows):
        rows = rows.repeat(counts)
        rows["number"] += np.concatenate([np.arange(count) for count in counts])
    if grid.boxes > 1:
        rows = rows.repeat(grid.boxes).reshape(-1, grid.down, grid.across)
        rows["top"] += grid.step * np.arange(grid.down, dtype=np.int32)[:, None]
        rows["left"] += grid.step * np.arange(grid.across, dtype=np.int32)
    return rows.ravel()
