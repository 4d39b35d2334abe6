"""Telling a file that was deleted from one that is out of reach, as on a share that is not mounted."""

import os
import posixpath
from collections.abc import Set
from functools import cache

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.jobs.selection import Selection
from gpuret.runtime.progress import log
from gpuret.sources.archives import ARCHIVE_SUFFIXES, JUNK_FOLDERS
from gpuret.sources.lister import Lister
from gpuret.sources.roots import folders_above
from gpuret.sources.urls import is_url
from gpuret.store.format1 import PLACES_IN_AN_EPOCH

_FEW_FOLDERS = 64


class Absence:
    """What a job's listing says of the files that it did not see. Make it after listing. `mounts` is the manifest's."""

    def __init__(self, lister: Lister, selection: Selection, mounts: dict[str, int]) -> None:
        self._lister, self._selection, self._mounts = lister, selection, mounts
        self._holders = {one for folder in selection.folders_with_pictures for one in (folder, *folders_above(folder))}
        # A source in which nothing was found is not pruned.
        self._scopes = {prefix: deep for prefix, deep in lister.scopes.items() if prefix in self._holders}
        self._empty_scopes = lister.scopes.keys() - self._holders
        self._out_of_reach: set[str] = set()
        self._is_reachable = cache(self._reachable)

    def source_of(self, name: str) -> str:
        """The label of a file's source, or "" if it has none."""
        return (self._lister.roots.split(name) or ("",))[0]

    def unseen(self, folders: Set[str]) -> np.ndarray:
        """The index's files that the job did not see: those below some folders or, if these are many, all."""
        table = self._selection.table
        if not folders:
            return np.empty(0, np.int64)
        files = np.flatnonzero(~self._selection.is_seen & (table.files["digest"] != 0))
        if len(folders) > _FEW_FOLDERS:
            return files
        is_below = np.zeros(len(table.names), bool)
        for folder in folders:
            is_below[table.names.below(folder, files)] = True
        return np.flatnonzero(is_below)

    def gone(self, thorough: bool) -> np.ndarray:
        """The index's files that the job's sources speak for, and that were deleted.

        Unless `thorough`, only folders that were listed whole are looked at.
        """
        scopes = self._lister.scopes.keys() if thorough else self._lister.scopes.keys() & self._lister.survey.walked
        unseen = self.unseen(scopes)
        is_gone = list(map(self._is_gone, self._selection.table.names.strings(unseen)))
        for folder in sorted(self._out_of_reach) if thorough else ():
            log.warning("%s/ looks unmounted, so it is not pruned; gpuret remove can drop its rows", folder)
        return unseen[np.array(is_gone, bool)]

    def has_covered(self, name: str) -> bool:
        """Whether the job has listed all that a folder or an archive holds, or found that it was deleted."""
        if name in self._lister.survey.whole_archives or self._is_gone(name):
            return True
        if name not in self._lister.survey.walked:
            return False
        return self._is_reachable(name) if name in self._holders else not len(self._selection.table.names.below(name))

    def mount_points(self) -> list[str]:
        """The paths of the folders with pictures in or below them that are mount points."""
        paths = filter(None, map(self._lister.roots.locate, self._holders))
        return sorted(os.path.normpath(path) for path in paths if not is_url(path) and os.path.ismount(path))

    def _is_gone(self, name: str) -> bool:
        return self._lister.speaks_for(name, self._scopes) and self.is_deleted(name)

    def is_deleted(self, name: str) -> bool:
        """Whether a file that the job did not list is known not to exist."""
        if not self._is_reachable(posixpath.dirname(name)) or not self._empty_scopes.isdisjoint(folders_above(name)):
            return False
        survey, above, path = self._lister.survey, list(folders_above(name)), self._lister.roots.locate(name) or "."
        if self._lister.admits(name) and not survey.whole_archives.isdisjoint(above):
            return True
        if is_url(path):  # only the store's own word counts
            was_covered = not survey.walked.isdisjoint(above) and survey.unlisted.isdisjoint([name, *above])
            return name in self._selection.missing or (was_covered and self._would_be_listed(name))
        try:
            os.lstat(path)
        except FileNotFoundError:
            return True
        except OSError:
            pass
        return False

    def _would_be_listed(self, name: str) -> bool:
        """Whether the listing of its remote folder would have had a file. Others got into the index by their URLs."""
        parts = (self._lister.roots.split(name) or ("", name))[1].lower().split("/")
        is_visible = not any(part.startswith(".") or part in JUNK_FOLDERS for part in parts)
        has_suffix = parts[-1].endswith(PICTURE_SUFFIXES) or any(part.endswith(ARCHIVE_SUFFIXES) for part in parts)
        return is_visible and has_suffix and self._lister.admits(name) and name not in self._selection.unanswered

    def _reachable(self, folder: str) -> bool:
        """False if the folder lies behind a link whose target is missing or empty, or on a share that has gone."""
        path = self._lister.roots.locate(folder) if folder else None
        if path is None or is_url(path):
            return True
        if not self._is_reachable(posixpath.dirname(folder)):
            return False
        if _is_empty_link(path) or self._is_unmounted(folder, os.path.normpath(path)):
            self._out_of_reach.add(folder)
        return folder not in self._out_of_reach

    def _is_unmounted(self, folder: str, path: str) -> bool:
        """Whether a former mount point lacks all that it held. Files may since have been written to the bare folder."""
        if path not in self._mounts or os.path.ismount(path):
            return False
        table = self._selection.table
        files = table.names.below(folder)
        was_there = table.files["place"][files] // PLACES_IN_AN_EPOCH <= self._mounts[path]
        return not self._selection.is_seen[files[was_there]].any()


def _is_empty_link(path: str) -> bool:
    if not os.path.islink(path) or os.path.isfile(path):
        return False
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except OSError:
        return True
