"""Pixels that hold no measurement: finding them, and filling them with the texture around them."""

import numpy as np

from gpuret.decode.pixels import Encoding, to_float_pixels
from gpuret.decode.raster import Array, comparable

FAR = 1000  # a value this many ranges away from the range is no measurement
MOST_MISSING = 0.5


def might_be_missing(stored: Array, encoding: Encoding, no_data: tuple[float, ...]) -> bool:
    """A quick test on stored values of any shape, which never overlooks a missing pixel."""
    stored = comparable(stored)
    least, most = float(stored.min()), float(stored.max())
    margin = FAR * (encoding.white - encoding.black)
    if not encoding.black - margin <= least <= most <= encoding.white + margin:  # NaN fails too
        return True
    suspects = [value for value in no_data if least <= value <= most]
    return any(bool((stored == value).any()) for value in suspects)


def with_gaps(stored: np.ndarray, encoding: Encoding, no_data: tuple[float, ...]) -> np.ndarray:
    """(..., C, H, W) as stored -> gray levels (..., 1 or 3, H, W), with NaN in all channels of a missing pixel."""
    colour = stored[..., :-1, :, :] if encoding.opaque else stored
    with np.errstate(all="ignore"):
        gray = to_float_pixels(stored, encoding)
        missing = ~(np.abs(gray) <= 255 * (FAR + 1)).all(-3)
        for value in no_data:
            equal = colour == value
            # A no-data value inside the range, such as 0, is also an ordinary value of a single band.
            missing |= equal.all(-3) if encoding.black <= value <= encoding.white else equal.any(-3)
    return np.where(missing[..., None, :, :], np.float32("nan"), gray)


def filled(gray: np.ndarray) -> np.ndarray | None:
    """Windows (windows, C, H, W) with their NaN filled in, or None if they are mostly missing.

    A flat patch would pass for a texture of its own, so a gap gets texture from elsewhere in its window.
    """
    gaps = np.isnan(gray[:, 0])
    if gaps.mean() > MOST_MISSING:
        return None
    # A window that is mostly missing gives way to one that is not.
    is_usable, numbers = gaps.mean((1, 2)) <= MOST_MISSING, np.arange(len(gray))
    numbers[~is_usable] = np.resize(numbers[is_usable], (~is_usable).sum())
    return np.stack([_filled_window(gray[number]) for number in numbers])


def _filled_window(gray: np.ndarray) -> np.ndarray:
    gray = gray.copy()
    _, height, width = gray.shape
    # Lone pixels and thin lines take the mean of their two neighbours.
    for x in (gray, gray.swapaxes(1, 2)):
        np.copyto(x[:, 1:-1], (x[:, :-2] + x[:, 2:]) / 2, where=np.isnan(x[:, 1:-1]))
    # Wider gaps take the nearest shifted copy that covers the most of them.
    for _ in range(8):
        gaps = np.isnan(gray[0])
        if not gaps.any():
            return gray
        rows, columns = np.nonzero(gaps)
        shifts = [(dy * height // n, dx * width // n) for n in (16, 8, 4, 2) for dy in (0, 1, -1) for dx in (0, 1, -1)]
        some = slice(None, None, 1 + len(rows) // 4096)
        dy, dx = min(shifts, key=lambda s: gaps[(rows[some] + s[0]) % height, (columns[some] + s[1]) % width].sum())
        gray[:, rows, columns] = gray[:, (rows + dy) % height, (columns + dx) % width]
    return np.where(np.isnan(gray), np.nanmean(gray, (1, 2), keepdims=True), gray)
