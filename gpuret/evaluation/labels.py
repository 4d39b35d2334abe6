"""The class of each row of an index."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal, overload

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.index import Index
from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.files import PathLike
from gpuret.sources import storage, urls
from gpuret.sources.member_labels import TAR_SUFFIXES, labelled_files, parquet_members, tar_labels
from gpuret.sources.tables import PATH_HEADINGS, STEM_LIKENESS, ArrowTable, Table, cell_at, read_table

LABEL_HEADINGS = ("label", "class", "category", "labels", "classname", "group", "type", "cls")
_AMBIGUOUS = "\0"
_BREAK = re.compile(r"\s*[\t\n\r]\s*")
_SPLIT = re.compile(
    r"(?P<start>.*[ _-])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|dev)|(?P<test>test(?:ing)?))"
    r"(?:[ _-]?(?:set|data|images|\d+))?",
    re.IGNORECASE,
)
_PAGE = re.compile(r"#page\d+\Z")


def check_labels(labels: PathLike, has_boxes: bool) -> None:
    """Raise UsageError for what can be seen to be wrong with labels before any picture is read."""
    require(labels != "source" or has_boxes, "labels by source need a tiled index; use folder, or a CSV file")
    path = os.fspath(labels)
    is_known = labels in ("source", "folder") or storage.is_file(path) or storage.is_folder(path)
    require(is_known, f"labels {path!r} are not source, folder or an existing file")


@overload
def labels_for(index: Index, labels: PathLike, partial: Literal[False] = False) -> list[str]: ...
@overload
def labels_for(index: Index, labels: PathLike, partial: bool) -> list[str | None]: ...
def labels_for(index: Index, labels: PathLike, partial: bool = False) -> list[str] | list[str | None]:
    """Each row's label: by "source" (the picture a tile came from), by "folder", or from a file.

    That is a table of names and labels, a parquet file of pictures, a WebDataset shard, or a folder of such shards.
    Sibling folders such as train, val and test are splits and not classes, so train/a and val/a are one class.
    A row that the list leaves out is an error or, with `partial`, has the label None. Raises GpuretError if the
    list is ambiguous, or has labels that differ only in spelling.
    """
    check_labels(labels, index.settings.has_boxes)
    pictures = index.pictures
    if labels == "source":
        return pictures
    if labels == "folder":
        folders = [posixpath.dirname(name) for name in pictures]
        classes = _folder_classes(set(folders))
        return [classes[folder] for folder in folders]
    path, keys = os.fspath(labels), index.keys
    files = [_PAGE.sub("", picture) for picture in pictures]
    given = _read_labels(path, _Names({*keys, *pictures, *files}))
    found = [given.get(key) or given.get(page) or given.get(file) for key, page, file in zip(keys, pictures, files)]
    if not partial and (missing := [key for key, label in zip(keys, found) if label is None]):
        raise GpuretError(
            f"{path} has no label for {len(missing)} of {len(keys)} rows, such as {missing[0]!r}; add them"
        )
    one_line = {label: " ".join(label.split()) for label in dict.fromkeys(found) if label}
    _check_spellings(path, one_line)
    return [label and one_line[label] for label in found]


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
    path = urls.as_path(path) if urls.is_url(path) else path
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


def _read_labels(path: str, names: _Names) -> dict[str, str]:
    """The label of each name that a file, or the files of a folder, give one."""
    given: dict[str, str] = {}
    tidied = cache(_tidied)

    def give(name: str, label: str) -> str | None:
        """Returns the fault, if there is one."""
        if name == _AMBIGUOUS:
            return "fits several pictures; give its folder and suffix too"
        if (label := tidied(label)) and given.setdefault(name, label) != label:
            return f"is both {given[name]!r} and {label!r}; keep one"
        return None

    is_folder, archives = storage.is_folder(path), {}
    for file in labelled_files(path) if is_folder else [path]:
        if (members := _member_labels(file)) is not None:
            archives[_absolute(file)] = members
        elif (table := read_table(file, names.likeness, is_labels=True)).scores or not is_folder:
            for line, cell, name, label in _table_labels(table, names):
                if fault := give(name, label):
                    raise GpuretError(f"{table.where(line)}: {cell!r} {fault}")
    # An archive is known by its path. If none of those is in the index, they have moved, and their names must do.
    for starts in (list(archives), list(map(os.path.basename, archives))):
        for start, members in zip(starts, archives.values()):
            for member, label in members:
                if (found := names.find(f"{start}/{member}")) and (fault := give(found, label)):
                    raise GpuretError(f"{path}: {start}/{member} {fault}")
        if given:
            return given
    remedy = "give the labels of the files that were indexed" if archives else "head a column of single labels 'label'"
    raise GpuretError(f"{path} gives none of the pictures a label; {remedy}")


def _absolute(path: str) -> str:
    return urls.as_path(path) if urls.is_url(path) else os.path.abspath(path)


def _member_labels(path: str) -> list[tuple[str, str]] | None:
    """The name and the label of each picture in an archive, or None if the file is a mere table."""
    name = storage.suffix_name(path)
    if name.endswith(TAR_SUFFIXES):
        return tar_labels(path)
    if not (name.endswith(".parquet") and (found := parquet_members(path))):
        return None
    members, table = found[0], ArrowTable(path, found[1], lambda cell: 0)
    others = [column for column, heading in enumerate(table.headings) if heading not in PATH_HEADINGS]
    return list(zip(members, table.column(_label_column(table, others))))


def _table_labels(table: Table, names: _Names) -> Iterator[tuple[int, str, str, str]]:
    """For each row that names a picture: its line, the cell, the picture's name, and the label, which may be empty."""
    named, column, folder = table.picture_column(), None, os.path.dirname(_absolute(table.path))
    for line, cells in table.rows():
        cell = cell_at(cells, named)
        if not cell or (name := names.find(cell)) is None:
            continue
        if name == _AMBIGUOUS:  # as when train and test each have a metadata.jsonl and a 0.png
            name = names.find(f"{folder}/{cell}") or name
        if sum(map(bool, cells)) == 1:
            yield line, cell, name, ""
            continue
        if column is None:
            column = _label_column(table, [one for one, other in enumerate(cells) if other and one != named])
        if any(cells[max(len(table.headings), named + 1, column + 1) :]):
            raise GpuretError(
                f"{table.where(line)} has more cells than the header; quote labels that hold the delimiter"
            )
        yield line, cell, name, cell_at(cells, column)


