"""The orientation that a picture's metadata states. Damaged metadata leaves the picture as it is stored."""

import re
import struct
from contextlib import suppress

_TAG = 0x0112
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF field type


def stated_orientation(exif: bytes, xmp: bytes = b"") -> int | None:
    """The EXIF orientation, 1 to 8, from an EXIF block or else an XMP packet. Either may be empty."""
    # Pillow's reader warns of damage, which only a process-wide filter could silence, and gives up on other tags'.
    exif = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")  # some writers repeat the prefix
    if order := {b"II": "<", b"MM": ">"}.get(exif[:2]):
        with suppress(struct.error):
            (directory,) = struct.unpack_from(order + "I", exif, 4)
            (count,) = struct.unpack_from(order + "H", exif, directory)
            for entry in range(directory + 2, directory + 2 + 12 * count, 12):
                tag, kind = struct.unpack_from(order + "HH", exif, entry)
                if tag == _TAG and kind in _INTEGER_FORMATS:
                    return struct.unpack_from(order + _INTEGER_FORMATS[kind], exif, entry + 8)[0]
    match = re.search(rb'tiff:Orientation(?:="|>)(\d)', xmp)
    return int(match[1]) if match else None


def exif_from_text(profile: str) -> bytes:
    """The EXIF block in ImageMagick's "Raw profile type exif" text: three lines of heading, then hexadecimal."""
    try:
        return bytes.fromhex("".join(profile.split("\n")[3:]))
    except ValueError:
        return b""
