"""Paths and URLs alike: whether they are files or folders, what lies below them, and their bytes."""

import os
from typing import BinaryIO

from gpuret.runtime.errors import GpuretError
from gpuret.sources import urls
from gpuret.sources.remote import RemoteFile
from gpuret.sources.remote import folders as remote
from gpuret.sources.source import File
from gpuret.sources.urls import is_url


def file_at(path: str, is_vital: bool = False) -> File | RemoteFile:
    """The Source of the file at a path or a URL. For `is_vital`, see RemoteFile."""
    return RemoteFile(path, is_vital=is_vital) if is_url(path) else File(os.path.abspath(path))


def is_file(path: str) -> bool:
    """Whether there is a file at a path. A URL is one unless it is a folder, and opening it tells the rest."""
    return not is_folder(path) if is_url(path) else os.path.isfile(path)


def is_folder(path: str) -> bool:
    """Whether there is a folder at a path or a URL. Only a URL without a slash at its end or a query is asked about."""
    if not is_url(path):
        return os.path.isdir(path)
    return not urls.split(path)[2] and (path.endswith("/") or remote.are_folders([path])[0] is True)


def suffix_name(path: str) -> str:
    """The last part of a path or a URL in lower case, without a URL's query, for a look at its suffix."""
    return os.path.basename(path.partition("?")[0] if urls.is_web(path) and is_url(path) else path).lower()


def files_below(folder: str) -> list[str]:
    """The paths or URLs of all files below a folder, sorted. Hidden ones are left out."""
    if is_url(folder):
        return [file.url for file in remote.files_below(folder)[0].values()]
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        found += [os.path.join(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def open_file(path: str) -> BinaryIO:
    """The bytes at a path or a URL, as a file that can seek. A remote one has no descriptor.

    Raises OSError for a path, and GpuretError for a URL.
    """
    if not is_url(path):
        return open(path, "rb")
    try:
        return RemoteFile(path, is_vital=True).open_file()[0]
    except OSError as error:
        raise GpuretError(f"{path} cannot be read ({error.strerror}); check the URL, and your access") from None
