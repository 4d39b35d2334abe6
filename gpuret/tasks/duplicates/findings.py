"""Identical files, verified copies and matches -> the groups and the lists to review that a user sees."""

from collections import defaultdict
from typing import NamedTuple

from gpuret.tasks.duplicates import ranking
from gpuret.tasks.duplicates.groups import Copies, pair_of
from gpuret.tasks.duplicates.identical import Identical
from gpuret.tasks.duplicates.matching import Matches
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.ranking import Words, why_kept

_UNVERIFIED = "looks alike"


class Member(NamedTuple):
    """A picture in a group or in a list to review."""

    number: int
    action: str
    """One of keep, drop and review."""
    reason: str
    similarity: float
    """To the picture that is kept, or for a review to the most alike."""
    level: str


class Findings(NamedTuple):
    """Both in the order of their first pictures."""

    groups: list[list[Member]]
    reviews: list[list[Member]]


def findings(pictures: PictureSet, same: Identical, matches: Matches | None, copies: Copies | None) -> Findings:
    """Without `matches` and `copies`, only the identical files are grouped."""
    is_against, has_against = pictures.is_against, any(pictures.is_against)
    dropped = copies.dropped() if copies else {}
    graph = matches.graph if matches else {}
    twins: dict[int, list[int]] = defaultdict(list)
    members: dict[int, list[tuple[Member, Words]]] = defaultdict(list)

    def drop(number: int, kept: int, why: Words, similarity: float, level: str) -> None:
        why = ranking.IN_AGAINST if has_against and why != ranking.IDENTICAL else why
        members[kept].append((Member(number, "drop", why.dropped, similarity, level), why))

    for twin, (kept, why) in same.twins.items():
        if is_against[twin]:
            continue
        if kept in dropped or is_against[kept] != has_against:
            twins[kept].append(twin)  # it shares the fate of the file that stands for it
        else:
            drop(twin, kept, why, 1.0, "identical")
    for number, (kept, why) in dropped.items():
        for one in (number, *twins[number]):
            drop(one, kept, why, graph[kept][number].similarity, "copy")

    groups = []
    for kept, others in sorted(members.items()):
        rest = sorted((member for member, _ in others), key=lambda one: (one.level != "identical", one.number))
        groups.append([Member(kept, "keep", why_kept(why for _, why in others), 1.0, rest[-1].level), *rest])

    def to_review(number: int) -> list[Member]:
        other = max(
            graph[number], key=lambda one: (dropped.get(one, (None,))[0] != number, graph[number][one].similarity)
        )
        verdict = copies.verdicts.get(pair_of(number, other)) if copies else None
        reason = verdict.why if verdict and isinstance(verdict.why, str) else _UNVERIFIED
        similarity = graph[number][other].similarity
        return [Member(one, "review", reason, similarity, "similar") for one in (number, *twins[number])]

    reviews = []
    for component in matches.components(sorted(graph), 0) if matches else ():
        left = sorted(component.keys() - dropped.keys(), key=lambda number: (not is_against[number], number))
        if len(left) > 1 and not is_against[left[-1]]:
            reviews.append([member for number in left for member in to_review(number)])
    return Findings(groups, sorted(reviews))
