"""PNG at full depth. The codec sees only the chunks that hold pixels, so no metadata can stop it."""

import logging
import struct
import zlib
from contextlib import suppress
from typing import BinaryIO

from imagecodecs import PngError, png_decode

from gpuret.decode.base import TRUNCATED, Opened, read_at
from gpuret.decode.orientation import exif_from_text, stated_orientation
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

_CHUNK = struct.Struct(">I4s")
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_EXIF, _EXIF_AS_TEXT, _XMP = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"
_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_MAX_TEXT_BYTES = 1 << 22

# The codec logs this for every interlaced file, and reads it correctly.
logging.getLogger("imagecodecs").addFilter(lambda record: "Interlace handling" not in record.getMessage())


def open_png(file: BinaryIO) -> Opened:
    """Read a PNG's header. Of an animation, the picture is the one that viewers without animation show."""
    kind, width, height, depth, colour = struct.unpack(">4sIIBB", read_at(file, 12, 14))
    if kind != b"IHDR":
        raise ImageError("the file is damaged, or one of Apple's optimised PNGs: it does not begin with its header")
    pixel_bytes = (4 if colour & 2 else 2) * (1 + (depth > 8))  # a tRNS chunk may add alpha

    def decode() -> Raster:
        data = read_at(file, 0)
        chunks, metadata = _chunks(data)
        try:
            pixels = png_decode(b"".join([data[:8], *chunks, _END]))
        except PngError:
            mended = _with_new_checksums(chunks, height * (pixel_bytes * width + 8))
            pixels = png_decode(b"".join([data[:8], *mended, _END]))
        if pixels.ndim == 2:
            pixels = pixels[..., None]
        if metadata:
            exif = metadata.get(_EXIF) or exif_from_text(metadata.get(_EXIF_AS_TEXT, b"").decode("latin-1"))
            pixels = upright(pixels, stated_orientation(exif, metadata.get(_XMP, b"")))
        return Raster(pixels, pixels.shape[2] in (2, 4))

    return Opened(height, width, pixel_bytes, decode, depth > 8)


def _chunks(data: bytes) -> tuple[list[memoryview], dict[bytes, bytes]]:
    """The chunks that hold pixels, and by keyword the metadata that may hold an orientation."""
    view, at, chunks, metadata = memoryview(data), 8, [], {}
    while at + 8 <= len(data):
        size, kind = _CHUNK.unpack_from(data, at)
        if kind in _PIXEL_CHUNKS:
            chunks.append(view[at : at + 12 + size])
        elif kind == b"IEND":
            break
        elif kind == b"eXIf":
            metadata[_EXIF] = data[at + 8 : at + 8 + size]
        elif kind in _TEXT_CHUNKS:
            keyword, _, text = data[at + 8 : at + 8 + size].partition(b"\0")
            if keyword in (_EXIF, _EXIF_AS_TEXT, _XMP) and keyword not in metadata:
                metadata[keyword] = _text(kind, text)
        at += 12 + size
    return chunks, metadata


def _text(kind: bytes, content: bytes) -> bytes:
    """The text in a chunk's content after its keyword."""
    if kind == b"tEXt":
        return content
    text = content[1:] if kind == b"zTXt" else content[2:].split(b"\0", 2)[-1]
    if kind == b"iTXt" and content[:1] == b"\0":
        return text
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return b""


def _with_new_checksums(chunks: list[memoryview], max_bytes: int) -> list[bytes]:
    """Mend pixel data whose checksums are wrong or cut off, if its compressed stream's own checksum holds."""
    contents = [chunk[8 : 8 + _CHUNK.unpack_from(chunk)[0]] for chunk in chunks if chunk[4:8] == b"IDAT"]
    stream, inflater = b"".join(contents), zlib.decompressobj()
    inflater.decompress(stream, max_bytes)
    if not inflater.eof:
        raise ImageError(TRUNCATED)
    mended = _CHUNK.pack(len(stream), b"IDAT") + stream + zlib.crc32(stream, zlib.crc32(b"IDAT")).to_bytes(4)
    return [*(bytes(chunk) for chunk in chunks if chunk[4:8] != b"IDAT"), mended]
