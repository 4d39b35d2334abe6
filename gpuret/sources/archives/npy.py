"""NumPy files that hold a picture or a stack. Nothing is unpickled. A locator is a picture's number and its bytes."""

import math
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from gpuret.runtime.errors import ImageError
from gpuret.sources.archives.contents import DAMAGED, MAX_MEMBER_BYTES, TOO_LARGE, Contents, Locator, numbered

MIN_SIDE = 16  # a shorter axis holds channels, or the array is a table


def read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is in Fortran order, and its type. The file is left at its first value."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool] | None:
    """The shape as a stack (N, ...), and whether channels come before rows; or None if these are no pictures."""
    if len(shape) == 3 and (shape[2] < MIN_SIDE or shape[0] == 3):
        shape = (1, *shape)
    if len(shape) == 3:
        sides, channels_first = shape[1:], False
    elif len(shape) == 4:
        _, first, middle, last = shape
        many_bands = min(first, last) >= MIN_SIDE and first != last and middle in (first, last)
        channels_first = middle == last if many_bands else first < last
        sides = (middle, last) if channels_first else (first, middle)
    else:
        return None
    return (shape, channels_first) if min(sides) >= MIN_SIDE and min(shape) > 0 else None


def list_members(file: BinaryIO, contents: Contents) -> None:
    """List (N, H, W), (N, H, W, C) or (N, C, H, W); or one picture, (H, W, C) or (3, H, W)."""
    shape, fortran, dtype = read_header(file)
    start = file.tell()
    stored, needed = file.seek(0, 2) - start, math.prod(shape) * dtype.itemsize
    if stored != needed and not dtype.hasobject:
        contents.problem = f"{DAMAGED}, or holds several arrays: it has {stored:,} bytes of values, not {needed:,}"
    layout = _layout(shape) if dtype.kind in "buif" else None
    if layout is None:
        contents.passed_over[".npy"] += 1
    elif fortran and contents.is_remote:
        contents.problem = "a remote array in Fortran order; save it in C order, or copy it to a disk"
    elif stored >= needed or not fortran:
        count = layout[0][0]
        size = needed // count
        contents.names = numbered(min(count, stored // size))
        contents.locators = [(number, size) for number in range(len(contents.names))]
        contents.errors = [TOO_LARGE if size > MAX_MEMBER_BYTES else None] * len(contents.names)


def member_reader(file: BinaryIO) -> Callable[[Locator], np.ndarray]:
    """A function that gives a picture, (H, W) or (H, W, C), in the machine's byte order. True becomes 255."""
    shape, fortran, dtype = read_header(file)
    layout = _layout(shape) if dtype.kind in "buif" else None
    if layout is None:
        raise ImageError("the file no longer holds pictures")
    start, (shape, channels_first) = file.tell(), layout
    # In Fortran order, every picture is spread over the whole file.
    mapped = np.memmap(file, dtype, "r", start, shape, "F") if fortran else None

    def read(locator: Locator) -> np.ndarray:
        number, size = locator
        if mapped is not None:
            pixels = np.array(mapped[number], order="C")
        else:
            file.seek(start + number * size)
            stored = np.empty(size, np.uint8)
            pixels = stored[: file.readinto(stored.data)].view(dtype).reshape(shape[1:])  # type: ignore[attr-defined]
        pixels = pixels * np.uint8(255) if pixels.dtype == bool else pixels
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        return np.moveaxis(pixels, 0, -1) if channels_first else pixels

    return read
