"""Matches -> copies to drop. Each is verified against the very picture that is kept, so that no group is a chain."""

from collections.abc import Iterable
from heapq import nlargest

import numpy as np

from gpuret.runtime.device import Resources
from gpuret.tasks.duplicates.comparison import Verdict
from gpuret.tasks.duplicates.matching import CLOSE, Matches
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.ranking import Words
from gpuret.tasks.duplicates.verification import verify

_FIRST_VERIFIED = 2  # of each picture's closest matches

Pair = tuple[int, int]
"""Two pictures' numbers, the lower first."""


class Copies:
    """The verdicts on the close matches among some pictures, and which pictures they let go."""

    def __init__(self, pictures: PictureSet, matches: Matches, resources: Resources) -> None:
        self._pictures, self._matches, self._resources = pictures, matches, resources
        self._has_against = any(pictures.is_against)
        self._components = matches.components(sorted(matches.graph), CLOSE)
        self._scene_warps = {number: warp for one in self._components for number, warp in one.items()}
        self._positions = {number: position for position, number in enumerate(self._scene_warps)}
        self._asked: set[Pair] = set()
        self._parents: dict[int, int] = {}
        """Each picture -> a better copy of it. They form trees, whose roots are kept."""
        self.verdicts: dict[Pair, Verdict] = {}
        self._settle()

    def dropped(self) -> dict[int, tuple[int, Words]]:
        """Each picture to drop -> the one that is kept for it, and why."""
        found: dict[int, tuple[int, Words]] = {}
        for number in sorted(self._parents, key=lambda number: len(self._line(number))):
            # If the root cannot stand for it, a nearer picture may, unless that one is dropped itself.
            for kept in reversed(self._line(number)[1:]):
                verdict = self.verdicts.get(pair := pair_of(kept, number))
                if (
                    kept not in found
                    and verdict
                    and verdict.kept == pair.index(kept)
                    and isinstance(verdict.why, Words)
                ):
                    found[number] = kept, verdict.why
                    break
        return found

    def _settle(self) -> None:
        graph = self._matches.graph
        self._ask(
            (number, other)
            for number, matches in graph.items()
            for other in nlargest(_FIRST_VERIFIED, matches, key=lambda other: matches[other].similarity)
            if matches[other].similarity >= CLOSE
        )
        # A crowd of copies starts as several trees. Their roots meet where the trees touch, and each meets the
        # widest picture of the scene, which crops of it cannot find for themselves.
        while True:
            roots = {number: self._line(number)[-1] for number in self._scene_warps}
            touching = [pair for pair, verdict in self.verdicts.items() if verdict.kept is not None]
            touching += ((next(iter(component)), number) for component in self._components for number in component)
            if not self._ask((roots[first], roots[second]) for first, second in touching):
                break
        self._ask(roots.items())

    def _line(self, number: int) -> list[int]:
        """A picture, its parent, and so on to their root."""
        line = [number]
        while line[-1] in self._parents:
            line.append(self._parents[line[-1]])
        return line

    def _ask(self, wanted: Iterable[tuple[int, int]]) -> bool:
        """Verify the pairs that are new and whose thumbnails match closely. Returns whether any was new."""
        graph, warps, is_against = self._matches.graph, self._scene_warps, self._pictures.is_against
        pairs = {pair_of(a, b) for a, b in wanted if a != b and (is_against[a] != is_against[b]) == self._has_against}
        pairs -= self._asked
        self._asked |= pairs
        self._matches.propose((a, b, np.linalg.inv(warps[a]) @ warps[b]) for a, b in sorted(pairs) if b not in graph[a])
        close = [(a, b) for a, b in pairs if b in graph[a] and graph[a][b].similarity >= CLOSE]
        close.sort(key=lambda pair: sorted(map(self._positions.__getitem__, pair)))
        verdicts = verify(self._pictures, [(a, b, graph[a][b].warp) for a, b in close], self._resources)
        for pair, verdict in zip(close, verdicts):
            self.verdicts[pair] = verdict
            if verdict.kept is not None:
                better, poorer = pair[verdict.kept], pair[1 - verdict.kept]
                if poorer not in self._parents and self._line(better)[-1] != poorer:
                    self._parents[poorer] = better
        return bool(pairs)


def pair_of(first: int, second: int) -> Pair:
    """The key of two pictures in `Copies.verdicts`."""
    return min(first, second), max(first, second)
