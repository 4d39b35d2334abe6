"""Candidate pairs -> those that are copies. Thumbnails are aligned from coarse to fine, and their detail compared."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from gpuret.kernels.matrices import solve
from gpuret.runtime.device import Resources
from gpuret.runtime.memory import retry_in_parts
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, as_slice, spans
from gpuret.search.grid import halves_of_range
from gpuret.tasks.duplicates.candidates import Pairs
from gpuret.tasks.duplicates.thumbnails import SIDE

LEAST_SIMILARITY = 0.9
_LEAST_OF_SMALLER, _LEAST_OF_LARGER = 0.75, 0.4  # the shares of two copies that they must have in common
_FINEST_BLUR = 0.8  # in pixels of a thumbnail
_MARGIN = 5  # pixels that may hold what is left of a border, or the corners of a rotation
_NOISE = 1.0  # in levels of a thumbnail: weaker detail is not amplified
_ENOUGH_DETAIL = 0.25  # the mean square of evened detail, which is near 1 where a picture has some
_LEAST_CHROMA, _LEAST_HUE_COSINE = 3.0, 0.5
_PAIR_BYTES = 32 * 4 * SIDE**2
_CPU_PIXELS = 1 << 18


class _Level(NamedTuple):
    side: int
    steps: int
    least_correlation: float
    """Pairs that fall short of this go no further."""


_LEVELS = (_Level(16, 3, 0.65), _Level(32, 3, 0.6), _Level(48, 2, 0.6))


def verify(features: Features, sides: Tensor, pairs: Pairs, resources: Resources) -> tuple[Pairs, Tensor]:
    """The pairs that are copies, with exact warps, and their similarities (P,). All tensors are on the CPU.

    `features` are those of `Thumbnails`, and `sides` (N,) holds each picture's shorter side in pixels.
    """
    thumbnails, device = features["thumbnail"], resources.device

    def in_batches(work: Callable[[slice, Tensor, Tensor, Tensor], None], side: int) -> None:
        """Call `work` with each part of `pairs` as they now stand, and its two thumbnails and warps on the device."""
        size = resources.count("block", _PAIR_BYTES)
        if device.type == "cpu":
            size = min(size, _CPU_PIXELS // side**2)

        def attempt(span: range) -> None:
            part = as_slice(span)
            first, second = (thumbnails.index_select(0, which[part]).to(device).float() for which in pairs[:2])
            work(part, first, second, pairs.warps[part].to(device))

        with progress("comparing", len(pairs.first), "pairs") as bar:
            for span in spans(len(pairs.first), size):
                retry_in_parts(attempt, span, halves_of_range)
                bar.update(len(span))

    def align(part: slice, first: Tensor, second: Tensor, rough: Tensor) -> None:
        aligned[part], scores[part] = _align(first, second, rough, level)

    def score(part: slice, first: Tensor, second: Tensor, warps: Tensor) -> None:
        chromas = (features["chroma"][which[part]].to(device).float() for which in (pairs.first, pairs.second))
        is_recoloured = _is_recoloured(next(chromas), next(chromas), warps)
        scores[part] = _similarity(first, second, warps, blurs[part].to(device)).masked_fill_(is_recoloured, 0)

    scores = pairs.warps.new_empty(len(pairs.first))
    for level in _LEVELS:
        aligned = torch.empty_like(pairs.warps)
        in_batches(align, level.side)
        pairs = pairs._replace(warps=aligned).take(scores[: len(aligned)] >= level.least_correlation)

    # A copy that is smaller than a thumbnail has lost detail, which is then left out of its original too.
    both_sides = torch.stack([sides[pairs.first], sides[pairs.second]]).clamp(max=SIDE)
    blurs = _FINEST_BLUR * (both_sides.amax(0) / both_sides.amin(0)).clamp(max=2.5)
    scores = scores[: len(blurs)]
    in_batches(score, SIDE)
    # Two tiny pictures agree by chance more easily, so their differences weigh more.
    scores = 1 - (1 - scores) * (SIDE / both_sides.amax(0)).sqrt()
    passed = scores >= LEAST_SIMILARITY
    return pairs.take(passed), scores[passed]


def _gaussians(side: int, source_side: int, sigmas: Tensor) -> Tensor:
    """The matrices (P, side, source_side) that resample, and blur by `sigmas` (P,) of their output's pixels."""
    targets, sources = (
        torch.arange(count, dtype=torch.float32, device=sigmas.device) + 0.5 for count in (side, source_side)
    )
    squares = ((sources * side / source_side - targets[:, None]) / sigmas[:, None, None]).square_()
    weights = torch.exp(-0.5 * squares.clamp(max=16)) * (squares < 16)  # subnormal weights would slow a CPU
    return weights / weights.sum(2, keepdim=True)


