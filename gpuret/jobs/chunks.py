"""Rows of features in any order -> chunks of whole pictures."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch

from gpuret.pipeline.batching import on_stream
from gpuret.pipeline.parcels import ORIGIN
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.runtime.progress import log
from gpuret.runtime.tensors import Features, join, length, move, take
from gpuret.sources.folders import Lister
from gpuret.sources.listing import Listing
from gpuret.store.rows import FILE_COLUMNS, RowTable

_NAMED_SKIPS = 20

Rows = tuple[np.ndarray, Features]
"""Origins (N,), and the features (N, ...) of the same rows."""


@dataclass
class Chunk:
    """Whole pictures, in the order listed, with their rows in the order of pages, tops and lefts."""

    pictures: Listing
    """Its sources are None, or for a picture that cannot be used the reason in words."""
    origins: np.ndarray
    """(N,) of ORIGIN."""
    features: Features
    """Each (N, ...); empty if there are no rows."""

    def table(self, tiled: bool) -> RowTable:
        """The pictures that have rows, and these rows, whose slots count from 0."""
        origins, facts = self.origins, self.pictures.facts
        numbers, files = np.unique(origins["number"], return_inverse=True)
        with_rows = np.searchsorted(facts["number"], numbers)
        rows = {
            "file": files,
            "slot": np.arange(len(origins)),
            "page": origins["page"],
            "size": np.stack([origins["picture_height"], origins["picture_width"]], 1),
            "box": np.stack([origins[name] for name in ("left", "top", "width", "height")], 1) if tiled else 0,
        }
        names = [self.pictures.names[position] for position in with_rows.tolist()]
        return RowTable.of(names, {name: facts[name][with_rows] for name in FILE_COLUMNS}, rows, tiled)

    def require_finite(self, method: str) -> None:
        """Raise GpuretError if a feature is NaN or infinite, as its row would be nobody's neighbour without a word."""
        for name, value in self.features.items():
            # A sum is the quickest look, but it may itself overflow.
            if (value.is_floating_point() or value.is_complex()) and not value.sum().isfinite():
                rows = (~value.isfinite()).reshape(len(value), -1).any(1).nonzero()
                if len(rows):
                    place = np.searchsorted(self.pictures.facts["number"], self.origins["number"][int(rows[0])])
                    raise GpuretError(
                        f"{method} gives NaN or infinity for {self.pictures.names[place]}, in its feature {name!r}; "
                        "for a network, try --set precision=float32"
                    )


class SkipReporter:
    """Warns of the first pictures of a job that cannot be used or, if `strict`, raises ImageError for the first."""

    def __init__(self, lister: Lister, strict: bool) -> None:
        self._lister, self._strict, self._count = lister, strict, 0

    def report(self, chunk: Chunk) -> dict[str, str]:
        """Name -> reason, for the chunk's pictures that cannot be used."""
        problems = {name: reason for name, reason in zip(chunk.pictures.names, chunk.pictures.sources) if reason}
        for name, reason in islice(problems.items(), max(0, _NAMED_SKIPS - self._count)):
            where = self._lister.roots.locate(name) or f"image {name}"
            if self._strict:
                raise ImageError(f"{where}: {reason}")
            log.warning("skipped %s: %s", where, reason)
        self._count += len(problems)
        return problems


class Assembler:
    """Calls `deliver` with chunks on `device`, or where they were made. Rows of unfinished pictures are held back."""

    def __init__(
        self, deliver: Callable[[Chunk], None], device: torch.device | None, stream: torch.cuda.Stream | None
    ) -> None:
        self._deliver, self._device, self._stream = deliver, device, stream
        self._held: list[Rows] = []

    def assemble(self, batches: list[list[Rows]], finished: list[Listing]) -> None:
        """Take in rows, and deliver the pictures that are now finished."""
        with true_float32(), on_stream(self._stream):
            self._held += chain.from_iterable(batches)
            pictures = Listing.join(finished)
            if len(pictures):
                self._deliver(self._chunk(pictures[np.argsort(pictures.facts["number"]).tolist()]))
            self._held = [(origins, self._moved(rows)) for origins, rows in self._held]

    def _moved(self, rows: Features) -> Features:
        return move(rows, self._device) if self._device else rows

    def _chunk(self, pictures: Listing) -> Chunk:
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
        is_usable = np.array([reason is None for reason in pictures.sources])
        kept = np.flatnonzero(is_finished & is_usable[owners])
        place = origins[["number", "page", "top", "left"]][kept]
        order = np.lexsort([place[name] for name in ("left", "top", "page", "number")])
        # A picture that was read again after its worker died gives some rows twice.
        is_first = np.concatenate([[True], place[order][1:] != place[order][:-1]])[: len(order)]
        kept = kept[order[is_first]]
        if not len(kept):
            return Chunk(pictures, origins[kept], {})
        # Rows are joined and ordered where they were made, unless some were held back and have moved already.
        is_one_device = len({value.device for _, rows in parts for value in rows.values()}) == 1
        features = join([rows if is_one_device else self._moved(rows) for _, rows in parts])
        in_order = len(kept) == length(features) and bool((np.diff(kept) == 1).all())
        return Chunk(
            pictures, origins[kept], self._moved(features if in_order else take(features, torch.from_numpy(kept)))
        )
