"""The curve that takes one copy's values to another's: a change of brightness, contrast or gamma."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from gpuret.kernels.matrices import solve

_SAMPLES = 3000
_OUTLIER = 8.0  # a residual of this many gray levels counts half
_NEARLY_CLIPPED = 7.0  # gray levels from black or white


def toned(planes: Tensor, curves: Tensor) -> Tensor:
    """Planes (..., C, H, W) through `curves` (..., 3), not yet clipped."""
    offset, gain, bend = curves[..., None, None, None].unbind(-4)
    return _bent(planes).mul_(bend).addcmul_(planes, gain).add_(offset)


def fitted_curves(seen: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """The offsets, gains and bends (B, 3) that take `seen` to `wanted`, (B, C, S, S), except where that is clipped.

    One curve serves all channels, so another hue cannot be fitted. `weights` (B, S, S) are positive.
    """
    side = seen.shape[-1]
    places = _places(side, seen.device)

    def samples(planes: Tensor, shift: int = 0) -> Tensor:
        return planes.flatten(2).index_select(2, places + shift).flatten(1)[:, None]

    # Resampling has blurred the two unequally. That would pass for contrast, so a term for it is fitted and left out.
    around = samples(seen, -side) + samples(seen, side) + samples(seen, -1) + samples(seen, 1)
    weights, wanted, seen = samples(weights[:, None]).repeat(1, 1, seen.shape[1]), samples(wanted), samples(seen)
    terms = torch.cat([torch.ones_like(seen), seen, _bent(seen), around.sub_(seen, alpha=4)], 1).double()
    change, weights = (wanted - seen).double(), weights / weights.sum(2, keepdim=True)
    # Where few values are in use, the curve stays near the one that changes nothing.
    ridge = torch.eye(4, dtype=torch.float64, device=seen.device) * 1e-5
    clipping = (wanted > 255 - _NEARLY_CLIPPED).float() - (wanted < _NEARLY_CLIPPED).float()
    robust = weights
    for _ in range(3):
        weighted = terms * robust
        fit = solve(torch.baddbmm(ridge, weighted, terms.mT), (weighted * change).sum(2, keepdim=True))
        error = torch.baddbmm(change, fit.mT, terms, beta=-1)
        robust = (weights / (error / _OUTLIER).square_().add_(1)).masked_fill_(error * clipping > 1, 0)
    # A curve that explains little of the difference has only fitted noise, so the tones count as unchanged.
    unfitted = fit[:, 3:] * terms[:, 3:] - change
    fit = fit[:, :3, 0] * ((robust * error.square_()).sum(2) < 0.7 * (robust * unfitted.square_()).sum(2))
    fit[:, 1] += 1
    return fit.float()


@cache
def _places(side: int, device: torch.device) -> Tensor:
    """Some pixels of a square, off its edges. They are scattered, since a grid could miss every line of a page."""
    rows, columns = np.random.default_rng(0).integers(1, side - 1, (2, _SAMPLES))
    return torch.from_numpy(np.unique(rows * side + columns)).to(device)


def _bent(values: Tensor) -> Tensor:
    """x log x, which is how a small change of gamma moves a value. A bend of b is about a gamma of 1 + b."""
    return (values / 255).clamp_(min=1e-3).log_().mul_(values)
