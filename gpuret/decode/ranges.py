"""The value range of pictures whose files do not state one, and the check that later pictures share it.

A uint16 picture may hold 10, 12, 14 or 16 bits, and a float one 0 to 1 or 0 to 255. One range serves all
"integer" pictures of an index and one all "float" pictures, so that dark pictures stay dark.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpuret.decode.missing import SENTINELS
from gpuret.decode.pixels import Encoding
from gpuret.decode.raster import Array, Raster, array_module, comparable, to_numpy
from gpuret.decode.rules import Range
from gpuret.runtime.errors import ImageError

SAMPLE_SIZE = 32
WHITES = (255.0, 1023.0, 4095.0, 16383.0, 65535.0)
_OVERSHOOT = 1.25  # filtering and resampling push floats past their white
_GROSSLY = {"integer": 5, "float": 30}  # a picture this many ranges outside its collection's is on another scale
# The steps between values that widening an 8-bit picture leaves, by scaling or by shifting, and the white it gives.
_WIDENINGS = [(step, white) for white in WHITES[:0:-1] for step in (white / 255, (white + 1) / 256)]


class Evidence(NamedTuple):
    """What a grid of one picture's pixels says about its range."""

    kind: str
    low: float
    high: float
    """The darkest and brightest values, leaving out missing pixels and the odd hot or dead one."""
    widened_to: float | None = None
    """The value of white, if the values are spaced like those of an 8-bit picture."""
    strays: tuple[float, ...] = ()
    """Extreme values that lie far from all others."""

    @property
    def white(self) -> float | None:
        """The smallest conventional white that suits the picture, if any does."""
        if self.widened_to:
            return self.widened_to
        whites, slack = ((1.0, *WHITES), _OVERSHOOT) if self.kind == "float" else (WHITES, 1)
        white = next((white for white in whites if self.high <= white * slack), None)
        return white if white and self.low >= -white / 4 else None

    @property
    def is_certain(self) -> bool:
        """Whether no other conventional range can explain the values."""
        return self.widened_to in (1, 65535) or (self.white == 65535 and self.kind == "integer")

    def own_range(self) -> Range:
        """The conventional range, unless the values fill under a 32nd of it or suit none."""
        white, spread = self.white, self.high - self.low
        if white and (self.widened_to or white <= 255 or not spread or spread >= white / 32):
            is_faint_float = self.kind == "float" and not self.widened_to and 0 < spread < white / 32
            return (self.low, self.high) if is_faint_float else (0.0, white)
        return (self.low, self.high) if spread else (min(0.0, self.low), abs(self.high))


