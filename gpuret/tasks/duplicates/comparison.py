"""Two pictures that are aligned -> which of them, if either, may be dropped for the other.

A picture may be dropped if it holds nothing that the other lacks, and is the other after a copy's usual edits,
everywhere and at its real resolution.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuret.tasks.duplicates import ranking
from gpuret.tasks.duplicates.detail import CRISP, Detail, detail_powers, grain
from gpuret.tasks.duplicates.differences import Difference, differences
from gpuret.tasks.duplicates.picture import matching_size
from gpuret.tasks.duplicates.ranking import File, Words, ahead, by_encoding, coarseness, holds_more, is_lossy
from gpuret.tasks.duplicates.rendering import Fit

DIFFERS = "differs in places"
EACH_HOLDS_MORE = "each has something that the other lacks"
NOT_COMPARED = "cannot be compared in full"
OTHER_SHOT = "may be another shot"
EITHER_ORIGINAL = "either may be the original"
OTHER_COLOUR = "may be another colour of the same thing"
OTHER_SIGN = "turned or scaled on a plain ground"
SMALL_PART = "a small part of the other"

_LEAST_OF_KEPT = 0.52  # the share of the kept picture that a copy shows: a crop to 75% a side, less rotated corners
_MOST_BEND = 0.7  # of the tone curve, which is a gamma of about 0.5 to 2
_WIDER_RANGE = 1.4  # times the other's, which is more than a change of contrast by 30% gives
_MORE_PIXELS = 1.01  # times the other's, along a side
_LEGIBLE = 1.3  # times smaller that a picture may be before less difference is allowed
_LEAST_SHARE = 0.6  # of the usual difference, reached by a photo at half its size; resizing filters differ by as much
_MOST_CLIPPED = 0.001  # the share of values that may be clipped unnoticed
_RETONED = 3.0  # gray levels on average, which is more than compression or a camera's drift gives
_BLOCKIER = 0.03  # in the terms of `Grain.blocks`
_PER_STEP = 0.011  # the typical difference, in allowances, that compression makes for each unit of a JPEG's step
_CLOSE_STEPS = 1.6  # times the other's: nearer than this, nothing shows which JPEG was saved from which
_COARSE_STEP = 5.0  # a JPEG's at a quality of about 80
_MANY_LEVELS = 64  # a picture with fewer is a drawing, to which any edit adds levels
_EXACT = 0.02  # a typical difference, in allowances, that no sensor's noise stays under


class Verdict(NamedTuple):
    """The outcome for a pair."""

    kept: int | None
    """0 or 1, for the picture that the other may be dropped for."""
    why: Words | str
    """What decided between two copies, or why the pair is only similar."""


class AlignedPair:
    """Two files, and for each how it is made from the other. Side 0 is the first and side 1 the second."""

    def __init__(self, files: tuple[File, File], fits: tuple[Fit, Fit]) -> None:
        self._files, self._fits = files, fits
        self._pictures = fits[1].rendering.source, fits[0].rendering.source
        self._warp, self._is_resampled = fits[1].rendering.warp, fits[1].rendering.is_resampled
        self._is_retoned = min(fit.retoning for fit in fits) > _RETONED
        self._found: dict[int, list[Difference]] = {}

    def verdict(self) -> Verdict:
        """Compare them."""
        more = [self._holds_more(side) for side in (0, 1)]
        for side, detail in enumerate(map(self._detail_beyond, (0, 1))):
            if detail and detail.is_more and not (detail.seems_enlarged if more[1 - side] else detail.is_enlarged):
                more[side] = more[side] or ranking.PIXELS
            if detail and detail.may_be_enlarged:
                more[1 - side] = more[1 - side] or ranking.NOT_ENLARGED
        if all(more):
            return Verdict(None, EACH_HOLDS_MORE)
        kept, why = (0, more[0]) if more[0] else (1, more[1]) if more[1] else self._preferred()
        objection = self._objection(1 - kept, why)
        return Verdict(None, objection) if objection else Verdict(kept, why)

    def _holds_more(self, side: int) -> Words | None:
        """What a side has that the other lacks, apart from pixels."""
        fit, other = self._fits[side], self._fits[1 - side]
        if words := holds_more(self._files[side], self._files[1 - side]):
            return words
        if fit.target_chroma > 2 * fit.source_chroma + 2:
            return ranking.COLOUR
        # If both overhang, the same mark is in another place, as in two masks.
        if fit.outline.is_wider or (fit.outline.overhangs and other.outline.overhangs):
            return ranking.AREA
        if self._is_retoned and other.clipped > max(_MOST_CLIPPED, 2 * fit.clipped):
            return ranking.TONES
        if fit.target_range > _WIDER_RANGE * fit.source_range + 0.5:
            return ranking.TONES
        # A border or a bar with a caption is something added, so a picture with one never stands for one without.
        return ranking.BORDER if other.outline.is_framed and not fit.outline.is_framed else None

    @cached_property
    def _powers(self) -> np.ndarray:
        return detail_powers(*self._pictures, self._warp, self._fits[1].box)

    def _detail_beyond(self, side: int) -> Detail | None:
        """If a side has more pixels along some axis, its detail there over the other's."""
        factors = np.divide(self._pictures[1].size, matching_size(self._fits[0].rendering.warp, self._pictures[0].size))
        is_finer = (factors if side else 1 / factors) > _MORE_PIXELS
        if not is_finer.any():
            return None
        mine, theirs = self._powers[side][:, is_finer], self._powers[1 - side][:, is_finer]
        fine, finest = (mine / theirs).max(1).tolist()
        return Detail(factors.max() if side else 1 / factors.min(), fine, finest, mine[0].max())

    def _is_second_shot(self, side: int, is_tie: bool) -> bool:
        """Whether a side may be another shot by a fixed camera, which differs only in its noise and its exposure."""
        holds, fit, typical = self._files[side].holds, self._fits[side], self._differences(side)[0].typical
        first, second = (np.diag(picture.size[::-1]) for picture in self._pictures)
        is_moved = abs(first @ self._warp[:2, :2] @ np.linalg.inv(second) - np.eye(2)).max() > 0.03
        if is_moved or (fit.outline.is_framed and fit.outline.shared < 0.94) or typical <= _EXACT:
            return False
        if is_tie and not self._is_retoned:  # nothing shows that either was made from the other
            return True
        if typical <= _EXACT + 2 * _PER_STEP * holds.step or (is_lossy(holds) and not holds.step):
            return False
        found = grain(fit.rendering, self._pictures[side], fit.box)
        return found.is_own and found.blocks < (5 if self._is_resampled else 2) * _BLOCKIER

    def _differs(self, side: int) -> bool:
        """Whether a side stands out from its rendering anywhere."""
        rendering = self._fits[side].rendering
        shrinking = max(np.divide(rendering.source.size, matching_size(rendering.warp, self._pictures[side].size)))
        # Shrinking weakens the trace of a changed letter. Enlarging makes more of what compression left.
        if self._files[1 - side].holds.is_drawing:
            shares = [min(1, _LEGIBLE / shrinking)] * 2
        elif shrinking > _LEGIBLE:
            shares = [max(_LEAST_SHARE, (_LEGIBLE / shrinking) ** 1.2), 1]  # a photo's lettering is in its luminance
        else:
            shares = [np.clip(1 / shrinking, 1, 1.2)] * 2
        return not all(one.worst <= share * one.limit for one, share in zip(self._differences(side), shares))

    def _differences(self, side: int) -> list[Difference]:
        """How far a side is from its rendering, in luminance and in chroma."""
        if side not in self._found:
            fit = self._fits[side]
            self._found[side] = differences(fit.rendering, self._pictures[side], fit.target_range)
        return self._found[side]

    def _preferred(self) -> tuple[int, Words]:
        """The side that is more likely the original, if neither holds more."""
        return next((int(lead < 0), words) for words, lead in self._evidence() if lead)

    def _evidence(self) -> Iterator[tuple[Words, int]]:
        """The signs of an original, the surest first: each with 1 for the first side, -1 for the second, or 0."""
        (first, second), fits = (file.holds for file in self._files), self._fits
        yield ranking.PIXELS, (self._detail_beyond(0) is not None) - (self._detail_beyond(1) is not None)
        # Resampling always blurs. Compression adds false detail, which is all that a soft picture has.
        crispness = np.sqrt(self._powers[:, 0].prod(1)).tolist()
        if max(crispness) > CRISP:
            yield ranking.SHARPNESS, ahead(crispness[0], crispness[1], 1.15 if self._is_resampled else 2.5)
        if not self._is_resampled:
            yield from self._evidence_of_compression()
        if self._is_retoned and min(first.levels, second.levels) >= _MANY_LEVELS:
            lead = ahead(first.levels, second.levels, 1.03)
            richer, poorer = (first, second)[:: lead or 1]
            # A copy that was brightened and then compressed has more levels too.
            is_fainter = fits[lead > 0].target_range < 0.98 * fits[lead > 0].source_range
            yield ranking.TONES, lead * (not (is_fainter and coarseness(richer) > coarseness(poorer)))
        if not self._is_resampled:
            yield from by_encoding(first, second)
            yield ranking.AREA, ahead(fits[1].outline.shared, fits[0].outline.shared, 1.002)
        yield ranking.FIRST, 1 if self._files[0].number < self._files[1].number else -1

    def _evidence_of_compression(self) -> Iterator[tuple[Words, int]]:
        """The same, of two that lie on each other's pixels."""
        first, second = (file.holds for file in self._files)
        if is_lossy(first) and is_lossy(second) and not (first.step and second.step):
            return  # only a JPEG says how much it was compressed
        coarser, are_unlike = int(coarseness(second) > coarseness(first)), coarseness(first) != coarseness(second)
        typical = self._differences(1 - coarser)[0].typical if are_unlike else 0
        share = typical / _PER_STEP / max(first.step, second.step, 0.5)  # of what compressing the finer would make
        # A difference that only the finer's own rounding and compression make shows that it came second.
        is_of_finer = are_unlike and share < 0.45 and typical < _EXACT + 1.5 * _PER_STEP * min(first.step, second.step)
        yield (
            ranking.NOT_SAVED_AGAIN if first.format == second.format else ranking.FORMAT,
            is_of_finer * (1 - 2 * coarser),
        )
        if not (is_lossy(first) and is_lossy(second)) and not (are_unlike and share < 1.6):
            blocks = grain(self._fits[1].rendering, self._pictures[1], self._fits[1].box).blocks
            least = _BLOCKIER * (3 if are_unlike else 1)  # then the format speaks too
            yield ranking.COMPRESSION, (blocks > least) - (blocks < -least)
        # The coarser's own compression explains the difference. At a fine step, so would rounding and clipping.
        if max(first.step, second.step) >= _COARSE_STEP:
            yield ranking.COMPRESSION, (0.8 < share < 1.6) * (2 * coarser - 1)
        elif not (first.step or second.step):
            yield ranking.COMPRESSION, (typical > 2.5 * _EXACT) * (2 * coarser - 1)

    def _objection(self, side: int, why: Words) -> str | None:
        """Why a side that holds nothing more is still not to be dropped, for that reason; or None."""
        fit = self._fits[side]
        if fit.outline.shared * abs(np.linalg.det(fit.rendering.warp)) < _LEAST_OF_KEPT:
            return SMALL_PART
        # A turned arrow or letter is another one. So is a mark of another size on the same plain ground.
        is_turned_drawing = min(self._warp.diagonal()) < 0.5 and any(file.holds.is_drawing for file in self._files)
        if is_turned_drawing or (self._is_resampled and fit.outline.overhangs):
            return OTHER_SIGN
        if abs(fit.bend) > _MOST_BEND or self._differs(side):
            return DIFFERS
        typical = self._differences(side)[0].typical
        if self._is_second_shot(side, is_tie=why == ranking.FIRST):
            return OTHER_SHOT
        holds, kept = self._files[side].holds, self._files[1 - side].holds
        if why == ranking.COLOUR and self._is_retoned:
            return OTHER_COLOUR
        is_uncompressed = is_lossy(kept) and not (is_lossy(holds) or self._is_resampled) and typical > 2 * _EXACT
        if why == ranking.TONES and is_uncompressed and fit.source_range > _WIDER_RANGE * fit.target_range:
            return EACH_HOLDS_MORE  # the other has more contrast
        # These last signs are weak, and do not stand against any doubt.
        if why in (ranking.BYTES, ranking.FORMAT) and holds.step > kept.step:
            is_near = holds.step < _CLOSE_STEPS * kept.step or typical < 0.8 * _PER_STEP * holds.step
            return EITHER_ORIGINAL if is_near or (self._is_retoned and holds.levels > kept.levels) else None
        if why == ranking.FIRST and coarseness(holds) != coarseness(kept) and typical > _EXACT:
            return EITHER_ORIGINAL
        return None
