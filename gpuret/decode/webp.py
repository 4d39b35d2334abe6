"""WebP. Of an animation, the picture is the first frame on its canvas. The layout is that of RFC 9649."""

import struct
from typing import BinaryIO

import numpy as np
from imagecodecs import webp_decode

from gpuret.decode.base import TRUNCATED, Opened, read_at
from gpuret.decode.orientation import stated_orientation
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

_HAS_ALPHA = 0x10


def open_webp(file: BinaryIO) -> Opened:
    """Read a WebP's header."""
    head = file.read(30)
    if head[12:16] == b"VP8X":
        width, height = _number(head[24:27]) + 1, _number(head[27:30]) + 1
    elif head[12:16] == b"VP8L":
        width, height = (_number(head[21:25]) & 0x3FFF) + 1, (_number(head[21:25]) >> 14 & 0x3FFF) + 1
    else:
        width, height = _number(head[26:28]) & 0x3FFF, _number(head[28:30]) & 0x3FFF

    def decode() -> Raster:
        chunks = _chunks(read_at(file, 12))
        if frame := chunks.get(b"ANMF"):
            left, top = 2 * _number(frame[:3]), 2 * _number(frame[3:6])
            part = _still(_chunks(frame[16:]), frame[6:12], True)
            pixels = np.zeros((height, width, 4), np.uint8)
            pixels[top : top + part.shape[0], left : left + part.shape[1]] = part
            # The canvas around a frame is clear. Encoders crop clear borders off, and may then leave the flag unset.
            if part.shape[:2] == (height, width) and not head[20] & _HAS_ALPHA:
                pixels = pixels[..., :3]
        else:
            pixels = _still(chunks, (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little"), None)
        orientation = stated_orientation(chunks.get(b"EXIF", b""), chunks.get(b"XMP ", b""))
        return Raster(upright(pixels, orientation), pixels.shape[2] == 4)

    return Opened(height, width, 4, decode, False)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _chunks(data: bytes) -> dict[bytes, bytes]:
    """The content of the first chunk of each type, unless it is cut short."""
    at, chunks = 0, dict[bytes, bytes]()
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        if kind not in chunks and at + 8 + size <= len(data):
            chunks[kind] = data[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
    return chunks


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(content)) + content + bytes(len(content) % 2)


def _still(chunks: dict[bytes, bytes], size: bytes, alpha: bool | None) -> np.ndarray:
    """Decode one frame, (H, W, 3 or 4), as a file of its own: no metadata can stop the codec, which checks `size`."""
    if b"VP8 " not in chunks and b"VP8L" not in chunks:
        raise ImageError(TRUNCATED)
    parts = [_chunk(kind, chunks[kind]) for kind in (b"ALPH", b"VP8 ", b"VP8L") if kind in chunks]
    header = _chunk(b"VP8X", struct.pack("<I", _HAS_ALPHA * (b"ALPH" in chunks)) + size)
    return webp_decode(_chunk(b"RIFF", b"".join([b"WEBP", header, *parts])), hasalpha=alpha)
