"""Which of several copies to keep, and why."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from gpuret.tasks.duplicates.pictures import ThumbnailSet

_TOLERANCE = 0.05  # areas that differ by less than this share count as equal


class Rank(NamedTuple):
    """A picture's faults among its copies, the gravest first. The copy with the least rank is kept."""

    is_not_against: bool
    is_link: bool
    is_rotated: bool
    cropping: int
    shrinking: int
    border: int
    compression: int
    number: int


class Words(NamedTuple):
    """How one of a rank's fields is explained: for the copy that is kept, and for one that is dropped."""

    kept: str
    dropped: str


_WORDS = (
    Words("in against", "copy of a picture in against"),
    Words("not a link", "symbolic link"),
    Words("not rotated", "rotated"),
    Words("least cropped", "cropped"),
    Words("largest", "smaller"),
    Words("least border", "has a border"),
    Words("least compressed", "more compressed"),
    Words("listed first", "equally good"),
)


def deciding(kept: Rank, dropped: Rank) -> Words:
    """The words for the first field in which two ranks differ."""
    return next(words for words, a, b in zip(_WORDS, kept, dropped) if a != b)


def why_kept(kept: Rank, dropped: Sequence[Rank]) -> str:
    """Everything that decided for a copy against the others."""
    decided = {deciding(kept, other) for other in dropped}
    return ", ".join(words.kept for words in _WORDS[:-1] if words in decided) or _WORDS[-1].kept


class Ranker:
    """Ranks copies among some pictures."""

    def __init__(self, pictures: ThumbnailSet) -> None:
        self._pictures, self._is_against = pictures, pictures.is_against.tolist()
        self._filled = pictures.features["filled"].tolist()
        content = pictures.features["content"] * pictures.features["filled"]
        self._content, self._pixels = content.tolist(), (pictures.sizes.prod(1) * content).tolist()

    def ranks(self, areas: dict[int, float], tilted: Container[int] = ()) -> dict[int, Rank]:
        """By number, the ranks of copies whose thumbnails cover these `areas` of their common scene.

        Those that are `tilted` against a copy, and have blank corners, are taken to be the rotated ones.
        """
        numbers = list(areas)
        rotated = [n in tilted and self._filled[n] < 1 for n in numbers]
        cropping = _shortfalls([areas[n] * self._filled[n] for n in numbers], rotated)
        shrinking = _shortfalls([self._pixels[n] for n in numbers], list(zip(rotated, cropping)))
        border = _shortfalls([self._content[n] for n in numbers], list(zip(rotated, cropping, shrinking)))
        ranks = {}
        for number, *faults in zip(numbers, rotated, cropping, shrinking, border):
            file = self._pictures.on_disk(number)
            ranks[number] = Rank._make((not self._is_against[number], file.is_link, *faults, -file.size, number))
        return ranks


def _shortfalls(areas: list[float], classes: Sequence[object]) -> list[int]:
    """By how many tolerances each area falls short of the largest in its class."""
    largest: dict[object, float] = {}
    for area, name in zip(areas, classes):
        largest[name] = max(area, largest.get(name, 0))
    return [int(math.log(largest[name] / area) / _TOLERANCE) for area, name in zip(areas, classes)]
