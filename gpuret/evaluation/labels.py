"""The class of each row of an index."""

import os
import posixpath
import unicodedata
from pathlib import Path

from gpuret.index import Index
from gpuret.ingest.sheets import Sheet, cell_at, read_sheet
from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.files import PathLike

LABEL_HEADINGS = ("label", "class", "category", "labels", "classname", "group", "type")
_AMBIGUOUS = "\0"


def labels_for(index: Index, labels: PathLike) -> list[str]:
    """By "source" (the picture a tile came from), by "folder", or from a CSV file of paths and labels."""
    names = index.pictures
    if labels == "source":
        require(index.settings.rules.tile, "labels by source need a tiled index; use folder, or a CSV file")
        return names
    if labels == "folder":
        return [posixpath.dirname(name) for name in names]
    require(os.path.isfile(labels), f"labels {str(labels)!r} are not source, folder or an existing file")
    return _from_file(Path(labels), index.keys, names)


def _plain(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))


def _tails(path: str) -> list[str]:
    parts = _plain(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _from_file(path: Path, keys: list[str], names: list[str]) -> list[str]:
    """A cell names a key or a picture: whole, by the end of its path, or by a longer path that ends in it."""
    exact = {*keys, *names}
    whole = {_plain(target): target for target in exact}
    endings: dict[str, str] = {}
    for name in exact:
        for tail in _tails(name)[1:]:
            endings[tail] = _AMBIGUOUS if tail in endings else name

    def match(cell: str) -> str | None:
        if cell in exact:
            return cell
        tails = _tails(cell)
        return next((whole[tail] for tail in tails if tail in whole), endings.get(tails[0]))

    sheet = read_sheet(path, lambda cell: match(cell) is not None)
    column = None
    given: dict[str, str] = {}
    for line, cells in sheet.rows:
        target = match(cell := cell_at(cells, sheet.column)) if cell_at(cells, sheet.column) else None
        if target is None:
            continue
        if target == _AMBIGUOUS:
            raise GpuretError(f"{path}, line {line}: {cell!r} fits several pictures; give its folder too")
        column = _label_column(path, sheet, cells) if column is None else column
        if any(cells[max(len(sheet.headings), sheet.column + 1, column + 1) :]):
            raise GpuretError(
                f"{path}, line {line} has more cells than the header; quote labels that hold the delimiter"
            )
        label = " ".join(unicodedata.normalize("NFC", cell_at(cells, column)).split())
        if label and given.setdefault(target, label) != label:
            raise GpuretError(f"{path}, line {line}: {cell!r} is both {given[target]!r} and {label!r}; keep one")
    found = [given.get(key) or given.get(name, "") for key, name in zip(keys, names)]
    if missing := [key for key, label in zip(keys, found) if not label]:
        raise GpuretError(
            f"{path} has no label for {len(missing)} of {len(keys)} rows, such as {missing[0]!r}; add them"
        )
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(found):
        if (other := spellings.setdefault(label.casefold(), label)) != label and len(label) > 1:
            raise GpuretError(f"{path} has the labels {other!r} and {label!r}; spell them alike, or further apart")
    return found


def _label_column(path: Path, sheet: Sheet, cells: list[str]) -> int:
    for heading in LABEL_HEADINGS:
        if heading in sheet.headings:
            return sheet.headings.index(heading)
    others = [column for column, cell in enumerate(cells) if cell and column != sheet.column]
    if len(others) != 1:
        raise GpuretError(f"{path} has {len(others)} columns beside the paths; head the one to use 'label'")
    return others[0]
