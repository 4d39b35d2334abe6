"""The stamps and digests of files and members, found without decoding them."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from gpuret.pipeline.scheduler import Reader
from gpuret.runtime.errors import ImageError
from gpuret.runtime.progress import progress
from gpuret.sources.archives import MemberReader
from gpuret.sources.digests import old_digest_of, stamp_of
from gpuret.sources.listing import Member
from gpuret.sources.opening import open_source

FINGERPRINT = np.dtype([("stamp", np.int64), ("digest", np.int64), ("old_digest", np.int64)])
"""`old_digest` is the one that format 1 holds. All are 0 for a source that cannot be read."""
_FILES_IN_A_LOT = 64


def stamp_at(source: object) -> int:
    """The stamp of a path or a member, or 0 if it is out of reach."""
    if isinstance(source, Member):
        return source.stamp
    try:
        return stamp_of(os.stat(source)) if isinstance(source, str) else 0
    except OSError:
        return 0


def has_digests(found: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Whether each fingerprint (N,) is of the contents that an index holds with that digest (N,)."""
    return (digests != 0) & ((found["digest"] == digests) | (found["old_digest"] == digests))


class Fingerprinter:
    """Reads sources, in the workers of a `reader` if it has any, and each only once."""

    def __init__(self, reader: Reader | None = None) -> None:
        self._reader, self._known = reader, dict[Any, tuple[int, int, int]]()

    def __call__(self, sources: Sequence[Any]) -> np.ndarray:
        """N paths, members or errors -> (N,) of FINGERPRINT."""
        wanted = [source for source in sources if source not in self._known]
        files = [source for source in wanted if isinstance(source, str)]
        lots: list[list[Any]] = [files[i : i + _FILES_IN_A_LOT] for i in range(0, len(files), _FILES_IN_A_LOT)]
        archives: dict[str, list[Member]] = {}
        for member in sorted(source for source in wanted if isinstance(source, Member)):
            archives.setdefault(member.path, []).append(member)  # a compressed one can be read only in order
        lots += archives.values()
        if self._reader:
            self._reader.weigh(wanted)
            results = (order.result for order in self._reader.calls(_read, zip(lots)) if order)
        else:
            results = (_read(lot) for lot in lots)
        with progress("comparing", len(wanted), "files", quiet=not wanted) as bar:
            for lot, found in zip(lots, results):
                self._known.update(zip(lot, found or ()))
                bar.update(len(lot))
        return np.array([self._known.get(source, (0, 0, 0)) for source in sources], FINGERPRINT)


def _read(sources: list[Any]) -> list[tuple[int, int, int]]:
    found = [(0, 0, 0)] * len(sources)
    with closing(MemberReader()) as members:
        for position, source in enumerate(sources):
            with suppress(ImageError, OSError), closing(open_source(source, members)) as opened:
                found[position] = opened.stamp, opened.digest, old_digest_of(opened.content)[0] if opened.status else 0
    return found
