"""The sample of a job's pictures that settles its value ranges before any picture is read."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.decode.ranges import Extent, ValueRanges
from gpuret.pipeline.read import extents
from gpuret.pipeline.scheduler import Scheduler
from gpuret.sources.archives import Member
from gpuret.sources.listing import Listing
from gpuret.sources.source import ArraySources

SAMPLE_SIZE = 32
_MOST_MEMBERS = 10_000  # listing a tar means reading all of it
_GOLDEN = 0.6180339887
_PICTURES_A_CALL = 8
_STATE_THEIR_DEPTH = {"jpg", "jpeg", "jpe", "jfif", "gif", "bmp", "webp", "avif"}
_SUFFIXES = {suffix[1:] for suffix in PICTURE_SUFFIXES}


def settle_ranges(
    ranges: ValueRanges, listings: Iterable[Listing], scheduler: Scheduler, is_query: bool
) -> tuple[ValueRanges, Iterator[Listing]]:
    """The ranges by which to read some listings, and the same listings again.

    Raises ImageError if the pictures seem to be in another range than the index's.
    """
    listings = iter(listings)
    if not ranges.needs_sample:
        return ranges, listings
    ahead, members, lent = [], 0, 0
    for listing in filter(len, listings):
        ahead.append(listing)
        members += len(listing) * isinstance(listing.sources[0], Member)
        lent += len(listing) * listing.lent
        if members >= _MOST_MEMBERS or lent >= SAMPLE_SIZE:
            break
        if lent == len(listing) and listing.lent and not any(extents([listing.sources[0]], ranges)):
            break  # an iterator of 8-bit pictures, whose copies need not wait in memory
    chosen = _evenly_spread(ahead)
    here = [pair for pair in chosen if pair[0].in_memory]
    files = [pair for pair in chosen if not pair[0].in_memory]
    lots = [files[i : i + _PICTURES_A_CALL] for i in range(0, len(files), _PICTURES_A_CALL)]
    found = list(zip(here, extents([one.sources[i] for one, i in here], ranges)))
    if files:  # a decoder that crashes must not take a large job with it
        scheduler.weigh(chain.from_iterable(one.sources for one in ahead if not one.in_memory), again_later=True)
    calls = scheduler.calls(extents, (([one.sources[i] for one, i in lot], ranges) for lot in lots))
    for lot, order in zip(lots, filter(None, calls)):
        found += zip(lot, order.result or ())
    sample: list[Extent] = [extent for _, extent in found if extent]
    doubtful = [extent for (one, i), extent in found if extent and not one.facts["is_in_range"][i]]
    return ranges.settled(sample, doubtful, is_query), chain(_emptying(ahead), listings)


def _evenly_spread(listings: Sequence[Listing]) -> list[tuple[Listing, int]]:
    """Up to SAMPLE_SIZE pictures of each suffix that may be deep, as their listings and positions."""
    by_suffix: dict[str, list[tuple[Listing, Sequence[int]]]] = {}
    for listing in listings:
        if isinstance(listing.sources, ArraySources) and listing.sources[0].value.kind == "fixed":
            continue
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(listing.names[:SAMPLE_SIZE] if listing.sequential else listing.names):
            if (suffix := name.rpartition(".")[2].lower()) not in _STATE_THEIR_DEPTH and not listing.errors[position]:
                positions.setdefault(suffix if suffix in _SUFFIXES else "", []).append(position)
        for suffix, some in positions.items():
            by_suffix.setdefault(suffix, []).append((listing, some))
    chosen = []
    for parts in by_suffix.values():
        total, first = sum(len(some) for _, some in parts), 0
        # A fixed step could meet only the masks among pictures that alternate with them.
        shares = ((number + number * _GOLDEN % 1) / SAMPLE_SIZE for number in range(SAMPLE_SIZE))
        wanted = {int(share * total) for share in shares} if total > SAMPLE_SIZE else set(range(total))
        for listing, part in parts:
            chosen += [(listing, part[n - first]) for n in sorted(wanted) if first <= n < first + len(part)]
            first += len(part)
    return chosen


def _emptying(listings: list[Listing]) -> Iterator[Listing]:
    """Each in turn, without holding on to it."""
    listings.reverse()
    while listings:
        yield listings.pop()
