"""Candidate pairs -> those that look alike. Thumbnails are aligned from coarse to fine, and their detail compared."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from gpuret.kernels.matrices import solve
from gpuret.kernels.products import product
from gpuret.runtime.device import Resources
from gpuret.runtime.memory import retry_in_parts
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, as_slice, spans
from gpuret.search.grid import halves_of_range
from gpuret.tasks.duplicates.candidates import Pairs
from gpuret.tasks.duplicates.thumbnails import SIDE

_LEAST_OF_SMALLER, _LEAST_OF_LARGER = 0.6, 0.35  # the shares of two pictures that they must have in common
_FINEST_BLUR = 0.8  # in pixels of a thumbnail
_MARGIN = 5  # pixels that may hold what is left of a border, or the corners of a rotation
_NOISE = 1.0  # in levels of a thumbnail: weaker detail is not amplified
_ENOUGH_DETAIL = 0.25  # the mean square of evened detail, which is near 1 where a picture has some
_FAINT = 80.0  # gray levels from the darkest to the brightest
_LEAST_FAINT_CORRELATION = 0.85
_PAIR_BYTES = 32 * 4 * SIDE**2
_CPU_PIXELS = 1 << 18


class _Level(NamedTuple):
    side: int
    steps: int
    least_correlation: float
    """Pairs that fall short of this go no further."""


_LEVELS = (_Level(16, 1, 0.5), _Level(16, 2, 0.68), _Level(32, 3, 0.6), _Level(48, 2, 0.6))


def aligned(
    features: Features, sides: Tensor, pairs: Pairs, least: float, resources: Resources
) -> tuple[Pairs, Tensor]:
    """The pairs of a `least` similarity, with better warps, and their similarities (P,). All tensors are on the CPU.

    `features` are those of N `Thumbnails`, and `sides` (N,) holds the shorter side of each one's picture in pixels.
    """
    device = resources.device

    def in_batches(work: Callable[[slice, Tensor, Tensor, Tensor], None], side: int) -> None:
        """Call `work` with each part of `pairs` as they now stand, and its two thumbnails and warps on the device."""
        images = features["halved" if 4 * side <= SIDE else "thumbnail"]
        size = resources.count("block", _PAIR_BYTES)
        if device.type == "cpu":
            size = min(size, _CPU_PIXELS // side**2)

        def attempt(span: range) -> None:
            part = as_slice(span)
            first, second = (images.index_select(0, which[part]).to(device).float() for which in pairs[:2])
            if len(zoomed := (_areas(zooms[part]) < 1).nonzero()[:, 0].to(device)):
                first[zoomed] = _warped(first[zoomed], zooms[part].to(device)[zoomed], first.shape[-1])[0]
            work(part, first, second, pairs.warps[part].to(device))

        with progress("aligning", len(pairs.first), "pairs") as bar:
            for span in spans(len(pairs.first), size):
                retry_in_parts(attempt, span, halves_of_range)
                bar.update(len(span))

    def align(part: slice, first: Tensor, second: Tensor, rough: Tensor) -> None:
        better[part], scores[part] = _align(first, second, rough, level)

    def score(part: slice, first: Tensor, second: Tensor, warps: Tensor) -> None:
        scores[part] = _similarity(first, second, warps, blurs[part].to(device))

    zooms = _zooms(pairs.warps)
    pairs = pairs._replace(warps=solve(zooms, pairs.warps))
    for level in _LEVELS:
        better, scores = torch.empty_like(pairs.warps), pairs.warps.new_empty(len(zooms))
        in_batches(align, level.side)
        passed = scores >= level.least_correlation
        pairs, zooms, correlations = pairs._replace(warps=better).take(passed), zooms[passed], scores[passed]

    # A copy that is smaller than a thumbnail has lost detail, which is then left out of its original too.
    # So has a thumbnail that was zoomed.
    both_sides = torch.stack([sides[pairs.first], sides[pairs.second]]).clamp(max=SIDE)
    coarser = (both_sides.amax(0) / both_sides.amin(0)).maximum(_areas(zooms).rsqrt())
    blurs, scores = _FINEST_BLUR * coarser.clamp(max=2.5), pairs.warps.new_empty(len(zooms))
    in_batches(score, SIDE)
    # A page's lines of print are too fine for a thumbnail, so its coarser detail may speak for it.
    scores = torch.where(scores > 0, scores.maximum(1 - 2.5 * (1 - correlations)), 0)
    # Two tiny pictures agree by chance more easily, so their differences weigh more.
    scores = 1 - (1 - scores) * (SIDE / both_sides.amax(0)).sqrt()
    passed = scores >= least
    return pairs._replace(warps=zooms @ pairs.warps).take(passed), scores[passed]


def faintly_alike(features: Features, pairs: Pairs) -> Pairs:
    """The pairs of faint pictures whose coarse patterns agree over their whole frames.

    Compression leaves a faint texture little of the detail that `aligned` goes by. All tensors are on the CPU.
    """
    pairs = pairs.take(torch.maximum(*(features["spread"][which] for which in pairs[:2])) < _FAINT)
    pairs = pairs._replace(warps=pad(pairs.warps[:, :2, :2].sign(), (0, 1, 0, 1)) + torch.diag(torch.tensor([0, 0, 1])))
    scores = pairs.warps.new_empty(len(pairs.first))
    for part in map(as_slice, spans(len(scores), _CPU_PIXELS // SIDE**2)):
        first, second = (features["halved"][which[part]].float() for which in pairs[:2])
        first = _warped(first, pairs.warps[part], SIDE // 2)[0]
        scores[part] = _correlation(*(_blurred(images, 1.0) - _blurred(images, 4.0) for images in (first, second)))
    return pairs.take(scores >= _LEAST_FAINT_CORRELATION)


def _zooms(warps: Tensor) -> Tensor:
    """(P, 3, 3): into the part of each first thumbnail to compare, so that the second shows most of that part."""
    halves = warps[:, :2, :2].abs().sum(2).mul_(1.2)
    halves = torch.where(halves < 0.8, halves, 1)
    zooms = torch.diag_embed(pad(halves, (0, 1), value=1))
    zooms[:, :2, 2] = warps[:, :2, 2].clamp(halves - 1, 1 - halves)
    return zooms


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
    return matrix @ product(images, matrix)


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
    """Better warps (P, 3, 3) for thumbnails (P, S, S), by Gauss-Newton steps, and the correlations (P,)."""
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
    of_first = of_second * _areas(warps)
    of_smaller, of_larger = torch.maximum(of_first, of_second), torch.minimum(of_first, of_second)
    return similarity * (of_smaller >= _LEAST_OF_SMALLER) * (of_larger >= _LEAST_OF_LARGER)


def _areas(warps: Tensor) -> Tensor:
    """(P,): by how much warps (P, 3, 3) scale an area."""
    return (warps[:, 0, 0] * warps[:, 1, 1] - warps[:, 0, 1] * warps[:, 1, 0]).abs()
