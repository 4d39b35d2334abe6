"""Pictures -> groups of copies. Every member is compared with the one that is kept, so that no group is a chain."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from gpuret.runtime.device import Resources
from gpuret.tasks.duplicates.alignment import verify
from gpuret.tasks.duplicates.candidates import CandidateSearch, Pairs
from gpuret.tasks.duplicates.pictures import ThumbnailSet
from gpuret.tasks.duplicates.ranking import Rank, Ranker, deciding, why_kept

_MOST_SEARCHES = 16  # each at least halves the sets of a crowd
_LARGEST_LOG_AREA = 300  # a long chain of zooms must not overflow


class Copy(NamedTuple):
    """A member of a group: its picture's number, why it is kept or dropped, and its similarity to the one kept."""

    number: int
    reason: str
    similarity: float


class _Match(NamedTuple):
    warp: np.ndarray
    """(3, 3): from the other picture's thumbnail to this one's."""
    similarity: float

    @property
    def is_tilted(self) -> bool:
        """Whether the warp rotates by more than about half a degree, besides any quarter turns."""
        smaller, larger = sorted(map(abs, self.warp[0, :2].tolist()))
        return bool(smaller > 0.01 * larger)


_Graph = dict[int, dict[int, _Match]]
"""For each picture, its matches by the other picture's number."""
_Question = tuple[int, int, np.ndarray]
"""Two pictures, and the likely warp from the second to the first."""


