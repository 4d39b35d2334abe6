"""Listings -> parcels: handing out runs of files to workers, or reading them here if the job is small."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuret.methods.base import Extractor
from gpuret.pipeline.batching import Uploader
from gpuret.pipeline.parcels import Parcel
from gpuret.pipeline.pool import Crash, Order, Pool
from gpuret.pipeline.read import Host, ReadPlan, read_run
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import require
from gpuret.sources.archives import ARCHIVE_SUFFIXES, Contents, list_archive
from gpuret.sources.listing import Listing
from gpuret.sources.remote import RemoteFile
from gpuret.sources.source import File

BYTES_PER_PIXEL = 128  # for the temporaries of a pass through the extractor
GPU_PASS_PIXELS = 1 << 26  # hides the launches
GPU_PARCEL_PIXELS = 1 << 22
SLOT_BYTES = 16 << 20  # holds the largest 8-bit piece unless max_area is raised
MAX_WORKERS = 256
SMALL_JOB_BYTES = 24 << 20  # decoding this much takes about as long as starting a worker
_FILE_OVERHEAD_BYTES = 8 << 10
_REQUEST_BYTES = 64 << 10  # a request takes about as long as decoding this much
_PARCELS_IN_A_RUN = 4
_LONGEST_RUN = 2048
CRASHED = "it crashed the decoder twice"


class Scheduler:
    """Divides a job's cores and memory, and reads its pictures in any order. It must be closed.

    `workers` is the number of decoding processes. By default it follows the cores, and a small job starts none.
    """

    def __init__(self, extractor: Extractor, resources: Resources, workers: int | None) -> None:
        in_range = workers is None or (isinstance(workers, int | np.integer) and 0 <= workers <= MAX_WORKERS)
        require(in_range, f"workers={workers} must be from 0 to {MAX_WORKERS}")
        self.uploader = Uploader(resources.device)
        on_gpu = self.uploader.copies
        self.threads = 1 if on_gpu else min(torch.get_num_threads(), resources.cores)
        """Those that extract."""
        self.pass_pixels = min(
            GPU_PASS_PIXELS if on_gpu else extractor.cpu_batch_pixels,
            resources.count("batches", BYTES_PER_PIXEL * self.threads),
        )
        """The most that go through the extractor at once."""
        self.total: int | None = None
        """The number of pictures to read, once all are listed."""
        # A GPU needs two cores to be fed. On a CPU the workers mostly wait for extraction, which has all cores.
        count = workers if workers is not None else min(32, max(1, resources.cores - 2 * on_gpu))
        count = int(count) if os.name == "posix" else 0
        slots = max(3, 1 + 2 * self.threads // max(1, count))
        slot_pixels = min(GPU_PARCEL_PIXELS, resources.count("waiting pixels", 12 * slots * count), self.pass_pixels)
        # A CPU gets its pixels as floats, and never touches the part of a slot that they do not need.
        slot_bytes = SLOT_BYTES if on_gpu else max(SLOT_BYTES, 13 * slot_pixels)
        self._pool_layout = count, slots, slot_bytes, resources.share("decoded files")
        self._packing: dict[str, Any] = {"parcel_pixels": slot_pixels, "parcel_bytes": slot_bytes * 15 // 16}
        self._packing["as_floats"] = not on_gpu
        self._bytes_until_pool = math.inf if not count else SMALL_JOB_BYTES if workers is None else 0
        self._pool: Pool | None = None
        self._host = Host()
        self._waiting: deque[Listing] = deque()
        self._arrived: deque[Parcel] = deque()
        self._crashes: Counter[int] = Counter()
        self._run_length, self._next_number = 1, 0

    def close(self) -> None:
        """End the workers, and close any archive."""
        self._host.opener.close()
        if self._pool:
            self._pool.close()

    def weigh(self, sources: Iterable[object], again_later: bool = False) -> None:
        """Count files and members toward the size of the job, which decides whether workers start."""
        left = self._bytes_until_pool
        for source in sources if not self._pool and left < math.inf else ():
            left -= _FILE_OVERHEAD_BYTES
            if isinstance(source, File):
                with suppress(OSError):
                    left -= os.stat(source.path).st_size
            elif isinstance(source, RemoteFile):
                is_archive = source.path.lower().endswith(ARCHIVE_SUFFIXES)
                left -= _REQUEST_BYTES + (source.size if source.size >= 0 else SMALL_JOB_BYTES * is_archive)
            if left < 0:
                self._pool = Pool(*self._pool_layout, self.uploader.pinned)
                return
        if not again_later:
            self._bytes_until_pool = left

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

    def list_archives(self, archives: Iterable[File | RemoteFile]) -> Iterator[Contents | None]:
        """The contents of each in turn, and None now and then as in `calls`."""

        def arguments() -> Iterator[tuple[File | RemoteFile]]:
            for archive in archives:
                self.weigh([archive])
                yield (archive,)

        for order in self.calls(list_archive, arguments()):
            yield order.result or Contents(problem=CRASHED) if order else None

    def parcels(self, listings: Iterable[Listing], plan: ReadPlan, list_ahead: bool) -> Iterator[Parcel]:
        """Read all pictures, numbering them in the order listed. Each parcel must be released soon.

        With `list_ahead`, listing goes on whenever there is time, and otherwise only when work runs out.
        """
        listings, first_number, self.total = iter(listings), self._next_number, None
        here, in_workers = replace(plan, parcel_pixels=self.pass_pixels), replace(plan, **self._packing)
        while True:
            while self._arrived:
                yield self._arrived.popleft()
            is_idle = not self._waiting and (not self._pool or self._pool.has_room)
            lists = self.total is None and (is_idle or (list_ahead and not any(one.lent for one in self._waiting)))
            if lists and not self._queue(next(listings, None)):
                self.total = self._next_number - first_number
            if self._waiting and (self._waiting[0].in_memory or not self._pool):
                yield from read_run(self._next_run(_LONGEST_RUN), here, self._host)
            else:
                self._hand_out(in_workers)
            if self._pool and self._pool.pending:
                self._collect(wait=not (lists or self._arrived or (self._waiting and self._waiting[0].in_memory)))
            elif self.total is not None and not (self._waiting or self._arrived):
                return

    def _queue(self, listing: Listing | None) -> bool:
        """Returns whether there was one."""
        if listing:
            listing.facts["number"] = np.arange(self._next_number, self._next_number + len(listing))
            self._next_number += len(listing)
            self._waiting.append(listing)
            self.weigh(() if listing.in_memory else listing.sources)
        return listing is not None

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

    def _hand_out(self, plan: ReadPlan) -> None:
        while self._pool and self._pool.has_room and self._waiting and not self._waiting[0].in_memory:
            run = self._next_run(self._run_length)
            # A run of unexpectedly large files comes back in part, for other workers to share.
            enough_pixels = math.inf if run.sequential else 2 * _PARCELS_IN_A_RUN * plan.parcel_pixels
            self._pool.submit(Order(read_run, (run, plan, enough_pixels)))

    def _collect(self, wait: bool) -> None:
        assert self._pool
        for order, answer in self._pool.answers(wait):
            if isinstance(answer, Crash):
                self._recover(order, answer)
            elif answer:
                self._arrived.append(answer)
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
                rest.errors[position] = CRASHED
        if len(rest):
            self._waiting.appendleft(rest)
