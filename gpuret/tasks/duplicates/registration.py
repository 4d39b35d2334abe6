"""Warps that suit two thumbnails -> warps that are right to a small part of a real pixel."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from gpuret.kernels.matrices import solve
from gpuret.tasks.duplicates.planes import CORNERS, Size, beyond_edges, centres, grid, luminance, resampled
from gpuret.tasks.duplicates.sketches import Sketches

_LONGEST_FIRST_SIDE = 128  # a longer sketch is first aligned at a coarser level
_MOST_STEPS = 6
_SETTLED = 0.03  # pixels that a step moves a corner
_OUTLIER = 0.15  # a residual of this share of the picture's range counts a quarter
_ON_PIXELS = 0.4  # how far from a whole pixel noise may leave a corner


def registered(moving: Sketches, fixed: Sketches, warps: np.ndarray) -> np.ndarray:
    """Better `warps` (B, 3, 3) from `fixed` to `moving`, by Gauss-Newton steps."""
    both = [torch.stack([luminance(one.planes), one.near_plain], 1) for one in (moving, fixed)]
    if (factor := -(-both[0].shape[-1] // _LONGEST_FIRST_SIDE)) > 1:
        warps = _refined(avg_pool2d(both[0], factor), avg_pool2d(both[1], factor), warps)
    return _refined(both[0], both[1], warps)


def on_whole_pixels(warp: np.ndarray, moving: Size, fixed: Size) -> np.ndarray | None:
    """The crop, flip or quarter turn that a warp is, to within a fraction of a pixel; or None if it resamples."""
    into, out_of = (np.array([[w / 2, 0, w / 2], [0, h / 2, h / 2], [0, 0, 1]]) for h, w in (moving, fixed))
    linear = (into @ warp @ np.linalg.inv(out_of))[:2, :2].round()
    if not np.array_equal(linear @ linear.T, np.eye(2)):
        return None
    exact = np.eye(3)
    exact[:2] = linear @ out_of[:2]
    exact[:2, 2] += ((into @ warp)[:2, 2] - exact[:2, 2]).round()
    return np.linalg.inv(into) @ exact if abs((exact - into @ warp) @ CORNERS).max() < _ON_PIXELS else None


def _refined(moving: Tensor, fixed: Tensor, warps: np.ndarray) -> np.ndarray:
    """One level, on luminances and borders (B, 2, S, S). Each step fits the tones too, and discounts outliers."""
    side, device = fixed.shape[-1], fixed.device
    wanted, source = _prepared(fixed[:, :1]), _prepared(moving[:, :1])
    inner, x = wanted[..., 1:-1, 1:-1], centres(side, device)[1:-1]
    dx, dy = wanted[..., 1:-1, 2:] - wanted[..., 1:-1, :-2], wanted[..., 2:, 1:-1] - wanted[..., :-2, 1:-1]
    y = x[:, None]
    terms = torch.cat([dx * x, dx * y, dx, dy * x, dy * y, dy, inner, inner * inner, torch.ones_like(inner)], 1)
    terms = terms.flatten(2)

    # The edges of a border are strong, and are in one picture only.
    borders = fixed[:, 1] + resampled(moving[:, 1:], grid(warps, (side, side), device), "nearest")[:, 0]
    usable = borders.clamp_(max=1).ceil_().mul_(-0.99).add_(1) * (beyond_edges(warps, (side, side), device) < -2)
    weights = usable = usable[:, None, 1:-1, 1:-1].flatten(2)
    ridge = torch.eye(9, dtype=torch.float32, device=device) * 1e-3  # stripes leave a shift along them open
    is_open = np.ones(len(warps), bool)
    for _ in range(_MOST_STEPS):
        seen = resampled(source, grid(warps, (side, side), device))[..., 1:-1, 1:-1].flatten(2)
        weighted = terms * weights
        fit = solve(torch.baddbmm(ridge, weighted, terms.mT), (weighted * seen).sum(2, keepdim=True))
        found = fit[..., 0].cpu().numpy().astype(np.float64)
        is_open &= found[:, 6] > 0.1  # with less gain they are flat, or not alike
        shifts = found[:, :6].reshape(-1, 2, 3) * (2 * is_open / np.maximum(found[:, 6], 0.1))[:, None, None]
        warps = warps - warps[:, :, :2] @ shifts * 2 / side
        is_open &= abs(shifts).sum(2).max(1) > _SETTLED
        if not is_open.any():
            break
        weights = usable / torch.baddbmm(seen, fit.mT, terms, alpha=-1).div_(_OUTLIER).square_().add_(1).square_()
    return warps


def _prepared(values: Tensor) -> Tensor:
    """(B, 1, S, S) around 0 with a range of 1, and smooth enough for differences to stand for slopes."""
    values = pad(values, (1, 1, 1, 1), "replicate")
    values = (values[..., 2:, :] + values[..., :-2, :]).add_(values[..., 1:-1, :], alpha=3)
    values = (values[..., 2:] + values[..., :-2]).add_(values[..., 1:-1], alpha=3)
    spread = values.amax((2, 3), keepdim=True) - values.amin((2, 3), keepdim=True)
    return values.sub_(values.mean((2, 3), keepdim=True)).div_(spread.clamp_(min=1e-2))
