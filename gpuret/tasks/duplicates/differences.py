"""Whether a picture differs anywhere from a rendering of another, at its real resolution.

A difference is measured in allowances: what compression and resampling could cause in that place, which grows with
the contrast nearby. The worst place decides, since an average would hide one changed digit. It must be within one
allowance, and also not far above the pair's own typical difference, so that clean pictures are held to more.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels.matrices import solve
from gpuret.runtime.tensors import as_slice, spans
from gpuret.tasks.duplicates.picture import Picture, Window
from gpuret.tasks.duplicates.planes import centres, chroma, luminance, widened
from gpuret.tasks.duplicates.rendering import Rendering

PIECE_SIDE = 512
_CELL = 4  # pixels a side of the places that are judged
_MARGIN = 3 * _CELL  # around a piece, for the filters
_FULL_RANGE = 128.0  # in gray levels; the allowances of a fainter picture shrink with its range
_FLAT_ALLOWANCES = 10.0, 8.0  # in gray levels, of luminance and of chroma
_ROUNDING = 0.07, 0.15  # in allowances: under one gray level of luminance
_CONTRAST_ALLOWANCES = 0.07, 0.22  # shares of the contrast nearby


class Difference(NamedTuple):
    """In allowances, the worst difference, the typical one, and the most that the worst may be in a copy."""

    worst: float
    typical: float
    limit: float


def differences(rendering: Rendering, target: Picture, value_range: float) -> list[Difference]:
    """Those of luminance and of chroma, for a target whose values span `value_range`.

    It goes a piece at a time, and stops at one that is beyond any allowance.
    """
    scale = min(1, max(value_range / _FULL_RANGE, 1e-3))
    worst, sums, weight = [0.0, 0.0], [0.0, 0.0], 0.0
    for window, inner in _pieces(*target.size):
        wanted = target.planes(window, window.size)
        both = torch.stack([rendering.drawn(wanted, window, target.size), wanted])
        both = pad(both, (0, -window.size[1] % _CELL, 0, -window.size[0] % _CELL), "replicate")
        errors, contrasts = zip(_of_luminance(both), _of_chroma(both))
        allowed = zip(contrasts, _CONTRAST_ALLOWANCES, _FLAT_ALLOWANCES)
        ratios = torch.stack([e / (c * share + flat * scale) for e, (c, share, flat) in zip(errors, allowed)])[
            :, *inner
        ]
        weights = contrasts[0][inner] + 0.01 * scale  # a blank area says little about the typical difference
        figures = torch.cat([ratios.amax((1, 2)), (ratios * weights).sum((1, 2)), weights.sum()[None]]).tolist()
        worst = list(map(max, figures[:2], worst))
        sums, weight = [sums[0] + figures[2], sums[1] + figures[3]], weight + figures[4]
        if not max(worst) <= 1:
            break
    typical = sums[0] / weight, max(sums) / weight  # the colours of a page are too few to show how it was compressed
    # Only on whole pixels can two copies agree to within rounding.
    limits = [
        min(1, 0.55 + 5 * mean) if rendering.is_resampled else min(1, 0.3 + 6.5 * mean, rounding + 20 * mean)
        for mean, rounding in zip(typical, _ROUNDING)
    ]
    return list(map(Difference, worst, typical, limits))


def _pieces(height: int, width: int) -> list[tuple[Window, tuple[slice, slice]]]:
    """Overlapping windows that cover a picture, each with the cells in it that no other speaks for."""

    def along(side: int) -> list[tuple[slice, slice]]:
        found = []
        for span in spans(side, PIECE_SIDE):
            outer = range(max(0, span.start - _MARGIN), min(side, span.stop + _MARGIN))
            found.append(
                (as_slice(outer), slice((span.start - outer.start) // _CELL, -((outer.start - span.stop) // _CELL)))
            )
        return found

    return [(Window(rows, columns), (down, across)) for rows, down in along(height) for columns, across in along(width)]


def _of_luminance(both: Tensor) -> tuple[Tensor, Tensor]:
    """The rendering and the target (2, C, H, W) -> each cell's largest difference, and the contrast around it."""
    smooth = _smoothed(pad(luminance(both), (3, 3, 3, 3), "reflect"))
    drawn, inner = smooth[0], smooth[:, 1:-1, 1:-1]
    # A slight shift or blur of the whole piece is no difference.
    left, right, above, below = drawn[1:-1, :-2], drawn[1:-1, 2:], drawn[:-2, 1:-1], drawn[2:, 1:-1]
    x, y = centres(inner.shape[2], both.device), centres(inner.shape[1], both.device)[:, None]
    dx, dy = right - left, below - above
    terms = torch.stack([dx, dx * x, dx * y, dy, dy * x, dy * y, right + left, below + above])
    terms[6:].sub_(inner[0], alpha=2)
    terms, error = terms.flatten(1), (inner[1] - inner[0]).flatten()
    ridge = torch.eye(len(terms), dtype=torch.float32, device=both.device) * 1e-3
    fit = solve(torch.addmm(ridge, terms, terms.T), (terms @ error)[:, None])[:, 0]
    fit[:6].clamp_(-0.25, 0.25)
    error -= fit.clamp_(-0.6, 1) @ terms
    planes = torch.cat([inner, -inner, error.abs_().view_as(inner[:1])])
    cells = planes.unflatten(1, (-1, _CELL)).amax(2).mT.unflatten(1, (-1, _CELL)).contiguous().amax(2).mT
    extremes = widened(cells[:4], 1)
    # A mark that only one picture has must not excuse itself, so the lower contrast counts.
    return cells[4], (extremes[:2] + extremes[2:]).amin(0)


def _of_chroma(both: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the cells' mean colours, since compression keeps colour only coarsely."""
    rows = both.unflatten(2, (-1, _CELL)).sum(3)
    colours = chroma(rows.mT.unflatten(2, (-1, _CELL)).contiguous().sum(3).mT / _CELL**2)
    extremes = widened(torch.cat([colours, -colours]).flatten(0, 1)).unflatten(0, (2, 2, 2))
    return (colours[0] - colours[1]).abs_().amax(0), extremes.sum(0).amax(1).amin(0)


def _smoothed(planes: Tensor) -> Tensor:
    """(..., H, W) -> (..., H - 4, W - 4), by a binomial filter whose standard deviation is one pixel."""
    for _ in range(4):
        planes = planes[..., 1:, :] + planes[..., :-1, :]
    for _ in range(4):
        planes = planes[..., 1:] + planes[..., :-1]
    return planes.div_(256)
