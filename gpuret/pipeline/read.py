"""A run of pictures -> parcels. Worker processes and the calling process both read by this one function."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuret.decode import Page
from gpuret.decode.missing import might_be_missing
from gpuret.decode.pixels import Encoding
from gpuret.decode.ranges import Extent, ValueRanges, contrasts, extent_of, is_one_scale
from gpuret.decode.raster import Raster, array_raster
from gpuret.decode.rules import Box, Rules
from gpuret.decode.shrinking import shrink
from gpuret.pipeline.first_look import page_digest, views
from gpuret.pipeline.parcels import Allocate, Packer, Parcel
from gpuret.pipeline.tiling import Piece, TooSmall, cut, without_gaps
from gpuret.runtime.errors import ImageError
from gpuret.sources.listing import Listing
from gpuret.sources.opening import Opener, content_digest, pages_of, reason_for
from gpuret.sources.source import ArraySources, InMemory, Source

_STREAMED_BYTES = 64 << 20
_MOSTLY_MISSING = "most of its pixels are missing: NaN, infinite or no-data values"

_Found = tuple[Piece, int, tuple[int, int]]
"""A piece, the number of its page, and the page's height and width."""


@dataclass(frozen=True)
class ReadPlan:
    """How a job wants its pictures read."""

    ranges: ValueRanges
    min_side: int
    framings: tuple[str, ...]
    least_contrast: float
    """These three are the extractor's."""
    is_query: bool = False
    """Whether tiles always cover a picture to its edges, and a picture may be smaller than a tile."""
    box: Box | None = None
    """The part of each picture to use, in its pixels before shrinking."""
    first_look: Literal["digest", "views"] | None = None
    """Instead of cutting each picture, take its pixel digest, or that and its views: see `first_look`."""
    parcel_pixels: int = 1 << 19
    parcel_bytes: int = 1 << 62
    as_floats: bool = False
    """These three are for the `Packer`, and are set by the scheduler."""

    @property
    def rules(self) -> Rules:
        """The picture rules."""
        return self.ranges.rules