@cache
def _gaussian(side: int, source_side: int, sigma: float, device: torch.device) -> Tensor:
    return _gaussians(side, source_side, torch.tensor([sigma], dtype=torch.float32, device=device))[0]


def _blurred(images: Tensor, sigma: float, side: int | None = None) -> Tensor:
    matrix = _gaussian(side or images.shape[-1], images.shape[-1], sigma, images.device)
    return matrix @ (images @ matrix.T)


@cache
def _points(side: int, device: torch.device) -> Tensor:
    """(side * side, 3): each pixel's (x, y, 1)."""
    centres = (torch.arange(side, dtype=torch.float32) + 0.5) * 2 / side - 1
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
        # Filtering each axis in turn removes upright and level stripes, which would align at any of their periods.
        blur = _gaussian(size, size, 2.0 * scale, images.device)
        small = small - blur @ small
        return _even_contrast(small - small @ blur.T, 2.5 * scale)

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
    hessian += (
        torch.eye(6, dtype=torch.float32, device=device) * side**2 / 4
    )  # stripes say nothing about a shift along them
    gradient = torch.cat([(d * error).flatten(1) @ points for d in (dx, dy)], 1)
    step = solve(hessian, gradient[..., None]).view(-1, 2, 3)
    return torch.eye(3, dtype=torch.float32, device=device) + pad(step, (0, 0, 0, 1))


def _is_recoloured(first: Tensor, second: Tensor, warps: Tensor) -> Tensor:
    """(P,): whether both chromas (P, 2, S, S) are strong, and of other hues. A gray copy is still a copy."""
    warped, inside = zip(*(_warped(plane, warps, second.shape[-1]) for plane in first.unbind(1)))
    both = (torch.stack([torch.stack(warped, 1), second]) * inside[0][:, None]).flatten(2, 3)
    are_coloured = both.square().mean((2, 3)).amin(0) > _LEAST_CHROMA**2
    return are_coloured & (_correlation(*both) < _LEAST_HUE_COSINE)


def _similarity(first: Tensor, second: Tensor, warps: Tensor, blurs: Tensor) -> Tensor:
    """The similarities (P,) of aligned thumbnails (P, SIDE, SIDE) after `blurs` (P,), or 0 if they share too little.

    Similarity is the correlation of second differences in the direction in which they agree least, because the
    stripes of a weave or the lines of a page agree in one direction without being copies.
    """
    warped, inside = _warped(first, warps, SIDE, "bicubic")
    blur = _gaussians(SIDE, SIDE, blurs)
    both = torch.stack([blur @ images @ blur.mT for images in (warped, second)])

    def shifted(down: int, across: int) -> Tensor:
        return both[..., _MARGIN + down : SIDE - _MARGIN + down, _MARGIN + across : SIDE - _MARGIN + across]

    mask = (_blurred(inside, _MARGIN / 2) > 0.98)[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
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
    of_smaller, of_larger = torch.maximum(of_first, of_second), torch.minimum(of_first, of_second)
    return similarity * (of_smaller >= _LEAST_OF_SMALLER) * (of_larger >= _LEAST_OF_LARGER)
