"""JPEG XL at full depth. The codec offers no header by itself, so this reads the first fields of ISO/IEC 18181-1."""

from typing import BinaryIO

import numpy as np
from imagecodecs import jpegxl_decode

from gpuret.decode.base import Page, boxes, read_at, stated_white
from gpuret.decode.colour import from_premultiplied
from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError

_HEADER_BYTES = 1 << 12
_ASPECTS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
_ALPHA, _BLACK = 0, 4  # types of extra channel


class _Fields:
    """Reads a header's fields in turn, lowest bit first."""

    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def bits(self, count: int) -> int:
        value, self._rest = self._rest & (1 << count) - 1, self._rest >> count
        return value

    def number(self, *choices: tuple[int, int]) -> int:
        """The standard's U32: two bits choose one of four pairs of an offset and a count of bits to add."""
        offset, count = choices[self.bits(2)]
        return offset + self.bits(count)

    def size(self) -> tuple[int, int]:
        small = self.bits(1)

        def side() -> int:
            return 8 * (1 + self.bits(5)) if small else self.number((1, 9), (1, 13), (1, 18), (1, 30))

        height, aspect = side(), self.bits(3)
        return height, height * _ASPECTS[aspect - 1][0] // _ASPECTS[aspect - 1][1] if aspect else side()

    def skip_extras(self) -> None:
        """Pass the orientation, which the codec applies, and any intrinsic size, preview and animation."""
        self.bits(3)
        if self.bits(1):
            self.size()
        if self.bits(1):
            sides = ((16, 0), (32, 0), (1, 5), (33, 9)) if self.bits(1) else ((1, 6), (65, 8), (321, 10), (1345, 12))
            self.number(*sides)
            if not self.bits(3):
                self.number(*sides)
        if self.bits(1):
            self.number((100, 0), (1000, 0), (1, 10), (1, 30))
            self.number((1, 0), (1001, 0), (1, 8), (1, 10))
            self.number((0, 0), (0, 3), (0, 16), (0, 32))
            self.bits(1)

    def depth(self) -> int:
        """Bits a sample; 32 for any float."""
        if not self.bits(1):
            return self.number((8, 0), (10, 0), (12, 0), (1, 6))
        self.number((32, 0), (16, 0), (24, 0), (1, 6))
        self.bits(4)
        return 32

    def extra_channel(self) -> tuple[int, bool]:
        """Its type, and whether it is an alpha by which the colours have been multiplied."""
        if self.bits(1):
            return _ALPHA, False
        kind = self.number((0, 0), (1, 0), (2, 4), (18, 6))
        self.depth()
        self.number((0, 0), (3, 0), (4, 0), (1, 3))
        self.bits(8 * self.number((0, 0), (0, 4), (16, 5), (48, 10)))  # its name
        return kind, kind == _ALPHA and bool(self.bits(1))


def _codestream_head(file: BinaryIO) -> bytes:
    head = file.read(_HEADER_BYTES)
    if head.startswith(b"\xff\x0a"):
        return head
    head = b""
    for kind, start, stop in boxes(file):
        if kind in (b"jxlc", b"jxlp"):
            start += 4 * (kind == b"jxlp")  # the number of the part
            head += read_at(file, start, max(0, min(stop - start, _HEADER_BYTES)))
            if len(head) >= _HEADER_BYTES:
                break
    return head


def open_jpegxl(file: BinaryIO) -> Page:
    """Read a JPEG XL file's header. Of an animation, the picture is the first frame."""
    fields = _Fields(_codestream_head(file)[2:])
    (height, width), bits, extras = fields.size(), 8, 0
    if not fields.bits(1):  # else all the rest has its default
        if fields.bits(1):
            fields.skip_extras()
        bits = fields.depth()
        fields.bits(1)
        extras = fields.number((0, 0), (1, 0), (2, 4), (1, 12))
    first_extra, premultiplied = fields.extra_channel() if extras else (None, False)
    if first_extra == _BLACK:
        raise ImageError("a JPEG XL file in CMYK; save it as RGB")

    def decode() -> Raster:
        pixels = np.atleast_3d(jpegxl_decode(read_at(file, 0), index=0, numthreads=1))
        if sorted(pixels.shape[:2]) != sorted((height, width)):  # gray with further channels comes as planes
            pixels = np.moveaxis(pixels, 0, -1)
        alpha = first_extra == _ALPHA and pixels.shape[2] in (2, 4)
        if alpha and premultiplied:
            pixels = from_premultiplied(pixels, 1 if pixels.dtype.kind == "f" else 2**bits - 1)
        return Raster(pixels, alpha, stated_white(bits))

    return Page(height, width, (3 + extras) * -(-bits // 8), decode, bits > 8)
