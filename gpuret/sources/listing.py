"""Pictures to read, as columns. The same columns travel on to the workers, and from there into the index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gpuret.decode.raster import array_raster

FACTS = np.dtype(
    [
        ("number", np.int64),  # counts the pictures that a job reads
        ("place", np.int64),  # pictures are ordered by place, then by name
        ("stamp", np.int64),  # these two are what the index holds before reading, and what was found after
        ("digest", np.int64),
        ("pixel_digest", np.int64),  # of all its pages' pixels, if the job reads by `first_look`
        ("left_out", np.int32),  # tiles or pages that gave no row
        ("is_same", np.bool_),  # its contents are those that the index holds, so it was not decoded
    ]
)


class Member(NamedTuple):
    """A picture inside an archive."""

    path: str
    locator: tuple[int, int]
    stamp: int
    old_stamp: int
    """The archive's stamps: see `digests`."""


@dataclass
class Listing:
    """N pictures."""

    names: list[str]
    sources: Any
    """A list of paths, Members, objects in memory, and ImageErrors that say why there is no picture.
    Or one array or tensor (N, H, W, C)."""
    facts: np.ndarray
    """(N,) of FACTS."""
    in_memory: bool = False
    """Whether it holds objects, which only this process can read."""
    lent: bool = False
    """Whether it holds copies of what an iterator gave, so that few such listings should wait at a time."""
    sequential: bool = False
    """Whether one reader should take all of it, in order."""

    @classmethod
    def of(cls, names: list[str], sources: Any, places: Any = 0, **flags: bool) -> "Listing":
        """A listing of which nothing else is known yet. `places` is one number, or one for each picture."""
        facts = np.zeros(len(names), FACTS)
        facts["place"] = places
        return cls(names, sources, facts, **flags)

    @classmethod
    def join(cls, parts: Sequence["Listing"]) -> "Listing":
        """The pictures of several listings in turn, with the flags of the first."""
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls.of([], [])
        names = list(chain.from_iterable(part.names for part in parts))
        sources = list(chain.from_iterable(part.sources for part in parts))
        return replace(parts[0], names=names, sources=sources, facts=np.concatenate([part.facts for part in parts]))

    def source(self, position: int) -> Any:
        """One picture's source, also if the sources are one array."""
        return self.sources[position] if isinstance(self.sources, list) else array_raster(self.sources[position])

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: slice | list[int]) -> "Listing":
        def pick(column: Any) -> Any:
            return [column[i] for i in which] if isinstance(which, list) and isinstance(column, list) else column[which]

        flags = self.in_memory, self.lent, self.sequential
        return Listing(pick(self.names), pick(self.sources), self.facts[which], *flags)
