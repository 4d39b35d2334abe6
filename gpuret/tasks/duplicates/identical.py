"""Pictures -> those that another file stands for, because it has the same bytes or the same pixels in every frame."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from gpuret.tasks.duplicates import ranking
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.ranking import File, Words, among_identical, holds_more

T = TypeVar("T")


class Identical(NamedTuple):
    """Pictures that need no comparing, by their numbers."""

    links: dict[int, int]
    """Each further path to a file -> the path that stands for it."""
    twins: dict[int, tuple[int, Words]]
    """Each file -> the one that is kept for it, and why."""


def identical(pictures: PictureSet) -> Identical:
    """Only files whose pixels are the same and whose bytes are not are opened again."""
    found, facts = Identical({}, {}), pictures.facts
    _, which, counts = np.unique(facts["pixel_digest"], return_inverse=True, return_counts=True)
    unlike_bytes = []
    for alike in _by(np.flatnonzero(counts[which] > 1).tolist(), which.item):
        alike.sort(key=lambda number: (not pictures.is_against[number], pictures.is_link(number), number))
        paths = _by(alike, pictures.identity)
        found.links.update((link, file) for file, *links in paths for link in links)
        # Pixels that were given as they are have no digest of their bytes.
        same_bytes = _by((file for file, *_ in paths), lambda number: facts["digest"].item(number) or -number - 1)
        found.twins.update((twin, (kept, ranking.IDENTICAL)) for kept, *twins in same_bytes for twin in twins)
        unlike_bytes += [[kept for kept, *_ in same_bytes]] * (len(same_bytes) > 1)

    files = pictures.files([number for numbers in unlike_bytes for number in numbers], with_pixels=False)
    for numbers in unlike_bytes:
        ranked = sorted((files[number] for number in numbers if number in files), key=among_identical)
        for same_frames in _by(ranked, lambda file: file.holds.frames):
            first_with: dict[object, File] = {}
            for file in same_frames:
                options = same_frames[0], first_with.setdefault(file.holds.metadata, file)
                # Within `against` too, one file can stand for another, though neither is reported.
                kept = next((one for one in options if not holds_more(file._replace(is_against=False), one)), file)
                if kept is not file:
                    found.twins[file.number] = kept.number, _why(kept, file)
    for twin, (better, _) in found.twins.items():  # a file's twins follow it
        found.twins[twin] = found.twins.get(better, found.twins[twin])
    return found


def _why(kept: File, dropped: File) -> Words:
    if dropped.holds.metadata < kept.holds.metadata:
        return ranking.METADATA
    return ranking.IDENTICAL if dropped.holds.format == kept.holds.format else ranking.FORMAT


def _by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Items with equal keys together, in their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
