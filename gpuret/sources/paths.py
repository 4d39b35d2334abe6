"""The paths and URLs that a user gives -> those of files, archives and folders, with the folders that hold them."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import Literal

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import GpuretError
from gpuret.sources import urls
from gpuret.sources.archives import ARCHIVE_SUFFIXES
from gpuret.sources.folders import has_signature
from gpuret.sources.other_files import HEAD_BYTES, refuse_other_kind
from gpuret.sources.path_lists import LIST_SUFFIXES, holds_paths, read_paths
from gpuret.sources.remote.folders import are_folders
from gpuret.sources.remote.stores import check_scheme
from gpuret.sources.storage import suffix_name
from gpuret.sources.urls import is_url

_OTHER_SUFFIXES = (".json", ".yaml", ".yml", ".h5", ".hdf5", ".xlsx", ".xls", ".ods")
_MOST_ASKED = 1000  # of more URLs than this, only those that end in a slash are folders


def expand(sources: Sequence[str]) -> tuple[list[str], dict[str, bool]]:
    """The sources with each list replaced by its paths, and their folders. A folder's URL ends in a slash.

    Each folder comes with whether the sources speak for all below it, or only for what is directly in it.
    Raises GpuretError for a source that does not exist.
    """
    expanded, folders = [], dict[str, bool]()
    for source in _with_slashes(list(map(_plain, sources))):
        is_lone_picture = len(sources) > 1 and source.lower().endswith(PICTURE_SUFFIXES)
        if not (is_url(source) or is_lone_picture or os.path.lexists(source)):
            is_key = re.search(r"#(\d+,\d+|page\d+)$", source)
            advice = "search for a row of the index with --key" if is_key else "check the path"
            raise GpuretError(f"{source} does not exist; {advice}")
        if len(sources) == 1 and source.lower().endswith(_OTHER_SUFFIXES) and os.path.isfile(source):
            with open(source, "rb") as file:
                refuse_other_kind(source, file.read(HEAD_BYTES), "a picture, an archive or a list")
        is_list = _is_list(source)
        paths = list(map(_plain, read_paths(source))) if is_list else [source]
        parents = set(map(_folder_of, paths))
        for folder in _common_folders(parents) if is_list else parents:
            folders[folder] = folders.get(folder) or is_list or kind_of(source) == "folder"
        expanded += paths
    for folder in {folder.partition(":")[0]: folder for folder in folders if is_url(folder)}.values():
        check_scheme(folder)
    return expanded, folders


def kind_of(path: str) -> Literal["folder", "archive", "file"]:
    """What an expanded path or URL names."""
    is_folder = (path.endswith("/") and not urls.split(path)[2]) if is_url(path) else os.path.isdir(path)
    if is_folder:
        return "folder"
    return "archive" if suffix_name(path).endswith(ARCHIVE_SUFFIXES) else "file"


def _plain(path: str) -> str:
    """A file:// URL as a path."""
    if path[:7].lower() != "file://":
        return path
    from urllib.request import url2pathname

    return url2pathname(path[7:].removeprefix("localhost"))


def _with_slashes(sources: list[str]) -> list[str]:
    known = ("/", *PICTURE_SUFFIXES, *ARCHIVE_SUFFIXES, *LIST_SUFFIXES)
    unsure = [one for one in sources if is_url(one) and not (urls.split(one)[2] or one.lower().endswith(known))]
    if not 0 < len(unsure) <= _MOST_ASKED:
        return sources
    answers = dict(zip(unsure, are_folders(unsure)))
    for url, answer in answers.items():
        # One of several URLs on the web is likely a picture, which is skipped when it is read.
        if isinstance(answer, OSError) and (len(sources) == 1 or not urls.is_web(url)):
            raise GpuretError(f"{url} cannot be reached ({answer.strerror}); check the URL, and your access")
    return [one + "/" * (answers.get(one) is True) for one in sources]


def _is_list(path: str) -> bool:
    name = suffix_name(path)
    if not (name.endswith((*LIST_SUFFIXES, ".parquet")) and (is_url(path) or os.path.isfile(path))):
        return False
    return holds_paths(path) if name.endswith(".parquet") else not has_signature(path)


def _folder_of(path: str) -> str:
    if is_url(path):
        return urls.public(path) if kind_of(path) == "folder" else urls.folder_of(path)
    return path if os.path.isdir(path) else os.path.dirname(path) or "."


def _common_folders(folders: set[str]) -> list[str]:
    """The deepest folder that holds all local ones, and that of each host."""
    by_host: dict[str, list[str]] = {}
    for host, path, _ in map(urls.split, filter(is_url, folders)):
        by_host.setdefault(host, []).append(path)
    remote = [urls.join(host, posixpath.commonpath(paths)) for host, paths in by_host.items()]
    local = [folder for folder in folders if not is_url(folder)]
    present = [os.path.realpath(folder) for folder in local if os.path.isdir(folder)]
    return [*remote, *([os.path.commonpath(present)] if present else local)]
