"""The class of each row of an index."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, overload

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.decode.rules import Rules
from gpuret.index import Index
from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.files import PathLike
from gpuret.sources.tables import STEM_LIKENESS, Sheet, cell_at, read_sheet

LABEL_HEADINGS = ("label", "class", "category", "labels", "classname", "group", "type")
_AMBIGUOUS = "\0"
_SPLIT = re.compile(
    r"(?P<start>.*[ _-])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing)?))"
    r"(?:[ _-]?(?:set|data|images|\d+))?",
    re.IGNORECASE,
)
_PAGE = re.compile(r"#page\d+\Z")


def check_labels(labels: PathLike, rules: Rules) -> None:
    """Raise UsageError for what can be seen to be wrong with labels before any picture is read."""
    require(labels != "source" or rules.tile, "labels by source need a tiled index; use folder, or a CSV file")
    is_known = labels in ("source", "folder") or os.path.isfile(labels)
    require(is_known, f"labels {str(labels)!r} are not source, folder or an existing file")


@overload
def labels_for(index: Index, labels: PathLike, partial: Literal[False] = False) -> list[str]: ...
@overload
def labels_for(index: Index, labels: PathLike, partial: bool) -> list[str | None]: ...
def labels_for(index: Index, labels: PathLike, partial: bool = False) -> list[str] | list[str | None]:
    """Each row's label: by "source" (the picture a tile came from), by "folder", or from a list of names and labels.

    Sibling folders such as train, val and test are splits and not classes, so train/a and val/a are one class.
    A row that the list leaves out is an error or, with `partial`, has the label None. Raises GpuretError if the
    list is ambiguous, or has labels that differ only in spelling.
    """
    check_labels(labels, index.settings.rules)
    pictures = index.pictures
    if labels == "source":
        return pictures
    if labels == "folder":
        folders = [posixpath.dirname(name) for name in pictures]
        classes = _folder_classes(set(folders))
        return [classes[folder] for folder in folders]
    path, keys = Path(labels), index.keys
    files = [_PAGE.sub("", picture) for picture in pictures]
    given = _read_labels(path, _Names({*keys, *pictures, *files}))
    found = [given.get(key) or given.get(page) or given.get(file) for key, page, file in zip(keys, pictures, files)]
    if not partial and (missing := [key for key, label in zip(keys, found) if label is None]):
        raise GpuretError(
            f"{path} has no label for {len(missing)} of {len(keys)} rows, such as {missing[0]!r}; add them"
        )
    _check_spellings(path, (label for label in dict.fromkeys(found) if label))
    return found


def _folder_classes(folders: set[str]) -> dict[str, str]:
    """The class of each folder: its path, without the parts that divide a collection into train, val and test."""
    classes: dict[str, tuple[str, ...]] = dict.fromkeys(folders, ())
    paths = {folder: folder.split("/") for folder in folders}
    for depth in range(max(map(len, paths.values()), default=0)):
        splits = {folder: _SPLIT.fullmatch(path[depth]) for folder, path in paths.items() if depth < len(path)}
        # Siblings must start alike, as seg_train and seg_test do, and freight_train and crash_test do not.
        found = {((classes[one], s["start"]), s.lastgroup) for one, s in splits.items() if s}
        kinds = Counter(siblings for siblings, _ in found)
        for folder, split in splits.items():
            if not split or kinds[classes[folder], split["start"]] < 2:  # alone among its siblings, "train" is a class
                classes[folder] += (paths[folder][depth],)
    has_classes = len(set(classes.values())) > 1
    return {folder: (has_classes and "/".join(parts)) or folder for folder, parts in classes.items()}


class _Paths:
    """Finds a name by its path: whole, by the end of it, or by a longer path that ends in it."""

    def __init__(self, names_by_path: Iterable[tuple[str, str]]) -> None:
        self._whole: dict[str, str] = {}
        self._endings: dict[str, str] = {}
        for path, name in names_by_path:
            whole, *endings = _tails(path)
            self._whole[whole] = _AMBIGUOUS if whole in self._whole else name
            for ending in endings:
                self._endings[ending] = _AMBIGUOUS if ending in self._endings else name

    def find(self, path: str) -> str | None:
        tails = _tails(path)
        return next((self._whole[tail] for tail in tails if tail in self._whole), self._endings.get(tails[0]))


def _tails(path: str) -> list[str]:
    parts = posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class _Names:
    """The keys, pictures and files of an index, as the cells of a list may name them."""

    def __init__(self, names: set[str]) -> None:
        self._names, self._paths = names, _Paths((name, name) for name in names)
        suffixed = (name for name in names if name.lower().endswith(PICTURE_SUFFIXES))
        self._stems = _Paths((name.rpartition(".")[0], name) for name in suffixed)

    def find(self, cell: str) -> str | None:
        return self._with_suffix(cell) or self._stems.find(cell)

    def likeness(self, cell: str) -> float:
        return 1 if self._with_suffix(cell) else STEM_LIKENESS if self._stems.find(cell) else 0

    def _with_suffix(self, cell: str) -> str | None:
        return cell if cell in self._names else self._paths.find(cell)


def _read_labels(path: Path, names: _Names) -> dict[str, str]:
    """The label of each name that the list gives one."""
    sheet = read_sheet(path, names.likeness)
    column = None
    given: dict[str, str] = {}
    for line, cells in sheet.rows:
        cell = cell_at(cells, sheet.column)
        if not cell or (name := names.find(cell)) is None:
            continue
        if name == _AMBIGUOUS:
            raise GpuretError(f"{path}, line {line}: {cell!r} fits several pictures; give its folder and suffix too")
        if sum(map(bool, cells)) == 1:
            continue
        column = _label_column(path, sheet, cells) if column is None else column
        if any(cells[max(len(sheet.headings), sheet.column + 1, column + 1) :]):
            raise GpuretError(
                f"{path}, line {line} has more cells than the header; quote labels that hold the delimiter"
            )
        label = " ".join(unicodedata.normalize("NFC", cell_at(cells, column)).split())
        if label and given.setdefault(name, label) != label:
            raise GpuretError(f"{path}, line {line}: {cell!r} is both {given[name]!r} and {label!r}; keep one")
    if not given:
        raise GpuretError(f"{path} gives none of the pictures a label; add a column headed 'label'")
    return given


def _label_column(path: Path, sheet: Sheet, cells: list[str]) -> int:
    for heading in LABEL_HEADINGS:
        if heading in sheet.headings:
            return sheet.headings.index(heading)
    others = [column for column, cell in enumerate(cells) if cell and column != sheet.column]
    if len(others) != 1:
        raise GpuretError(f"{path} has {len(others)} columns beside the paths; head the one to use 'label'")
    return others[0]


def _check_spellings(path: Path, labels: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for label in labels:
        if (other := spellings.setdefault(_plain_spelling(label), label)) != label:
            raise GpuretError(f"{path} has the labels {other!r} and {label!r}; spell them alike, or further apart")


def _plain_spelling(label: str) -> str:
    """A label without what slips in by typing or saving. Signs, as in A+ and A-, and a lone letter's case stay."""
    text = "".join(c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf")  # invisible
    text = re.sub(r"^[ '\"\u2018\u201c]+|[ .,;:!?'\"\u2019\u201d\u3001\u3002]+$", "", text) or text
    text = re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", text)  # red oak, red_oak and red-oak
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text)
    return text.casefold() if len(text) > 1 else text
