"""The stamps and digests of files and members, found without decoding them. Worker processes run this module."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuret.runtime.errors import ImageError
from gpuret.runtime.progress import progress
from gpuret.sources.archives import Member, reading_order
from gpuret.sources.digests import WHOLE
from gpuret.sources.opening import Opener, content_digest
from gpuret.sources.source import File, Source
from gpuret.store.format1 import old_digest_of, old_stamp_of
from gpuret.store.rows import RowTable

if TYPE_CHECKING:
    from gpuret.pipeline.scheduler import Scheduler

FINGERPRINT = np.dtype([(name, np.int64) for name in ("stamp", "digest", "old_digest", "old_stamp")])
"""All 0 for a source that cannot be read. The last two are format 1's, and its stamp is COVERED for a small file."""
COVERED = -1
"""Format 1's digest covers all of this file, so its stamp need not agree."""
_UNREAD = (0, 0, 0, 0)
_FILES_IN_A_LOT = 128


def has_digests(found: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Whether each fingerprint (N,) is of the contents that an index holds with that digest (N,)."""
    return (digests != 0) & ((found["digest"] == digests) | (found["old_digest"] == digests))


class Fingerprinter:
    """Reads sources to compare them with some tables' files: each only once, and in the `scheduler`'s workers."""

    def __init__(self, tables: Sequence[RowTable], scheduler: "Scheduler | None" = None) -> None:
        self._tables, self._scheduler, self._known = tables, scheduler, dict[Any, tuple[int, ...]]()

    def __call__(self, sources: Sequence[Source | None]) -> np.ndarray:
        """N sources -> (N,) of FINGERPRINT."""
        wanted = sorted((source for source in sources if source and source not in self._known), key=reading_order)
        lots = []
        for archive, run in groupby(wanted, lambda source: reading_order(source)[0]):
            some = list(run)
            step = len(some) if archive else _FILES_IN_A_LOT
            lots += [some[i : i + step] for i in range(0, len(some), step)]
        digests = (table.files["digest"] for table in self._tables if wanted)
        with_old = any(((column > 0) & (column < WHOLE)).any() for column in digests)
        if self._scheduler:
            self._scheduler.weigh(wanted)
            results = (order.result for order in self._scheduler.calls(_read, ((x, with_old) for x in lots)) if order)
        else:
            results = (_read(lot, with_old) for lot in lots)
        with progress("comparing", len(wanted), "files", quiet=not wanted) as bar:
            for lot, found in zip(lots, results):
                self._known.update(zip(lot, found or ()))
                bar.update(len(lot))
        return np.array([self._known.get(source, _UNREAD) for source in sources], FINGERPRINT)


def _read(sources: list[Source], with_old: bool) -> list[tuple[int, ...]]:
    found: list[tuple[int, ...]] = [_UNREAD] * len(sources)
    with Opener() as opener:
        opener.expect(sources)
        for position, source in enumerate(sources):
            with suppress(ImageError, OSError):
                content, stamp = opener.open(source)
                digest, old_digest, old_stamp = content_digest(content), 0, 0
                if with_old and isinstance(content, io.IOBase):
                    old_digest, is_covered = old_digest_of(content)  # type: ignore[arg-type]
                    file = source.archive if isinstance(source, Member) else source
                    if is_covered:
                        old_stamp = COVERED
                    elif isinstance(file, File):
                        old_stamp = old_stamp_of(os.stat(file.path))
                found[position] = stamp, digest, old_digest, old_stamp
    return found
