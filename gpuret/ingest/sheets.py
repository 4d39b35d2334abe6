"""Lists as people type them and spreadsheets save them, and CSV that a spreadsheet opens safely."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import size_text

MAX_BYTES = 1 << 30
MAX_LINE = 1 << 16
PATH_HEADINGS = ("key", "path", "filepath", "file", "filename", "image", "imagepath", "name")
_WHOLE_LINE = "\0"
_DELIMITERS = (",", ";", "\t", "|", _WHOLE_LINE)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = tuple[int, list[str]]


@dataclass
class Sheet:
    column: int
    """The column that names pictures."""
    headings: list[str]
    """Lower-case letters and digits of the header row; empty if there is none."""
    rows: Iterator[Row]
    """Line numbers and cells, from the first row that names a picture."""


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        while line := file.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise GpuretError(f"{path} has a line of over {MAX_LINE} characters; is it a list?")
            if "\0" in line:
                raise UnicodeError
            yield line


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        for cells in reader:
            cells = [_unescaped(cell.strip()) for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except UnicodeError:
        raise GpuretError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise GpuretError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS) else cell


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def read_sheet(path: Path, likeness: Callable[[str], float]) -> Sheet:
    """Find the delimiter and the column whose cells look most like pictures, by `likeness` (0: not at all)."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise GpuretError(f"{path} is {size_text(size)}, over the limit of 1 GiB for a list; split it")
    votes: Counter[tuple[str, int]] = Counter()
    for reach in (200, None):  # a label list may begin with many rows about other pictures
        for delimiter in _DELIMITERS:
            for _, cells in islice(_rows(path, delimiter), reach):
                for column, cell in enumerate(cells):
                    if cell and (score := likeness(cell)):
                        votes[delimiter, column] += round(10 * score)
        if votes:
            break
    else:
        raise GpuretError(f"{path} names none of the pictures; give a column of their paths or keys")
    (delimiter, column), best = votes.most_common(1)[0]
    above = []
    for _, cells in _rows(path, delimiter):
        if cell_at(cells, column) and likeness(cells[column]):
            break
        above.append([re.sub(r"[\W_]", "", cell.lower()) for cell in cells])
    named = [cells for cells in above if cell_at(cells, column) in PATH_HEADINGS]
    headings = (named or [cells for cells in above[:5] if sum(map(bool, cells)) > 1] or [[]])[0]
    rivals = [c for (d, c), count in votes.items() if d == delimiter and count == best]
    if len(rivals) > 1:
        chosen = [c for name in PATH_HEADINGS for c in rivals if cell_at(headings, c) == name]
        if not chosen:
            raise GpuretError(f"{path} has several columns of pictures; head the one to use 'path'")
        column = chosen[0]
    return Sheet(column, headings, islice(_rows(path, delimiter), len(above), None))


def write_csv(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, putting an apostrophe before any text that a spreadsheet would run as a formula."""
    writer = csv.writer(file)
    writer.writerow(header)
    for row in rows:
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(_FORMULA_STARTS) else c for c in row)
