"""Small pictures of an index's rows and of queries, as the methods see them."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gpuret.decode.ranges import RangeConflict, ValueRanges
from gpuret.decode.raster import Raster, pick_bands, to_numpy
from gpuret.decode.rules import Box, Rules, fitted_size
from gpuret.decode.shrinking import shrink
from gpuret.sources.archives import MemberReader
from gpuret.sources.listing import Member
from gpuret.sources.opening import open_source, reason_for

_GAP = 127.5


class View(NamedTuple):
    """What one thumbnail shows."""

    source: Any
    """As in a Listing, or None if the picture cannot be found."""
    page: int = 0
    box: Box | None = None
    """In the pixels of the upright picture as it is on disk."""
    is_tile: bool = False
    """Whether the box is instead in the pixels of the picture as it was cut."""


@dataclass(frozen=True)
class ThumbnailSource:
    """Draws pictures by an index's rules and value ranges."""

    rules: Rules
    ranges: ValueRanges

    def thumbnails(self, views: Iterable[View], side: int) -> list[Image.Image | None]:
        """RGB images of at most `side` pixels, or None where a picture is gone. Each page is decoded once."""
        views = list(views)
        wanted: dict[Any, list[int]] = {}
        for number, view in enumerate(views):
            if view.source is not None:
                is_file = isinstance(view.source, str | Member)
                wanted.setdefault(view.source if is_file else id(view.source), []).append(number)
        out: list[Image.Image | None] = [None] * len(views)
        with closing(MemberReader()) as members:
            # Members are read in order, since a compressed archive cannot be entered in the middle.
            for key in sorted(wanted, key=lambda key: key[:2] if isinstance(key, Member) else ()):
                numbers = sorted(wanted[key], key=lambda n: (views[n].page, (views[n].box or (0, 0))[1]))
                try:
                    for number, image in zip(numbers, self._of_source([views[n] for n in numbers], members, side)):
                        out[number] = image
                except Exception as error:
                    reason_for(error, views[numbers[0]].source)  # the file has changed or gone since it was indexed
        return out

    def _of_source(self, views: list[View], members: MemberReader, side: int) -> Iterator[Image.Image | None]:
        with closing(open_source(views[0].source, members)) as source:
            pages, decoded = source.pages(self.rules), None
            for view in views:
                if decoded != view.page:
                    decoded, raster = view.page, pick_bands(pages[view.page].decode(), self.rules.bands)
                    try:
                        encoding, no_data = replace(self.ranges, sampled=True, is_final=True).encoding(raster)
                    except RangeConflict:  # it was read under a range of its own
                        encoding, no_data = ValueRanges(sampled=True, is_final=True).encoding(raster)
                box = (
                    self.rules.box_on_disk(view.box, *raster.pixels.shape[-3:-1])
                    if view.box and view.is_tile
                    else view.box
                )
                part = _part(replace(raster, no_data=no_data), box)
                if part is None:
                    yield None
                    continue
                height, width = part.pixels.shape[-3:-1]
                gray = to_numpy(shrink(part, encoding, *fitted_size(height, width, side)).pixels)[0]
                levels = np.nan_to_num(gray, nan=_GAP).round().clip(0, 255).astype(np.uint8)
                yield Image.fromarray(np.ascontiguousarray(np.broadcast_to(levels, (*levels.shape[:2], 3))))


def _part(raster: Raster, box: Box | None) -> Raster | None:
    if box is None:
        return raster
    left, top, width, height = box
    if top + height > raster.pixels.shape[-3] or left + width > raster.pixels.shape[-2]:
        return None
    return replace(raster, pixels=raster.region(slice(top, top + height), slice(left, left + width)))
