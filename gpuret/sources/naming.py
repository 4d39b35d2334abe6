"""Whatever a caller passes as images -> listings in which every picture has a name and a place."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby

import numpy as np

from gpuret.runtime.errors import UsageError, require
from gpuret.sources.folders import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.objects import Batch, Images, Single, unpack

_MOST_LENT_PIXELS = 1 << 20
_MOST_OBJECTS = 1024

Taken = Callable[[list[str]], np.ndarray]
"""Names -> whether each is in use, (N,)."""


def _none_taken(names: list[str]) -> np.ndarray:
    return np.zeros(len(names), bool)


class Naming:
    """Names for pictures: the caller's `keys` in turn, or else for objects the free numbers from `first_number`."""

    def __init__(self, keys: Sequence[str] | None = None, first_number: int = 0, taken: Taken = _none_taken) -> None:
        self.keys = None if keys is None else _checked(keys, taken)
        self._taken, self._next = taken, first_number if keys is None else 0

    def take(self, count: int) -> list[str]:
        """The next `count` names."""
        if self.keys is not None:
            self._next += count
            require(self._next <= len(self.keys), f"there are more images than the {len(self.keys)} keys")
            return self.keys[self._next - count : self._next]
        names: list[str] = []
        while missing := count - len(names):
            numbers = list(map(str, range(self._next, self._next + missing)))
            names += compress(numbers, (~self._taken(numbers)).tolist())
            self._next += missing
        return names

    def finish(self) -> None:
        """Raise UsageError if keys are left over."""
        if self.keys is not None:
            require(self._next == len(self.keys), f"there are {len(self.keys)} keys for {self._next} images")


def _checked(keys: Sequence[str], taken: Taken) -> list[str]:
    require(not isinstance(keys, str), "keys must be a list of strings, one for each image")
    names = list(keys)
    for key in (key for key in names if not isinstance(key, str)):
        raise UsageError(f"key {key!r} is not a string")
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise UsageError(f"key {Counter(names).most_common(1)[0][0]!r} is given twice; keys must differ")
    for position in np.flatnonzero(taken(names))[:1]:
        raise UsageError(f"key {names[position]!r} is already in the index; remove it first")
    return names


def list_images(images: Images, lister: Lister, naming: Naming, banded: bool, in_order: bool) -> Iterator[Listing]:
    """Stream the listings of all images.

    Objects keep their order. Paths given together share a place, and so follow their names, unless
    `in_order` or keys were given; then only the pictures within one source follow their names.
    """
    place, seen = 0, set[str]()
    for kind, run in groupby(unpack(images, banded), type):
        if issubclass(kind, str):
            paths = lister.expand(list(run))  # type: ignore[arg-type]
            if not in_order and naming.keys is None:
                yield from lister.listings(paths, place, seen)
                place += 1
                continue
            for listings, ranks in lister.in_order(paths):
                keys = None if naming.keys is None else naming.take(len(ranks))
                for listing in listings:
                    own, ranks = ranks[: len(listing)], ranks[len(listing) :]
                    listing.facts["place"] = place + own
                    listing.names = listing.names if keys is None else [keys[rank] for rank in own.tolist()]
                    yield listing
                place += sum(map(len, listings))
            continue
        for listing in _object_listings(run):  # type: ignore[arg-type]
            listing.names, listing.facts["place"] = naming.take(len(listing)), np.arange(place, place + len(listing))
            place += len(listing)
            yield listing
    naming.finish()


def _object_listings(objects: Iterable[Single | Batch]) -> Iterator[Listing]:
    """Listings whose names are still empty."""
    sources, lent, lent_pixels = [], False, 0
    for one in objects:
        if isinstance(one, Batch):
            yield Listing.of([""] * len(one.pixels), one.pixels, in_memory=True, lent=one.lent)
            continue
        sources.append(one.source)
        lent, lent_pixels = lent or one.lent, lent_pixels + one.lent * one.pixel_count
        if lent_pixels >= _MOST_LENT_PIXELS or len(sources) == _MOST_OBJECTS:
            yield Listing.of([""] * len(sources), sources, in_memory=True, lent=lent)
            sources, lent, lent_pixels = [], False, 0
    if sources:
        yield Listing.of([""] * len(sources), sources, in_memory=True, lent=lent)
