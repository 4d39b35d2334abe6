"""The one reader of tables of paths, labels and keys: parquet, JSON lines, and text as people save it.

Text is parsed by the csv module, since Arrow's parser refuses the uneven rows of titles and typed lists. The module's
guess at a dialect fails on titles, single columns and decimal commas, so the dialect that counts is the one that
divides the header, or else gives a column of pictures.
"""

import csv
import io
import re
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice, takewhile
from typing import TYPE_CHECKING, BinaryIO

from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import size_text
from gpuret.sources import storage
from gpuret.sources.other_files import HEAD_BYTES, refuse_other_kind

if TYPE_CHECKING:
    import pyarrow as pa

JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", *JSON_LINES, ".parquet")
MAX_BYTES = 1 << 30
MAX_LINE = 1 << 16
_HEADINGS = "key path filepath file filename image imagepath imgpath imagename imageid imageurl url name id"
PATH_HEADINGS = tuple(heading + ending for heading in _HEADINGS.split() for ending in ("", "s"))
"""The plain headings of a column of paths or keys, from the most telling."""
STEM_LIKENESS = 0.4
"""That of a name without its suffix: under half, so that a column of whole names wins outright."""
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that starts so, unless an apostrophe comes first."""
SAMPLE_ROWS = 200

_DELIMITERS = (",", ";", "\t", "|")
_WHOLE_LINE = "\0"  # as a delimiter, it leaves each line one cell
_TITLE_ROWS = 6
_VAGUE_HEADING = re.compile("(key|name|id|url|imageurl)s?")
_EXISTING = 0.25  # the least likeness of a cell that names something real
_NOT_UTF8 = re.compile("[\udc80-\udcff]")

Row = tuple[int, list[str]]
"""A line's number and its cells."""
Likeness = Callable[[str], float]
"""How surely a cell names a picture: 1 if it does, under 0.25 if it only looks like a name, 0 if not at all."""


class Table(ABC):
    """Cells as texts, under an optional header. Columns count from 0."""

    path: str
    headings: list[str]
    """The lower-case letters and digits of each cell of the header; empty if there is none."""
    sample: list[list[str]]
    """The cells of the first rows below the header."""
    scores: dict[int, list[float]]
    """For each column that names any picture, the likeness of its different cells."""

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """The rows below the header."""

    @abstractmethod
    def column(self, column: int) -> list[str]:
        """A column's cells."""

    @abstractmethod
    def where(self, line: int) -> str:
        """Where a row is, for a message."""

    def pictures(self) -> list[str]:
        """The cells of the `picture_column`."""
        return self.column(self.picture_column())

    def headed(self, headings: Iterable[str]) -> int | None:
        """The column under the first of some plain headings that the table has."""
        return next((self.headings.index(heading) for heading in headings if heading in self.headings), None)

    def picture_column(self) -> int:
        """The column whose cells look most like pictures. Raises GpuretError if there is none, or that is unclear."""
        scores, headings = self.scores, self.headings
        if not scores:
            deque(self.rows(), 0)  # the cause may be the encoding
            raise GpuretError(f"{self.path} names none of the pictures; give a column of their paths or keys")
        best = max(scores, key=lambda column: sum(scores[column]))
        headed = [column for name in PATH_HEADINGS for column, heading in enumerate(headings) if heading == name]
        rivals = [column for column in scores if sum(scores[column]) > sum(scores[best]) / 2]
        unclear = len(rivals) > 1
        # A table of hits may name fewer pictures than queries.
        rivals += [one for one in scores if cell_at(headings, one) == "path" and max(scores[one]) >= max(scores[best])]
        if max(scores[best]) == STEM_LIKENESS:
            # Row numbers match stems by chance, and the true column's first match may lie past the sample.
            rivals += [one for one in headed if one in scores or not _VAGUE_HEADING.fullmatch(headings[one])]
            unclear |= len(headings) > 2 and not cell_at(headings, best)
        chosen = next((column for column in headed if column in rivals), None if unclear else best)
        if chosen is None:
            raise GpuretError(f"{self.path} may have several columns of pictures; head the one to use 'path'")
        return chosen


