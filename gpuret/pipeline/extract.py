"""Images -> batches of features: the one way in for indexing, queries, tuning, diagnosis and the search for copies.

Four stages overlap. Worker processes decode; the calling thread hands out files and copies pixels to the device;
one thread for a GPU, or one for each core of a CPU, extracts; and one more thread assembles the batches.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any

import numpy as np

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Rules
from gpuret.methods.base import Extractor
from gpuret.pipeline.assembly import Batch, SkipReporter
from gpuret.pipeline.read import ReadPlan
from gpuret.pipeline.sampling import settle_ranges
from gpuret.pipeline.scheduler import Scheduler
from gpuret.pipeline.stages import Stages
from gpuret.runtime.device import Resources
from gpuret.runtime.progress import log, progress
from gpuret.runtime.ranks import Team
from gpuret.sources.lister import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.objects import Images

_LONGEST_LOT = 2048
_WARNINGS = {
    "is_faint": "%d of the pictures are too faint in their value range for this method to tell them apart; "
    "index them with a narrower --range LO:HI, or use the method signature or copula",
    "has_own_range": "the job's sample had no picture as deep as %d of the others, so each of those is scaled by its "
    "own values; give --range LO:HI to scale them alike",
}


def extract(
    images: Images,
    extractor: Extractor,
    rules: Rules,
    resources: Resources,
    *,
    ranges: ValueRanges | None = None,
    workers: int | Scheduler | None = None,
    lister: Lister | None = None,
    select: Callable[[Iterator[Listing]], Iterable[Listing]] = iter,
    team: Team | None = None,
    strict: bool = False,
    warn: bool = True,
    on_device: bool = False,
    timed: bool = False,
    **reading: Any,
) -> Generator[Batch, None, None]:
    """The features, boxes and errors of all images, in batches of whole pictures that come in any order.

    `ranges` are an index's value ranges. `workers` is a number of decoding processes, or a Scheduler that the
    caller goes on using. `select` takes the `lister`'s listings, and gives those to read. The ranks of a `team`
    share these. A picture that cannot be used raises ImageError if `strict`, and is otherwise warned of if `warn`.
    Features come on the CPU unless `on_device`. With `timed`, a batch also ends after a second, and then at
    intervals of up to a minute. `reading` are further fields of ReadPlan.
    """
    lister, team, ranges = lister or Lister(), team or Team(), ranges or ValueRanges(rules)
    with ExitStack() as stack:
        if not isinstance(scheduler := workers, Scheduler):
            scheduler = stack.enter_context(closing(Scheduler(extractor, resources, scheduler)))

        listings = select(lister.listings(images, scheduler.list_archives, banded=bool(rules.bands)))
        is_query, share = reading.get("is_query", False), None
        if team.size == 1:
            ranges, listings = settle_ranges(ranges, listings, scheduler, is_query)
        else:
            todo, unsettled = [listing for listing in listings if len(listing)], ranges
            ranges = team.broadcast_from_first(lambda: settle_ranges(unsettled, todo, scheduler, is_query)[0])
            listings, share = _claimed(todo, team), sum(map(len, todo)) // team.size

        plan = ReadPlan(ranges, extractor.min_side, extractor.framings, extractor.least_contrast, **reading)
        parcels = scheduler.parcels(listings, plan, list_ahead=share is None)
        stages = stack.enter_context(closing(Stages(extractor, ranges, scheduler, resources, on_device, timed)))

        def batches() -> Iterator[Batch]:
            first = list(islice(parcels, 1))
            if first and not first[0].is_borrowed and len(first := [*first, *islice(parcels, 1)]) == 1:
                yield from stages.take_alone(first[0])
                return
            with progress("reading", share, "images", quiet=not team.is_first) as bar:
                for parcel in chain(first, parcels):
                    yield from stages.take(parcel, at_once=strict and any(parcel.finished.errors))
                    bar.total = share or scheduler.total
                    bar.update(len(parcel.finished))
                yield from stages.finish()

        skips, counts = SkipReporter(lister.roots, strict), Counter[str]()
        for batch in batches():
            if strict or warn:
                skips.report(batch.errors)
            counts.update({fact: np.count_nonzero(batch.pictures.facts[fact]) for fact in _WARNINGS})
            yield batch
        for fact in +counts:
            log.warning(_WARNINGS[fact], counts[fact])


def _claimed(listings: list[Listing], team: Team) -> Iterator[Listing]:
    """This rank's lots, claimed one at a time so that even a few large files are shared."""
    step = max(1, min(_LONGEST_LOT, sum(map(len, listings)) // (32 * team.size)))
    # What is read in order, such as a compressed archive, is divided only if there is too little to go round.
    steps = [len(one) if one.sequential and len(listings) >= 4 * team.size else step for one in listings]
    lots = [(one, slice(at, at + step)) for one, step in zip(listings, steps) for at in range(0, len(one), step)]
    return (lots[lot][0][lots[lot][1]] for lot in team.claim_work(len(lots)))
