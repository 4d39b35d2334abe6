"""The edits that make a copy, fitted to a pair: how a source picture is drawn so as to look like a target."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.tasks.duplicates.borders import Borders, Outline, outlines
from gpuret.tasks.duplicates.picture import Picture, Window
from gpuret.tasks.duplicates.planes import Size, beyond_edges, centres, chroma, grid, luminance, resampled
from gpuret.tasks.duplicates.sketches import PLAIN, Sketches
from gpuret.tasks.duplicates.tones import fitted_curves, toned

_UNCHANGED = 0.004  # of a picture's range: a curve that changes less is left out
_GRAY = 2.0  # the most chroma, in gray levels, that compression may give a gray picture


class Rendering(NamedTuple):
    """A `source` that is warped, perhaps made gray, put through a tone curve, and perhaps set in borders."""

    source: Picture
    warp: np.ndarray
    """From the target to the source."""
    is_resampled: bool
    is_gray: bool = False
    curve: Tensor | None = None
    borders: Borders | None = None

    def drawn(self, wanted: Tensor, window: Window, size: Size) -> Tensor:
        """What a `window` of a target of that size should show, (C, h, w). It does show `wanted`."""
        placing = window.warp(size)
        warp = self.warp @ placing
        planes = self.source.under(warp, window.size, self.is_gray, "bicubic" if self.is_resampled else "nearest")
        planes = planes if self.curve is None else toned(planes, self.curve)
        planes = planes.clamp(0, 255).expand_as(wanted)
        if self.is_resampled:  # each program has its own way with the outermost pixels
            planes, drawn = wanted.clone(), planes
            planes[:, 2:-2, 2:-2] = drawn[:, 2:-2, 2:-2]
        return planes if self.borders is None else self.borders.around(planes, wanted, self.warp, placing)


class Fit(NamedTuple):
    """A rendering, and what fitting it showed. Values are in gray levels."""

    rendering: Rendering
    outline: Outline
    box: np.ndarray
    """A warp into about the area that the two share."""
    source_range: float
    target_range: float
    """Of the values in the shared area."""
    source_chroma: float
    target_chroma: float
    """The greatest strength of colour there, with the source in the target's tones."""
    clipped: float
    """The share of that area's values that the curve takes past black or white."""
    bend: float
    """Of the curve, over its gain."""
    retoning: float
    """The mean change that the curve makes."""


def fitted(plain: Sequence[Rendering], sources: Sketches, targets: Sketches) -> list[Fit]:
    """The edits that come nearest to making B targets from their sources, given `plain` renderings that only warp."""
    wanted, warps = targets.planes, np.stack([one.warp for one in plain])
    size = wanted.shape[2], wanted.shape[3]
    places, beyond = grid(warps, size, wanted.device), beyond_edges(warps, size, wanted.device)
    seen = resampled(sources.planes, places)
    in_source = resampled(sources.near_plain[:, None], places, "nearest")[:, 0] == 0  # and not in its border
    in_target, is_inside = targets.near_plain == 0, beyond < -1
    # No weight is 0, so a picture that is all border is fitted as a whole.
    weights = (is_inside & in_source & in_target).float().add_(beyond < 0, alpha=1e-4).add_(1e-9)
    left_out = (weights < weights.amax((1, 2), keepdim=True) / 2)[:, None] * 1e6
    weights /= weights.sum((1, 2), keepdim=True)

    def greatest(planes: Tensor) -> Tensor:
        return (planes - left_out).amax((1, 2, 3))

    def mean(planes: Tensor) -> Tensor:
        return (planes.mean(1) * weights).sum((1, 2))

    target_chroma = greatest(chroma(wanted).abs_())
    as_target = seen.lerp(luminance(seen)[:, None], (target_chroma < _GRAY).float()[:, None, None, None])
    # What is plain in both, such as the paper of a page, also tells how tones have changed.
    curves = fitted_curves(
        as_target, wanted, weights.add(is_inside & ~(in_source | in_target), alpha=0.2 / math.prod(size))
    )
    unclipped = toned(seen, curves)
    drawn = unclipped.clamp(0, 255)
    figures = [
        *(value for axis in (1, 2) for value in _moments(weights.sum(axis))),
        *(greatest(planes) + greatest(-planes) for planes in (seen, drawn)),
        *(greatest(chroma(drawn).abs_()), target_chroma),
        mean(unclipped.sub_(drawn).abs_().sub_(PLAIN).clamp_(0, 1)),
        curves[:, 2] / curves[:, 1].clamp(min=1e-6),
        mean((drawn - seen).abs_()),
    ]
    found = outlines(targets, drawn, beyond, in_source, warps, [one.source.size for one in plain])
    return list(map(_fit, plain, found, curves, torch.stack(figures, 1).tolist()))


def _fit(plain: Rendering, outline: Outline, curve: Tensor, figures: list[float]) -> Fit:
    x, across, y, down, *rest = figures
    fit = Fit(plain, outline, np.array([[across, 0, x], [0, down, y], [0, 0, 1]]), *rest)
    rendering = plain._replace(is_gray=fit.target_chroma < _GRAY, borders=outline.borders)
    is_retoned = fit.retoning > _UNCHANGED * fit.target_range
    return fit._replace(rendering=rendering._replace(curve=curve) if is_retoned else rendering)


def _moments(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The middles (B,), and a little under half the lengths, of the runs that `weights` (B, N) of sum 1 cover."""
    places = centres(weights.shape[1], weights.device)
    middles = (weights * places).sum(1)
    return middles, 0.9 * math.sqrt(3) * (weights * (places - middles[:, None]).square_()).sum(1).sqrt()