class Grouping:
    """Finds the groups among some pictures."""

    def __init__(self, pictures: ThumbnailSet, resources: Resources) -> None:
        self._pictures, self._resources, self._ranker = pictures, resources, Ranker(pictures)
        self._is_against, self._sides = pictures.is_against.tolist(), pictures.sizes.amin(1)
        self._has_against = any(self._is_against)
        self.links: dict[int, int] = {}
        """Further paths to a file -> the path that stands for it."""
        self._identical = {numbers[0]: numbers for numbers in map(self._best_first, pictures.identical_sets())}
        self._graph: _Graph = defaultdict(dict)
        self._groups: list[list[Copy]] = []

    def groups(self) -> list[list[Copy]]:
        """The groups with the copy to keep first, in the order of those. With `against`, that copy is in it."""
        self._match()
        self._answer([self._split(areas) for areas in self._components(self._graph)])
        for number, identical in self._identical.items():
            if number not in self._graph and len(identical) > 1:
                self._add_group({number: 1.0}, self._ranker.ranks(dict.fromkeys(identical, 1.0)))
        return sorted(self._groups)

    def _best_first(self, identical: list[int]) -> list[int]:
        """Identical pictures by rank, with one path for each file."""
        if len(identical) == 1:
            return identical
        files: dict[object, int] = {}
        for rank in sorted(self._ranker.ranks(dict.fromkeys(identical, 1.0)).values()):
            first = files.setdefault(self._pictures.on_disk(rank.number).identity, rank.number)
            if first != rank.number:
                self.links[rank.number] = first
        return list(files.values())

    def _verify(self, pairs: Pairs) -> Iterable[tuple[int, int, _Match]]:
        pairs, similarities = verify(self._pictures.features, self._sides, pairs, self._resources)
        matches = map(_Match, pairs.warps.double().numpy(), similarities.tolist())
        return zip(pairs.first.tolist(), pairs.second.tolist(), matches)

    def _link(self, pairs: Pairs) -> list[int]:
        """Add the pairs that are copies to the graph. Returns the first picture of each."""
        matched = []
        for first, second, match in self._verify(pairs):
            self._graph[first][second] = match
            self._graph[second][first] = match._replace(warp=np.linalg.inv(match.warp))
            matched.append(first)
        return matched

    def _match(self) -> None:
        """Fill the graph. Close copies crowd out each other's candidates, so one of each set is searched for again."""
        can_match = (~self._pictures.features["is_flat"].numpy() & ~self._pictures.has_more_pages).tolist()
        among = queries = [number for number in self._identical if can_match[number]]
        for _ in range(_MOST_SEARCHES):
            if not queries or len(among) < 2:
                return
            search = CandidateSearch(self._pictures.features["thumbnail"], torch.tensor(among), self._resources)
            pairs = search.pairs(torch.tensor(queries))
            # A picture that matches its best candidate leaves the others to the next search.
            is_best = pairs.first.diff(prepend=torch.tensor([-1])) != 0
            matched = self._link(pairs.take(is_best))
            matched += self._link(pairs.take(~is_best & ~torch.isin(pairs.first, torch.tensor(matched))))
            grown = self._components(matched)
            queries = [max(areas, key=areas.__getitem__) for areas in grown]
            among = sorted(set(among).difference(*grown).union(queries))

    def _components(self, starts: Iterable[int]) -> list[dict[int, float]]:
        """The connected sets of pictures that hold `starts`, with the area of the scene that each picture shows."""
        components, seen = [], set[int]()
        for start in starts:
            if start in seen:
                continue
            logs, waiting = {start: 0.0}, [start]
            for number in waiting:
                for other, match in self._graph[number].items():
                    if other not in logs:
                        (a, b, _), (c, d, _), _ = match.warp.tolist()
                        logs[other] = logs[number] + math.log(abs(a * d - b * c))
                        waiting.append(other)
            seen.update(logs)
            largest = max(logs.values())
            components.append({n: math.exp(max(log - largest, -_LARGEST_LOG_AREA)) for n, log in logs.items()})
        return components

    def _split(self, areas: dict[int, float]) -> Generator[list[_Question], list[_Match | None], None]:
        """Make groups of a connected set. The best picture left takes its matches, then theirs that match it too.

        It yields the pairs that it needs compared, so that all sets share batches.
        """
        tilted = (n for n in areas if any(match.is_tilted for match in self._graph[n].values()))
        ranks = self._ranker.ranks(
            {same: area for number, area in areas.items() for same in self._identical[number]},
            {same for number in tilted for same in self._identical[number]},
        )
        taken: set[int] = set()
        for kept in sorted(areas, key=ranks.__getitem__):
            if kept in taken:
                continue
            taken.add(kept)
            similarities, tried = {kept: 1.0}, {kept, *self._graph[kept]}
            found = {other: match for other, match in self._graph[kept].items() if other not in taken}
            while found:
                members = {n: match.similarity for n, match in found.items() if not self._is_against[n]}
                similarities |= members
                taken.update(members)
                questions = []
                for number, match in found.items():
                    for other, onward in self._graph[number].items():
                        if other not in tried and other not in taken:
                            tried.add(other)
                            questions.append((kept, other, match.warp @ onward.warp))
                answers = (yield questions) if questions else []
                found = {other: match for (_, other, _), match in zip(questions, answers) if match}
            self._add_group(similarities, ranks)

    def _answer(self, askers: list[Generator[list[_Question], list[_Match | None], None]]) -> None:
        """Run all of `_split`'s generators in step."""
        asked = [(asker, questions) for asker in askers if (questions := next(asker, None))]
        while asked:
            first, second, warps = zip(*(question for _, questions in asked for question in questions))
            pairs = Pairs(torch.tensor(first), torch.tensor(second), torch.from_numpy(np.stack(warps)).float())
            matches = {(a, b): match for a, b, match in self._verify(pairs)}
            answered, asked = asked, []
            for asker, questions in answered:
                with suppress(StopIteration):
                    asked.append((asker, asker.send([matches.get((a, b)) for a, b, _ in questions])))

    def _add_group(self, similarities: dict[int, float], ranks: dict[int, Rank]) -> None:
        """Record the first of these pictures as kept, and the rest and all that are identical to any as dropped."""
        kept, digests = next(iter(similarities)), self._pictures.table.files["digest"]
        if self._has_against and not self._is_against[kept]:
            return
        dropped = []
        for number, similarity in similarities.items():
            for same in self._identical[number]:
                if same != kept and not self._is_against[same]:
                    is_same_file = digests[same] == digests[kept] != 0
                    reason = "identical" if is_same_file else deciding(ranks[kept], ranks[same]).dropped
                    dropped.append(Copy(same, reason, similarity))
        if dropped:
            dropped.sort(key=lambda copy: ranks[copy.number])
            reason = why_kept(ranks[kept], [ranks[copy.number] for copy in dropped])
            self._groups.append([Copy(kept, reason, 1.0), *dropped])
