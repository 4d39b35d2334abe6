"""What the decoders of all formats share."""

import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from gpuret.decode.raster import Raster
from gpuret.runtime.errors import ImageError

TRUNCATED = "the file is truncated"
_LARGE_BYTES = 64 << 20  # if less than this cannot be had, the job is at fault and not the picture


class Page(NamedTuple):
    """A picture whose header has been read. Its size is the stored one, which an orientation may yet transpose."""

    height: int
    width: int
    pixel_bytes: int
    """The memory that a decoded pixel takes, at most."""
    decode: Callable[[], Raster]
    deep: bool = True
    """Whether its value range may have to be found."""
    streamed: bool = False
    """Whether it is decoded a band of rows at a time, and so needs little memory whatever its size."""


def check_size(page: Page, max_pixels: int) -> Page:
    """Return the picture, or raise ImageError if it is too large. Up to 16 bytes of bands count as one pixel.

    A large picture also raises ImageError when it is decoded, if there is no memory for it.
    """
    pixels, size = page.height * page.width, f"{page.width}x{page.height}"
    if pixels > max_pixels or pixels * page.pixel_bytes > 16 * max_pixels:
        raise ImageError(f"claims {size} pixels, over the limit of {max_pixels:,}; raise it with --max-pixels")

    def decode() -> Raster:
        try:
            return page.decode()
        except MemoryError:
            raise ImageError(f"claims {size} pixels, and there is not enough memory to decode them") from None

    return page._replace(decode=decode) if pixels * page.pixel_bytes > _LARGE_BYTES else page


def read_at(file: BinaryIO, start: int, size: int = -1) -> bytes:
    """`size` bytes from `start`, or all the rest. Raises ImageError if there are fewer."""
    file.seek(start)
    data = file.read(size)
    if len(data) < size:
        raise ImageError(TRUNCATED)
    return data


def stated_white(bits: int) -> int | None:
    """The value of white at a stated depth. Whole bytes state nothing: cameras put 12 bits into 16."""
    return 2**bits - 1 if bits % 8 else None


def boxes(file: BinaryIO, start: int = 0, stop: int | None = None) -> Iterator[tuple[bytes, int, int]]:
    """The type, start and stop of each box's content, in the container of JPEG 2000 and JPEG XL."""
    stop = file.seek(0, 2) if stop is None else stop
    while start + 8 <= stop:
        size, kind = struct.unpack(">I4s", read_at(file, start, 8))
        header = 16 if size == 1 else 8
        size = int.from_bytes(read_at(file, start + 8, 8)) if size == 1 else size or stop - start
        if size < header:
            return
        yield kind, start + header, min(start + size, stop)
        start += size
