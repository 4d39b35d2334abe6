"""Listings -> parcels: handing out runs of files to workers, or reading them here if the job is small."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpuret.decode.ranges import SAMPLE_SIZE, Evidence, ValueRanges
from gpuret.pipeline.parcels import Parcel
from gpuret.pipeline.pool import Crash, Order, Pool
from gpuret.pipeline.read import Host, ReadPlan, read_run
from gpuret.runtime.errors import ImageError
from gpuret.sources.listing import Listing
from gpuret.sources.opening import range_evidence

SMALL_JOB_BYTES = 24 << 20  # decoding this much takes about as long as starting a worker
_FILE_OVERHEAD_BYTES = 8 << 10
_PARCELS_IN_A_RUN = 4
_LONGEST_RUN = 2048
CRASHED = "it crashed the decoder twice"


class Reader:
    """Reads one job's pictures, in any order. It must be closed.

    `plan` is for this process, and `worker_plan` what changes in it for workers. `make_pool` is called
    once the job proves large or, if `eager`, for the first file. If it is None, there are no workers.
    """

    def __init__(
        self, plan: ReadPlan, worker_plan: dict[str, Any], make_pool: Callable[[], Pool] | None, eager: bool
    ) -> None:
        self.plan, self._worker_plan, self._make_pool = plan, worker_plan, make_pool
        self._bytes_until_pool = 0 if eager else SMALL_JOB_BYTES
        self._pool: Pool | None = None
        self._host = Host()
        self._waiting: deque[Listing] = deque()
        self._arrived: deque[Parcel] = deque()
        self._listed: list[Listing] = []
        self._crashes: Counter[int] = Counter()
        self._needs_ranges: list[Evidence] = []
        self._run_length = 1
        self.count = 0
        """The pictures listed so far."""
        self.is_listed = False
        self.are_indexed = False
        """Set this if the pictures are files of the index, which are in its value range however dark they are."""

    def close(self) -> None:
        """End the workers, and close any archive."""
        self._host.members.close()
        if self._pool:
            self._pool.close()

    def weigh(self, sources: Iterable[Any]) -> None:
        """Count files and members toward the size of the job, which decides whether workers start."""
        for source in sources if self._make_pool and not self._pool else ():
            self._bytes_until_pool -= _FILE_OVERHEAD_BYTES
            if isinstance(source, str):
                with suppress(OSError):
                    self._bytes_until_pool -= os.stat(source).st_size
            if self._bytes_until_pool < 0 and self._make_pool:
                self._pool = self._make_pool()
                return

    def calls(self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]) -> Iterator[Order | None]:
        """Make calls in workers if there are any, and yield their orders in turn.

        An order that crashed its worker twice has no result. None is yielded now and then while waiting,
        so that the caller can pass on the parcels that have arrived.
        """
        started: deque[Order] = deque()
        todo = (Order(function, one) for one in arguments)
        while True:
            while len(started) < (self._pool.size if self._pool else 1) and (order := next(todo, None)):
                started.append(order)
                if self._pool:
                    self._pool.submit(order)
                else:
                    order.result, order.is_done = function(*order.arguments), True
            if not started:
                return
            if not started[0].is_done:
                # If the caller has not passed them on, a worker ahead of this call may be waiting for their slots.
                for parcel in self._arrived:
                    parcel.detach()
                self._collect(wait=True)
            yield started.popleft() if started[0].is_done else None

    def settle_ranges(self, listings: list[Listing]) -> ValueRanges:
        """Look at evenly spread pictures of some listings, and read all pictures by what they show."""
        ends = np.cumsum([0, *map(len, listings)])
        count = min(SAMPLE_SIZE, int(ends[-1]))
        files, evidence = [], []
        for position in np.arange(count) * ends[-1] // max(1, count):
            which = int(np.searchsorted(ends, position, "right")) - 1
            source = listings[which].source(int(position - ends[which]))
            if listings[which].in_memory:
                evidence += range_evidence(source, self.plan.rules)
            else:
                files.append((source, self.plan.rules))
        for order in self.calls(range_evidence, files):
            evidence += (order and order.result) or []
        self.plan = replace(
            self.plan, ranges=self.plan.ranges.with_sample(evidence, self._needs_ranges, self.are_indexed)
        )
        return self.plan.ranges

    def parcels(self, listings: Iterable[Listing], list_ahead: bool = True) -> Iterator[Parcel]:
        """Read all pictures, numbering them in the order listed. Each parcel must be released soon.

        With `list_ahead`, listing goes on whenever there is time, and otherwise only when work runs out.
        """
        listings = iter(listings)
        while True:
            while self._arrived:
                yield self._arrived.popleft()
            is_busy = bool(self._pool and self._pool.pending)
            if self._needs_ranges and not is_busy:
                while not self.is_listed and sum(len(one) for one in self._waiting if one.lent) < SAMPLE_SIZE:
                    self._list_more(listings)
                self.settle_ranges([*self._listed, *(one for one in self._waiting if one.lent)])
                self._needs_ranges = []
            has_room = not self._needs_ranges and (not self._pool or self._pool.has_room)
            lists = not (self.is_listed or self._needs_ranges) and (
                (not self._waiting and has_room) or (list_ahead and not any(one.lent for one in self._waiting))
            )
            if lists:
                self._list_more(listings)
            if self._waiting and not self._needs_ranges and (self._waiting[0].in_memory or not self._pool):
                yield from self._read_here()
            else:
                self._hand_out()
            if self._pool and self._pool.pending:
                self._collect(wait=not lists and not self._arrived and not self._can_read_here())
            elif self.is_listed and not (self._waiting or self._arrived):
                return

    def _can_read_here(self) -> bool:
        return bool(self._waiting) and self._waiting[0].in_memory and not self._needs_ranges

    def _list_more(self, listings: Iterator[Listing]) -> None:
        listing = next(listings, None)
        if listing is None:
            self.is_listed = True
        elif len(listing):
            listing.facts["number"] = np.arange(self.count, self.count + len(listing))
            self.count += len(listing)
            self._waiting.append(listing)
            if not listing.in_memory:
                self.weigh(listing.sources)
            if not (listing.lent or self.plan.ranges.sampled):
                self._listed.append(listing)

    def _next_run(self, length: int) -> Listing:
        """Up to `length` files from the front of the queue, or else one listing that cannot be divided."""
        parts: list[Listing] = []
        while length > 0 and self._waiting:
            listing = self._waiting.popleft()
            if listing.in_memory or listing.sequential:
                if not parts:
                    return listing
                self._waiting.appendleft(listing)
                break
            if len(listing) > length:
                self._waiting.appendleft(listing[length:])
            parts.append(listing[:length])
            length -= len(listing)
        return Listing.join(parts)

    def _read_here(self) -> Iterator[Parcel]:
        run, done = self._next_run(_LONGEST_RUN), 0
        for parcel in read_run(run, self.plan, self._host):
            done += len(parcel.finished)
            self._needs_ranges += filter(None, [parcel.needs_ranges])
            yield parcel
        if done < len(run):
            self._waiting.appendleft(run[done:])

    def _hand_out(self) -> None:
        pool = self._pool
        while pool and pool.has_room and self._waiting and not (self._needs_ranges or self._waiting[0].in_memory):
            plan, run = replace(self.plan, **self._worker_plan), self._next_run(self._run_length)
            # A run of unexpectedly large files comes back in part, for other workers to share.
            enough_pixels = math.inf if run.sequential else 2 * _PARCELS_IN_A_RUN * plan.parcel_pixels
            pool.submit(Order(read_run, (run, plan, enough_pixels)))

    def _collect(self, wait: bool) -> None:
        assert self._pool
        for order, answer in self._pool.answers(wait):
            if isinstance(answer, Crash):
                self._recover(order, answer)
            elif answer:
                self._arrived.append(answer)
                self._needs_ranges += filter(None, [answer.needs_ranges])
                run, plan, _ = order.arguments
                order.pixel_count += answer.pixel_count
                if answer.is_last and order.reported:
                    in_a_parcel = plan.parcel_pixels * order.reported / max(1, order.pixel_count)
                    ideal = _PARCELS_IN_A_RUN * (int(in_a_parcel) or in_a_parcel)
                    self._run_length = max(1, min(int(ideal), _LONGEST_RUN, 64 * order.reported))
                if answer.is_last and order.reported < len(run):
                    self._waiting.appendleft(run[order.reported :])

    def _recover(self, order: Order, crash: Crash) -> None:
        """Try a dead worker's order again. The first death may not be the picture's fault, but a second is."""
        assert self._pool
        if order.function is not read_run:
            order.crashes += crash.number is not None
            order.is_done = order.crashes > 1
            if not order.is_done:
                self._pool.submit(order)
            return
        rest = order.arguments[0][order.reported :]
        if crash.number is not None:
            self._crashes[crash.number] += 1
            for position in (
                np.flatnonzero(rest.facts["number"] == crash.number) if self._crashes[crash.number] > 1 else ()
            ):
                rest.sources[position] = ImageError(CRASHED)
        if len(rest):
            self._waiting.appendleft(rest)
