"""A run of pictures -> parcels. Worker processes and the calling process both read by this one function."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuret.decode import Opened
from gpuret.decode.missing import might_be_missing
from gpuret.decode.pixels import Encoding
from gpuret.decode.ranges import Evidence, RangesNeeded, ValueRanges, is_one_scale
from gpuret.decode.raster import Raster, array_raster, pick_bands
from gpuret.decode.rules import Box, Rules
from gpuret.decode.shrinking import shrink
from gpuret.pipeline.first_look import page_digest, views
from gpuret.pipeline.parcels import Allocate, Packer, Parcel
from gpuret.pipeline.tiling import Piece, TooSmall, cut, without_gaps
from gpuret.runtime.errors import ImageError
from gpuret.sources.archives import MemberReader
from gpuret.sources.listing import Listing
from gpuret.sources.opening import Source, open_source, reason_for

_STREAMED_BYTES = 64 << 20
_MOSTLY_MISSING = "most of its pixels are missing: NaN, infinite or no-data values"

_Found = tuple[Piece, int, tuple[int, int]]
"""A piece, the number of its page, and the page's height and width."""


@dataclass(frozen=True)
class ReadPlan:
    """How a job wants its pictures read."""

    rules: Rules
    ranges: ValueRanges
    min_side: int
    parcel_pixels: int = 1 << 19
    parcel_bytes: int = 1 << 62
    as_floats: bool = False
    """See `Packer`."""
    box: Box | None = None
    """The part of each picture to use, in its pixels before shrinking."""
    framings: tuple[str, ...] = ("windows",)
    """How a picture over `max_area` is shown: see `methods.base.Framing`."""
    first_look: Literal["digest", "views"] | None = None
    """Instead of cutting each picture, take its pixel digest, or that and its views: see `first_look`."""


class Host:
    """What reading asks of the process that it runs in. This one serves the calling process."""

    def __init__(self) -> None:
        self.members = MemberReader()

    def memory_for_parcel(self) -> Allocate:
        """Called once for each parcel that has pixels."""
        return np.empty

    def begin(self, number: int) -> None:
        """Called before each picture is opened."""

    def room_to_decode(self, size: int) -> AbstractContextManager[object]:
        """Held while a picture that takes `size` bytes is decoded and cut."""
        return nullcontext()


