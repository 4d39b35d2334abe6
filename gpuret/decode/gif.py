"""The first frame of a GIF. Pillow's own reader obeys the host program's settings, so only its codec is used."""

import struct
from typing import BinaryIO

from PIL import Image

from gpuret.decode.base import TRUNCATED, Opened, read_at
from gpuret.decode.pillow import from_pillow
from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError

_GRAYS = bytes(value for value in range(256) for _ in range(3))


def open_gif(file: BinaryIO) -> Opened:
    """Read a GIF up to its first frame's pixels."""

    def take(size: int) -> bytes:
        return read_at(file, file.tell(), size)

    def colour_table(flags: int) -> bytes:
        return take(6 << (flags & 7)) if flags & 0x80 else b""

    screen_width, screen_height, flags = struct.unpack("<6xHHB2x", take(13))
    palette, transparent = colour_table(flags), None
    while (block := take(1)) != b",":
        if block == b";":
            raise ImageError("the file has no frame")
        label = take(1) if block == b"!" else b""
        while label and (content := take(take(1)[0])):
            if label == b"\xf9" and content[0] & 1:  # a graphic control extension
                transparent = content[3]
    left, top, width, height, flags = struct.unpack("<4HB", take(9))
    palette = colour_table(flags) or palette
    code_bits, start = take(1)[0], file.tell()
    size = max(screen_width, left + width), max(screen_height, top + height)
    mode = "L" if _GRAYS.startswith(palette) else "P"

    def decode() -> Raster:
        try:
            frame = Image.frombytes(mode, (width, height), read_at(file, start), "gif", code_bits, flags & 0x40, -1)
        except ValueError:
            raise ImageError(f"{TRUNCATED} or damaged") from None
        screen = Image.new(mode, size, transparent or 0)
        screen.paste(frame, (left, top))
        if mode == "P":
            screen.putpalette(palette)
        if transparent is not None:
            screen.info["transparency"] = transparent
        return from_pillow(screen)

    return Opened(size[1], size[0], 4, decode, False)
