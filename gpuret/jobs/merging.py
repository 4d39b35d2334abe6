"""Adding one collection's rows to another."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from gpuret.jobs.fingerprints import Fingerprinter
from gpuret.jobs.moves import holds_source
from gpuret.runtime.errors import StoreError
from gpuret.runtime.tensors import take
from gpuret.sources.digests import WHOLE
from gpuret.sources.opening import source_at
from gpuret.sources.roots import ANY_KEY
from gpuret.sources.urls import is_url
from gpuret.store.collection import Collection
from gpuret.store.names import Names
from gpuret.store.rows import Change, RowTable


def merge(into: Collection, other: Collection) -> None:
    """Append `other`'s files in its own order. A file that both hold is kept once. Raises StoreError."""
    if difference := into.settings.difference(other.settings, ignoring=("pages", "bright_strays")):
        raise StoreError(f"indexes with different settings cannot be merged: the first has {difference}")
    ours, theirs = into.manifest.ranges, other.manifest.ranges
    for kind in ours.keys() & theirs.keys():
        if ours[kind] != theirs[kind]:
            raise StoreError(
                f"the {kind} value ranges differ, {ours[kind]} and {theirs[kind]}; index both with --range"
            )
    renamed = _adopt_sources(into, other)
    into.manifest.ranges, into.manifest.whites = theirs | ours, other.manifest.whites | into.manifest.whites
    into.manifest.has_stated_ranges |= other.manifest.has_stated_ranges
    into.begin_epoch()
    into.manifest.mounts = dict.fromkeys(other.manifest.mounts, into.manifest.epoch) | into.manifest.mounts
    unfinished = [*into.manifest.unfinished_sources, *map(renamed, other.manifest.unfinished_sources)]
    into.manifest.unfinished_sources = list(dict.fromkeys(unfinished))
    table, place, fingerprints = into.table, into.first_place, Fingerprinter([into.table, other.table])
    for rows, features in other.batches():
        names = rows.names.strings()
        rows = replace(rows, names=Names.of(list(map(renamed, names))))
        rows = rows.with_files(place=np.arange(place, place + len(names)))
        place += len(names)
        twins = table.names.find(rows.names)
        for file in np.flatnonzero(twins >= 0).tolist():
            digests = int(table.files["digest"][twins[file]]), int(rows.files["digest"][file])
            stamps = int(table.files["stamp"][twins[file]]), int(rows.files["stamp"][file])
            paths = into.roots.locate(renamed(names[file])), other.roots.locate(names[file])
            if not _are_one_file(digests, stamps, paths, fingerprints):
                raise StoreError(
                    f"both indexes have {renamed(names[file])!r}, for different pictures; remove it from one"
                )
        if len(wanted := rows.rows_of(np.flatnonzero(twins < 0))) < len(rows):
            rows, features = (
                rows.take(wanted).with_slots(np.arange(len(wanted))),
                take(features, torch.from_numpy(wanted)),
            )
        into.record(Change(rows), features)
    skipped = {renamed(name): reason for name, reason in other.skipped.items()}
    lacking = table.names.find(list(skipped)) < 0
    kept: dict[str, str | None] = {name: skipped[name] for name, lacks in zip(skipped, lacking) if lacks}
    into.record(Change(RowTable.empty(table.tiled), skipped=kept))


def _are_one_file(
    digests: tuple[int, int], stamps: tuple[int, int], paths: tuple[str | None, ...], fingerprints: Fingerprinter
) -> bool:
    if min(digests) >= WHOLE or not min(digests):
        return digests[0] == digests[1] != 0
    # A digest from format 1 covers only the start of a file, so its time must agree too, or the file itself.
    if digests[0] == digests[1] and stamps[0] == stamps[1] != 0:
        return True
    sources = [source for path in paths if path and not is_url(path) and (source := source_at(path))]
    found = [{digest, old_digest} for _, digest, old_digest, _ in fingerprints(sources).tolist()]
    return (
        bool(found)
        and all(one == found[0] and set(digests) <= one for one in found)
        and (digests[0] != digests[1] or len(set(paths)) == len(found) == 2)
    )


def _unite(into: Collection, other: Collection, label: str) -> bool:
    """Whether two sources with one label are one data set under two mounts. If so, `into` points to the one here.

    No row may come to stand for a file that is not in its source, where pruning would drop it.
    """
    ours, theirs = into.roots.folders[label], other.roots.folders[label]
    if label == ANY_KEY or ours == theirs:
        return True
    if is_url(ours) or is_url(theirs):
        return False
    if os.path.isdir(theirs):
        is_one = not os.path.isdir(ours) and holds_source(theirs, into.table, label, Fingerprinter([into.table]))
        if is_one:
            into.roots.point(label, theirs)
        return is_one
    names = other.table.names
    adds_nothing = (into.table.names.find(names.take(names.below(label))) >= 0).all()
    return bool(adds_nothing) or holds_source(ours, other.table, label, Fingerprinter([other.table]))


def _adopt_sources(into: Collection, other: Collection) -> Callable[[str], str]:
    """Make `into` know the other's sources. Returns what becomes of each of the other's names."""
    roots, theirs, labels = into.roots, other.roots, {}
    for label, folder in theirs.folders.items():
        if label in roots.folders and _unite(into, other, label):
            continue
        if label not in roots.folders and roots.split(label) is None and roots.prefix(folder) is None:
            roots.point(label, folder)
        roots.admit([folder])
        if roots.prefix(folder) != label:
            labels[label] = roots.prefix(folder)

    def renamed(name: str) -> str:
        label, rest = (labels and theirs.split(name)) or ("", "")
        return f"{labels[label]}/{rest}".removesuffix("/") if label in labels else name

    return renamed
