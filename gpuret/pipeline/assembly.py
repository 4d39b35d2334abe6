"""Rows of features in any order -> batches of whole pictures."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.methods.base import Extractor
from gpuret.pipeline.batching import on_stream
from gpuret.pipeline.parcels import ORIGIN
from gpuret.pipeline.parts import pool_parts
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.runtime.progress import log
from gpuret.runtime.tensors import Features, join, length, move, take
from gpuret.sources.listing import Listing
from gpuret.sources.roots import Roots

_NAMED_SKIPS = 20

Rows = tuple[np.ndarray, Features]
"""Origins (N,), and the features (N, ...) of the same rows."""


@dataclass
class Batch:
    """Whole pictures, in the order listed, with their N rows in the order of pages, tops and lefts."""

    pictures: Listing
    origins: np.ndarray
    """(N,) of ORIGIN: each row's picture, page and box."""
    features: Features
    """Each (N, ...); empty if there are no rows."""
    ranges: ValueRanges
    """Those by which all the job's pictures are read."""

    @property
    def errors(self) -> dict[str, str]:
        """Name -> why that picture cannot be used."""
        return {name: error for name, error in zip(self.pictures.names, self.pictures.errors) if error}


class SkipReporter:
    """Warns of the first pictures of a job that cannot be used or, if `strict`, raises ImageError for the first."""

    def __init__(self, roots: Roots, strict: bool) -> None:
        self._roots, self._strict, self._count = roots, strict, 0

    def report(self, errors: dict[str, str]) -> None:
        """Take further names and reasons."""
        for name, reason in islice(errors.items(), max(0, _NAMED_SKIPS - self._count)):
            where = self._roots.locate(name) or f"image {name}"
            if self._strict:
                raise ImageError(f"{where}: {reason}")
            log.warning("skipped %s: %s", where, reason)
        self._count += len(errors)


class Assembler:
    """Makes batches on `device`, or where their rows were made. Rows of unfinished pictures are held back."""

    def __init__(
        self, extractor: Extractor, ranges: ValueRanges, device: torch.device | None, stream: torch.cuda.Stream | None
    ) -> None:
        self._extractor, self._ranges, self._device, self._stream = extractor, ranges, device, stream
        self._held: list[Rows] = []

    def assemble(self, rows: list[Rows], finished: list[Listing]) -> list[Batch]:
        """Take in rows, and give the batch of the pictures that are now finished, if there are any."""
        with true_float32(), on_stream(self._stream):
            self._held += rows
            pictures, batches = Listing.join(finished), []
            if len(pictures):
                pictures = pictures[np.argsort(pictures.facts["number"]).tolist()]
                batches.append(Batch(pictures, *self._rows_of(pictures), self._ranges))
                self._require_finite(batches[0])
            self._held = [(origins, self._moved(features)) for origins, features in self._held]
            return batches

    def _require_finite(self, batch: Batch) -> None:
        """A row with NaN or infinity would be nobody's neighbour, without a word."""
        method = getattr(self._extractor, "name", type(self._extractor).__name__)
        for name, value in batch.features.items():
            # A sum is the quickest look, but it may itself overflow.
            if (value.is_floating_point() or value.is_complex()) and not value.sum().isfinite():
                for row in (~value.isfinite()).reshape(len(value), -1).any(1).nonzero()[:1]:
                    position = np.searchsorted(batch.pictures.facts["number"], batch.origins["number"][int(row)])
                    raise GpuretError(
                        f"{method} gives NaN or infinity for {batch.pictures.names[position]}, in its feature "
                        f"{name!r}; for a network, try --set precision=float32"
                    )

    def _moved(self, rows: Features) -> Features:
        return move(rows, self._device) if self._device else rows

    def _rows_of(self, pictures: Listing) -> Rows:
        parts, numbers = self._held, pictures.facts["number"]
        origins = np.concatenate([np.empty(0, ORIGIN), *(part for part, _ in parts)])
        owners = np.searchsorted(numbers, origins["number"]).clip(max=len(numbers) - 1)
        is_finished = numbers[owners] == origins["number"]
        self._held = []
        if not is_finished.all():
            ends = np.cumsum([len(part) for part, _ in parts])
            for (part, rows), is_open in zip(parts, np.split(~is_finished, ends[:-1])):
                if is_open.all():
                    self._held.append((part, rows))
                elif is_open.any():
                    self._held.append((part[is_open], take(rows, torch.from_numpy(np.flatnonzero(is_open)))))
        is_usable = np.array([error is None for error in pictures.errors])
        kept = np.flatnonzero(is_finished & is_usable[owners])
        where = origins[["number", "page", "top", "left", "part"]][kept]
        order = np.lexsort([where[name] for name in ("part", "left", "top", "page", "number")])
        # A picture that was read again after its worker died gives some rows twice.
        is_first = np.concatenate([[True], where[order][1:] != where[order][:-1]])[: len(order)]
        kept = kept[order[is_first]]
        if not len(kept):
            return origins[kept], {}
        # Rows are joined and ordered where they were made, unless some were held back and have moved already.
        is_one_device = len({value.device for _, rows in parts for value in rows.values()}) == 1
        features = join([rows if is_one_device else self._moved(rows) for _, rows in parts])
        in_order = len(kept) == length(features) and bool((np.diff(kept) == 1).all())
        features = self._moved(features if in_order else take(features, torch.from_numpy(kept)))
        return pool_parts(origins[kept], features, self._extractor.pool)
