"""What stands behind a result's rows and queries: their keys, and the pictures to show for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL.Image import Image

from gpuret.ingest.opening import source_at
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Box
from gpuret.ingest.thumbnails import ThumbnailSource, View
from gpuret.store.keys import Keys
from gpuret.store.rows import RowTable


@dataclass(frozen=True)
class Shown:
    """N things that can be named and drawn. `views` gives those at some positions."""

    keys: Sequence[str]
    views: Callable[[np.ndarray], list[View]]
    source: ThumbnailSource

    def __len__(self) -> int:
        return len(self.keys)

    def keys_at(self, positions: np.ndarray) -> list[str]:
        """The keys at some positions (K,)."""
        return self.keys.take(positions) if isinstance(self.keys, Keys) else [self.keys[i] for i in positions.tolist()]

    def thumbnails(self, positions: np.ndarray, side: int) -> list[Image | None]:
        """None where a picture cannot be found."""
        return self.source.thumbnails(self.views(positions), side)

    def subset(self, positions: np.ndarray) -> "Shown":
        """The things at some positions (K,)."""
        return Shown(self.keys_at(positions), _Subset(self.views, positions), self.source)


@dataclass(frozen=True)
class _Subset:
    views: Callable[[np.ndarray], list[View]]
    positions: np.ndarray

    def __call__(self, which: np.ndarray) -> list[View]:
        return self.views(self.positions[which])


@dataclass(frozen=True)
class RowViews:
    """The views of a table's rows. Files are found through `roots`, or else are given as `sources`."""

    table: RowTable
    roots: Roots | None = None
    sources: Sequence[Any] = ()

    def __call__(self, rows: np.ndarray) -> list[View]:
        columns = self.table.rows

        @cache
        def source_of(file: int) -> Any:
            if self.roots is None:
                return self.sources[file]
            path = self.roots.locate(self.table.names.strings(np.array([file]))[0])
            return path and source_at(path)

        fields = (columns[name][rows].tolist() for name in ("file", "page", "box"))
        return [View(source_of(file), page, tuple(box) or None, True) for file, page, box in zip(*fields)]


@dataclass(frozen=True)
class WholeViews:
    """The views of whole pictures, or of the same box in each."""

    sources: Sequence[Any]
    box: Box | None = None

    def __call__(self, which: np.ndarray) -> list[View]:
        return [View(self.sources[i], box=self.box) for i in which.tolist()]
