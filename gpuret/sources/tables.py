"""Lists of pictures as people type them and spreadsheets save them.

The csv module parses them, and proposes a dialect. Its guess fails on title rows, single columns and decimal
commas, so the dialect that counts is the one that gives a column of pictures.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path

from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import size_text

MAX_BYTES = 1 << 30
MAX_LINE = 1 << 16
PATH_HEADINGS = (
    "key",
    "path",
    "filepath",
    "file",
    "filename",
    "image",
    "imagepath",
    "imagename",
    "imageid",
    "name",
    "id",
)
STEM_LIKENESS = 0.4
"""That of a name without its suffix: under half, so that a column of whole names wins outright."""
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that starts so, unless an apostrophe comes first."""

WHOLE_LINE = "\0"
"""As a delimiter, it leaves each line one cell."""
DELIMITERS = (",", ";", "\t", "|")
_USUAL_DELIMITERS = (*DELIMITERS, WHOLE_LINE, " ")  # of two that do equally well, the earlier counts
_VAGUE_HEADINGS = ("key", "name", "id")
SAMPLE_ROWS = 200
_EXISTING = 0.25  # the least likeness of a cell that names something real
_NOT_UTF8 = re.compile("[\udc80-\udcff]")

Row = tuple[int, list[str]]
Dialect = tuple[str, str]
"""A delimiter and a quote."""
Likeness = Callable[[str], float]
"""How surely a cell names a picture: 1 if it does, under 0.25 if it only looks like a name, 0 if not at all."""


@dataclass
class Sheet:
    """A list whose column of pictures has been found."""

    column: int
    """The column that names pictures."""
    headings: list[str]
    """Lower-case letters and digits of the header row; empty if there is none."""
    rows: Iterator[Row]
    """Line numbers and cells, from the first row that names a picture."""


def read_sheet(path: Path, likeness: Likeness) -> Sheet:
    """Find the dialect and the column whose cells look most like pictures. Raises GpuretError if that is unclear."""
    dialect, scores = _best_dialect(path, likeness)
    above = []
    for _, cells in _rows(path, dialect):
        if any(cell_at(cells, column) and likeness(cells[column]) for column in scores):
            break
        above.append(list(map(plain_heading, cells)))
    named = [cells for cells in above if any(cell_at(cells, column) in PATH_HEADINGS for column in scores)]
    headings = (named or [cells for cells in above[:5] if sum(map(bool, cells)) > 1] or [[]])[0]
    column = _picture_column(path, scores, headings)
    rows = _checked(path, _rows(path, dialect), likeness)
    return Sheet(
        column, headings, dropwhile(lambda row: not ((name := cell_at(row[1], column)) and likeness(name)), rows)
    )


def text_rows(path: Path, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, for a known delimiter. Raises GpuretError if they are not UTF-8."""
    return _checked(path, _rows(path, (delimiter, '"')), lambda cell: 0)


def plain_heading(cell: str) -> str:
    """A heading's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", cell.lower())


def cell_at(cells: list[str], column: int) -> str:
    """A row's cell, which is empty if the row is too short."""
    return cells[column] if column < len(cells) else ""


def _best_dialect(path: Path, likeness: Likeness) -> tuple[Dialect, dict[int, list[float]]]:
    """The dialect, and for each column that names any picture the likeness of its different cells."""
    dialects = dict.fromkeys([*((delimiter, '"') for delimiter in _USUAL_DELIMITERS), *_sniffed(path)])
    for reach in (SAMPLE_ROWS, None):  # a label list may begin with many rows about other pictures
        found = {dialect: _column_scores(islice(_rows(path, dialect), reach), likeness) for dialect in dialects}
        best = max(found, key=lambda dialect: max(map(sum, found[dialect].values()), default=0))
        if found[best]:
            return best, found[best]
    if any(map(_NOT_UTF8.search, _lines(path))):
        raise _not_utf8(path)
    raise GpuretError(f"{path} names none of the pictures; give a column of their paths or keys")


def _sniffed(path: Path) -> list[Dialect]:
    """The csv module's guess, if it has one, from some lines that are likely to be past any title."""
    lines = [line.strip()[:400] for line in islice(_lines(path), SAMPLE_ROWS) if line.strip()]
    try:
        dialect = csv.Sniffer().sniff("\n".join(lines[len(lines) // 2 :][:10]), ",;\t|: ")
    except csv.Error:
        return []
    return [(dialect.delimiter, dialect.quotechar or '"')]


def _column_scores(rows: Iterator[Row], likeness: Likeness) -> dict[int, list[float]]:
    """A cell that repeats counts once, so that labels 0 and 1 do not pass for the pictures 0.png and 1.png."""
    scores: dict[int, dict[str, float]] = defaultdict(dict)
    for _, cells in rows:
        for column, cell in enumerate(cells):
            if cell and (score := likeness(cell)):
                scores[column][cell] = score
    return {column: list(cells.values()) for column, cells in scores.items()}


def _picture_column(path: Path, scores: dict[int, list[float]], headings: list[str]) -> int:
    best = max(scores, key=lambda column: sum(scores[column]))
    headed = [column for name in PATH_HEADINGS for column, heading in enumerate(headings) if heading == name]
    rivals = [column for column in scores if sum(scores[column]) > sum(scores[best]) / 2]
    unclear = len(rivals) > 1
    # A table of hits may name fewer pictures than queries.
    rivals += [one for one in scores if cell_at(headings, one) == "path" and max(scores[one]) >= max(scores[best])]
    if max(scores[best]) == STEM_LIKENESS:
        # Row numbers match stems by chance, and the true column's first match may lie past the sample.
        rivals += [column for column in headed if column in scores or headings[column] not in _VAGUE_HEADINGS]
        unclear |= len(headings) > 2 and not cell_at(headings, best)
    chosen = next((column for column in headed if column in rivals), None if unclear else best)
    if chosen is None:
        raise GpuretError(f"{path} may have several columns of pictures; head the one to use 'path'")
    return chosen


def _checked(path: Path, rows: Iterator[Row], likeness: Likeness) -> Iterator[Row]:
    """Bytes that are not UTF-8 are right only in the name of a file that really has them."""
    for line, cells in rows:
        if not "".join(cells).isascii() and any(_NOT_UTF8.search(one) and likeness(one) < _EXISTING for one in cells):
            raise _not_utf8(f"{path}, line {line}")
        yield line, cells


def _not_utf8(place: object) -> GpuretError:
    return GpuretError(f"{place} is not UTF-8 text; save it as CSV UTF-8")


def _lines(path: Path) -> Iterator[str]:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise GpuretError(f"{path} is {size_text(size)}, over the limit of 1 GiB for a list; split it")
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        while line := file.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise GpuretError(f"{path} has a line of over {MAX_LINE} characters; is it a list?")
            if "\0" in line:
                raise _not_utf8(path)
            yield line


def _rows(path: Path, dialect: Dialect) -> Iterator[Row]:
    reader = csv.reader(_lines(path), delimiter=dialect[0], quotechar=dialect[1], skipinitialspace=True)
    try:
        for cells in reader:
            cells = list(map(_cell_text, cells))
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise GpuretError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _cell_text(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell
