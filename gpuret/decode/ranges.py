"""The values of black and white for pictures whose files do not state them, by the rule in docs/inputs.md.

A uint16 picture may hold 10, 12, 14 or 16 bits, and a float one 0 to 1 or 0 to 255. One range serves all
"integer" pictures of an index and one all "float" pictures, so that dark pictures stay dark.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpuret.decode.pixels import Encoding
from gpuret.decode.raster import Array, Raster, array_module, comparable, pick_bands, to_numpy
from gpuret.decode.rules import Range, Rules
from gpuret.runtime.errors import ImageError

WHITES = (255.0, 1023.0, 4095.0, 16383.0, 65535.0)
_OVERSHOOT = 1.25  # filtering and resampling push floats past their white
_OTHER_DEPTH = 8  # a job whose pictures are this many times brighter or dimmer than the index's is refused
_OTHER_SCALE = 30  # a float picture this many ranges outside its collection's is skipped
# Conventional no-data values. One counts as missing only where it lies outside the picture's value range.
_SENTINELS = (-(2**31), 1 - 2**31, -999999, -99999, -32768, -32767, -9999, -999)
_BRIGHT_SENTINELS = (9999, 32767, 65535, 99999, 2**31 - 1)


class Extent(NamedTuple):
    """What a grid of one picture's pixels says about its range."""

    kind: str
    low: float
    high: float
    """The darkest and brightest values, leaving out missing pixels and the odd hot or dead one."""
    widened_to: float | None = None
    """1 or 65535, if the values are those of an 8-bit picture that was scaled to that white."""
    strays: tuple[float, ...] = ()
    """Extreme values that lie far from all others."""

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(self.high, -self.low)

    def own_range(self) -> Range:
        """The smallest conventional range that holds the values. Their own if none does, or they fill under a 32nd."""
        if self.widened_to:
            return 0.0, self.widened_to
        whites, slack = ((1.0, *WHITES), _OVERSHOOT) if self.kind == "float" else (WHITES, 1)
        white, spread = next((white for white in whites if self.high <= white * slack), 0), self.high - self.low
        is_filled = not spread or spread >= white / 32 or (self.kind == "integer" and white == 255)
        if white and self.low >= -white / 4 and is_filled:
            return 0.0, white
        return (self.low, self.high) if spread else (min(0.0, self.low), abs(self.high))


