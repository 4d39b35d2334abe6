"""The names of pictures that are not files, or that the caller has keys for."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from gpuret.runtime.errors import UsageError, require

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
