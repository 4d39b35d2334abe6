"""Pieces of many pictures, packed into a few arrays. A parcel is what a worker hands over at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuret.decode.pixels import Encoding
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
        ("part", np.int32),  # see `Piece`
        ("weight", np.int32),
    ]
)
"""Where a row comes from."""

Allocate = Callable[[Sequence[int], np.dtype], np.ndarray]
_PLAIN = Encoding()


@dataclass
class Parcel:
    """Pixels, and the pictures whose last piece is here or was in an earlier parcel."""

    pieces: list[Piece]
    """One for each shape and type, with its `origins`."""
    finished: Listing
    is_last: bool = False
    """Whether the worker has stopped. Pictures of its run that are not finished were not begun."""
    pixel_count: int = 0
    give_back: Callable[[], None] | None = None

    @property
    def is_borrowed(self) -> bool:
        """Whether its pixels lie in a worker's slot."""
        return self.give_back is not None

    def detach(self) -> None:
        """Copy borrowed pixels, and release their slot."""
        if self.is_borrowed:
            self.pieces = [piece._replace(pixels=piece.pixels.copy(order="K")) for piece in self.pieces]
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
        origins.append((number, page, piece.top, piece.left, grid.height, grid.width, *size, piece.part, piece.weight))
        self.pixel_count += piece.pixels_described
        self._bytes += pixels.nbytes

    def pack(self, allocate: Allocate) -> list[Piece]:
        """Copy the pieces of each shape into one, in an array from `allocate`, and start afresh."""
        floats, pieces = self.as_floats and self.pixel_count <= self.most_pixels, []
        for (*_, encoding, grid), (arrays, origins) in self._groups.items():
            pixels = _stacked(arrays, allocate, floats and encoding == _PLAIN)
            pieces.append(Piece(pixels, encoding, grid, origins=_rows(arrays, origins, grid)))
        self._groups, self.pixel_count, self._bytes = {}, 0, 0
        return pieces


def _stacked(arrays: list[Array], allocate: Allocate, floats: bool) -> Array:
    """Arrays (b, windows, H, W, C) -> a new (B, windows, H, W, C), in the memory order that is quickest to copy."""
    first, xp = arrays[0], array_module(arrays[0])
    if xp is not np:
        return xp.cat([x.movedim(-1, 2) for x in arrays]).movedim(2, -1)
    count, (windows, height, width, bands) = sum(map(len, arrays)), first.shape[1:]
    dtype = np.dtype(np.float32) if floats else first.dtype.newbyteorder("=")
    if floats or abs(first.strides[-1]) > abs(first.strides[-2]):
        out = allocate((count, windows, bands, height, width), dtype)
        np.concatenate([x.transpose(0, 1, 4, 2, 3) for x in arrays], out=out, casting="unsafe")
        return out.transpose(0, 1, 3, 4, 2)
    return np.concatenate(arrays, out=allocate((count, windows, height, width, bands), dtype), casting="unsafe")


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
