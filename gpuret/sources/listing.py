"""Pictures to read, as columns. The same columns travel on to the workers, and from there into the index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

FACTS = np.dtype(
    [
        ("number", np.int64),  # counts the pictures that a job reads
        ("place", np.int64),  # pictures are ordered by place, then by name
        ("stamp", np.int64),  # these two are found by reading: see `digests`
        ("digest", np.int64),
        ("pixel_digest", np.int64),  # of all its pages' pixels, if the job reads by `first_look`
        ("left_out", np.int32),  # tiles or pages that gave no row
        ("is_faint", np.bool_),  # it fills too little of its value range for the method
        ("has_own_range", np.bool_),  # it is deep, and the job has no value range for its kind
        ("is_in_range", np.bool_),  # it is known to be in the index's value range, however dark or bright it is
    ]
)


@dataclass
class Listing:
    """N pictures."""

    names: list[str]
    sources: Any
    """A list or ArraySources. A source is None where there is an error, and once the picture has been read."""
    errors: list[str | None]
    """Why a picture cannot be used, in words."""
    facts: np.ndarray
    """(N,) of FACTS."""
    in_memory: bool = False
    """Whether it holds objects, which only this process can read."""
    lent: bool = False
    """Whether it holds copies of what an iterator gave, so that few such listings should wait at a time."""
    sequential: bool = False
    """Whether one reader should take all of it, in order."""

    @classmethod
    def of(
        cls, names: list[str], sources: Any, places: Any = 0, errors: list[str | None] | None = None, **flags: bool
    ) -> "Listing":
        """A listing of which nothing else is known yet. `places` is one number, or one for each picture."""
        facts = np.zeros(len(names), FACTS)
        facts["place"] = places
        return cls(names, sources, errors or [None] * len(names), facts, **flags)

    @classmethod
    def join(cls, parts: Sequence["Listing"]) -> "Listing":
        """The pictures of several listings in turn, with the flags of the first."""
        if len(parts) < 2:
            return parts[0] if parts else cls.of([], [])
        columns: dict[str, Any] = {
            column: list(chain.from_iterable(getattr(part, column) for part in parts))
            for column in ("names", "sources", "errors")
        }
        return replace(parts[0], **columns, facts=np.concatenate([part.facts for part in parts]))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: slice | list[int]) -> "Listing":
        def pick(column: Any) -> Any:
            return [column[i] for i in which] if isinstance(which, list) and isinstance(column, list) else column[which]

        flags = self.in_memory, self.lent, self.sequential
        return Listing(pick(self.names), pick(self.sources), pick(self.errors), self.facts[which], *flags)
