"""Other colour models -> RGB with straight alpha, at the same depth. `top` is the largest value: 1 for floats."""

import numpy as np

from gpuret.decode.pixels import LUMINANCE


def from_inks(pixels: np.ndarray, top: float) -> np.ndarray:
    """CMYK (H, W, 4 or more) -> RGB, followed by any further bands."""
    light = (top - pixels[..., :3]) * (1 - pixels[..., 3:4] / np.float32(top))
    return np.dstack([(light + 0.5 * (top > 1)).astype(pixels.dtype), pixels[..., 4:]])


def from_premultiplied(pixels: np.ndarray, top: float) -> np.ndarray:
    """Divide the colours of (H, W, C) by its last band, the opacity."""
    cover = np.maximum(pixels[..., -1:] / np.float32(top), 1e-6)
    colours = np.minimum(pixels[..., :-1] / cover + 0.5 * (top > 1), top)
    return np.dstack([colours.astype(pixels.dtype), pixels[..., -1:]])


def from_ycbcr(
    pixels: np.ndarray, top: float, luma: tuple[float, ...] = LUMINANCE, reference: tuple[float, ...] = ()
) -> np.ndarray:
    """YCbCr (H, W, 3 or more) -> RGB, followed by any further bands, by sections 20 and 21 of TIFF 6.0.

    `luma` has the weights of red, green and blue in Y. `reference` has the codes of black and white for each band.
    """
    middle = (top + (top > 1)) / 2
    black, white = np.array(reference or (0, top, middle, top, middle, top), np.float32).reshape(3, 2).T
    spans = np.array([top, top - middle, top - middle], np.float32)
    y, cb, cr = np.moveaxis((pixels[..., :3] - black) * (spans / (white - black)), -1, 0)
    red, blue = y + cr * (2 - 2 * luma[0]), y + cb * (2 - 2 * luma[2])
    green = (y - luma[0] * red - luma[2] * blue) / luma[1]
    colours = np.dstack([red, green, blue]).clip(0, top) + 0.5 * (top > 1)
    return np.dstack([colours.astype(pixels.dtype), pixels[..., 3:]])
