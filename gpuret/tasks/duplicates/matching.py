"""Thumbnails -> the graph of pictures that look alike. It only proposes: no picture is dropped on its word."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.device import Resources
from gpuret.tasks.duplicates.alignment import aligned, faintly_alike
from gpuret.tasks.duplicates.candidates import CandidateSearch, Pairs
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.thumbnails import FLAT_RANGE

CLOSE, ALIKE = 0.85, 0.7
"""The least similarity of a pair that may be copies, and of one that is worth a look."""
_MOST_SEARCHES = 16  # each at least halves the sets of a crowd
_MOST_ZOOM = 1e100  # a long chain of zooms must not overflow


class Match(NamedTuple):
    """One picture's likeness to another."""

    warp: np.ndarray
    """(3, 3): from the other picture to this one."""
    similarity: float


class Matches:
    """The matches among some of the pictures. With `against`, each has one picture on either side."""

    def __init__(self, pictures: PictureSet, among: Sequence[int], resources: Resources, loose: bool) -> None:
        self._pictures, self._resources, self._loose = pictures, resources, loose
        self.graph: dict[int, dict[int, Match]] = defaultdict(dict)
        """For each picture, its matches by the other picture's number."""
        x, y, across, down = pictures.features["box"].double().numpy().T
        zero = np.zeros_like(x)
        self._boxes = np.stack([across, zero, x, zero, down, y, zero, zero, zero + 1], 1).reshape(-1, 3, 3)
        self._sides = torch.from_numpy(pictures.sizes.min(1)[pictures.owners]).float()
        self._first_views = np.searchsorted(pictures.owners, np.arange(len(pictures) + 1)).tolist()
        self._is_flat = (pictures.features["spread"] <= FLAT_RANGE).tolist()
        detailed = [number for number in among if self._views(number)]
        self._match_flat(sorted(set(among).difference(detailed)))
        if any(pictures.is_against):
            self._search_across(detailed)
        else:
            self._search_within(detailed)

    def propose(self, questions: Iterable[tuple[int, int, np.ndarray]]) -> None:
        """Add those pairs that match, given two pictures and the likely warp from the second to the first."""
        views = [(*both, warp) for a, b, warp in questions for both in product(self._views(a), self._views(b))]
        if views:
            first, second, warps = map(np.array, zip(*views))
            warps = np.linalg.inv(self._boxes[first]) @ warps @ self._boxes[second]
            self._link(Pairs(torch.from_numpy(first), torch.from_numpy(second), torch.from_numpy(warps).float()))

    def components(self, starts: Iterable[int], least: float) -> list[dict[int, np.ndarray]]:
        """The sets that hold `starts` and are joined by matches of a `least` similarity, widest picture first.

        Each picture comes with its warp into the set's common scene.
        """
        components, seen = [], set[int]()
        for start in starts:
            if start not in seen:
                warps, waiting = {start: np.eye(3)}, [start]
                for number in waiting:
                    for other, match in self.graph.get(number, {}).items():
                        if other not in warps and match.similarity >= least:
                            warp = warps[number] @ match.warp
                            warps[other] = warp if 1 / _MOST_ZOOM < _area(warp) < _MOST_ZOOM else warps[number]
                            waiting.append(other)
                seen.update(warps)
                components.append(dict(sorted(warps.items(), key=lambda item: -_area(item[1]))))
        return components

    def _views(self, number: int) -> list[int]:
        """Those of a picture that are not flat."""
        return [view for view in range(*self._first_views[number : number + 2]) if not self._is_flat[view]]

    def _add(self, first: int, second: int, match: Match) -> None:
        known = self.graph[first].get(second)
        if known is None or known.similarity < match.similarity:
            self.graph[first][second] = match
            self.graph[second][first] = match._replace(warp=np.linalg.inv(match.warp))

    def _link(self, pairs: Pairs) -> list[int]:
        """Add the pairs of views that match. Returns the pictures that have thereby found a close match."""
        least = ALIKE if self._loose else CLOSE
        return self._add_views(*aligned(self._pictures.features, self._sides, pairs, least, self._resources))

    def _add_views(self, pairs: Pairs, similarities: Tensor) -> list[int]:
        first, second = pairs.first.numpy(), pairs.second.numpy()
        warps = self._boxes[first] @ pairs.warps.double().numpy() @ np.linalg.inv(self._boxes[second])
        owners, close = (self._pictures.owners[views].tolist() for views in (first, second)), []
        for a, b, warp, similarity in zip(*owners, warps, similarities.tolist()):
            self._add(a, b, Match(warp, similarity))
            close += [a, b] * (similarity >= CLOSE)
        return close

    def _search(self, queries: list[int], among: list[int]) -> list[int]:
        """`_link` the best candidates of some pictures."""
        if not (queries and among):
            return []
        asking, filed = (torch.tensor([v for n in numbers for v in self._views(n)]) for numbers in (queries, among))
        owners, thumbnails = torch.from_numpy(self._pictures.owners), self._pictures.features["thumbnail"]
        pairs = CandidateSearch(thumbnails, owners, filed, self._resources, self._loose).pairs(asking)
        if self._loose:
            faint = faintly_alike(self._pictures.features, pairs)
            self._add_views(faint, torch.full(faint.first.shape, ALIKE))
        return self._link(pairs)

    def _search_within(self, among: list[int]) -> None:
        """Close copies crowd out each other's candidates, so one of each set is searched for again."""
        queries = among
        for _ in range(_MOST_SEARCHES):
            grown = self.components(self._search(queries, among), CLOSE)
            queries = [next(iter(component)) for component in grown]
            among = sorted(set(among).difference(*grown).union(queries))

    def _search_across(self, numbers: list[int]) -> None:
        """Each side is searched for in the other, since only the wider picture of a pair finds the narrower."""
        images, against = ([n for n in numbers if self._pictures.is_against[n] == side] for side in (False, True))
        self._search(images, against)
        queries = against
        for _ in range(_MOST_SEARCHES):
            matched = set(self._search(queries, images))
            queries, images = [n for n in queries if n in matched], [n for n in images if n not in matched]

    def _match_flat(self, numbers: list[int]) -> None:
        """Flat pictures of one tone match the largest of them."""
        pictures, first_with = self._pictures, dict[float, int]()
        tones, areas = pictures.features["tone"].tolist(), pictures.sizes.prod(1).tolist()
        has_against = any(pictures.is_against)
        for number in sorted(numbers, key=lambda number: (not pictures.is_against[number], -areas[number])):
            first = first_with.setdefault(round(tones[self._first_views[number]], 2), number)
            if first != number and (not has_against or pictures.is_against[first] != pictures.is_against[number]):
                self._add(first, number, Match(np.eye(3), 1.0))


def _area(warp: np.ndarray) -> float:
    (a, b, _), (c, d, _), _ = warp.tolist()
    return abs(a * d - b * c)
