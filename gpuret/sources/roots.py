"""Keys <-> paths and URLs. A root is a source folder and the label that its files' keys start with."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuret.runtime.errors import require
from gpuret.sources import urls
from gpuret.sources.urls import is_url

ANY_KEY = "."
"""The label of the folder that the keys of imported vectors start from, if they are paths. It is not part of them."""


def _prefixes(label: str) -> Iterator[str]:
    parts = label.split("/")
    return ("/".join(parts[:count]) for count in range(1, len(parts) + 1))


def folders_above(name: str) -> Iterator[str]:
    """The names of the folders that hold a file, from the innermost."""
    while name := name.rpartition("/")[0]:
        yield name


def _real(folder: str) -> str:
    return urls.public(folder) if is_url(folder) else os.path.realpath(folder)


def _upwards(real: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A real folder and each above it, with the parts of the way back down."""
    if not is_url(real):
        return ((str(root), Path(real).relative_to(root).parts) for root in (Path(real), *Path(real).parents))
    host, parts = urls.split(real)[0], _parts(real)[1:]
    return ((urls.join(host, "/".join(parts[:count])), parts[count:]) for count in range(len(parts), -1, -1))


def _parts(folder: str) -> tuple[str, ...]:
    """What a folder's label is taken from the end of."""
    if not is_url(folder):
        return Path(os.path.abspath(folder)).parts[1:] or ("root",)
    host, path, _ = urls.split(folder)
    return host.partition("://")[2], *(path.split("/") if path else ())


class Roots:
    """An index's sources. `folders` maps each label to its real folder, or to its URL without secrets."""

    def __init__(self, folders: dict[str, str] | None = None) -> None:
        self.replace(folders or {})

    def replace(self, folders: dict[str, str]) -> None:
        """Have just these roots."""
        self.folders = dict(folders)
        self._labels = {root: label for label, root in self.folders.items()}

    def point(self, label: str, folder: str) -> None:
        """Give a label its folder."""
        self._labels.pop(self.folders.get(label, ""), None)
        self.folders[label] = _real(folder)
        self._labels[self.folders[label]] = label

    def relocate(self, label: str, folder: str | os.PathLike[str]) -> None:
        """`point` for a user's arguments. Raises UsageError for an unknown label or a missing folder."""
        require(label in self.folders, f"the index has no source {label!r}; it has {', '.join(list(self.folders)[:9])}")
        require(is_url(os.fspath(folder)) or os.path.isdir(folder), f"{folder} is not a folder")
        self.point(label, os.fspath(folder))

    def label_of(self, real_folder: str) -> str | None:
        """The label of a folder that is itself a root."""
        return self._labels.get(real_folder)

    def prefix(self, folder: str) -> str | None:
        """What the keys of a folder's files start with, if it lies in a root."""
        for root, parts in _upwards(_real(folder)):
            if (label := self._labels.get(root)) is not None:
                return "/".join((label, *parts))
        return None

    def admit(self, folders: Iterable[str]) -> None:
        """Make roots of the folders outside all roots. Namesakes take more of their path as a label."""
        given = {_real(folder): folder for folder in folders if self.prefix(folder) is None}
        waiting = {
            real: _parts(folder)
            for real, folder in sorted(given.items())
            if not any(parts and root in given for root, parts in _upwards(real))
        }
        inner = {prefix for label in self.folders for prefix in _prefixes(label)}
        depth = 0
        while waiting:
            depth += 1
            labels = {
                real: "/".join(parts[-depth:]) if depth <= len(parts) else f"{parts[-1]}~{depth + i}"
                for i, (real, parts) in enumerate(waiting.items())
            }
            counts = Counter(labels.values())
            for real, label in labels.items():
                if counts[label] == 1 and label not in inner and self.folders.keys().isdisjoint(_prefixes(label)):
                    self.point(label, real)
                    inner.update(_prefixes(label))
                    del waiting[real]

    def split(self, name: str) -> tuple[str, str] | None:
        """A file's name as its root's label and the rest."""
        label = next((prefix for prefix in _prefixes(name) if prefix in self.folders), None)
        if label is None:
            return (ANY_KEY, name) if ANY_KEY in self.folders else None
        return label, name[len(label) + 1 :]

    def locate(self, name: str) -> str | None:
        """The path or URL of a file, or of an archive followed by the member's name."""
        if not (found := self.split(name)):
            return None
        root, rest = self.folders[found[0]], found[1]
        return urls.join(root, rest) if is_url(root) else os.path.join(root, rest)
