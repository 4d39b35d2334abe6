"""JPEG 2000 at full depth, as a JP2 file or a bare codestream. The layout is that of ITU-T T.800."""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np
from imagecodecs import jpeg2k_decode

from gpuret.decode.base import Opened, boxes, find_box, read_at, stated_white
from gpuret.decode.colour import from_inks, from_premultiplied
from gpuret.decode.raster import Raster

# Enumerated colour spaces, and types of channel.
_CMYK, _SYCC = 12, 18
_OPACITY, _PREMULTIPLIED = 1, 2


class Header(NamedTuple):
    """What a JPEG 2000 file says of its decoded pixels."""

    height: int
    width: int
    bands: int
    bits: int
    signed: bool
    inks: bool
    from_ycbcr: bool
    """Whether the codec takes the bands for YCbCr and turns them into RGB."""
    channel_types: dict[int, int]
    """By band, where the file states them."""


def read_header(file: BinaryIO, start: int = 0) -> Header:
    """The header of the JP2 file or codestream that begins at `start`."""
    found: dict[bytes, bytes] = {}
    if read_at(file, start, 2) != b"\xff\x4f":
        for kind, first, stop in boxes(file, *find_box(file, (b"jp2h",), start)):
            found.setdefault(kind, read_at(file, first, stop - first))
        start = find_box(file, (b"jp2c",), start)[0]
    right, bottom, left, top, bands = struct.unpack(">8x4I16xH", read_at(file, start, 42))
    components = read_at(file, start + 42, 3 * bands)  # each has a depth, and its steps across and down
    subsampled = bands == 3 and components[1] == components[2] and components[4] != 1
    depth = components[0]
    if palette := found.get(b"pclr"):
        bands, depth = palette[2:4]
    colour = found.get(b"colr", b"")
    space = int.from_bytes(colour[3:7]) if colour[:1] == b"\1" else None
    inks = space == _CMYK or (space is None and colour[19:23] == b"CMYK")  # else from an ICC profile's header
    types = {band: kind for band, kind, _ in struct.iter_unpack(">3H", found.get(b"cdef", b"")[2:])}
    bits, signed = (depth & 0x7F) + 1, depth > 0x7F
    return Header(bottom - top, right - left, bands, bits, signed, inks, subsampled or space == _SYCC, types)


def open_jpeg2000(file: BinaryIO) -> Opened:
    """Read a JPEG 2000 file's header."""
    header = read_header(file)
    top = 2**header.bits - 1

    def decode() -> Raster:
        pixels = np.atleast_3d(jpeg2k_decode(read_at(file, 0), planar=False))
        if header.inks and pixels.shape[2] >= 4:
            pixels = from_inks(pixels, top)
        alpha = pixels.shape[2] in (2, 4) and _ends_in_alpha(pixels, header.channel_types, top)
        if alpha and _PREMULTIPLIED in header.channel_types.values():
            pixels = from_premultiplied(pixels, top)
        return Raster(pixels, alpha, None if header.signed else stated_white(header.bits))

    pixel_bytes = header.bands * (1 if header.bits <= 8 else 2 if header.bits <= 16 else 4)
    return Opened(header.height, header.width, max(8, pixel_bytes), decode, header.bits > 8 or header.signed)


def _ends_in_alpha(pixels: np.ndarray, channel_types: dict[int, int], top: int) -> bool:
    """A band that the file does not declare, such as near infrared, is opacity only if it is plainly a mask."""
    if channel_types:
        return not {_OPACITY, _PREMULTIPLIED}.isdisjoint(channel_types.values())
    opaque, clear = (np.mean(pixels[..., -1] == value) for value in (top, 0))
    return bool(opaque > 0.01 and opaque + clear > 0.9)
