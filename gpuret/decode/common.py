"""JPEG, PNG and WebP, through imagecodecs, which keeps their depth and is faster than Pillow.

imagecodecs gives no header by itself, and Pillow's readers apply the host program's limit on pixels. So this module
reads the size and finds the metadata, and only a file that has any needs Pillow.
"""

import io
import logging
import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from gpuret.decode.base import TRUNCATED, Page, read_at
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

# JPEG's markers, from table B.1 of ITU-T T.81.
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_HUFFMAN = (0xC0, 0xC1, 0xC3)
_SCAN, _METADATA = 0xDA, 0xE1
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_JPEG_END = b"\xff\xd9"
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_END_OF_SCAN = re.compile(rb"\xff(?!\0|\xff{0,16}[\xd0-\xd7])")
_FIRST_READ = 1 << 17

_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")  # of text that may hold an orientation
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"

_WEBP_ANIMATED, _WEBP_ALPHA = 0x02, 0x10  # flags, from RFC 9649
_WEBP_METADATA = {b"EXIF": "exif", b"XMP ": "xmp"}

# The codec logs this for every interlaced PNG, and reads it correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


def _turned(pixels: np.ndarray, info: dict[Any, Any]) -> np.ndarray:
    """Pixels (H, W) or (H, W, C) -> (H, W, C), upright by metadata whose keys are those of Pillow's `Image.info`."""
    pixels = pixels if pixels.ndim == 3 else pixels[..., None]
    if not info:
        return pixels
    from gpuret.decode.pillow import stated_orientation

    return upright(pixels, stated_orientation(info))


def open_jpeg(file: BinaryIO) -> Page:
    """Read a JPEG's header."""
    head = file.read(_FIRST_READ)
    header = _jpeg_header(head) or _jpeg_header(head := head + file.read())
    if header is None:
        raise ImageError(TRUNCATED)
    process, frame, scan, info = header
    depth, height, width, bands = struct.unpack_from(">BHHB", head, frame)
    one_scan = process in _SEQUENTIAL_HUFFMAN and head[scan] == bands
    small = head if len(head) < _FIRST_READ else None
    if bands != 4:  # stored indexes hold CMYK pictures, and no others, turned by their XMP
        info.pop("xmp", None)

    def decode() -> Raster:
        pixels = _turned(_jpeg_pixels(small or read_at(file, 0), scan, one_scan, depth, bands), info)
        if bands == 4:
            from gpuret.decode.pillow import from_inverted_inks

            return from_inverted_inks(pixels)
        return Raster(pixels, False, (1 << depth) - 1)

    return Page(height, width, 8 if bands == 4 else bands * (1 + (depth > 8)), decode, False)


def _jpeg_header(data: bytes) -> tuple[int, int, int, dict[str, bytes]] | None:
    """The frame's marker, the offsets of its fields and the first scan's, and the metadata; or None if cut."""
    at, last, process, frame = 2, len(data) - 4, 0, 0
    info: dict[str, bytes] = {}
    while 0 <= at <= last:
        marker = data[at + 1]
        if data[at] != 0xFF or marker in _WITHOUT_LENGTH:  # stray bytes, which the codec skips too
            at = data.find(0xFF, at + 1)
            continue
        start = at + 4
        at += 2 + (data[at + 2] << 8) + data[at + 3]
        if marker == _SCAN and at < len(data):
            if not process:
                raise ImageError("the file is damaged: it has no frame header")
            return process, frame, start, info
        if marker in _FRAMES and not process:
            process, frame = marker, start
        elif marker == _METADATA:
            info.setdefault("exif" if data.startswith(b"Exif\0\0", start) else "xmp", data[start:at])
    return None


def _jpeg_pixels(data: bytes, scan: int, one_scan: bool, depth: int, bands: int) -> np.ndarray:
    """Pixels (H, W) or (H, W, bands). Raises ImageError for a truncated file, which the codec would fill with gray."""
    inks = "CMYK" if bands == 4 else None
    if data.rfind(_JPEG_END, scan) >= 0:
        try:
            pixels = imagecodecs.jpeg8_decode(data, outcolorspace=inks)
            if not one_scan or not _ends_in_gray(pixels, depth):
                return pixels
        except imagecodecs.Jpeg8Error:
            if not one_scan:  # otherwise a trailer may be at fault; if not, the error comes again below
                raise
    elif not one_scan:  # only the end marker shows that no scan is missing
        raise ImageError(TRUNCATED)
    # The scan is whole if no bytes after it can change the pixels, in this restart interval or the next.
    following = _END_OF_SCAN.search(data, scan)
    data = data[: following.start()] if following else data.rstrip(b"\0")  # a stopped download leaves zeros
    restart = bytes([0xFF, 0xD0 + len(_RESTART.findall(data, scan)) % 8])
    pixels = imagecodecs.jpeg8_decode(data + _JPEG_END, outcolorspace=inks)
    for filler in (bytes(64), bytes(range(0x9B, 0xDB))):
        filled = imagecodecs.jpeg8_decode(data + filler + restart + filler + _JPEG_END, outcolorspace=inks)
        if not np.array_equal(filled, pixels):
            raise ImageError(TRUNCATED)
    return pixels


