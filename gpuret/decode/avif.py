"""AVIF at full depth. The codec gives the stored pixels; their size, depth and turns are in the HEIF container."""

import struct
from typing import BinaryIO

import numpy as np
from imagecodecs import avif_decode

from gpuret.decode.base import Opened, boxes, find_box, read_at, stated_white
from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError

_FULL_BOX = 4  # bytes of version and flags


def open_avif(file: BinaryIO) -> Opened:
    """Read an AVIF file's header. Of an animation, the picture is the first frame."""
    if any(kind == b"moov" for kind, _, _ in boxes(file)):
        return _open_animation(file)
    own, everyone = _properties(file)
    if b"ispe" not in own:
        raise ImageError("the file is damaged: it does not state its size")
    width, height = struct.unpack_from(">II", own[b"ispe"], _FULL_BOX)
    flags = (everyone | own)[b"av1C"][2]  # a grid leaves this to its cells
    bits = 12 if flags & 0x20 else 10 if flags & 0x40 else 8

    def decode() -> Raster:
        pixels = np.atleast_3d(avif_decode(read_at(file, 0), numthreads=1))
        for kind, content in own.items():  # in the file's order; an EXIF orientation would only repeat these
            if kind == b"irot":
                pixels = np.rot90(pixels, content[0] & 3)
            elif kind == b"imir":
                pixels = np.flip(pixels, content[0] & 1)
        return Raster(pixels, pixels.shape[2] in (2, 4), stated_white(bits))

    return Opened(height, width, 4 * -(-bits // 8), decode, False)


def _open_animation(file: BinaryIO) -> Opened:
    """Through Pillow, at 8 bits: imagecodecs 2026.3.6 aborts the process when asked for one frame of several."""
    from PIL.AvifImagePlugin import AvifImageFile

    from gpuret.decode.pillow import from_pillow

    file.seek(0)
    image = AvifImageFile(file)
    return Opened(image.height, image.width, 4, lambda: from_pillow(image), False)


def _properties(file: BinaryIO) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
    """By type, the primary item's properties, and the first of each type among all items (ISO/IEC 23008-12)."""

    def content(start: int, stop: int) -> bytes:
        return read_at(file, start, stop - start)

    start, stop = find_box(file, (b"meta",))
    primary = int.from_bytes(content(*find_box(file, (b"pitm",), start + _FULL_BOX, stop))[_FULL_BOX:])
    container = find_box(file, (b"iprp",), start + _FULL_BOX, stop)
    listed = [(kind, content(*span)) for kind, *span in boxes(file, *find_box(file, (b"ipco",), *container))]
    links = content(*find_box(file, (b"ipma",), *container))
    item_bytes, link_bytes = 4 if links[0] else 2, 2 if links[3] & 1 else 1
    at, own = _FULL_BOX + 4, {}
    while at < len(links):
        item, first = int.from_bytes(links[at : at + item_bytes]), at + item_bytes + 1
        at = first + link_bytes * links[first - 1]
        for link in range(first, at, link_bytes) if item == primary else ():
            # The top bit says whether the property is essential, and the rest counts from 1.
            if number := int.from_bytes(links[link : link + link_bytes]) % (1 << 8 * link_bytes - 1):
                kind, value = listed[number - 1]
                own[kind] = value
    return own, dict(reversed(listed))
