"""Keys, made from the row table when they are asked for.

A key is a file's name, then `#page2` and so on for the pages after the first, then a tile's `#top,left`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from gpuret.runtime.errors import UsageError, require
from gpuret.store.rows import RowTable

_CORNER = re.compile(r"(.*)#(0|[1-9][0-9]{0,8}),(0|[1-9][0-9]{0,8})", re.DOTALL)
_PAGE = re.compile(r"(.*)#page([2-9]|[1-9][0-9]{1,8})", re.DOTALL)
_STEP = 1 << 16


def picture_names(table: RowTable, rows: np.ndarray) -> list[str]:
    """The picture that each of some rows shows: its key without a tile's corner."""
    files, which = np.unique(table.rows["file"][rows], return_inverse=True)
    distinct = table.names.strings(files.astype(np.int64))
    names = [distinct[i] for i in which.tolist()]
    pages = table.rows["page"][rows]
    for i in np.flatnonzero(pages).tolist():
        names[i] += f"#page{pages[i] + 1}"
    return names


class Keys(Sequence[str]):
    """The keys of a table's rows, as a list that holds none of them."""

    def __init__(self, table: RowTable) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> list[str]: ...
    def __getitem__(self, row: int | slice) -> str | list[str]:
        rows = range(len(self))[row]
        return self.take(np.array(rows, np.int64)) if isinstance(rows, range) else self.take(np.array([rows]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _STEP):
            yield from self.take(np.arange(start, min(start + _STEP, len(self))))

    def take(self, rows: np.ndarray) -> list[str]:
        """The keys of some rows."""
        names = picture_names(self.table, rows)
        if not self.table.tiled:
            return names
        lefts, tops = self.table.rows["box"][rows, :2].T.tolist()
        return [f"{name}#{top},{left}" for name, top, left in zip(names, tops, lefts)]

    def rows(self, keys: Sequence[str]) -> np.ndarray:
        """The row of each key, (K,). Raises UsageError for one that is no row's."""
        found = self.find(keys)
        for position in np.flatnonzero(found < 0)[:1]:
            tiles = self.picture_rows(keys[position])
            hint = f"; add a tile's corner, as in {self[int(tiles[0])]!r}" if len(tiles) else ""
            raise UsageError(f"key {keys[position]!r} is not in the index{hint}")
        return found

    def find(self, keys: Sequence[str]) -> np.ndarray:
        """The row of each key, (K,), or -1."""
        table, found = self.table, np.full(len(keys), -1)
        if table.tiled:
            tiles = [_CORNER.fullmatch(str(key)) for key in keys]
            pictures = [tile[1] if tile else "" for tile in tiles]
        else:
            pictures = list(map(str, keys))
        wanted: dict[str, list[int]] = {}
        for position, picture in enumerate(pictures):
            wanted.setdefault(picture, []).append(position)
        for positions, rows in zip(wanted.values(), self._rows_of_pictures(list(wanted))):
            if not table.tiled:
                found[positions] = rows[0] if rows else -1
                continue
            row_at = dict(zip(map(tuple, table.rows["box"][rows.start : rows.stop, :2].tolist()), rows))
            for position in positions:
                if tile := tiles[position]:
                    found[position] = row_at.get((int(tile[3]), int(tile[2])), -1)
        return found

    def picture_rows(self, picture: str) -> range:
        """The rows of one picture: a file's first page, or the page that its suffix names."""
        return self._rows_of_pictures([str(picture)])[0]

    def named_rows(self, names: Iterable[str]) -> np.ndarray:
        """The rows to remove for some keys, where a file's or a page's name stands for all its rows.

        So does a folder's name with a slash at its end. Raises UsageError for a name that is not in the index.
        """
        names = list(map(str, names))
        files, rows = self.table.names.find(names), self.find(names)
        found = [self.table.rows_of(files[files >= 0]), rows[(files < 0) & (rows >= 0)]]
        others = [names[position] for position in np.flatnonzero((files < 0) & (rows < 0))]
        for name, page in zip(others, self._rows_of_pictures(others)):
            below = self.table.rows_of(self.table.names.below(name.removesuffix("/"))) if not page else ()
            hint = "; end a folder's name with / to remove all below it" * bool(len(below))
            found.append(np.array(below if name.endswith("/") else page, np.int64))
            require(len(found[-1]), f"key {name!r} is not in the index, so nothing was removed{hint}")
        return np.unique(np.concatenate(found))

    def _rows_of_pictures(self, pictures: list[str]) -> list[range]:
        table = self.table
        files, pages = table.names.find(pictures), np.zeros(len(pictures), np.int32)
        later = {i: page for i in np.flatnonzero(files < 0).tolist() if (page := _PAGE.fullmatch(pictures[i]))}
        files[list(later)] = table.names.find([page[1] for page in later.values()])
        pages[list(later)] = [int(page[2]) - 1 for page in later.values()]
        bounds = (
            np.searchsorted(table.rows["file"], files.clip(0).astype(np.uint32), side) for side in ("left", "right")
        )
        found = []
        for file, page, first, stop in zip(files.tolist(), pages, *(bound.tolist() for bound in bounds)):
            start, end = first + np.searchsorted(table.rows["page"][first:stop], [page, page + 1])
            found.append(range(start, end) if file >= 0 else range(0))
        return found
