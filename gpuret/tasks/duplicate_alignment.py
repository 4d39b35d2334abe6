"""Candidate pairs -> those that are copies. Thumbnails are aligned from coarse to fine, and their detail compared."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from gpuret.runtime.device import Resources
from gpuret.runtime.progress import progress
from gpuret.tasks.duplicate_candidates import Pairs
from gpuret.tasks.duplicate_thumbnails import SIDE

LEAST_SIMILARITY = 0.85
_LEAST_OF_SMALLER, _LEAST_OF_LARGER = 0.75, 0.4  # the shares of two copies that they must have in common
_NOISE = 1.0  # in levels of a thumbnail: weaker detail is not amplified
_ENOUGH_DETAIL = 0.25
_PAIR_BYTES = 32 * 4 * SIDE**2
_CPU_PIXELS = 1 << 18


class _Level(NamedTuple):
    side: int
    steps: int
    least_correlation: float
    """Pairs that fall short of this go no further."""


_LEVELS = (_Level(16, 3, 0.7), _Level(32, 4, 0.6))


def verify(thumbnails: Tensor, pairs: Pairs, resources: Resources) -> tuple[Pairs, Tensor]:
    """The pairs that are copies, with exact warps, and their similarities (P,). All tensors are on the CPU."""

    def in_batches(pairs: Pairs, level: _Level | None) -> tuple[Pairs, Tensor]:
        size, device = resources.count("block", _PAIR_BYTES), resources.device
        if device.type == "cpu":
            size = min(size, _CPU_PIXELS // (level.side if level else SIDE) ** 2)
        warps, scores = torch.empty_like(pairs.warps), torch.empty(len(pairs.first))
        with progress("aligning" if level else "comparing", len(scores), "pairs") as bar:
            for start in range(0, len(scores), size):
                part = slice(start, start + size)
                first, second = (thumbnails.index_select(0, which[part]).to(device).float() for which in pairs[:2])
                warp = pairs.warps[part].to(device)
                warps[part], scores[part] = _align(first, second, warp, level) if level else _compare(first, second, warp)
                bar.update(len(warp))
        passed = scores >= (level.least_correlation if level else LEAST_SIMILARITY)
        return pairs._replace(warps=warps).take(passed), scores[passed]

    for level in _LEVELS:
        pairs, _ = in_batches(pairs, level)
    return in_batches(pairs, None)


@cache
def _gaussian(side: int, source_side: int, sigma: float, device: torch.device) -> Tensor:
    """The matrix (side, source_side) that blurs by `sigma` of its output's pixels, and resamples."""
    offsets = (torch.arange(source_side) + 0.5) * side / source_side - (torch.arange(side)[:, None] + 0.5)
    weights = torch.exp(-0.5 * (offsets / sigma) ** 2) * (offsets.abs() < 4 * sigma)
    return (weights / weights.sum(1, keepdim=True)).to(device)


def _blurred(images: Tensor, sigma: float, side: int | None = None) -> Tensor:
    matrix = _gaussian(side or images.shape[-1], images.shape[-1], sigma, images.device)
    return matrix @ (images @ matrix.T)


@cache
def _points(side: int, device: torch.device) -> Tensor:
    """(side * side, 3): each pixel's (x, y, 1)."""
    centres = (torch.arange(side) + 0.5) * 2 / side - 1
    y, x = torch.meshgrid(centres, centres, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1).to(device)


def _warped(images: Tensor, warps: Tensor, side: int, mode: str = "bilinear") -> tuple[Tensor, Tensor]:
    """Images (P, S, S) as the second pictures see them, (P, side, side), and 1 where they reach."""
    grid = (warps[:, :2] @ _points(side, images.device).T).view(-1, 2, side, side)
    inside = torch.maximum(grid[:, 0].abs(), grid[:, 1].abs()) < 1
    sampled = grid_sample(images[:, None], grid.permute(0, 2, 3, 1), mode, "border", align_corners=False)
    return sampled[:, 0], inside.float()


def _even_contrast(detail: Tensor, sigma: float) -> Tensor:
    """Detail (..., S, S) divided by its local strength, so that all parts of a picture count alike."""
    return detail * _blurred(detail.square(), sigma).add_(_NOISE**2).rsqrt_()


def _correlation(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1)) / (a.square().sum((-2, -1)) * b.square().sum((-2, -1))).sqrt().clamp(min=1e-6)