def read_run(run: Listing, plan: ReadPlan, host: Host, enough_pixels: float = math.inf) -> Iterator[Parcel]:
    """Read pictures in order. The last parcel says so, and comes early once `enough_pixels` have been read."""
    packer = Packer(plan.parcel_pixels, plan.parcel_bytes, plan.as_floats)
    facts = run.facts.copy()
    numbers, stamps, digests = (facts[name].tolist() for name in ("number", "stamp", "digest"))
    reasons: list[str | None] = [None] * len(run)
    reported = done = pixels_read = pixels_digested = 0

    def parcel(is_last: bool = False, needs_ranges: Evidence | None = None) -> Parcel:
        nonlocal reported, pixels_read, pixels_digested
        part, reported = slice(reported, done), done
        facts["stamp"][part], facts["digest"][part] = stamps[part], digests[part]
        count, pixels_digested = packer.pixel_count + pixels_digested, 0
        pixels_read += count
        stacks = packer.pack(host.memory_for_parcel()) if packer.pixel_count else []
        return Parcel(stacks, Listing(run.names[part], reasons[part], facts[part]), is_last, needs_ranges, count)

    is_batch = not (isinstance(run.sources, list) or plan.first_look)
    batch_size = max(1, plan.parcel_pixels // _pixels_each(run, plan.rules)) if is_batch else 1
    count = batch_size
    while done < len(run) and pixels_read + pixels_digested + packer.pixel_count < enough_pixels:
        count = min(count, len(run) - done)
        host.begin(numbers[done])
        try:
            if is_batch:
                source = Source(array_raster(run.sources[done : done + count]))
            else:
                source = open_source(run.source(done), host.members)
            with closing(source):
                is_same = source.is_same_as(stamps[done], digests[done])
                if source.digest:
                    stamps[done], digests[done] = source.stamp, source.digest
                if is_same:
                    facts["is_same"][done] = True
                else:
                    left_out = 0
                    if plan.first_look:
                        facts["pixel_digest"][done], pieces, unseen = _first_look(source, plan, host)
                        pixels_digested += unseen
                    else:
                        pieces = _pieces(source, plan, host)
                    for found in pieces:
                        if found is None:
                            left_out += 1
                            continue
                        if not packer.has_room(found[0]):
                            yield parcel()
                        packer.add(numbers[done], *found)
                    if left_out:
                        facts["left_out"][done] = left_out
        except RangesNeeded as needed:
            yield parcel(is_last=True, needs_ranges=needed.args[0])
            return
        except Exception as error:
            reason = reason_for(error, run.sources if is_batch else run.sources[done])
            if count > 1:  # narrow down to the pictures that need a look of their own
                count //= 2
                continue
            reasons[done] = reason
        done += count
        count = min(2 * count, batch_size)
    yield parcel(is_last=True)


def _pixels_each(run: Listing, rules: Rules) -> int:
    overlap = (rules.tile or 1) / (rules.stride or rules.tile or 1)
    return max(1, int(run.sources.shape[1] * run.sources.shape[2] * overlap**2))


def _first_look(source: Source, plan: ReadPlan, host: Host) -> tuple[int, Iterable[_Found | None], int]:
    """The pixel digest, the views numbered as pages, and how many pixels were read that are in no view."""
    digest, found, unseen = 0, list[_Found](), 0
    for number, page in enumerate(source.pages(plan.rules)):
        with host.room_to_decode(_bytes_to_decode(page)):
            raster = page.decode()
            digest = page_digest(raster, digest)
            if number or plan.first_look == "digest":
                unseen += page.height * page.width
            else:
                pieces, size = filter(None, views(raster, plan.rules, plan.ranges)), raster.pixels.shape[-3:-1]
                found = [(piece, view, size) for view, piece in enumerate(pieces)]
    return digest, found, unseen


def _bytes_to_decode(page: Opened) -> int:
    return _STREAMED_BYTES if page.streamed else page.height * page.width * page.pixel_bytes


def _pieces(source: Source, plan: ReadPlan, host: Host) -> Iterable[_Found | None]:
    """Raises ImageError if there is none, or a page is damaged.

    None stands for a tile that is mostly missing, or a page that is too small. These are left out alone.
    """
    pages, has_pieces, reason = source.pages(plan.rules), False, _MOSTLY_MISSING
    for number, page in enumerate(pages):
        try:
            with host.room_to_decode(_bytes_to_decode(page)):
                for piece, size in _page_pieces(page, plan):
                    has_pieces = has_pieces or piece is not None
                    yield piece and (piece, number, size)
        except TooSmall as error:
            reason = str(error)
            yield None
        except ImageError as error:
            raise ImageError(f"page {number + 1}: {error}" if len(pages) > 1 else str(error)) from None
    if not has_pieces:
        raise ImageError(reason)


def _page_pieces(page: Opened, plan: ReadPlan) -> Iterator[tuple[Piece | None, tuple[int, int]]]:
    rules = plan.rules
    raster = pick_bands(page.decode(), rules.bands)
    size = raster.pixels.shape[-3], raster.pixels.shape[-2]
    encoding, no_data = plan.ranges.encoding(raster)
    if no_data != raster.no_data:
        raster = replace(raster, no_data=no_data)
    is_batch = len(raster.pixels.shape) == 4 and raster.pixels.shape[0] > 1
    if is_batch and raster.may_have_gaps:
        whole = raster.region(slice(None), slice(None))
        if not is_one_scale(whole, encoding) or might_be_missing(whole, encoding, no_data):
            raise ImageError("some pictures of this batch must be read alone")
    if (shrunk := rules.shrunk_size(*size)) != size:
        raster, encoding = shrink(raster, encoding, *shrunk), Encoding()
    if plan.box:
        raster = _cropped(raster, plan.box, size)
    check = raster.may_have_gaps and not is_batch
    for piece in cut(raster, encoding, rules, plan.min_side, plan.ranges.query, plan.parcel_pixels, plan.framings):
        for part in without_gaps(piece, raster.no_data) if check else (piece,):
            yield part, size


def _cropped(raster: Raster, box: Box, size: tuple[int, int]) -> Raster:
    left, top, width, height = box
    if left + width > size[1] or top + height > size[0]:
        raise ImageError(f"the box {left},{top},{width},{height} reaches beyond its {size[1]}x{size[0]} pixels")
    down, across = (now / before for now, before in zip(raster.pixels.shape[-3:-1], size))
    rows = slice(round(top * down), round((top + height) * down))
    return replace(raster, pixels=raster.region(rows, slice(round(left * across), round((left + width) * across))))
