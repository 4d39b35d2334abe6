"""Recognising sources and files that have moved, by their contents, so that they keep their rows."""

import os
from collections import deque
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from gpuret.jobs.absence import Absence
from gpuret.jobs.fingerprints import COVERED, FINGERPRINT, Fingerprinter, has_digests
from gpuret.jobs.selection import Selection
from gpuret.runtime.progress import log
from gpuret.sources.digests import ABSENT, WHOLE
from gpuret.sources.listing import Listing
from gpuret.sources.opening import source_at, stamps_of
from gpuret.sources.urls import is_url
from gpuret.store.collection import Collection
from gpuret.store.names import Names
from gpuret.store.rows import Change, RowTable

_SAMPLE = 8
_LOOKS_FOR_A_READ = 16  # so many files' status costs about as much as one file's contents


def holds_source(folder: str, table: RowTable, label: str, fingerprints: Fingerprinter) -> bool:
    """Whether every file of a source is in a folder, under the same path and with the same contents."""
    return bool(_are_at(folder, table, label, _files_of(table, label), fingerprints, all_or_none=True).all())


def _files_of(table: RowTable, label: str) -> np.ndarray:
    files = table.names.below(label)
    return files[table.files["stamp"][files] != ABSENT]


def _paths(folder: str, table: RowTable, label: str, files: np.ndarray) -> list[str]:
    return [os.path.join(folder, name[len(label) + 1 :]) for name in table.names.strings(files)]


def _are_at(
    folder: str, table: RowTable, label: str, files: np.ndarray, fingerprints: Fingerprinter, all_or_none: bool = False
) -> np.ndarray:
    """Whether each of a source's files (N,) is in a folder. With `all_or_none`, none is read if one is missing."""
    sources = list(map(source_at, _paths(folder, table, label, files)))
    if all_or_none and None in sources:
        return np.zeros(len(files), bool)
    stamps = stamps_of(sources)
    is_there = (stamps == table.files["stamp"][files]) & (stamps != 0)
    unsure = np.flatnonzero(~is_there)
    is_there[unsure] = has_digests(fingerprints([sources[i] for i in unsure]), table.files["digest"][files[unsure]])
    return is_there


