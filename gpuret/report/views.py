"""What stands behind a result's rows and queries: their keys, and the pictures to show for them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL.Image import Image

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Box
from gpuret.report.thumbnails import View, thumbnails
from gpuret.sources import urls
from gpuret.sources.archives import ARCHIVE_SUFFIXES
from gpuret.sources.opening import source_at
from gpuret.sources.roots import Roots
from gpuret.sources.source import Source
from gpuret.sources.urls import is_url
from gpuret.store.keys import Keys
from gpuret.store.rows import RowTable


class Views(Protocol):
    """Where N things come from."""

    def __call__(self, positions: np.ndarray, /) -> list[View]:
        """What to draw for those at some positions (K,)."""

    def paths(self, positions: np.ndarray, /) -> list[str | None]:
        """The full path of each that is a file of its own, or a part of one."""


@dataclass(frozen=True)
class Shown:
    """N things that can be named and drawn. `views` gives those at some positions."""

    keys: Sequence[str]
    views: Views
    ranges: ValueRanges
    """With the picture rules, how they are drawn."""

    def __len__(self) -> int:
        return len(self.keys)

    def keys_at(self, positions: np.ndarray) -> list[str]:
        """The keys at some positions (K,)."""
        return self.keys.take(positions) if isinstance(self.keys, Keys) else [self.keys[i] for i in positions.tolist()]

    def paths_at(self, positions: np.ndarray) -> list[str | None]:
        """The full path of the file at each position (K,). None for arrays, members of archives, and plain vectors."""
        return self.views.paths(positions)

    def boxes_at(self, positions: np.ndarray) -> np.ndarray | None:
        """If these are an index's tiles, the boxes on disk of those at some positions, (K, 4). Otherwise None.

        A box is all -1 if its picture was shrunk, and the index is of format 1, which did not record sizes.
        """
        if not (isinstance(self.views, RowViews) and self.views.table.tiled):
            return None
        columns, rules = self.views.table.rows, self.ranges.rules
        boxes = columns["box"][positions].astype(np.int64)
        if rules.max_side:
            for number, (box, size) in enumerate(zip(boxes.tolist(), columns["size"][positions].tolist())):
                boxes[number] = rules.box_on_disk(box, *size) if size[0] else -1
        return boxes

    def thumbnails(self, positions: np.ndarray, side: int) -> list[Image | None]:
        """None where a picture cannot be found."""
        return thumbnails(self.views(positions), self.ranges, side)

    def subset(self, positions: np.ndarray) -> "Shown":
        """The things at some positions (K,)."""
        return Shown(self.keys_at(positions), _Subset(self.views, positions), self.ranges)


@dataclass(frozen=True)
class _Subset:
    views: Views
    positions: np.ndarray

    def __call__(self, which: np.ndarray) -> list[View]:
        return self.views(self.positions[which])

    def paths(self, which: np.ndarray) -> list[str | None]:
        return self.views.paths(self.positions[which])


@dataclass(frozen=True)
class RowViews:
    """The views of a table's rows. Files are found through `roots`, or else are given as `sources`."""

    table: RowTable
    roots: Roots | None = None
    sources: Sequence[Source | None] = ()

    def __call__(self, rows: np.ndarray) -> list[View]:
        columns, remote_stamps = self.table.rows, dict[str, int]()

        @cache
        def source_of(file: int) -> Source | None:
            if self.roots is None:
                return self.sources[file]
            path = self.roots.locate(self.table.names.strings(np.array([file]))[0])
            return source_at(path, remote_stamps) if path else None

        fields = (columns[name][rows].tolist() for name in ("file", "page", "box"))
        return [View(source_of(file), page, tuple(box) or None, True) for file, page, box in zip(*fields)]

    def paths(self, rows: np.ndarray) -> list[str | None]:
        """Where the index has each row's file. An ordinary picture is not looked for, so it may be offline or gone."""
        files, which = np.unique(self.table.rows["file"][rows].astype(np.int64), return_inverse=True)
        if self.roots is None:
            paths = WholeViews(self.sources).paths(files)
        else:
            stamps, digests = (self.table.files[name][files] for name in ("stamp", "digest"))
            were_read = (stamps != 0) & (stamps != digests)  # an array has no stamp, and a vector's is its digest
            paths = _located(self.roots, self.table.names.strings(files), were_read.tolist())
        return [paths[number] for number in which.tolist()]


def _located(roots: Roots, names: list[str], were_read: list[bool]) -> list[str | None]:
    """The path of each name. What was not read from a file, such as a vector, may still be named after a picture."""

    @cache
    def start_of(folder: str) -> str | None:
        found = roots.locate(folder)
        holders = (Path(found), *Path(found).parents) if found else ()
        if not found or any(one.name.lower().endswith(ARCHIVE_SUFFIXES) and not one.is_dir() for one in holders):
            return None
        return found.rstrip("/") + "/" if is_url(found) else os.path.join(os.path.normpath(found), "")

    def path(name: str, was_read: bool) -> str | None:
        folder, slash, base = name.rpartition("/")
        is_picture = base.lower().endswith(PICTURE_SUFFIXES)
        if not (was_read or is_picture) or not (start := start_of(folder + slash)):
            return None
        if is_url(start):  # a name that ends in the hash of a query is no URL
            return None if re.search(r"~[0-9a-f]{16}$", base) else urls.join(start, base)
        return start + base if (was_read and is_picture) or os.path.isfile(start + base) else None

    return list(map(path, names, were_read))


@dataclass(frozen=True)
class WholeViews:
    """The views of whole pictures, or of the same box in each."""

    sources: Sequence[Source | None]
    box: Box | None = None

    def __call__(self, which: np.ndarray) -> list[View]:
        return [View(self.sources[i], box=self.box) for i in which.tolist()]

    def paths(self, which: np.ndarray) -> list[str | None]:
        """The full path of each source that is a file."""
        return [one.location if (one := self.sources[i]) else None for i in which.tolist()]
