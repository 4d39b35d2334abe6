"""A column of names, held as one run of bytes so that it can be memory-mapped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

_CODEC = "utf-8", "surrogatepass"  # a file name that is not UTF-8 arrives with surrogates
_FEW = 16


@dataclass(frozen=True, eq=False)
class Names:
    """N names. Name i is `text[ends[i - 1] : ends[i]]`, and `hashes[i]` is its XXH3-64."""

    text: np.ndarray
    ends: np.ndarray
    hashes: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        """From strings."""
        encoded = [name.encode(*_CODEC) for name in names]
        ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum()
        hashes = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded)).view(np.int64)
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), ends, hashes)

    @classmethod
    def join(cls, parts: Sequence["Names"]) -> "Names":
        """The names of all parts in turn."""
        starts = np.cumsum([0, *(len(part.text) for part in parts)])
        ends = np.concatenate([part.ends + start for part, start in zip(parts, starts)])
        return cls(np.concatenate([p.text for p in parts]), ends, np.concatenate([p.hashes for p in parts]))

    def __len__(self) -> int:
        return len(self.ends)

    def _bounds(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(which > 0, self.ends[which - 1], 0), self.ends[which]

    def strings(self, which: np.ndarray | None = None) -> list[str]:
        """The names at some positions, or all."""
        starts, ends = self._bounds(np.arange(len(self)) if which is None else which)
        text = self.text.data
        return [str(text[start:end], *_CODEC) for start, end in zip(starts.tolist(), ends.tolist())]

    def take(self, which: np.ndarray) -> "Names":
        """The names at some positions. Neighbours are copied together."""
        starts, ends = self._bounds(which)
        breaks = np.flatnonzero(starts[1:] != ends[:-1])
        runs = zip([*starts[:1].tolist(), *starts[breaks + 1].tolist()], [*ends[breaks].tolist(), *ends[-1:].tolist()])
        text = self.text.data
        joined = bytearray().join(text[start:end] for start, end in runs)
        return Names(np.frombuffer(joined, np.uint8), (ends - starts).cumsum(), self.hashes[which])

    def below(self, folder: str, among: np.ndarray | None = None) -> np.ndarray:
        """The positions, `among` some or all, of the names that start with a folder's name and a slash."""
        prefix = f"{folder}/".encode(*_CODEC)
        among = np.arange(len(self)) if among is None else among
        starts, ends = self._bounds(among)
        found = np.flatnonzero(ends - starts >= len(prefix))
        for offset, byte in reversed(list(enumerate(prefix))):  # names differ most at the end
            found = found[self.text[starts[found] + offset] == byte]
        return among[found]

    @cached_property
    def _by_hash(self) -> np.ndarray:
        return np.argsort(self.hashes)

    def find(self, wanted: "Names | Sequence[str]") -> np.ndarray:
        """The position of each wanted name, or -1."""
        found = np.full(len(wanted), -1)
        if not (len(self) and len(wanted)):
            return found
        wanted = wanted if isinstance(wanted, Names) else Names.of(wanted)
        if len(wanted) <= _FEW and "_by_hash" not in self.__dict__:  # a scan is quicker than sorting all hashes
            order = np.flatnonzero(np.isin(self.hashes, wanted.hashes, kind="sort"))
            order = order[np.argsort(self.hashes[order])]
            at = np.searchsorted(self.hashes[order], wanted.hashes)
        else:
            order = self._by_hash
            at = np.searchsorted(self.hashes, wanted.hashes, sorter=order)
        asked = np.arange(len(wanted))
        while len(asked := asked[at[asked] < len(order)]):  # more than one round only if two names share a hash
            asked = asked[self.hashes[order[at[asked]]] == wanted.hashes[asked]]
            candidates = order[at[asked]]
            is_equal = np.array([a == b for a, b in zip(self.strings(candidates), wanted.strings(asked))], bool)
            found[asked[is_equal]] = candidates[is_equal]
            asked = asked[~is_equal]
            at[asked] += 1
        return found
