"""The pictures that rows were cut from: their names, their sizes on disk, and cards that show them whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import Box, Range, Rules
from gpuret.queries import Queries
from gpuret.report.hit_table import BOX_COLUMNS
from gpuret.report.overlays import Overlay
from gpuret.report.page import Card
from gpuret.report.thumbnails import View
from gpuret.report.views import RowViews, Shown
from gpuret.runtime.tensors import as_slice, spans
from gpuret.snapshot import Snapshot
from gpuret.sources.objects import Images
from gpuret.sources.opening import Opener, pages_of, reason_for
from gpuret.store.keys import Keys, picture_names
from gpuret.store.rows import RowTable

_ROWS_AT_ONCE = 1 << 16


class _PictureKeys(Keys):
    def take(self, rows: np.ndarray) -> list[str]:
        return picture_names(self.table, rows)


@dataclass(frozen=True)
class _PictureViews:
    of_rows: RowViews

    def __call__(self, rows: np.ndarray) -> list[View]:
        return [View(view.source, view.page) for view in self.of_rows(rows)]

    def paths(self, rows: np.ndarray) -> list[str | None]:
        return self.of_rows.paths(rows)


@dataclass(frozen=True, eq=False)
class Pictures:
    """P pictures with their N rows. Picture i has the rows from `starts[i]` to `starts[i + 1]`.

    In an index each page of a file is a picture. A query is one picture, however many pages it has.
    """

    views: RowViews
    ranges: ValueRanges
    starts: np.ndarray
    skipped: dict[str, str] = field(default_factory=dict)
    """Key -> why that query cannot be used, and is not among the P."""

    @classmethod
    def of_index(cls, now: Snapshot) -> "Pictures":
        """The pictures of an index, in the order of its rows."""
        return cls(RowViews(now.table, now.collection.roots), now.shown.ranges, _page_starts(now.table))

    @classmethod
    def of_queries(
        cls, now: Snapshot, images: Images, value_range: Range | None, **how: Any
    ) -> tuple["Pictures", Queries]:
        """New pictures, read by an index's rules, and their rows' features. `how` is as for `Snapshot.extract`."""
        found = now.extract(images, value_range, **how)
        views = RowViews(found.table, sources=found.sources)
        return cls(views, found.ranges, found.table.first_rows, found.skipped), found

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def table(self) -> RowTable:
        """The rows of these pictures."""
        return self.views.table

    @property
    def rules(self) -> Rules:
        """The rules by which they were cut."""
        return self.ranges.rules

    @cached_property
    def of_row(self) -> np.ndarray:
        """The picture of each row, (N,)."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    @property
    def corners(self) -> np.ndarray:
        """The left and top of each tile as it was cut, (N, 2). Without tiles it is (N, 0)."""
        return self.table.rows["box"][:, :2]

    @cached_property
    def keys(self) -> list[str]:
        """The key of each picture."""
        return picture_names(self.table, self.starts[:-1])

    @cached_property
    def shown(self) -> Shown:
        """For each row, the whole page that it was cut from."""
        return Shown(_PictureKeys(self.table), _PictureViews(self.views), self.ranges)

    @property
    def shown_rows(self) -> Shown:
        """Each row itself, under its own key."""
        return Shown(Keys(self.table), self.views, self.ranges)

    def as_rows(self) -> "Pictures":
        """The same rows, each counted as a picture of its own."""
        return replace(self, starts=np.arange(len(self.table) + 1))

    def as_pages(self) -> "Pictures":
        """The same rows, with each page counted as a picture."""
        return replace(self, starts=_page_starts(self.table))

    def rows_of(self, pictures: np.ndarray) -> np.ndarray:
        """The rows of some pictures, in their order."""
        starts, counts = self.starts[pictures], np.diff(self.starts)[pictures]
        return np.arange(counts.sum()) + (starts - (counts.cumsum() - counts)).repeat(counts)

    def page_rows(self, row: int) -> np.ndarray:
        """The rows that were cut from the same page as this one."""
        picture, pages = self.of_row[row], self.table.rows["page"]
        rows = np.arange(self.starts[picture], self.starts[picture + 1])
        return rows[pages[rows] == pages[row]]

    def size(self, row: int) -> tuple[int, int] | None:
        """The height and width on disk of a row's page. None if only its file could tell, and that is gone."""
        height, width = self.table.rows["size"][row].tolist()
        if height:
            return height, width
        (view,) = self.views(np.array([row]))  # format 1 did not record sizes
        if view.source is None:
            return None
        try:
            with Opener() as opener:
                page = pages_of(opener.open(view.source)[0], self.rules)[view.page]
                height, width = page.decode().pixels.shape[-3:-1]
        except Exception as error:
            reason_for(error, view.source)
            return None
        return height, width

    def boxes(self, rows: np.ndarray) -> np.ndarray | None:
        """The boxes on disk of some rows of one page, (T, 4). None if they depend on a `size` that is unknown."""
        as_cut = self.table.rows["box"][rows]
        if self.table.tiled and not self.rules.max_side:
            return as_cut
        if (size := self.size(rows[0])) is None:
            return None
        if not self.table.tiled:
            return np.array([(0, 0, size[1], size[0])])
        return np.array([self.rules.box_on_disk(box, *size) for box in as_cut.tolist()])

    def card(self, row: int, note: str, detail: str = "", overlay: Overlay | None = None) -> Card:
        """A row's whole page. A tiled one gets the `overlay`, whose heat or classes are those of its `page_rows`."""
        if overlay and self.table.tiled and (size := self.size(row)):
            return Card(
                self.shown, row, note, detail, replace(overlay, size=size, tiles=self.boxes(self.page_rows(row)))
            )
        return Card(self.shown, row, note, detail)


def _page_starts(table: RowTable) -> np.ndarray:
    file, page = table.rows["file"], table.rows["page"]
    later = np.flatnonzero((file[1:] != file[:-1]) | (page[1:] != page[:-1])) + 1
    return np.concatenate([[0], later, [len(file)]]) if len(file) else np.zeros(1, np.int64)


def key_cells(shown: Shown, rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """For each of some rows: its key, its file's path or None, and its tile's box on disk or four Nones."""
    for span in spans(len(rows), _ROWS_AT_ONCE):
        some = rows[as_slice(span)]
        boxes = shown.boxes_at(some)
        cells = np.full((4, len(some)), None) if boxes is None else np.where(boxes < 0, np.array(None), boxes).T
        yield from zip(shown.keys_at(some), shown.paths_at(some), *cells.tolist())


def with_box(record: dict[str, Any]) -> dict[str, Any]:
    """A row's record for JSON, in which the four cells of its box are one list, or None."""
    box = [record[name] for name in BOX_COLUMNS]
    cells = {"box" if name in BOX_COLUMNS else name: cell for name, cell in record.items()}
    return cells | {"box": None if box[0] is None else box}


def enclosing(boxes: np.ndarray | Sequence[Box]) -> Box:
    """The smallest box that holds all of (T, 4) boxes."""
    corners, sides = np.split(np.asarray(boxes), 2, 1)
    (left, top), (right, bottom) = corners.min(0).tolist(), (corners + sides).max(0).tolist()
    return left, top, right - left, bottom - top