def _grid(raster: Raster) -> Array:
    """About 48 x 64 evenly spread pixels of each picture, (B, h, w, C)."""
    height, width = raster.pixels.shape[-3:-1]
    return raster.region(slice(None, None, max(1, height // 48)), slice(None, None, max(1, width // 64)))


def extent_of(raster: Raster) -> Extent | None:
    """Look at a deep picture, or at some of a batch. None if all that was seen is missing."""
    grid, bands = _grid(raster), raster.pixels.shape[-1]
    values = to_numpy(grid[:: -(-len(grid) // 8), ..., : bands - raster.alpha]).ravel()
    values = np.sort(values).astype(np.float64)
    values = values[np.searchsorted(values, -1e19) : np.searchsorted(values, 1e19)]  # NaN sorts last
    for value in (*raster.no_data, *_SENTINELS):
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
    return Extent(raster.kind, float(values[skip]), float(values[-1 - skip]), widened_to, tuple(map(float, strays)))


def _widened_to(distinct: np.ndarray, kind: str) -> float | None:
    """The white whose 256 steps the sorted values all lie on, if chance could hardly have put them there."""
    values = distinct[distinct > 0][:: 1 + len(distinct) // 32]
    if distinct[0] < 0 or distinct[-1] > 65535 or len(values) < 2:
        return None
    if kind == "float" and len(values) >= 3 and distinct[-1] <= 1:
        steps = np.rint(values * 255)  # odd ones alone are the upper half of -1 to 1
        return 1.0 if (abs(values * 255 - steps) < 1e-3).all() and not (steps % 2).all() else None
    return 65535.0 if not (values % 257).any() or not (values % 256).any() else None


def _pooled(sample: list[Extent]) -> Extent:
    """Pictures of one kind as one. The outer deciles count, so that a stray picture does not flatten the others."""
    skip = len(sample) // 10
    low, high = sorted(one.low for one in sample)[skip], sorted(one.high for one in sample)[-1 - skip]
    white = max(one.widened_to or 0 for one in sample)
    is_widened = high <= white and 2 * sum(one.widened_to == white for one in sample) > len(sample)
    return Extent(sample[0].kind, low, high, white if is_widened else None)


def _conflict(seen: Extent, known: Range) -> ImageError:
    low, high = seen.own_range()
    return ImageError(
        f"values from {seen.low:g} to {seen.high:g} suggest the range {low:g}:{high:g}, "
        f"but the index's range is {known[0]:g}:{known[1]:g}; "
        "state the range of the new pictures with --range LO:HI (value_range in Python)"
    )


@dataclass(frozen=True)
class ValueRanges:
    """All that one job needs to turn the values of any picture into gray levels."""

    rules: Rules
    stated: Range | None = None
    """The range that the user gave for this job's pictures."""
    found: dict[str, Range] = field(default_factory=dict)
    """By kind, the range that the sample of the index's first such pictures showed."""
    whites: dict[str, list[float]] = field(default_factory=dict)
    """By kind, the brightest values of the dimmest and of the brightest picture of that sample."""
    is_settled: bool = False
    """Whether no sample is to be taken. A picture of a kind that has no range then gets its own."""

    @property
    def needs_sample(self) -> bool:
        """Whether `settled` must be called before pictures are read."""
        return not self.is_settled and self.stated in (None, self.rules.value_range)

    def lacks(self, kind: str) -> bool:
        """Whether pictures of that kind get a range of their own."""
        return kind != "fixed" and not (self.stated or self.rules.value_range or kind in self.found)

    def settled(self, sample: list[Extent], doubtful: list[Extent], query: bool) -> "ValueRanges":
        """With a range for each kind in a sample of the job's pictures.

        Raises ImageError if the `doubtful` ones among them seem to be in another range than the index's.
        """
        rule, found, whites = self.rules.value_range, dict(self.found), dict(self.whites)
        for kind in {one.kind for one in sample}:
            pictures = [one for one in sample if one.kind == kind]
            is_known = kind in whites if rule else kind in found
            checked = [one for one in doubtful if one.kind == kind and one.low < one.high and not self._is_8_bit(one)]
            if checked and (is_known or (query and not rule)) and not (self.stated or self._fits(_pooled(checked))):
                raise _conflict(_pooled(checked), rule or found.get(kind) or next(iter(found.values()), (0, 255)))
            if not (is_known or rule):
                found[kind] = _pooled(pictures).own_range()
            if not is_known or self.stated:
                peaks = [*whites.get(kind, ()), *(one.peak for one in pictures if one.low < one.high)]
                whites[kind] = [min(peaks), max(peaks)] if peaks else []
        return replace(self, found=found, whites=whites, is_settled=True)

    def _is_8_bit(self, seen: Extent) -> bool:
        """Whether a picture is scaled back to the 8 bits that it was widened from. Format 1 has no `whites`."""
        is_free = not self.rules.value_range and (seen.kind in self.whites or seen.kind not in self.found)
        return bool(seen.widened_to) and is_free

    def _fits(self, seen: Extent) -> bool:
        own, known = seen.own_range(), self.rules.value_range or self.found.get(seen.kind)
        if not known:  # a query of a kind that the index has no picture of
            return own in ((0, 1), (0, 255), (0, 65535), *self.found.values())
        black, white = known
        peaks = self.whites.get(seen.kind) or [max(white, -black)]
        has_other_sign = seen.low < -seen.peak / 4 if black >= 0 else own == (0, 1) and black < -white / 4
        is_near = min(peaks) / _OTHER_DEPTH <= seen.peak <= _OTHER_DEPTH * max(peaks) or own[1] in peaks
        return own == known or (is_near and not has_other_sign)

    def bands_of(self, page: Raster) -> Raster:
        """The bands that the rules pick, with the rules' no-data value. Raises ImageError."""
        raster, no_data = pick_bands(page, self.rules.bands), self.rules.no_data
        if no_data is None:
            return raster
        is_single = raster.kind == "float" and raster.pixels.dtype.itemsize == 4
        return replace(raster, no_data=(*raster.no_data, float(np.float32(no_data)) if is_single else no_data))

    def interpret(self, page: Raster) -> tuple[Raster, Encoding]:
        """The `bands_of` a picture or a batch with all their no-data values, and their encoding. Raises ImageError."""
        raster, rule = self.bands_of(page), self.rules.value_range
        if raster.kind == "fixed":
            opaque = raster.white or 255.0
            black, white = rule if rule and 1 < rule[1] <= opaque else (0.0, opaque)
            return raster, Encoding(black, white, opaque if raster.alpha else None)
        seen = extent_of(raster)
        black, white = self.stated or self._range_of(seen, raster.kind)
        opaque = 65535.0 if str(raster.pixels.dtype).endswith(("uint16", "u2")) and white < 65535 else white
        if raster.alpha and opaque > white and float(to_numpy(_grid(raster)[..., -1]).max()) <= white:
            opaque = white  # alpha has the same depth as the colours
        width, strays = white - black, seen.strays if seen else ()
        missing = [*(x for x in _SENTINELS if x < black), *(x for x in strays if x < black - width / 2)]
        if self.rules.bright_strays:
            missing += [x for x in _BRIGHT_SENTINELS if not black <= x <= white]
            missing += [x for x in strays if x > white + width]
        encoding = Encoding(black, white, opaque if raster.alpha else None)
        return replace(raster, no_data=(*raster.no_data, *missing)), encoding

    def _range_of(self, seen: Extent | None, kind: str) -> Range:
        known = self.rules.value_range or self.found.get(kind)
        if seen is None:
            return known or (0.0, 1.0)
        if known is None or self._is_8_bit(seen):
            return seen.own_range()
        low, high = known
        margin = _OTHER_SCALE * (high - low)
        is_far_inside = high - low >= 128 and -0.25 <= seen.low < seen.high <= _OVERSHOOT
        if kind == "float" and (is_far_inside or seen.high > high + margin or seen.low < low - margin):
            raise _conflict(seen, known)
        return known


def is_one_scale(batch: Array, encoding: Encoding) -> bool:
    """Whether every picture of a deep batch (B, H, W, C) is so plainly in its range that none needs a look alone."""
    batch, width = comparable(batch), encoding.white - encoding.black
    tops, least = to_numpy(array_module(batch).amax(batch, (1, 2, 3))), float(batch.min())
    is_inside = encoding.black - width / 2 <= least and tops.max() <= encoding.white + width
    return bool(is_inside and (width < 128 or tops.min() > _OVERSHOOT))


def contrasts(raster: Raster, encoding: Encoding) -> np.ndarray:
    """About how many gray levels lie between the darkest and the brightest value of each picture, (B,)."""
    grid = comparable(_grid(raster)[..., : raster.pixels.shape[-1] - raster.alpha])
    xp = array_module(grid)
    least, most = (to_numpy(extreme(grid, (1, 2, 3))).astype(float) for extreme in (xp.amin, xp.amax))
    with np.errstate(all="ignore"):
        return (most - least) * 255 / (encoding.white - encoding.black)
