"""Lists that name the pictures to read, by their paths or URLs."""

import os
import posixpath
from functools import partial
from unicodedata import normalize

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import GpuretError
from gpuret.sources import storage, urls
from gpuret.sources.archives import ARCHIVE_SUFFIXES
from gpuret.sources.tables import SAMPLE_ROWS, TABLE_SUFFIXES, ArrowTable, read_table

LIST_SUFFIXES = tuple(suffix for suffix in TABLE_SUFFIXES if suffix not in ARCHIVE_SUFFIXES)
"""Those of files that are always lists. A parquet file is one if it `holds_paths`."""
_SOURCE_SUFFIXES = PICTURE_SUFFIXES + ARCHIVE_SUFFIXES


def read_paths(path: str) -> list[str]:
    """The paths and URLs in a list. URLs stay as they are, and are not fetched. Raises GpuretError.

    Relative paths start from the list's folder, or for a local list else from the working directory.
    """
    bases = _bases(path)
    cells = read_table(path, partial(_likeness, bases)).pictures()

    def located(cell: str) -> str:
        if bases:
            return _existing(bases, cell) or os.path.join(bases[0], cell)
        below = posixpath.normpath(posixpath.join("/", urls.split(path)[1], "..", cell.replace("\\", "/")))
        return urls.join("/".join(path.split("/", 3)[:3]), below.lstrip("/"))  # with the list's password, if any

    return [cell if storage.is_url(cell) else located(cell) for cell in cells if cell]


def holds_paths(path: str) -> bool:
    """Whether a parquet file has a column of paths or URLs, and none of encoded pictures. A damaged one has not."""
    from gpuret.sources.columns import has_pictures, parquet_columns

    try:
        with storage.open_file(path) as file:
            if has_pictures(path, file):
                return False
            columns = parquet_columns(path, file, SAMPLE_ROWS)
    except (GpuretError, OSError):
        return False
    return bool(ArrowTable(path, columns, partial(_likeness, _bases(path))).scores)


def _bases(path: str) -> list[str]:
    """The local folders that a list's relative paths may start from."""
    return [] if storage.is_url(path) else [os.path.dirname(os.path.abspath(path)), os.getcwd()]


def _existing(bases: list[str], cell: str) -> str | None:
    spellings = {os.path.expanduser(cell): None}
    if "\\" in cell or not cell.isascii():
        slashed = cell.replace("\\", "/")
        spellings |= dict.fromkeys([normalize("NFC", slashed), normalize("NFD", slashed)])
    return next(filter(os.path.exists, (os.path.join(base, one) for base in bases for one in spellings)), None)


def _likeness(bases: list[str], cell: str) -> float:
    if storage.is_url(cell):
        # Under half a file's, so that local copies win. A suffix shows where a URL ends, and a gap that it has ended.
        has_gap = "\t" in cell or (" " in cell and cell.startswith("http"))
        return 0.35 + 0.1 * storage.suffix_name(cell).endswith(_SOURCE_SUFFIXES) - 0.04 * has_gap
    if where := _existing(bases, cell):
        # A label such as "cats" may well name a folder too, so folders weigh less than files.
        return 1 if os.path.isfile(where) else 0.3
    return 0.1 * cell.lower().endswith(_SOURCE_SUFFIXES)
