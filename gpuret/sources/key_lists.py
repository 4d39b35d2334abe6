"""The keys of imported vectors, from a sequence or from a list as people save it."""

import json
import os
import re
from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import GpuretError, UsageError, require
from gpuret.sources.tables import (
    DELIMITERS,
    PATH_HEADINGS,
    SAMPLE_ROWS,
    WHOLE_LINE,
    cell_at,
    plain_heading,
    read_sheet,
    text_rows,
)

_HEADINGS = [heading + ending for heading in PATH_HEADINGS for ending in ("", "s")]
_TITLE_ROWS = 6
_PAGE_AND_CORNER = re.compile(r"(#page\d+)?(#\d+,\d+)?\Z")


def read_keys(keys: Any, count: int) -> list[str]:
    """`count` keys, from texts, paths or whole numbers, or from a .txt, .csv, .json or .npy file of them.

    Raises GpuretError if there are more or fewer, or the file could be read in two ways.
    """
    if isinstance(keys, str | os.PathLike):
        return _from_file(Path(keys), count)
    require(
        isinstance(keys, Iterable) and not isinstance(keys, set | dict), "keys must be a list, in the vectors' order"
    )
    names = [key if type(key) is str else _as_text(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)]
    require(len(names) == count, f"there are {len(names):,} keys for {count:,} vectors; give one for each")
    return names


def _as_text(key: Any) -> str:
    if type(key) is int:
        return str(key)
    if isinstance(key, bytes | os.PathLike):
        return os.fsdecode(key)
    require(isinstance(key, str | Integral), f"key {key!r} is not a text or a whole number")
    return str(key)


def _from_file(path: Path, count: int) -> list[str]:
    require(path.is_file(), f"keys {str(path)!r} is not an existing file; give a list with a key for each vector")
    suffix = path.suffix.lower()
    if suffix in (".npy", ".json"):
        try:
            listed = np.load(path, allow_pickle=False) if suffix == ".npy" else json.loads(path.read_bytes())
        except (ValueError, EOFError) as error:
            raise GpuretError(f"{path} cannot be read ({error}); save the keys as text, one on each line") from None
        require(isinstance(listed, list) or np.ndim(listed) == 1, f"{path} must hold one list of keys")
        return read_keys(listed, count)
    heading, keys = _headed_column(path)
    if not (heading.startswith("key") or any(map(_names_picture, keys[:1]))):  # file names come before a mere "id"
        keys = _picture_names(path) or (keys if heading else _only_column(path))
    if len(keys) != count:
        start = f", starting with {keys[0]!r}" if keys else ""
        raise UsageError(
            f"{path} gives {len(keys):,} keys for {count:,} vectors{start}; list one for each, under the heading 'key'"
        )
    if "" in keys:
        raise UsageError(f"{path} has no key for vector {keys.index('')} (counting from 0); fill it in")
    return keys


def _names_picture(cell: str) -> bool:
    return _PAGE_AND_CORNER.sub("", cell, 1).lower().endswith(PICTURE_SUFFIXES)


def _sample(path: Path, delimiter: str) -> list[list[str]]:
    return [cells for _, cells in islice(text_rows(path, delimiter), SAMPLE_ROWS)]


def _column(path: Path, delimiter: str, column: int = 0, skip: int = 0) -> list[str]:
    return [cell_at(cells, column) for _, cells in islice(text_rows(path, delimiter), skip, None)]


def _is_plain_text(path: Path) -> bool:
    return path.suffix.lower() not in (".csv", ".tsv")


def _picture_names(path: Path) -> list[str] | None:
    """The column of file names, found as in any other list of pictures. None if most rows have no such name."""
    if _is_plain_text(path) and all(_names_picture(cells[0]) for cells in _sample(path, WHOLE_LINE)):
        return _column(path, WHOLE_LINE)  # a comma or a space is part of the name
    samples = (_sample(path, delimiter) for delimiter in (*DELIMITERS, " "))
    if not any(2 * sum(any(map(_names_picture, cells)) for cells in rows) > len(rows) for rows in samples):
        return None
    sheet = read_sheet(path, lambda cell: 0.1 * _names_picture(cell))
    return [cell_at(cells, sheet.column) for _, cells in sheet.rows]


def _headed_column(path: Path) -> tuple[str, list[str]]:
    """The heading and the cells of a column that one of the first rows heads as keys. Both are empty without one."""
    for delimiter in DELIMITERS:
        rows = _sample(path, delimiter)
        for number, cells in enumerate(rows[:_TITLE_ROWS]):
            headings = list(map(plain_heading, cells))
            # Without its own delimiter, a header such as "key;" also reads as a single heading.
            is_split = not any(mark in cell for cell in cells for mark in DELIMITERS)
            if is_split and (name := next((name for name in _HEADINGS if name in headings), None)):
                return name, _column(
                    path, delimiter if len(cells) > 1 else WHOLE_LINE, headings.index(name), number + 1
                )
    return "", []


def _only_column(path: Path) -> list[str]:
    """Whole lines, unless every row of a table has several cells."""
    for delimiter in ("\t",) if _is_plain_text(path) else DELIMITERS:
        rows = _sample(path, delimiter)
        if rows and all(len(cells) > 1 for cells in rows):
            filled = {column for cells in rows for column, cell in enumerate(cells) if cell}
            require(len(filled) == 1, f"{path} has {len(filled)} columns; head the one to use 'key'")
            return _column(path, delimiter, filled.pop())
    return _column(path, WHOLE_LINE)
