"""The threads that turn parcels of pixels into batches of features."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.methods.base import Extractor
from gpuret.pipeline.assembly import Assembler, Batch, Rows
from gpuret.pipeline.batching import as_rows, in_passes, method_pixels, on_stream
from gpuret.pipeline.parcels import Parcel
from gpuret.pipeline.scheduler import Scheduler
from gpuret.pipeline.tiling import Piece
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.memory import retry_in_parts, working_limit
from gpuret.runtime.tensors import Features, row_bytes
from gpuret.runtime.threads import single_core_pool
from gpuret.sources.listing import Listing

BATCH_BYTES = 32 << 20
"""Of the features in a batch."""


def check_rows(extractor: Extractor, features: Features, count: int) -> None:
    """Raise UsageError unless an extractor has given features for `count` rows."""
    has_rows = isinstance(features, dict) and features and all(x.shape[:1] == (count,) for x in features.values())
    require(has_rows, f"{type(extractor).__name__} must give features with one row for each picture or box, in a dict")


class Stages:
    """Gathers parcels for the extracting threads, and their rows for the assembling one. It must be closed.

    `on_device` and `timed` are those of `extract`.
    """

    def __init__(
        self,
        extractor: Extractor,
        ranges: ValueRanges,
        scheduler: Scheduler,
        resources: Resources,
        on_device: bool,
        timed: bool,
    ) -> None:
        self._extractor, self._gray, self._resources = extractor, ranges.rules.gray or extractor.gray, resources
        self._uploader, self._threads, self._pass_pixels = scheduler.uploader, scheduler.threads, scheduler.pass_pixels
        self._assembler = Assembler(
            extractor, ranges, None if on_device else torch.device("cpu"), self._uploader.stream
        )
        self._most_bytes, self._row_bytes = min(BATCH_BYTES, resources.count("waiting features", 4)), 1 << 12
        self._timed, self._began, self._last_batch = timed, time.monotonic(), time.monotonic()
        self._pieces: list[Piece] = []
        self._pixel_count = self._row_count = 0
        self._finished: list[Listing] = []
        self._rows: list[Future[list[Rows]]] = []
        self._running: deque[Future[list[Rows]]] = deque()
        self._assembling: Future[list[Batch]] | None = None

    def take_alone(self, parcel: Parcel) -> list[Batch]:
        """A job's only parcel leaves nothing to overlap, and is quickest with torch's own threads."""
        return self._assembler.assemble(self._extract(self._uploader.upload(parcel)), [parcel.finished])

    def take(self, parcel: Parcel, at_once: bool) -> Iterator[Batch]:
        """Start on a parcel, and give the batches that are ready. With `at_once`, its own batch is waited for."""
        if self._pixel_count + parcel.pixel_count > self._pass_pixels:
            self._submit()
        self._pieces += self._uploader.upload(parcel)
        self._pixel_count += parcel.pixel_count
        self._row_count += sum(len(piece.origins) for piece in parcel.pieces)
        self._finished.append(parcel.finished)
        if self._uploader.copies:
            parcel.release()
        if parcel.is_borrowed or self._pixel_count >= self._pass_pixels:  # its worker may be waiting for the slot
            self._submit([parcel])
        now = time.monotonic()
        is_due = self._timed and now - self._last_batch > min(60, max(1, (now - self._began) / 4))
        if at_once or is_due or self._row_count * self._row_bytes > self._most_bytes:
            yield from self._end_batch()
        if at_once or (self._assembling and self._assembling.done()):
            yield from self._assembled()

    def finish(self) -> Iterator[Batch]:
        """The batches that are left."""
        yield from self._end_batch()
        yield from self._assembled()

    def close(self) -> None:
        """Leave no thread at work."""
        for rows in self._rows:
            rows.cancel()
        futures: list[Future[Any] | None] = [*self._running, self._assembling]
        wait([future for future in futures if future and not future.cancelled()])

    def _submit(self, parcels: Sequence[Parcel] = ()) -> None:
        if self._pieces:
            self._rows.append(single_core_pool("extract", self._threads).submit(self._extract, self._pieces, parcels))
            self._running.append(self._rows[-1])
        self._pieces, self._pixel_count = [], 0
        while self._running and (self._running[0].done() or len(self._running) > 2 * self._threads):
            self._running.popleft().result()

    def _end_batch(self) -> Iterator[Batch]:
        """The batch before this one is waited for, so that at most two are held."""
        self._submit()
        yield from self._assembled()
        rows, finished = self._rows, self._finished
        self._rows, self._finished, self._row_count, self._last_batch = [], [], 0, time.monotonic()
        self._assembling = single_core_pool("assemble", 1).submit(
            lambda: self._assembler.assemble([one for future in rows for one in future.result()], finished)
        )

    def _assembled(self) -> list[Batch]:
        batches = self._assembling.result() if self._assembling else []
        self._assembling = None
        return batches

    def _extract(self, pieces: list[Piece], parcels: Sequence[Parcel] = ()) -> list[Rows]:
        """The rows of some pieces, a pass at a time. Then the parcels that they lie in are released."""
        found: list[Rows] = []

        def work(some: list[Piece]) -> None:
            features = self._extractor.extract_mixed([method_pixels(piece, self._gray) for piece in some])
            origins = np.concatenate([self._origins(piece) for piece in some])
            check_rows(self._extractor, features, len(origins))
            # A feature may be a view of the pixels, whose memory is about to be reused.
            found.append((origins, {name: value.clone() for name, value in features.items()}))
            self._row_bytes = row_bytes(features) * len(origins) // sum(len(piece.origins) for piece in some)

        def halves(some: list[Piece]) -> list[list[Piece]]:
            count = sum(len(piece.origins) for piece in some)
            if count == 1:
                return []
            self._pass_pixels = min(self._pass_pixels, count // 2 * some[0].row_pixels)
            return in_passes(some, self._pass_pixels)

        try:
            room = self._resources.share("batches") // self._threads
            cudnn = self._resources.device.type == "cuda" and self._extractor.convolves
            with true_float32(cudnn), on_stream(self._uploader.stream), working_limit(room):
                for some in in_passes(as_rows(pieces), self._pass_pixels):
                    retry_in_parts(work, some, halves)
        finally:
            for parcel in parcels:
                parcel.release()
        return found

    def _origins(self, piece: Piece) -> np.ndarray:
        """Those of the rows that the extractor gives for each picture or tile of a piece."""
        if not self._extractor.gives_boxes:
            return piece.origins
        size = piece.pixels.shape[2:4]
        is_whole = (piece.origins["height"] == size[0]).all() and (piece.origins["width"] == size[1]).all()
        require(is_whole, "a picture is too large for a method that gives boxes to take it whole; give --tile")
        boxes = np.asarray(self._extractor.boxes(*size), np.int32)
        require(len(np.unique(boxes[:, :2], axis=0)) == len(boxes), "a method's boxes must have different corners")
        origins = piece.origins.repeat(len(boxes)).reshape(-1, len(boxes))
        origins["left"] += boxes[:, 0]
        origins["top"] += boxes[:, 1]
        origins["width"], origins["height"] = boxes[:, 2], boxes[:, 3]
        return origins.ravel()
