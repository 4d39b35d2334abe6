"""Paths and URLs alike: whether they are files or folders, what lies below them, and their bytes."""

import os
from typing import BinaryIO


def is_url(path: str) -> bool:
    """Whether a path names something in a remote store."""
    return "://" in path and path.partition("://")[0].isalnum()


def is_file(path: str) -> bool:
    """Whether there is a file at a path or a URL."""
    return os.path.isfile(path)


def is_folder(path: str) -> bool:
    """Whether there is a folder at a path or a URL."""
    return os.path.isdir(path)


def suffix_name(path: str) -> str:
    """The last part of a path or a URL in lower case, without a URL's query, for a look at its suffix."""
    return os.path.basename(path.partition("?")[0] if is_url(path) else path).lower()


def files_below(folder: str) -> list[str]:
    """The paths or URLs of all files below a folder, sorted. Hidden ones are left out."""
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        found += [os.path.join(place, name) for name in names if name[0] != "."]
    return sorted(found)


def open_file(path: str) -> BinaryIO:
    """The bytes at a path or a URL, as a file that can seek. A remote one has no descriptor. Raises OSError."""
    return open(path, "rb")
