"""Bytes -> Raster, at full depth. The content decides the format.

Opening reads a header only, so a picture's size is known before any memory is taken for it. Worker processes run
this package: it never imports torch, and imports a format's module and libraries when a file first needs them.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import BinaryIO

from gpuret.decode.base import Page, check_size
from gpuret.runtime.errors import ImageError

__all__ = ["HEAD_BYTES", "PICTURE_SUFFIXES", "RAW_REFUSAL", "RAW_SUFFIXES", "Page", "open_pages", "sniff"]

SIGNATURES = {
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n\x1a\n",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM....\0\0\0\0....[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "ppm": rb"P[1-6f]\s+[\d#]",
    "jpeg2000": rb"\0\0\0\x0cjP  \r\n|\xff\x4f\xff\x51",
    "jpegxl": rb"\0\0\0\x0cJXL \r\n|\xff\x0a",
    "avif": rb"....ftyp(?:m[is]f1(?:....)+)?avi[fs]",
    "heic": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), magic) for name, magic in SIGNATURES.items()), re.S)
# The formats that each module reads, with a function `open_<format>` that takes the file.
_MODULES = {
    "common": ("jpeg", "png", "webp"),
    "pillow": ("gif", "bmp", "ppm"),
    "deep": ("jpeg2000", "avif", "heic"),
    "jpegxl": ("jpegxl",),
    "tiff": ("tiff",),
}
_FORMATS = "PNG, JPEG, TIFF, WebP, GIF, BMP, PPM, JPEG 2000, JPEG XL, AVIF or HEIC"

# Camera raw files are TIFF containers whose first page is only a preview.
RAW_SUFFIXES = (".dng", ".nef", ".cr2", ".cr3", ".arw", ".orf", ".rw2", ".raf", ".pef")
RAW_REFUSAL = "a camera raw file; develop it to TIFF or PNG first"
_NAMES = """png apng jpg jpeg jpe jfif tif tiff btf svs webp gif bmp ppm pgm pbm pnm pfm jp2 j2k j2c jpf jpx jxl avif
    heic heif hif"""
PICTURE_SUFFIXES = (*(f".{name}" for name in _NAMES.split()), *RAW_SUFFIXES)
HEAD_BYTES = 32


def sniff(head: bytes) -> str | None:
    """The format of a file that begins with these `HEAD_BYTES` bytes, or None if it is no picture."""
    match = _SIGNATURE.match(head)
    return match.lastgroup if match else None


def open_pages(file: BinaryIO, max_pixels: int, all_pages: bool = False) -> list[Page]:
    """The pages of a file: all, or the one that indexes without pages hold. They need the file to stay open.

    Raises ImageError if no page can be used. Among usable pages, a bad one keeps its place and raises when it is
    decoded. Damage may also surface as any exception of a codec. A file's pages are for one thread.
    """
    head = file.read(HEAD_BYTES)
    file.seek(0)
    kind = sniff(head)
    if kind is None:
        raise ImageError(f"not a {_FORMATS} file" if head else "the file is empty")
    if kind == "tiff" and all_pages:
        from gpuret.decode.tiff.pages import open_all_pages

        return open_all_pages(file, max_pixels)
    return [check_size(_opener(kind)(file), max_pixels)]


@cache
def _opener(kind: str) -> Callable[[BinaryIO], Page]:
    module = next(name for name, kinds in _MODULES.items() if kind in kinds)
    return getattr(import_module(f"{__name__}.{module}"), f"open_{kind}")