def _label_column(table: Table, others: list[int]) -> int:
    if (column := table.headed(LABEL_HEADINGS)) is not None:
        return column
    if len(others) != 1:
        raise GpuretError(f"{table.path} has {len(others)} columns beside the pictures; head the one to use 'label'")
    return others[0]


def _tidied(label: str) -> str:
    """With single spaces. Tabs and line breaks stay, for `_check_spellings` to see."""
    return re.sub(r"[^\S\t\n\r]+", " ", unicodedata.normalize("NFC", label).strip())


def _check_spellings(path: str, labels: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels, key=lambda label: bool(_BREAK.search(label))):
        # A tab or a line break may have slipped into a word, between two, or in front of a note.
        parts = _BREAK.split(label)
        others = [spellings.get(_plain_spelling(text)) for text in ("".join(parts), parts[0]) if len(parts) > 1]
        for other in filter(None, [*others, spellings.setdefault(_plain_spelling(" ".join(parts)), label)]):
            if other != label:
                raise GpuretError(f"{path} has the labels {other!r} and {label!r}; spell them alike, or further apart")


def _plain_spelling(label: str) -> str:
    """A label without what slips in by typing or saving. Signs, as in A+ and A-, and a lone letter's case stay."""
    text = "".join(c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf")  # invisible
    text = re.sub(r"^[ '\"\u2018\u201c]+|[ .,;:!?'\"\u2019\u201d\u3001\u3002]+$", "", text) or text
    text = re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])", " ", text)  # red oak, red_oak and red-oak
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text)
    return text.casefold() if len(text) > 1 else text
