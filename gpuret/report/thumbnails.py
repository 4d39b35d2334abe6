"""Small pictures of an index's rows and of queries, as the methods see them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpuret.decode.pixels import Encoding
from gpuret.decode.ranges import ValueRanges
from gpuret.decode.raster import Raster, to_numpy
from gpuret.decode.rules import Box, Rules, fitted_size
from gpuret.decode.shrinking import shrink
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.sources.archives import reading_order
from gpuret.sources.opening import Opener, pages_of, reason_for
from gpuret.sources.source import Source

_GAP = 127.5


class View(NamedTuple):
    """What one thumbnail shows."""

    source: Source | None
    """None if the picture cannot be found."""
    page: int = 0
    box: Box | None = None
    """In the pixels of the upright picture as it is on disk."""
    is_tile: bool = False
    """Whether the box is instead in the pixels of the picture as it was cut."""


def thumbnails(views: Sequence[View], ranges: ValueRanges, side: int) -> list[Image.Image | None]:
    """RGB images of at most `side` pixels, or None where a picture is gone. Each page is decoded once."""
    wanted: dict[Source, list[int]] = {}
    for number, view in enumerate(views):
        if view.source:
            wanted.setdefault(view.source, []).append(number)
    out: list[Image.Image | None] = [None] * len(views)
    with Opener() as opener:
        opener.expect(sources := sorted(wanted, key=reading_order))
        for source in sources:
            numbers = sorted(wanted[source], key=lambda n: (views[n].page, (views[n].box or (0, 0))[1]))
            try:
                pages = pages_of(opener.open(source)[0], ranges.rules)
                for page, on_page in groupby(numbers, lambda number: views[number].page):
                    raster, encoding = _interpreted(pages[page].decode(), ranges)
                    for number in on_page:
                        out[number] = _thumbnail(views[number], raster, encoding, ranges.rules, side)
            except GpuretError:
                pass  # also if its store is down
            except Exception as error:
                reason_for(error, source)  # the file has changed or gone since it was indexed
    return out


def _interpreted(page: Raster, ranges: ValueRanges) -> tuple[Raster, Encoding]:
    try:
        return ranges.interpret(page)
    except ImageError:  # it was read under a range that was stated for its job
        return ValueRanges(replace(ranges.rules, value_range=None)).interpret(page)


def _thumbnail(view: View, raster: Raster, encoding: Encoding, rules: Rules, side: int) -> Image.Image | None:
    box = rules.box_on_disk(view.box, *raster.pixels.shape[-3:-1]) if view.box and view.is_tile else view.box
    if (part := _part(raster, box)) is None:
        return None
    height, width = part.pixels.shape[-3:-1]
    gray = to_numpy(shrink(part, encoding, *fitted_size(height, width, side)).pixels)[0]
    levels = np.nan_to_num(gray, nan=_GAP).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(np.broadcast_to(levels, (*levels.shape[:2], 3))))


def _part(raster: Raster, box: Box | None) -> Raster | None:
    if box is None:
        return raster
    left, top, width, height = box
    if top + height > raster.pixels.shape[-3] or left + width > raster.pixels.shape[-2]:
        return None
    return replace(raster, pixels=raster.region(slice(top, top + height), slice(left, left + width)))