class Host:
    """What reading asks of the process that it runs in. This one serves the calling process."""

    def __init__(self) -> None:
        self.opener = Opener()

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
    facts, errors = run.facts.copy(), list(run.errors)
    numbers, stamps, digests = (facts[name].tolist() for name in ("number", "stamp", "digest"))
    reported = done = pixels_read = pixels_digested = 0

    def parcel(is_last: bool = False) -> Parcel:
        nonlocal reported, pixels_read, pixels_digested
        part, reported = slice(reported, done), done
        facts["stamp"][part], facts["digest"][part] = stamps[part], digests[part]
        count, pixels_digested = packer.pixel_count + pixels_digested, 0
        pixels_read += count
        pieces = packer.pack(host.memory_for_parcel()) if packer.pixel_count else []
        finished = Listing(run.names[part], [None] * len(errors[part]), errors[part], facts[part])
        return Parcel(pieces, finished, is_last, count)

    host.opener.expect(run.sources if isinstance(run.sources, list) else ())
    # The pictures of one array are read `count` at a time.
    array = run.sources.pixels if isinstance(run.sources, ArraySources) and not plan.first_look else None
    count = most = 1 if array is None else max(1, plan.parcel_pixels // _pixels_each(array.shape, plan.rules))
    while done < len(run) and pixels_read + pixels_digested + packer.pixel_count < enough_pixels:
        count = min(count, len(run) - done)
        source = run.sources[done] if array is None else InMemory(array_raster(array[done : done + count]))
        host.begin(numbers[done])
        try:
            if not errors[done]:
                content, stamp = host.opener.open(source)
                if stamp:
                    stamps[done], digests[done] = stamp, content_digest(content)
                pages = pages_of(content, plan.rules)
                if plan.first_look:
                    facts["pixel_digest"][done], pieces, unseen = _first_look(pages, plan, host)
                    pixels_digested += unseen
                else:
                    pieces = _pieces(pages, plan, host, facts[done : done + count])
                for found in pieces:
                    if not packer.has_room(found[0]):
                        yield parcel()
                    packer.add(numbers[done], *found)
        except Exception as error:
            reason = reason_for(error, source)
            if count > 1:  # narrow down to the pictures that need a look of their own
                count //= 2
                continue
            errors[done] = reason
        content, pages = None, []  # a large file is not held while the next is read
        done += count
        count = min(2 * count, most)
    host.opener.release()
    host.opener.expect(())
    yield parcel(is_last=True)


def extents(sources: Sequence[Source], ranges: ValueRanges) -> list[Extent | None]:
    """Each source's brightest among its first, middle and last page. None if it is not deep, or cannot be read."""
    found: list[Extent | None] = []
    with Opener() as opener:
        opener.expect(sources, headers_only=True)
        for source in sources:
            try:
                pages = pages_of(opener.open(source)[0], ranges.rules)
                deep = [pages[n] for n in sorted({0, len(pages) // 2, len(pages) - 1}) if pages[n].deep]
                rasters = (ranges.bands_of(page.decode()) for page in deep)
                seen = filter(None, (extent_of(raster) for raster in rasters if raster.kind != "fixed"))
                found.append(max(seen, key=lambda one: one.high, default=None))
            except Exception as error:
                reason_for(error, source)  # it is reported when the picture is read
                found.append(None)
    return found


def _pixels_each(shape: Sequence[int], rules: Rules) -> int:
    overlap = (rules.tile or 1) / (rules.stride or rules.tile or 1)
    return max(1, int(shape[1] * shape[2] * overlap**2))


def _first_look(pages: list[Page], plan: ReadPlan, host: Host) -> tuple[int, Iterable[_Found], int]:
    """The pixel digest, the views numbered as pages, and how many pixels were read that are in no view."""
    digest, found, unseen = 0, list[_Found](), 0
    for number, page in enumerate(pages):
        with host.room_to_decode(_bytes_to_decode(page)):
            raster = page.decode()
            digest = page_digest(raster, digest)
            if number or plan.first_look == "digest":
                unseen += page.height * page.width
            else:
                pieces, size = filter(None, views(raster, plan.ranges)), raster.pixels.shape[-3:-1]
                found = [(piece, view, size) for view, piece in enumerate(pieces)]
    return digest, found, unseen


def _bytes_to_decode(page: Page) -> int:
    return _STREAMED_BYTES if page.streamed else page.height * page.width * page.pixel_bytes


def _pieces(pages: list[Page], plan: ReadPlan, host: Host, facts: np.ndarray) -> Iterator[_Found]:
    """The pieces of a picture, or of B pictures of one array, whose `facts` (B,) are filled in.

    A tile that is mostly missing and a page that is too small are left out alone.
    Raises ImageError if nothing is left, or a page is damaged.
    """
    has_pieces, reason = False, _MOSTLY_MISSING
    for number, page in enumerate(pages):
        try:
            with host.room_to_decode(_bytes_to_decode(page)):
                has_pieces |= yield from _page_pieces(page.decode(), number, plan, facts)
        except TooSmall as error:
            reason = str(error)
            facts["left_out"] += len(facts) == 1
        except ImageError as error:
            raise ImageError(f"page {number + 1}: {error}" if len(pages) > 1 else str(error)) from None
    if not has_pieces:
        raise ImageError(reason)


def _page_pieces(page: Raster, number: int, plan: ReadPlan, facts: np.ndarray) -> Generator[_Found, None, bool]:
    """Returns whether there were any."""
    raster, encoding = plan.ranges.interpret(page)
    size, is_batch = (raster.pixels.shape[-3], raster.pixels.shape[-2]), len(facts) > 1
    if is_batch and raster.may_have_gaps:
        whole = raster.region(slice(None), slice(None))
        if not is_one_scale(whole, encoding) or might_be_missing(whole, encoding, raster.no_data):
            raise ImageError("some pictures of this batch must be read alone")
    if plan.ranges.lacks(raster.kind) and encoding.white not in (1, 65535):
        facts["has_own_range"] = True
    if plan.least_contrast and raster.kind != "fixed":
        levels = contrasts(raster, encoding)
        facts["is_faint"] |= (levels > 0) & (levels < plan.least_contrast)
    if (shrunk := plan.rules.shrunk_size(*size)) != size:
        raster, encoding = shrink(raster, encoding, *shrunk), Encoding()
    if plan.box:
        raster = _cropped(raster, plan.box, size)
    check, has_pieces = raster.may_have_gaps and not is_batch, False
    for piece in cut(raster, encoding, plan.rules, plan.min_side, plan.is_query, plan.parcel_pixels, plan.framings):
        for part in without_gaps(piece, raster.no_data) if check else (piece,):
            if part:
                has_pieces = True
                yield part, number, size
            else:
                facts["left_out"] += 1
    return has_pieces


def _cropped(raster: Raster, box: Box, size: tuple[int, int]) -> Raster:
    left, top, width, height = box
    if left + width > size[1] or top + height > size[0]:
        raise ImageError(f"the box {left},{top},{width},{height} reaches beyond its {size[1]}x{size[0]} pixels")
    down, across = (now / before for now, before in zip(raster.pixels.shape[-3:-1], size))
    rows = slice(round(top * down), round((top + height) * down))
    return replace(raster, pixels=raster.region(rows, slice(round(left * across), round((left + width) * across))))