class Reattacher:
    """Recognises sources that have moved or been renamed: their files have left the old folder, and all are elsewhere.

    A folder that holds only some of them is another source, since the old folder may merely be out of reach.
    """

    def __init__(self, collection: Collection, fingerprints: Fingerprinter) -> None:
        self._roots, self._table, self._fingerprints = collection.roots, collection.table, fingerprints

    @cached_property
    def _lost(self) -> dict[str, np.ndarray]:
        """Some evenly spread files of each source that is not where it was."""
        lost = {}
        for label, folder in self._roots.folders.items():
            if is_url(folder):  # only the sources that a job names are fetched
                continue
            files = _files_of(self._table, label)
            sample = files[:: max(1, len(files) // _SAMPLE)]
            if len(sample) and not any(map(source_at, _paths(folder, self._table, label, sample))):
                lost[label] = sample
        return lost

    def __call__(self, folder: str) -> None:
        """Point lost sources at a folder that a job names, at a folder above it, or at one directly in it."""
        roots, table = self._roots, self._table
        if not (os.path.isdir(folder) and len(table) and roots.prefix(folder) is None and self._lost):
            return
        real = Path(os.path.realpath(folder))
        for label, sample in list(self._lost.items()):
            nearby = map(str, (real, real / os.path.basename(roots.folders[label]), *real.parents))
            free = (one for one in nearby if roots.prefix(one) is None)
            likely = [one for one in free if _are_at(one, table, label, sample, self._fingerprints).any()]
            if found := next((one for one in likely if holds_source(one, table, label, self._fingerprints)), None):
                log.info("source %s has moved to %s", label, found)
                roots.point(label, found)
                del self._lost[label]
            elif likely:
                log.warning(
                    "source %s is not at %s, and %s has only some of its files, so that is indexed as another source; "
                    "if the first is gone for good, drop its rows with gpuret remove INDEX %s/",
                    *(label, roots.folders[label], likely[0], label),
                )


def follow_files(
    todo: list[Listing], selection: Selection, absence: Absence, fingerprints: Fingerprinter, first_place: int
) -> tuple[Change, list[Listing]]:
    """Give new and changed files the rows that their source already has for their contents, and that no file needs.

    Those are the rows of files that were deleted or now have other contents, and a touched file's own.
    Returns that change and what is left to read, and counts the rest in `selection`.
    """
    table, files = selection.table, Listing.join(todo)
    own, found = table.names.find(files.names), np.zeros(len(files), FINGERPRINT)
    known, new = np.flatnonzero(own >= 0), np.flatnonzero(own < 0)
    found[known] = fingerprints([files.sources[i] for i in known])
    is_same = has_digests(found[known], table.files["digest"][own[known]])
    changed = known[~is_same & (found["digest"][known] != 0)]
    arrivals = np.union1d(new, changed)

    unseen = absence.unseen({absence.source_of(files.names[i]) for i in arrivals.tolist()})
    if are_few := len(unseen) <= _LOOKS_FOR_A_READ * len(new):
        unseen = _deleted(table, unseen, absence)
    if len(unseen) or len(changed):
        found[new] = fingerprints([files.sources[i] for i in new])
    digests = np.concatenate([found["digest"][arrivals], found["old_digest"][arrivals]])
    unseen = unseen[np.isin(table.files["digest"][unseen], digests)]
    free = np.union1d(unseen if are_few else _deleted(table, unseen, absence), own[changed])

    origins = np.full(len(files), -1)
    origins[known[is_same]] = own[known[is_same]]
    if len(free):
        origins[arrivals] = _origins(table, free, [files.names[i] for i in arrivals], found[arrivals], absence)
    # Rows that are incomplete or damaged are made again. So are those whose digest, from format 1, covers only
    # the file's start, unless its stamp agrees too.
    keeps = origins >= 0
    stamps, digests = (table.files[name][origins[keeps]] for name in ("stamp", "digest"))
    is_sure = (digests >= WHOLE) | (found["old_stamp"][keeps] == stamps) | (found["old_stamp"][keeps] == COVERED)
    keeps[keeps] = selection.are_whole(origins[keeps]) & is_sure
    left = origins[(origins >= 0) & (origins != own)]
    selection.is_seen[left] = True
    selection.unchanged += int((keeps & (origins == own)).sum())
    selection.moved += int((keeps & (origins != own)).sum())

    rows = replace(
        table.take(table.rows_of(origins[keeps])), names=Names.of(files[np.flatnonzero(keeps).tolist()].names)
    )
    rows = rows.with_files(
        place=files.facts["place"][keeps], stamp=found["stamp"][keeps], digest=found["digest"][keeps]
    )
    dropped = np.setdiff1d(np.union1d(left, own[keeps & (own >= 0)]), origins[keeps])
    is_vacated, rest, start = np.isin(own, left), [], 0
    for listing in todo:
        part, start = slice(start, start + len(listing)), start + len(listing)
        listing.facts["place"][is_vacated[part]] = first_place
        rest.append(listing[np.flatnonzero(~keeps[part]).tolist()])
    return Change(rows, table.slots[table.rows_of(dropped)]), rest


def _deleted(table: RowTable, files: np.ndarray, absence: Absence) -> np.ndarray:
    return files[np.array(list(map(absence.is_deleted, table.names.strings(files))), bool)]


def _origins(table: RowTable, free: np.ndarray, names: list[str], found: np.ndarray, absence: Absence) -> list[int]:
    """For each of N named files, one of the `free` files with the same source and contents, or -1. None comes twice."""
    waiting: dict[tuple[str, int], deque[int]] = {}
    for file, name, digest in zip(free.tolist(), table.names.strings(free), table.files["digest"][free].tolist()):
        waiting.setdefault((absence.source_of(name), digest), deque()).append(file)
    origins = []
    for name, (_, digest, old_digest, _) in zip(names, found.tolist()):
        source = absence.source_of(name)
        twins = digest and (waiting.get((source, digest)) or (old_digest and waiting.get((source, old_digest))))
        origins.append(twins.popleft() if twins else -1)
    return origins
