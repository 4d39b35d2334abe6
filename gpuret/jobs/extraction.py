"""Listings -> chunks of features: the one way in for indexing, queries, tuning and diagnosis.

Four stages overlap. Worker processes decode; the calling thread lists files and copies pixels to the device;
one thread for a GPU, or one for each core of a CPU, extracts; and one more thread delivers the chunks.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Box, Rules
from gpuret.jobs.chunks import Assembler, Chunk, Rows
from gpuret.methods.base import Extractor
from gpuret.pipeline.batching import Uploader, as_rows, in_batches, method_pixels, on_stream
from gpuret.pipeline.parcels import Parcel, Stack
from gpuret.pipeline.pool import Pool
from gpuret.pipeline.read import ReadPlan
from gpuret.pipeline.scheduler import Reader
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.memory import retry_in_parts, working_limit
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, row_bytes
from gpuret.runtime.threads import single_core_pool
from gpuret.sources.listing import Listing

BYTES_PER_PIXEL = 128  # for a batch's temporaries
GPU_BATCH_PIXELS = 1 << 26  # hides the launches
GPU_PARCEL_PIXELS = 1 << 22
SLOT_BYTES = 16 << 20  # holds the largest 8-bit piece under the default max_area
CHUNK_BYTES = 32 << 20
MAX_WORKERS = 256
_CPU = torch.device("cpu")


class Extraction:
    """One job's readers and threads. It must be closed.

    `workers` is the number of decoding processes; by default it follows the cores, and a small job starts none.
    """

    def __init__(
        self,
        extractor: Extractor,
        rules: Rules,
        ranges: ValueRanges,
        resources: Resources,
        workers: int | None = None,
        box: Box | None = None,
    ) -> None:
        in_range = workers is None or (isinstance(workers, int | np.integer) and 0 <= workers <= MAX_WORKERS)
        require(in_range, f"workers={workers} must be from 0 to {MAX_WORKERS}")
        self._extractor, self._gray, self._resources = extractor, rules.gray or extractor.gray, resources
        self._uploader = Uploader(resources.device)
        on_gpu = self._uploader.copies
        self._threads = 1 if on_gpu else min(torch.get_num_threads(), resources.cores)
        self._batch_pixels = min(
            GPU_BATCH_PIXELS if on_gpu else extractor.cpu_batch_pixels,
            resources.count("batches", BYTES_PER_PIXEL * self._threads),
        )
        # A GPU needs two cores to be fed. On a CPU the workers mostly wait for extraction, which has all cores.
        count = workers if workers is not None else min(32, max(1, resources.cores - 2 * on_gpu))
        count = int(count) if os.name == "posix" else 0
        slots = max(3, 1 + 2 * self._threads // max(1, count))
        slot_pixels = min(GPU_PARCEL_PIXELS, resources.count("waiting pixels", 12 * slots * count), self._batch_pixels)
        # A CPU gets its pixels as floats, and never touches the part of a slot that they do not need.
        slot_bytes = SLOT_BYTES if on_gpu else max(SLOT_BYTES, 13 * slot_pixels)

        def make_pool() -> Pool:
            return Pool(count, slots, slot_bytes, resources.share("decoded files"), self._uploader.pinned)

        plan = ReadPlan(rules, ranges, extractor.min_side, self._batch_pixels, box=box, framings=extractor.framings)
        in_workers = {"parcel_pixels": slot_pixels, "parcel_bytes": slot_bytes * 15 // 16, "as_floats": not on_gpu}
        self.reader = Reader(plan, in_workers, make_pool if count else None, eager=workers is not None)
        self._row_bytes = 1 << 12

    def close(self) -> None:
        """End the workers."""
        self.reader.close()

    def run(
        self,
        listings: Iterable[Listing],
        deliver: Callable[[Chunk], None],
        *,
        on_device: bool = False,
        timed: bool = False,
        stop_at_problem: bool = False,
        share: int | None = None,
        quiet: bool = False,
    ) -> None:
        """Read and describe all pictures, and call `deliver` with one chunk after another, in any thread.

        Features come on the CPU, or if `on_device` stay where they were made. With `timed`, a chunk is also
        delivered after a second, and then at intervals of up to a minute; with `stop_at_problem`, as soon as a
        picture cannot be used. `share` is the number of pictures expected from listings that are claimed
        from a team, and so must not be taken before they are needed.
        """

        def deliver_if_finite(chunk: Chunk) -> None:
            chunk.require_finite(getattr(self._extractor, "name", type(self._extractor).__name__))
            deliver(chunk)

        assembler = Assembler(deliver_if_finite, None if on_device else _CPU, self._uploader.stream)
        parcels = self.reader.parcels(listings, list_ahead=share is None)
        first = list(islice(parcels, 1))
        if first and not first[0].is_borrowed:
            first += islice(parcels, 1)
        if len(first) == 1 and not first[0].is_borrowed:
            # One batch leaves nothing to overlap, and is quickest with torch's own threads.
            assembler.assemble([self._extract(self._uploader.upload(first[0]), [])], [first[0].finished])
            return
        stages = _Stages(self, assembler)
        began = last_delivery = time.monotonic()
        chunk_bytes = min(CHUNK_BYTES, self._resources.count("waiting features", 4))
        try:
            with progress("reading", share, "images", quiet) as bar:
                for parcel in chain(first, parcels):
                    stages.take(parcel)
                    now = time.monotonic()
                    is_due = timed and now - last_delivery > min(60, max(1, (now - began) / 4))
                    has_problem = stop_at_problem and any(parcel.finished.sources)
                    if is_due or has_problem or stages.rows * self._row_bytes > chunk_bytes:
                        stages.deliver(wait_for_it=has_problem)
                        last_delivery = now
                    if share is None and self.reader.is_listed:
                        bar.total = self.reader.count
                    bar.update(len(parcel.finished))
                stages.deliver(wait_for_it=True)
        finally:
            stages.stop()

    def _extract(self, stacks: list[Stack], borrowed: Sequence[Parcel]) -> list[Rows]:
        """The rows of some stacks, a batch at a time. Then the parcels that they lie in are released."""
        found: list[Rows] = []

        def work(batch: list[Stack]) -> None:
            features = self._extractor.extract_mixed([method_pixels(stack, self._gray) for stack in batch])
            origins = np.concatenate([stack.origins for stack in batch])
            check_rows(self._extractor, features, len(origins))
            # A feature may be a view of the pixels, whose memory is about to be reused.
            found.append((origins, {name: value.clone() for name, value in features.items()}))
            self._row_bytes = row_bytes(features)

        def halves(batch: list[Stack]) -> list[list[Stack]]:
            count = sum(len(stack.origins) for stack in batch)
            if count == 1:
                return []
            self._batch_pixels = min(self._batch_pixels, count // 2 * batch[0].row_pixels)
            return in_batches(batch, self._batch_pixels)

        try:
            room = self._resources.share("batches") // self._threads
            cudnn = self._resources.device.type == "cuda" and self._extractor.convolves
            with true_float32(cudnn), on_stream(self._uploader.stream), working_limit(room):
                for batch in in_batches(as_rows(stacks), self._batch_pixels):
                    retry_in_parts(work, batch, halves)
        finally:
            for parcel in borrowed:
                parcel.release()
        return found


def check_rows(extractor: Extractor, features: Features, count: int) -> None:
    """Raise UsageError unless an extractor has given features for `count` pictures."""
    has_rows = isinstance(features, dict) and features and all(x.shape[:1] == (count,) for x in features.values())
    require(has_rows, f"{type(extractor).__name__} must give features with one row for each picture, in a dict")


class _Stages:
    """Gathers parcels into batches for the extracting threads, and their results into chunks for the writing one."""

    def __init__(self, job: Extraction, assembler: Assembler) -> None:
        self._job, self._assembler = job, assembler
        self._extracting = single_core_pool("extract", job._threads)
        self._writing = single_core_pool("write", 1)
        self._stacks: list[Stack] = []
        self._pixel_count = self.rows = 0
        self._finished: list[Listing] = []
        self._batches: list[Future[list[Rows]]] = []
        self._running: deque[Future[list[Rows]]] = deque()
        self._delivery: Future[None] | None = None

    def take(self, parcel: Parcel) -> None:
        uploader, most = self._job._uploader, self._job._batch_pixels
        if self._pixel_count + parcel.pixel_count > most:
            self._submit()
        self._stacks += uploader.upload(parcel)
        self._pixel_count += parcel.pixel_count
        self._finished.append(parcel.finished)
        self.rows += sum(len(stack.origins) for stack in parcel.stacks)
        if uploader.copies:
            parcel.release()
        if parcel.is_borrowed and not uploader.copies:
            self._submit([parcel])  # its worker may be waiting for the slot
        elif self._pixel_count >= most:
            self._submit()
        if self._delivery and self._delivery.done():
            self._delivery.result()

    def _submit(self, borrowed: Sequence[Parcel] = ()) -> None:
        if self._stacks:
            self._batches.append(self._extracting.submit(self._job._extract, self._stacks, borrowed))
            self._running.append(self._batches[-1])
        self._stacks, self._pixel_count = [], 0
        while self._running and (self._running[0].done() or len(self._running) > 2 * self._job._threads):
            self._running.popleft().result()

    def deliver(self, wait_for_it: bool) -> None:
        """End the chunk here. The one before it is waited for, so that at most two are held."""
        self._submit()
        if self._delivery:
            self._delivery.result()
        batches, finished = self._batches, self._finished
        self._batches, self._finished, self.rows = [], [], 0
        self._delivery = self._writing.submit(lambda: self._assembler.assemble([b.result() for b in batches], finished))
        if wait_for_it:
            self._delivery.result()

    def stop(self) -> None:
        """Leave no thread at work, and let a chunk that is on its way be delivered."""
        for batch in self._batches:
            batch.cancel()
        futures: list[Future[Any] | None] = [*self._running, self._delivery]
        wait([future for future in futures if future and not future.cancelled()])
