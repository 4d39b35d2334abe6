"""A decoded picture at its own depth, before anything is scaled or cut."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuret.runtime.errors import ImageError

STRIP_PIXELS = 1 << 21

Array = Any
"""A NumPy array or a torch tensor. Worker processes import this package, so it never imports torch for them."""


def array_module(x: Array) -> Any:
    """`numpy` or `torch`, whichever `x` belongs to."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def to_numpy(x: Array) -> np.ndarray:
    """The same values on the host, without a copy where they already are."""
    if isinstance(x, np.ndarray):
        return x
    narrow_float = x.is_floating_point() and x.itemsize < 4  # NumPy lacks most of these types
    return (x.float() if narrow_float else x).numpy(force=True)


def comparable(x: Array) -> Array:
    """The same values in a type that has minima and maxima, which torch's wide unsigned types lack."""
    return x if isinstance(x, np.ndarray) or x.is_floating_point() else x.double()


@dataclass
class Raster:
    """One picture, or a batch of pictures of one size, as stored."""

    pixels: Any
    """(H, W, C), or (B, H, W, C) for a batch. A single picture may be anything with `shape`, `dtype` and
    slicing by [rows, columns], so that a large one can be decoded a region at a time."""
    alpha: bool = False
    """Whether the last band is opacity."""
    white: float | None = None
    """The value of white, where the file states it."""
    no_data: tuple[float, ...] = ()
    """Values that stand for a missing pixel."""

    @property
    def kind(self) -> str:
        """Whether the value of white is known, "fixed", or must be found for an "integer" or "float" picture."""
        dtype = self.pixels.dtype
        if self.white or dtype == np.uint8 or str(dtype) == "torch.uint8":
            return "fixed"
        return "float" if "float" in str(dtype) or getattr(dtype, "kind", "") == "f" else "integer"

    @property
    def may_have_gaps(self) -> bool:
        """Whether any of its pixels could be missing."""
        return bool(self.no_data) or self.kind != "fixed"

    def region(self, rows: slice, columns: slice) -> Array:
        """Part of every picture, (B, h, w, C)."""
        return self.pixels[:, rows, columns] if len(self.pixels.shape) == 4 else self.pixels[rows, columns][None]


def array_raster(pixels: Array) -> Raster:
    """An array or tensor (H, W, C) or (B, H, W, C) as a raster. With 2 or 4 channels, the last is alpha."""
    return Raster(pixels, pixels.shape[-1] in (2, 4), 1.0 if pixels.dtype == array_module(pixels).bool else None)


def upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """A view of pixels (H, W, ...) that undoes an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


class _Picked:
    """Some bands of other pixels, copied only a region at a time."""

    def __init__(self, pixels: Any, bands: list[int]) -> None:
        self.pixels, self.bands = pixels, bands
        self.shape, self.dtype = (*pixels.shape[:-1], len(bands)), pixels.dtype

    def __getitem__(self, region: tuple[slice, ...]) -> Array:
        part = self.pixels[region]
        if isinstance(part, np.ndarray):
            return part[..., self.bands]
        return array_module(part).stack([part[..., band] for band in self.bands], -1)  # CUDA cannot index uint16


def pick_bands(raster: Raster, bands: Sequence[int] | None) -> Raster:
    """Just the bands asked for. Without any, one or three and perhaps alpha; other counts raise ImageError."""
    count = raster.pixels.shape[-1]
    if bands and count > 1 and not (raster.alpha and count == 2 and max(bands) >= count):
        if max(bands) >= count:
            raise ImageError(f"has {count} bands, so --bands cannot pick band {max(bands)} (the first is 0)")
        return replace(raster, pixels=_Picked(raster.pixels, list(bands)), alpha=False)
    if count - raster.alpha not in (1, 3):
        raise ImageError(f"has {count} bands; pick one or three with --bands, such as --bands 0,1,2")
    return raster
