"""Which pictures a TIFF holds: its pages and planes, but no preview, mask, pyramid level or slide label."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import Any, BinaryIO

import numpy as np
from tifffile import TiffFile

from gpuret.decode.base import TRUNCATED, Page, check_size
from gpuret.decode.tiff import MAX_PAGES, is_narrow, open_channels, open_narrow, open_page, page_of
from gpuret.runtime.errors import ImageError

_TOO_MANY = f"has over {MAX_PAGES:,} pages, the limit for a file; split it"
# Kinds of file whose metadata arranges the pages. In any other, tifffile would only group them by size.
_ARRANGED = ("shaped", "lsm", "mmstack", "ome", "imagej", "fluoview", "stk", "sis", "scn", "qpi", "ndpi", "bif")
_SIDE_SERIES = re.compile(r"(label|macro|thumbnail|overview|preview|map|probability)( image)?", re.I)
_SIDE_PAGE = re.compile(r"(label|macro|thumbnail)\b", re.I)
_MASK_MODEL = 4

Opener = Callable[[], list[Page]]


def open_all_pages(file: BinaryIO, max_pixels: int) -> list[Page]:
    """Every picture of a TIFF, in the file's order. A bad one raises its ImageError when it is decoded."""
    tiff = TiffFile(file, name="picture", _multifile=False)  # the other files of an OME set are read in their turn
    if _has_page(tiff, MAX_PAGES):
        raise ImageError(_TOO_MANY)
    found: list[Page | ImageError] = []
    for opener in _openers(tiff):
        try:
            found += [check_size(opened, max_pixels) for opened in opener()]
        except ImageError as error:
            found.append(error)
        if len(found) > MAX_PAGES:
            raise ImageError(_TOO_MANY)
    usable = next((page for page in found if isinstance(page, Page)), None)
    if usable is None:
        raise ImageError(str(found[0]) if found else TRUNCATED)
    failing = usable._replace(deep=False, streamed=False)
    return [page if isinstance(page, Page) else failing._replace(decode=partial(_fail, str(page))) for page in found]


def _fail(problem: str) -> Any:
    raise ImageError(problem)


def _has_page(tiff: Any, number: int) -> bool:
    try:
        tiff.pages[number]
    except (IndexError, ValueError, struct.error):
        return False
    return True


def _openers(tiff: Any) -> Iterator[Opener]:
    whole = not _chain_is_broken(tiff)
    if arranged := _arranged_series(tiff):
        for number in _pictures(tiff, [series.keyframe for series in arranged]):
            yield from _planes(arranged[number])
        whole |= arranged[0].kind == "imagej"  # which states how many planes there are
    else:
        numbers = takewhile(partial(_has_page, tiff), range(len(tiff.pages)))
        pages = [tiff.pages[number].aspage() for number in numbers]
        whole &= len(pages) == len(tiff.pages)
        if len(pages) == 1 and tiff.is_imagej:
            whole &= tiff.imagej_metadata.get("images", 1) == 1
        if pages and all(page.is_reduced for page in pages):  # TIFF/EP keeps the picture below its preview
            pages += [child.aspage() for child in islice(pages[0].pages or (), 16)]
        yield from (partial(open_page, pages[number]) for number in _pictures(tiff, pages))
    if not whole:
        yield partial(_fail, f"{TRUNCATED} or damaged: its later pages cannot be found")


def _arranged_series(tiff: Any) -> list[Any]:
    """The series that the file's metadata describes, without labels and the like. Empty if it describes none."""
    if not tiff.pages or tiff.is_svs or not any(getattr(tiff, f"is_{kind}") for kind in _ARRANGED):
        return []
    if tiff.series[0].kind in ("generic", "uniform"):
        return []
    return [series for series in tiff.series if not _SIDE_SERIES.fullmatch(series.name)] or tiff.series


def _chain_is_broken(tiff: Any) -> bool:
    """Whether the last page that can be reached points to another. tifffile only logs that."""
    if not tiff.pages:
        return True
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize)


def _pictures(tiff: Any, pages: list[Any]) -> list[int]:
    """The positions of the pages that are pictures in their own right; if there are none, that of the largest."""
    kept: list[int] = []
    for number, page in enumerate(pages):
        if page.is_reduced or page.is_mask or page.photometric == _MASK_MODEL:
            continue
        if tiff.is_svs and page.shape != pages[0].shape:  # only focal planes have the slide's own size
            continue
        if kept and pages[kept[-1]].is_tiled and _is_side_page(page, pages[kept[-1]]):
            continue
        kept.append(number)
    return kept or sorted(range(len(pages)), key=lambda number: -pages[number].size)[:1]


def _is_side_page(page: Any, slide: Any) -> bool:
    """Whether a page without the flag is a label, or a smaller copy, of the tiled picture before it."""
    if _SIDE_PAGE.match(page.description) and page.size < slide.size:
        return True
    factor = slide.imagewidth / max(1, page.imagewidth)
    same_shape = abs(slide.imagelength / factor - page.imagelength) <= 1 + page.imagelength / max(1, page.imagewidth)
    return factor > 1.9 and same_shape and page.samplesperpixel == slide.samplesperpixel


def _planes(series: Any) -> Iterator[Opener]:
    """A picture for each position and time of a series, whose channels are its bands."""
    first, shape, axes = series.keyframe, series.shape, series.axes
    count = math.prod(shape) // max(1, first.size)
    if first.samplesperpixel == 1 and (is_narrow(shape) or axes.endswith(("YXC", "YXS"))) and first.shape == shape[-2:]:
        yield from (lambda number=number: [open_narrow(series, number)] for number in range(math.prod(shape[:-3])))
        return
    outer = next((shape[:size] for size in range(len(shape)) if math.prod(shape[:size]) == count), (count,))
    at = axes.find("C", 0, len(outer)) if first.samplesperpixel == 1 else -1
    channels, step = (outer[at], math.prod(outer[at + 1 :])) if at >= 0 else (1, 1)
    if count > MAX_PAGES * channels or channels > MAX_PAGES:
        raise ImageError(_TOO_MANY)
    for before, after in np.ndindex(count // (channels * step), step):
        pages = [page_of(series, (before * channels + channel) * step + after) for channel in range(channels)]
        yield partial(_open_plane, pages)


def _open_plane(pages: list[Any]) -> list[Page]:
    return open_page(pages[0]) if len(pages) == 1 and pages[0] is not None else [open_channels(pages)]
