"""Lists of paths."""

import os
from pathlib import Path
from unicodedata import normalize

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.sources.archives import ARCHIVE_SUFFIXES
from gpuret.sources.tables import cell_at, read_sheet

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")


def read_paths(path: str) -> list[str]:
    """The paths in a list. Relative ones start from the list's folder, or else the working directory."""
    bases = (os.path.dirname(os.path.abspath(path)), os.getcwd())

    def found(cell: str) -> str | None:
        slashed = cell.replace("\\", "/")
        spellings = dict.fromkeys([os.path.expanduser(cell), normalize("NFC", slashed), normalize("NFD", slashed)])
        options = (os.path.join(base, spelling) for base in bases for spelling in spellings)
        return next(filter(os.path.exists, options), None)

    def likeness(cell: str) -> float:
        pictured = cell.lower().endswith(PICTURE_SUFFIXES + ARCHIVE_SUFFIXES)
        # A label such as "cats" may well name a folder too, so folders weigh less than files.
        where = found(cell)
        return (1 if os.path.isfile(where) else 0.3) if where else 0.1 * pictured

    sheet = read_sheet(Path(path), likeness)
    cells = (cell_at(row, sheet.column) for _, row in sheet.rows)
    return [found(cell) or os.path.join(bases[0], cell) for cell in cells if cell]


def holds_paths(path: str) -> bool:
    return False