class ArrowTable(Table):
    """Typed columns. Pictures are looked for in `reach` rows, or in all."""

    def __init__(self, path: str, columns: "pa.Table", likeness: Likeness, reach: int | None = SAMPLE_ROWS) -> None:
        self.path, self._columns = path, columns
        self.headings = list(map(plain_heading, columns.column_names))
        self.sample = [cells for _, cells in islice(self.rows(), SAMPLE_ROWS)]
        self.scores = _column_scores(islice(self.rows(), reach), likeness)

    def rows(self) -> Iterator[Row]:
        batches = (map(_texts, batch.columns) for batch in self._columns.to_batches(SAMPLE_ROWS))
        return enumerate((list(cells) for batch in batches for cells in zip(*batch)), 1)

    def column(self, column: int) -> list[str]:
        return _texts(self._columns.column(column))

    def where(self, line: int) -> str:
        return f"{self.path}, row {line}"


class _TextTable(Table):
    """Text in one dialect, which is a delimiter and a quote. Blank rows are left out."""

    def __init__(self, path: str, text: bytes, dialect: tuple[str, str], likeness: Likeness, reach: int | None) -> None:
        self.path, self._text, self._dialect, self._likeness = path, text, dialect, likeness
        top = [cells for _, cells in islice(self._all_rows(), SAMPLE_ROWS)]
        self.scores = _column_scores(islice(self._all_rows(), reach), likeness)
        above = list(takewhile(lambda cells: not any(map(likeness, filter(None, cells))), top))
        ranks = [self._rank_as_header(cells, row) for row, cells in enumerate(above)]
        self._first = ranks.index(max(ranks)) + 1 if any(map(any, ranks)) else 0
        self.headings = list(map(plain_heading, top[self._first - 1])) if self._first else []
        self.sample = top[self._first :]
        self._below_titles = top[self._first - 1 if self._first else len(above) if self.scores else 0 :]

    def _rank_as_header(self, cells: list[str], row: int) -> tuple[bool, bool, bool]:
        """A header has several cells, and a known heading above pictures or elsewhere. All False rules a row out."""
        # Without its own delimiter, a header such as "key;" would also read as a single heading.
        named = {i for i, cell in enumerate(cells) if plain_heading(cell) in PATH_HEADINGS and _is_divided(cell)}
        may_be = (named or self.scores) if row < _TITLE_ROWS else named & self.scores.keys()
        return bool(may_be) and sum(map(bool, cells)) > 1, bool(named & self.scores.keys()), bool(may_be and named)

    def fit(self, is_labels: bool) -> tuple[bool, float, bool]:
        """Whether the dialect divides a header, how surely it gives pictures, and whether it divides every row.

        Plain text without a header has columns only at tabs.
        """
        delimiter, is_wide = self._dialect[0], [len(cells) > 1 for cells in self._below_titles]
        # Below a title, text before a name is another cell. Text after one may still be part of a URL.
        has_title = len(self._below_titles) < len(self.sample) and 0 not in self.scores
        is_csv = self.headings or has_title or storage.suffix_name(self.path).endswith((".csv", ".tsv"))
        divides = is_labels or delimiter in (_DELIMITERS if is_csv else "\t")
        is_headed = self.headed(PATH_HEADINGS) is not None and delimiter in _DELIMITERS and is_wide[0]
        return is_headed and any(is_wide[1:]), max(map(sum, self.scores.values()), default=0), divides and all(is_wide)

    def _all_rows(self) -> Iterator[Row]:
        delimiter, quote = self._dialect
        reader = csv.reader(_lines(self._text), delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        cell_text = _cell_text if b"'" in self._text else str.strip
        try:
            for cells in reader:
                if any(cells := list(map(cell_text, cells))):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise GpuretError(f"{self.path}, line {reader.line_num}: {error}; check its quotes") from None

    def rows(self) -> Iterator[Row]:
        """Bytes that are not UTF-8 are right only in the name of a file that really has them."""
        for line, cells in islice(self._all_rows(), self._first, None):
            if not "".join(cells).isascii() and any(
                _NOT_UTF8.search(cell) and self._likeness(cell) < _EXISTING for cell in cells
            ):
                raise _not_utf8(self.where(line))
            yield line, cells

    def column(self, column: int) -> list[str]:
        found, width = [], len(self.headings)
        for line, cells in self.rows():
            found.append(cell_at(cells, column))
            if 0 < width < len(cells) and any(cells[width:]) and storage.is_url(found[-1]):
                raise GpuretError(f"{self.where(line)} has more cells than the header; quote URLs that hold commas")
        return found

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def pictures(self) -> list[str]:
        """They start at the first that names a picture, since any before it may be a title."""
        return list(dropwhile(lambda cell: not (cell and self._likeness(cell)), super().pictures()))


def read_table(path: str, likeness: Likeness, is_labels: bool = False) -> Table:
    """The table in a file, which is read once. Raises GpuretError if it is no table, or is over a limit.

    A list of labels has several columns, and may begin with many rows about other pictures.
    """
    with storage.open_file(path) as file:
        content = _content(path, file)
    for reach in (SAMPLE_ROWS, None):
        if isinstance(content, bytes):
            tables = (_TextTable(path, content, dialect, likeness, reach) for dialect in _dialects(content))
            table: Table = max(tables, key=lambda table: table.fit(is_labels))
        else:
            table = ArrowTable(path, content, likeness, reach)
        if table.scores or not is_labels:
            break
    return table


def _content(path: str, file: BinaryIO) -> "bytes | pa.Table":
    """A file's typed columns, or its text."""
    head, name = file.read(HEAD_BYTES), storage.suffix_name(path)
    refuse_other_kind(path, head, "a list")
    if name.endswith(".parquet"):
        from gpuret.sources.columns import parquet_columns

        return parquet_columns(path, file)
    if (size := file.seek(0, io.SEEK_END)) > MAX_BYTES:
        raise GpuretError(f"{path} is {size_text(size)}, over the limit of 1 GiB for a list; split it")
    file.seek(0)
    if b"\0" in (text := file.read()):
        raise _not_utf8(path)
    if name.endswith(JSON_LINES):
        from gpuret.sources.columns import json_columns

        return json_columns(path, text)
    if max(map(len, _lines(text)), default=0) > MAX_LINE:
        raise GpuretError(f"{path} has a line of over {MAX_LINE} characters; is it a list?")
    return text


def plain_heading(cell: str) -> str:
    """A heading's letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", cell.lower())


def cell_at(cells: list[str], column: int) -> str:
    """A row's cell, which is empty if the row is too short."""
    return cells[column] if column < len(cells) else ""


def _column_scores(rows: Iterable[Row], likeness: Likeness) -> dict[int, list[float]]:
    """A cell that repeats counts once, so that labels 0 and 1 do not pass for 0.png and 1.png."""
    scores: dict[int, dict[str, float]] = defaultdict(dict)
    for _, cells in rows:
        for column, cell in enumerate(cells):
            if cell and (score := likeness(cell)):
                scores[column][cell] = score
    return {column: list(cells.values()) for column, cells in scores.items()}


def _texts(column: "pa.Array | pa.ChunkedArray") -> list[str]:
    return [cell.strip() if cell else "" for cell in column.cast("large_string").to_numpy(zero_copy_only=False)]


def _dialects(text: bytes) -> list[tuple[str, str]]:
    """The usual ones, of which the earlier wins a tie, and the csv module's guess from lines past any title."""
    dialects = [(delimiter, '"') for delimiter in (_WHOLE_LINE, *_DELIMITERS, " ")]
    lines = [line.strip()[:400] for line in islice(_lines(text), SAMPLE_ROWS) if line.strip()]
    with suppress(csv.Error):
        guess = csv.Sniffer().sniff("\n".join(lines[len(lines) // 2 :][:10]), ",;\t|: ")
        dialects.append((guess.delimiter, guess.quotechar or '"'))
    return list(dict.fromkeys(dialects))


def _is_divided(cell: str) -> bool:
    return not any(delimiter in cell for delimiter in _DELIMITERS)


def _not_utf8(where: str) -> GpuretError:
    return GpuretError(f"{where} is not UTF-8 text; save it as CSV UTF-8")


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8-sig", "surrogateescape", newline="")


def _cell_text(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_STARTS) else cell
