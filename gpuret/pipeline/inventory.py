"""All that a file holds, for telling whether another could stand for it. Worker processes run this module."""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from importlib import import_module
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageSequence
from PIL.ExifTags import GPS, IFD, Base

from gpuret.decode import HEAD_BYTES, sniff
from gpuret.decode.base import boxes, read_at
from gpuret.decode.missing import might_be_missing
from gpuret.decode.pixels import Encoding, to_float_pixels
from gpuret.decode.ranges import ValueRanges
from gpuret.decode.raster import Raster, to_numpy
from gpuret.pipeline.first_look import pixel_digest
from gpuret.sources.opening import Opener, content_digest, pages_of, reason_for
from gpuret.sources.source import Content, Source

MOST_PIXELS = 1 << 27
"""The pixels of a larger picture are not handed over."""
_SAMPLES = 1 << 13
_DRAWING_COLOURS = 6  # of 8 levels a channel
_LARGE_STEP = 51  # gray levels, which is the spacing of the web palette that dithering uses
_PILLOW_NAMES = {"jpeg": "Jpeg", "png": "Png", "gif": "Gif", "webp": "WebP", "avif": "Avif"}
_GEOTIFF_TAGS = (33922, 34264)  # ModelTiepoint and ModelTransformation
_TAGS_BY_VALUE = (Base.DateTimeOriginal, Base.SubsecTimeOriginal, *_GEOTIFF_TAGS)
# Programs rewrite these in their own ways, so only their presence counts.
_TAGS_BY_PRESENCE = (
    *(Base.Make, Base.Model, Base.LensModel, Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.FocalLength),
    *(Base.MakerNote, Base.ImageDescription, Base.Artist, Base.Copyright),
)


class Inventory(NamedTuple):
    """What one file, member or array holds."""

    format: str
    """A name from `decode.SIGNATURES`, or "" for pixels that were given as they are."""
    size: int
    """In bytes, or 0 without a format."""
    metadata: frozenset[tuple[object, object]]
    """What a camera recorded, as pairs of a tag and its value."""
    frames: int
    """A digest of an animation's frames and their times, or 0 for a still picture."""
    step: float = 0.0
    """Of a JPEG, the mean quantisation step of its nine lowest frequencies."""
    bits: int = 0
    """Of each stored value."""
    pixels: np.ndarray | None = None
    """(H, W, C), uint8 or float32, from 0 to 255: gray or RGB, and then opacity if any pixel is not opaque.
    None if they were not asked for, are over MOST_PIXELS, or would leave out some frame, page, band or gap."""
    levels: int = 0
    colours: int = 0
    """How many different values, and different colours, some evenly spread pixels have."""
    is_banded: bool = False
    """Whether it seems to be a smooth picture that was reduced to a palette."""
    is_drawing: bool = False
    """Whether it is mostly flat and in a few colours, as a sign, a page or a mask is."""

    @property
    def has_transparency(self) -> bool:
        """Whether its `pixels` have opacity."""
        return self.pixels is not None and self.pixels.shape[2] in (2, 4)


def take_inventories(
    sources: Sequence[tuple[Source, int]], ranges: ValueRanges, with_pixels: bool
) -> list[Inventory | None]:
    """For each source and the digest that it had, its inventory. None if it has changed or cannot be read."""
    found: list[Inventory | None] = []
    with Opener() as opener:
        opener.expect(source for source, _ in sources)
        for source, digest in sources:
            try:
                content, stamp = opener.open(source)
                is_same = not stamp or content_digest(content) == digest
                found.append(_inventory(content, ranges, with_pixels) if is_same else None)
            except Exception as error:
                reason_for(error, source)
                found.append(None)
    return found


def _inventory(content: Content, ranges: ValueRanges, with_pixels: bool) -> Inventory:
    if isinstance(content, io.IOBase):
        found = _of_file(content)  # type: ignore[arg-type]
        content.seek(0)
    elif isinstance(content, Image.Image):
        # Seeking would change the caller's image, so its frames match no others.
        found = Inventory("", 0, _metadata(content.getexif()), id(content) * getattr(content, "is_animated", False))
    else:
        found = Inventory("", 0, frozenset(), 0)
    if not with_pixels or found.frames:
        return found
    first, *others = pages_of(content, ranges.rules)
    if others or first.height * first.width > MOST_PIXELS:
        return found
    whole = first.decode()
    raster, encoding = ranges.interpret(whole)
    if raster.pixels is not whole.pixels and len(set(ranges.rules.bands or ())) < whole.pixels.shape[-1]:
        return found
    bits = round(np.log2(raster.white + 1)) if raster.white else 8 * raster.pixels.dtype.itemsize
    pixels = _levels(raster, encoding)
    return found if pixels is None else Inventory(*found[:5], bits, pixels, *_palette(pixels))


def _palette(pixels: np.ndarray) -> tuple[int, int, bool, bool]:
    """The last four fields of an Inventory."""
    rows = pixels[:: max(1, pixels[..., 0].size // _SAMPLES), :, : 3 if pixels.shape[2] > 2 else 1]
    rows = (rows if rows.dtype == np.uint8 else rows.clip(0, 255).round()).astype(np.int32)
    values, bands = rows.reshape(-1, rows.shape[2]), np.arange(rows.shape[2], dtype=np.int32)
    _, firsts = np.unique(values @ 256**bands, return_index=True)
    steps = reduce(np.maximum, np.moveaxis(abs(np.diff(rows, axis=1)), 2, 0))
    changes, is_banded = np.count_nonzero(steps > 2), False
    if 1 < len(firsts) <= 256:
        # Its colours lie well apart, yet neighbours mostly differ by little. A drawing has large steps instead.
        gaps = np.partition(abs(values[firsts, None] - values[firsts]).max(2), 1, axis=1)[:, 1]
        is_banded = bool(np.median(gaps) >= 3 and changes > 2 * np.count_nonzero(steps > _LARGE_STEP))
    commonest = np.sort(np.bincount((values >> 5) @ 8**bands))[-_DRAWING_COLOURS:].sum()
    is_drawing = changes < 0.35 * steps.size and (len(firsts) <= 256 or commonest > 0.97 * len(values))
    return int(np.count_nonzero(np.bincount(values.ravel()))), len(firsts), is_banded, bool(is_drawing)


def _levels(raster: Raster, encoding: Encoding) -> np.ndarray | None:
    stored = to_numpy(raster.region(slice(None), slice(None))[0])
    if raster.may_have_gaps and might_be_missing(stored, encoding, raster.no_data):
        return None
    is_plain = stored.dtype == np.uint8 and encoding[:2] == (0, 255) and encoding.opaque in (None, 255)
    colours = stored[..., : stored.shape[2] - raster.alpha]
    if not is_plain:
        colours = to_float_pixels(colours, Encoding(*encoding[:2]))
    if encoding.opaque is None or stored[..., -1].min() >= encoding.opaque:
        return np.ascontiguousarray(colours)
    opacity = stored[..., -1:] if is_plain else to_float_pixels(stored[..., -1:], Encoding(0, encoding.opaque))
    return np.concatenate([colours, opacity], 2)


def _of_file(file: BinaryIO) -> Inventory:
    format, size = sniff(file.read(HEAD_BYTES)) or "", file.seek(0, io.SEEK_END)
    file.seek(0)
    exif, frames, step, extras = Image.Exif(), 0, 0.0, set[tuple[object, object]]()
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged metadata
        try:
            if name := _PILLOW_NAMES.get(format):
                # `Image.open` would apply Pillow's own limit on pixels.
                image = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")(file)
                exif = image.getexif()
                if table := getattr(image, "quantization", {}).get(0):
                    step = np.reshape(table, (8, 8))[:3, :3].mean().item()
                extras |= {("further images", None)} if "mp" in image.info else set()  # such as a depth or gain map
                frames = _frames_digest(_pillow_frames(image)) if getattr(image, "is_animated", False) else 0
            elif format == "tiff":
                exif.load_from_fp(file)
            elif format == "heic":
                container = import_module("pillow_heif").open_heif(file)
                exif.load(container.info.get("exif") or b"")
                frames = _frames_digest((np.asarray(one), 0) for one in container) if len(container) > 1 else 0
            elif format == "jpegxl":
                frames, extras = _of_jpegxl(file, exif)
            return Inventory(format, size, _metadata(exif) | extras, frames, step)
        except (OSError, ValueError, SyntaxError, EOFError, KeyError, TypeError, Image.DecompressionBombError):
            # What cannot be read may be anything, so no other file holds it.
            unread = xxhash.xxh3_64_intdigest(read_at(file, 0)) >> 1 or 1
            return Inventory(format, size, frozenset(), unread)


def _metadata(exif: Image.Exif) -> frozenset[tuple[object, object]]:
    tags = dict(exif) | exif.get_ifd(IFD.Exif)
    found: set[tuple[object, object]] = {(tag, None) for tag in _TAGS_BY_PRESENCE if tags.get(tag)}
    found |= {(tag, str(tags[tag]).strip("\0 ")) for tag in _TAGS_BY_VALUE if tags.get(tag)}
    return frozenset(found | ({("position", None)} if GPS.GPSLatitude in exif.get_ifd(IFD.GPSInfo) else set()))


def _pillow_frames(image: Image.Image) -> Iterator[tuple[np.ndarray, float]]:
    for frame in ImageSequence.Iterator(image):
        yield np.asarray(frame.convert("RGBA")), frame.info.get("duration", 0)


def _frames_digest(frames: Iterable[tuple[np.ndarray, float]]) -> int:
    parts = [(pixel_digest(np.atleast_3d(pixels)), float(duration)) for pixels, duration in frames]
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1 or 1


def _of_jpegxl(file: BinaryIO, exif: Image.Exif) -> tuple[int, set[tuple[object, object]]]:
    """The digest of its frames, and its compressed boxes, which may hold metadata. `exif` gets its plain Exif box."""
    from imagecodecs import jpegxl_decode

    data, compressed = read_at(file, 0), set[tuple[object, object]]()
    for kind, start, stop in boxes(file) if data.startswith(b"\0") else ():
        if kind == b"Exif":
            exif.load(data[start + 4 + int.from_bytes(data[start : start + 4]) : stop])
        elif kind == b"brob":
            compressed.add((kind, data[start:stop]))
    pixels, first = jpegxl_decode(data, numthreads=1), jpegxl_decode(data, index=0, numthreads=1)
    return (_frames_digest((frame, 0) for frame in pixels) if pixels.size > first.size else 0), compressed