def _align(first: Tensor, second: Tensor, warps: Tensor, level: _Level) -> tuple[Tensor, Tensor]:
    """Better warps (P, 3, 3) for thumbnails (P, SIDE, SIDE), by Gauss-Newton steps, and the correlations (P,)."""
    side = level.side

    def band(images: Tensor, size: int, scale: float) -> Tensor:
        small = _blurred(images, 0.6 * scale, size)
        return _even_contrast(small - _blurred(small, 1.5 * scale), 2.5 * scale)

    # The first picture is the one that is cropped and resampled, so it is kept at a finer resolution.
    moving, fixed = band(first, side * 3 // 2, 1.3), band(second, side, 1.0)
    for _ in range(level.steps):
        warped, inside = _warped(moving, warps, side)
        warps = warps @ _gauss_newton_step(warped, fixed, inside)
    warped, inside = _warped(moving, warps, side)
    return warps, _correlation((warped * inside)[:, 1:-1, 1:-1], (fixed * inside)[:, 1:-1, 1:-1])


def _gauss_newton_step(warped: Tensor, fixed: Tensor, inside: Tensor) -> Tensor:
    """The affine maps (P, 3, 3) that best carry `warped` onto `fixed`, (P, S, S), to first order."""
    side, device = fixed.shape[-1], fixed.device
    total, inside = warped + fixed, inside[:, 1:-1, 1:-1] * (side / 8)
    dx = (total[:, 1:-1, 2:] - total[:, 1:-1, :-2]).mul_(inside)
    dy = (total[:, 2:, 1:-1] - total[:, :-2, 1:-1]).mul_(inside)
    error = (fixed - warped)[:, 1:-1, 1:-1]
    points = _points(side, device).view(side, side, 3)[1:-1, 1:-1].flatten(0, 1)
    products = (points[:, :, None] * points[:, None]).flatten(1)
    xx, xy, yy = (((a * b).flatten(1) @ products).view(-1, 3, 3) for a, b in ((dx, dx), (dx, dy), (dy, dy)))
    hessian = torch.cat([torch.cat([xx, xy], 2), torch.cat([xy, yy], 2)], 1)
    hessian += torch.eye(6, device=device) * side**2 / 4  # stripes say nothing about a shift along them
    gradient = torch.cat([(d * error).flatten(1) @ points for d in (dx, dy)], 1)
    step = torch.linalg.solve_ex(hessian, gradient).result.view(-1, 2, 3)
    return torch.eye(3, device=device) + pad(step, (0, 0, 0, 1))


def _compare(first: Tensor, second: Tensor, warps: Tensor) -> tuple[Tensor, Tensor]:
    """The warps as they are, and the similarities (P,) of the aligned thumbnails (P, SIDE, SIDE).

    Similarity is the correlation of second differences in the direction in which they agree least, because the
    stripes of a weave or the lines of a page agree in one direction without being copies.
    """
    warped, inside = _warped(first, warps, SIDE, "bicubic")
    both = _blurred(torch.stack([warped, second]), 0.8)
    margin = 3  # the edges hold what is left of borders

    def shifted(down: int, across: int) -> Tensor:
        return both[..., margin + down : SIDE - margin + down, margin + across : SIDE - margin + across]

    mask = (_blurred(inside, 1.0) > 0.98)[:, margin:-margin, margin:-margin]
    twice, correlations, amounts = 2 * shifted(0, 0), [], []
    for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
        detail = _even_contrast((shifted(down, across) + shifted(-down, -across)).sub_(twice).mul_(mask), 3.0)
        correlations.append(_correlation(*detail))
        amounts.append(detail.square().mean((2, 3)).amax(0))
    # Pictures with little detail agree by chance more easily, so their differences weigh more.
    weight = (_ENOUGH_DETAIL / torch.stack(amounts).clamp(min=1e-6)).clamp(min=1)
    similarity = 1 - ((1 - torch.stack(correlations)).clamp(min=1e-3) * weight).amax(0)

    of_second = inside.mean((1, 2))
    of_first = of_second * (warps[:, 0, 0] * warps[:, 1, 1] - warps[:, 0, 1] * warps[:, 1, 0]).abs()
    overlap = (torch.maximum(of_first, of_second) >= _LEAST_OF_SMALLER) & (
        torch.minimum(of_first, of_second) >= _LEAST_OF_LARGER
    )
    return warps, similarity * overlap
