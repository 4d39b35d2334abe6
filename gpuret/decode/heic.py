"""HEIC, HEIF and HIF at full depth, through the `heic` extra. No opener is registered with Pillow."""

from typing import BinaryIO

import numpy as np

from gpuret.decode.base import Opened, stated_white
from gpuret.decode.colour import from_premultiplied
from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError


def open_heic(file: BinaryIO) -> Opened:
    """Read the header of the primary picture. The library applies its crop and turns."""
    try:
        from pillow_heif import open_heif
    except ImportError:
        raise ImageError(
            'a HEIC file, which needs pillow-heif; install it, or gpuret with pip install ".[heic]"'
        ) from None
    container = open_heif(file, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    image = container[container.primary_index]
    (width, height), bits = image.size, image.info["bit_depth"]

    def decode() -> Raster:
        pixels = np.atleast_3d(np.array(image))  # a copy, since the library frees its own with the image
        pixels = pixels[:, : image.size[0]]  # rows may be padded
        if image.premultiplied_alpha:
            pixels = from_premultiplied(pixels, 2**bits - 1)
        return Raster(pixels, image.has_alpha, stated_white(bits))

    return Opened(height, width, 4 * -(-bits // 8), decode, bits > 12)