def _grid(raster: Raster) -> Array:
    """About 48 x 64 evenly spread pixels of each picture, (B, h, w, C)."""
    height, width = raster.pixels.shape[-3:-1]
    return raster.region(slice(None, None, max(1, height // 48)), slice(None, None, max(1, width // 64)))


def evidence_of(raster: Raster) -> Evidence | None:
    """Look at a deep picture, or at some of a batch. None if all that was seen is missing."""
    grid, bands = _grid(raster), raster.pixels.shape[-1]
    values = to_numpy(grid[:: -(-len(grid) // 8), ..., : bands - raster.alpha]).ravel()
    values = np.sort(values).astype(np.float64)
    values = values[np.searchsorted(values, -1e19) : np.searchsorted(values, 1e19)]  # NaN sorts last
    for value in (*raster.no_data, *(sentinel for sentinel in SENTINELS if sentinel < 0)):
        if len(values) and values[0] <= value <= values[-1]:
            values = values[values != value]
    if not len(values):
        return None
    distinct = values[np.flatnonzero(np.diff(values, prepend=-np.inf))]
    strays: list[float] = []
    if len(distinct) >= 8:
        spread = distinct[-2] - distinct[1]
        strays += [distinct[0]] * int(distinct[1] - distinct[0] > 2 * spread and distinct[0] < 0)
        strays += [distinct[-1]] * int(distinct[-1] - distinct[-2] > 2 * spread and distinct[-1] not in WHITES[:-1])
    widened_to = _widened_to(distinct, raster.kind)
    if strays and not widened_to:
        values, distinct = (x[~np.isin(x, strays)] for x in (values, distinct))
        widened_to = _widened_to(distinct, raster.kind)
    skip = len(values) // 1000
    return Evidence(raster.kind, float(values[skip]), float(values[-1 - skip]), widened_to, tuple(map(float, strays)))


def _widened_to(distinct: np.ndarray, kind: str) -> float | None:
    """The white whose 256 steps the sorted values all lie on, if chance could hardly have put them there."""
    if distinct[0] < 0:
        return None
    values = distinct[distinct > 0][:: 1 + len(distinct) // 32]
    if kind == "float" and len(values) >= 3 and distinct[-1] <= 1:
        steps = np.rint(values * 255)  # odd ones alone are the upper half of -1 to 1
        return 1.0 if (abs(values * 255 - steps) < 1e-3).all() and not (steps % 2).all() else None
    for step, white in _WIDENINGS:
        enough = len(values) * math.log2(step) >= 16 and distinct[-1] <= white
        if enough and (abs(values - step * np.rint(values / step)) <= 0.5).all():
            return white
    return None


def _pooled(sample: list[Evidence]) -> Evidence:
    """Pictures of one kind as one. The outer deciles count, so that a stray picture does not flatten the others."""
    skip = len(sample) // 10
    low = sorted(one.low for one in sample)[skip]
    high = sorted(one.high for one in sample)[-1 - skip]
    whites = sorted(one.widened_to for one in sample if one.widened_to and high <= one.widened_to)
    return Evidence(sample[0].kind, low, high, whites[len(whites) // 2] if 2 * len(whites) > len(sample) else None)


def _is_conventional(value_range: Range) -> bool:
    return value_range[0] == 0 and value_range[1] in (1, *WHITES)


class RangesNeeded(Exception):
    """Raised by a deep picture whose kind has no range yet. Its argument is the picture's Evidence."""


class RangeConflict(ImageError):
    """Pictures seem to be in another value range than the index's."""

    @classmethod
    def of(cls, seen: Evidence, known: Range) -> "RangeConflict":
        """The error that names both ranges and the remedy."""
        low, high = seen.own_range()
        return cls(
            f"values from {seen.low:g} to {seen.high:g} suggest the range {low:g}:{high:g}, "
            f"but the index's range is {known[0]:g}:{known[1]:g}; "
            "state the range of the new pictures with --range LO:HI (value_range in Python)"
        )


@dataclass(frozen=True)
class ValueRanges:
    """All that one job needs to choose the Encoding of any picture."""

    rule: Range | None = None
    """The range that the user gave for the whole index."""
    stated: Range | None = None
    """The range that the user gave for this job's pictures."""
    found: dict[str, Range] = field(default_factory=dict)
    """By kind, the range that the index's first such pictures showed."""
    whites: dict[str, list[float]] = field(default_factory=dict)
    """By kind, the conventional whites that those pictures suited one by one."""
    query: bool = False
    sampled: bool = False
    is_final: bool = False
    """Whether no range may be added, because several ranks must agree. A new kind of picture then gets its own."""
    is_trusted: bool = False
    """Whether the pictures are known to be in the index's range, however dark or bright they are."""

    def with_sample(self, sample: Iterable[Evidence], met: Iterable[Evidence], is_trusted: bool) -> "ValueRanges":
        """Take in a sample of the job's pictures. Raises RangeConflict if they are not in the index's range.

        Pictures that were `met` stand in for the kinds that the sample lacks.
        """
        by_kind: dict[str, list[Evidence]] = {}
        for one in sample:
            by_kind.setdefault(one.kind, []).append(one)
        by_kind = {one.kind: [one] for one in met} | by_kind
        found, whites = dict(self.found), dict(self.whites)
        for kind, pictures in by_kind.items() if self.stated in (None, self.rule) else ():
            is_known = kind in whites if self.rule else kind in found
            if is_known and not self.stated:
                doubtful = [one for one in pictures if not self._converts(one) and one.low < one.high]
                if doubtful and not (is_trusted or self.sampled or self._fits(_pooled(doubtful))):
                    raise RangeConflict.of(_pooled(doubtful), self.rule or found[kind])
            elif not self.query:
                found |= {} if self.rule else {kind: _pooled(pictures).own_range()}
                seen = {one.white for one in pictures if one.white and one.low < one.high}
                whites[kind] = sorted({*seen, *whites.get(kind, ())})
        return replace(self, found=found, whites=whites, sampled=True, is_trusted=is_trusted)

    def _converts(self, seen: Evidence) -> bool:
        """Whether a picture shows its range beyond doubt, and the index's range is as conventional."""
        known = self.found.get(seen.kind)
        return (
            known is not None
            and bool(seen.widened_to and seen.is_certain)
            and seen.kind in self.whites
            and _is_conventional(known)
        )

    def _fits(self, seen: Evidence) -> bool:
        low, high = known = self.rule or self.found[seen.kind]
        if not _is_conventional(known):
            is_unit = seen.white == 1 and seen.low >= 0 and (seen.widened_to or 1 not in self.whites.get(seen.kind, ()))
            if is_unit and low < 0:  # values from 0 to 1, in an index of standardised pictures
                return False
            return 2 * low - high <= seen.low <= high and low <= seen.high <= 2 * high - low
        if seen.kind == "float" and seen.high <= high / 64:  # standardised values, in an index of gray levels
            return False
        overshoots = not seen.widened_to and high < seen.high <= _OVERSHOOT * high and seen.low >= -high / 4
        return overshoots or seen.white in (high, *self.whites.get(seen.kind, ()))

    def encoding(self, raster: Raster) -> tuple[Encoding, tuple[float, ...]]:
        """A picture's or a batch's encoding, and all its no-data values. Raises RangesNeeded or RangeConflict."""
        if raster.kind == "fixed":
            opaque = raster.white or 255.0
            given = self.rule
            black, white = given if given and 1 < given[1] <= opaque else (0.0, opaque)
            return Encoding(black, white, opaque if raster.alpha else None), raster.no_data
        seen = evidence_of(raster)
        may_add_kind = not (self.rule or self.query or self.is_final) and raster.kind not in self.found
        if seen and self.stated in (None, self.rule) and (not self.sampled or (may_add_kind and not self.stated)):
            raise RangesNeeded(seen)
        black, white = self.stated or self._range_of(seen, raster.kind)
        opaque = 65535.0 if str(raster.pixels.dtype).endswith(("uint16", "u2")) and white < 65535 else white
        if raster.alpha and opaque > white and float(to_numpy(_grid(raster)[..., -1]).max()) <= white:
            opaque = white  # alpha has the same depth as the colours
        width = white - black
        strays = [value for value in (seen.strays if seen else ()) if not black - width / 2 <= value <= white + width]
        return Encoding(black, white, opaque if raster.alpha else None), (*raster.no_data, *strays)

    def _range_of(self, seen: Evidence | None, kind: str) -> Range:
        known = self.rule or self.found.get(kind)
        if seen is None:
            return known or (0.0, 1.0)
        if known is None:
            own = seen.own_range()
            has_dark_pictures = any(255 in whites for whites in self.whites.values())
            plain = [(0, 1), *self.found.values()] + [(0, 255)] * (not has_dark_pictures)
            is_clear = seen.widened_to or seen.is_certain or own in plain or self.is_trusted
            if self.query and not is_clear and seen.low < seen.high:
                raise RangeConflict.of(seen, next(iter(self.found.values()), (0, 255)))
            return own
        if self._converts(seen):
            return seen.own_range()
        low, high = known
        margin = _GROSSLY[kind] * (high - low)
        # Among dark integer pictures, such as the empty wells of a plate, a few may be very much brighter.
        may_be_bright = kind == "integer" and (
            self.is_trusted or not self.query or seen.white in self.whites.get(kind, ())
        )
        far_outside = not may_be_bright and (seen.high > high + margin or seen.low < low - margin)
        far_inside = kind == "float" and seen.white == 1 and seen.low < seen.high and high - low >= 128
        other_depth = (
            self.query and not self.rule and seen.widened_to and _is_conventional(known) and not self._fits(seen)
        )
        if far_outside or far_inside or (other_depth and not self.is_trusted):
            raise RangeConflict.of(seen, known)
        return known


def is_one_scale(batch: Array, encoding: Encoding) -> bool:
    """Whether every picture of a deep batch (B, H, W, C) is so plainly in its range that none needs a look alone."""
    batch, width = comparable(batch), encoding.white - encoding.black
    tops, least = to_numpy(array_module(batch).amax(batch, (1, 2, 3))), float(batch.min())
    is_inside = encoding.black - width / 2 <= least and tops.max() <= encoding.white + width
    return bool(is_inside and (width < 128 or tops.min() > _OVERSHOOT))