def _ends_in_gray(pixels: np.ndarray, depth: int) -> bool:
    """Whether the last pixels have the middle value, which the codec gives to blocks that have no data."""
    middle = 1 << depth - 1
    return pixels.item(-1) == middle and bool((abs(pixels[-1, -2:].astype(int) - middle) <= 1).all())


def open_png(file: BinaryIO) -> Page:
    """Read a PNG's header. Of an animation, the picture is the one that viewers without animation show."""
    kind, width, height, depth, colour = struct.unpack(">4sIIBB", read_at(file, 12, 14))
    if kind != b"IHDR":
        raise ImageError("the file is damaged, or one of Apple's optimised PNGs: it does not begin with its header")

    def decode() -> Raster:
        plain, info = _split_png(read_at(file, 0))
        try:
            pixels = _turned(imagecodecs.png_decode(plain), info)
        except (imagecodecs.PngError, UnicodeDecodeError):  # some of the codec's messages are not text
            raise ImageError(f"{TRUNCATED} or damaged") from None
        return Raster(pixels, pixels.shape[2] in (2, 4))

    pixel_bytes = (4 if colour & 2 else 2) * (1 + (depth > 8))  # a tRNS chunk may add alpha
    return Page(height, width, pixel_bytes, decode, depth > 8)


def _split_png(data: bytes) -> tuple[bytes, dict[Any, Any]]:
    """The file without its metadata, of which the codec would complain, and the metadata that may turn it."""
    view, at, chunks, info = memoryview(data), 8, [], dict[Any, Any]()
    while at + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            break
        if kind in _PNG_PIXELS:
            chunks.append(view[at : at + 12 + size])
        elif kind == b"eXIf" or data.startswith(_PNG_KEYWORDS, at + 8):
            from PIL.PngImagePlugin import PngStream

            stream = PngStream(io.BytesIO(view[at + 8 : at + 8 + size]))
            with suppress(Exception):  # damaged metadata leaves the picture as it is stored
                stream.call(kind, 0, size)
            info |= stream.im_info
        at += 12 + size
    return b"".join([data[:8], *chunks, _PNG_END]), info


def open_webp(file: BinaryIO) -> Page:
    """Read a WebP's header. Of an animation, the picture is the first frame on its clear canvas."""
    head, flags = file.read(30), 0
    if head[12:16] == b"VP8X":
        flags, width, height = head[20], _number(head[24:27]) + 1, _number(head[27:30]) + 1
    elif head[12:16] == b"VP8L":
        width, height = (_number(head[21:25]) & 0x3FFF) + 1, (_number(head[21:25]) >> 14 & 0x3FFF) + 1
    else:
        width, height = _number(head[26:28]) & 0x3FFF, _number(head[28:30]) & 0x3FFF

    def decode() -> Raster:
        data = read_at(file, 0)
        if len(data) < 8 + _number(head[4:8]):
            raise ImageError(TRUNCATED)
        pixels = imagecodecs.webp_decode(data, 0, hasalpha=True if flags & _WEBP_ANIMATED else None)
        # Encoders crop a frame's clear border off, and may then leave the flag for alpha unset.
        if flags & _WEBP_ANIMATED and not flags & _WEBP_ALPHA and pixels[..., 3].min() == 255:
            pixels = pixels[..., :3]
        return Raster(_turned(pixels, _webp_metadata(data)), pixels.shape[2] == 4)

    return Page(height, width, 4, decode, False)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _webp_metadata(data: bytes) -> dict[str, bytes]:
    at, info = 12, dict[str, bytes]()
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        if kind in _WEBP_METADATA:
            info.setdefault(_WEBP_METADATA[kind], data[at + 8 : at + 8 + size])
        at += 8 + size + size % 2
    return info
