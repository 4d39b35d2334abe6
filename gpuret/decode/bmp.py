"""Windows bitmaps, through Pillow."""

from typing import BinaryIO

from PIL.BmpImagePlugin import BmpImageFile

from gpuret.decode.base import Opened
from gpuret.decode.pillow import open_with


def open_bmp(file: BinaryIO) -> Opened:
    """Read a BMP's header."""
    return open_with(BmpImageFile(file), file)
