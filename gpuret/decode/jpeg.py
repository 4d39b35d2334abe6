"""JPEG, through imagecodecs, which reads 12 bits and holds the GIL a third as long as Pillow.

The codec fills in whatever a truncated file lacks, without a word, so this module finds out whether it had to.
"""

import re
import struct
from typing import BinaryIO

import numpy as np
from imagecodecs import Jpeg8Error, jpeg8_decode

from gpuret.decode.base import TRUNCATED, Opened, read_at
from gpuret.decode.orientation import stated_orientation
from gpuret.decode.raster import Raster, upright
from gpuret.runtime.errors import ImageError

# Markers, from table B.1 of ITU-T T.81.
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xCA)
_FIRST_ARITHMETIC = 0xC9
_SCAN, _METADATA = 0xDA, 0xE1
_BETWEEN_SCANS = {0xC4, 0xCC, 0xDB, 0xDC, 0xDD, 0xFE, *range(0xE0, 0xF0)}
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
_END = b"\xff\xd9"

_FIRST_READ = 1 << 17
_FRAME = struct.Struct(">BHHB")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_END_OF_SCAN = re.compile(rb"\xff(?!\0|\xff{0,16}[\xd0-\xd7])")
_MARKER = re.compile(rb"\xff++(.)", re.S)
_PADDING_OR_TEXT = re.compile(rb"\0{32,}|[\t\n\r -~]{32,}")
_FILLERS = (bytes(64), bytes(range(0x9B, 0xDB)))


def open_jpeg(file: BinaryIO) -> Opened:
    """Read a JPEG's header."""
    head = file.read(_FIRST_READ)
    header = _header(head) or _header(head := head + file.read())
    if header is None:
        raise ImageError(TRUNCATED)
    process, frame, first_scan, metadata = header
    depth, height, width, bands = _FRAME.unpack_from(head, frame)
    small = head if len(head) < _FIRST_READ else None

    def decode() -> Raster:
        pixels = _whole_pixels(small or read_at(file, 0), process, first_scan, depth, bands)
        if metadata:
            exif = next((segment for segment in metadata if segment.startswith(b"Exif\0\0")), b"")
            # Stored indexes hold CMYK pictures, and no others, turned by their XMP.
            pixels = upright(pixels, stated_orientation(exif, b"".join(metadata) if bands == 4 else b""))
        if bands == 4:
            from gpuret.decode.pillow import from_inverted_inks

            return from_inverted_inks(pixels)
        return Raster(pixels if bands > 1 else pixels[..., None], False, (1 << depth) - 1)

    return Opened(height, width, 8 if bands == 4 else bands * (1 + (depth > 8)), decode, False)


def _header(data: bytes) -> tuple[int, int, int, list[bytes]] | None:
    """The frame's marker, the offsets of its fields and of the first scan, and the APP1 segments; or None if cut."""
    at, last, process, frame = 2, len(data) - 4, 0, 0
    metadata: list[bytes] = []
    while 0 <= at <= last:
        marker = data[at + 1]
        if data[at] != 0xFF or marker in _WITHOUT_LENGTH:  # stray bytes, which the codec skips too
            at = data.find(0xFF, at + 1)
            continue
        if marker == _SCAN:
            if not process:
                raise ImageError("the file is damaged: it has no frame header")
            return process, frame, at, metadata
        start = at + 4
        at += 2 + (data[at + 2] << 8) + data[at + 3]
        if marker in _FRAMES and not process:
            process, frame = marker, start
        elif marker == _METADATA:
            metadata.append(data[start:at])
    return None


def _whole_pixels(data: bytes, process: int, first_scan: int, depth: int, bands: int) -> np.ndarray:
    """Pixels (H, W) or (H, W, bands) that all come from the file. Raises ImageError if it is truncated."""
    inks = "CMYK" if bands == 4 else None
    if data.endswith(_END) and process not in _PROGRESSIVE:
        try:
            pixels = jpeg8_decode(data, outcolorspace=inks)
            if not _ends_in_gray(pixels, depth):
                return pixels
        except Jpeg8Error:
            pass  # a trailer may be at fault; if not, the error comes again below
    scan, stop, complete = _last_scan(data, first_scan, process in _PROGRESSIVE, bands)
    marker = _MARKER.match(data, stop)
    closed = marker is not None and marker[1] == _END[1:]
    arithmetic = process >= _FIRST_ARITHMETIC  # its coder drops final zeros, so only the marker shows the end
    if not closed and (arithmetic or not complete):
        raise ImageError(TRUNCATED)
    pixels = jpeg8_decode(data[:stop] + _END, outcolorspace=inks)
    if arithmetic or (closed and complete and not _ends_in_gray(pixels, depth)):
        return pixels

    def ends_by(end: int) -> bool:
        """Whether the pixels are the same whatever follows `end`, in this restart interval or the next."""
        restart = bytes([0xFF, 0xD0 + len(_RESTART.findall(data, scan, end)) % 8])
        endings = (filler + restart + filler + _END for filler in _FILLERS)
        return all(np.array_equal(jpeg8_decode(data[:end] + rest, outcolorspace=inks), pixels) for rest in endings)

    if not ends_by(stop):
        raise ImageError(TRUNCATED)
    # Zeros or text after a cut decode as pixels too. The picture then ends well inside them.
    runs = () if closed else _PADDING_OR_TEXT.finditer(data, scan, stop)
    run = max(runs, key=lambda match: match.end() - match.start(), default=None)
    if run and not ends_by(run.start() + 16) and ends_by(run.end() - 16):
        raise ImageError(TRUNCATED)
    return pixels


def _ends_in_gray(pixels: np.ndarray, depth: int) -> bool:
    """Whether the last pixels have the middle value, which the codec gives to blocks that have no data."""
    middle = 1 << depth - 1
    return pixels.item(-1) == middle and bool((abs(pixels[-1, -2:].astype(int) - middle) <= 1).all())


def _last_scan(data: bytes, at: int, progressive: bool, bands: int) -> tuple[int, int, bool]:
    """Where the last scan's coded data starts and stops, and whether the scans cover every bit of every band."""
    finished: set[tuple[int, int]] = set()  # bands and coefficients
    start = stop = at
    while len(finished) < 64 * bands and (marker := _MARKER.match(data, at)):
        fields = marker.end() + 2
        at = marker.end() + max(2, int.from_bytes(data[marker.end() : fields]))
        if marker[1][0] == _SCAN and fields + 6 <= at <= len(data):
            first, last, bits = data[at - 3 : at] if progressive else (0, 63, 0)
            if bits & 0xF == 0:  # no lower bits are left for a later scan
                finished.update((band, k) for band in data[fields + 1 : at - 3 : 2] for k in range(first, last + 1))
            following = _END_OF_SCAN.search(data, at)
            start, stop = at, following.start() if following else len(data)
            at = stop
        elif marker[1][0] not in _BETWEEN_SCANS:
            break
    return start, stop, len(finished) >= 64 * bands
