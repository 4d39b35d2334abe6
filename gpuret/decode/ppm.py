"""PBM, PGM, PPM and PFM. Pillow reads the header, but would drop the low bits of deep pictures."""

import re
from typing import Any, BinaryIO

import numpy as np
from PIL.PpmImagePlugin import PpmImageFile

from gpuret.decode.base import TRUNCATED, Opened, read_at
from gpuret.decode.pillow import open_with
from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError


def open_ppm(file: BinaryIO) -> Opened:
    """Read the header of a Netpbm file."""
    image: Any = PpmImageFile(file)
    codec, _, offset, arguments = image.tile[0]
    top = arguments[-1] if codec in ("ppm", "ppm_plain") and image.mode != "1" else 255
    if top <= 255:
        return open_with(image, file)

    def decode() -> Raster:
        count = image.height * image.width * len(image.getbands())
        if codec == "ppm":
            values = np.frombuffer(read_at(file, offset, 2 * count), ">u2").astype(np.uint16)
        else:
            values = np.array(re.sub(rb"#.*", b"", read_at(file, offset)).split()[:count]).astype(np.uint16)
        if len(values) < count:
            raise ImageError(TRUNCATED)
        return Raster(values.reshape(image.height, image.width, -1), white=top if top < 65535 else None)

    return Opened(image.height, image.width, 8, decode)
