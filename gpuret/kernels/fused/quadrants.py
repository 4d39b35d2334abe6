# mypy: disable-error-code="assignment"
"""The Triton kernels of `kernels.quadrants`, which read the maps in place.

A program sums one part of one quadrant of one window, a sample a lane. The parts keep a large picture's float32
sums short. Programs are numbered as the entries of (B, 4, windows, parts), and their sums are laid out so too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import quadrants
from gpuret.kernels.fused.launch import any_size, on

NOISE = tl.constexpr(quadrants.NOISE)
TURNS = tl.constexpr(256)  # samples that a lane sums, at most
DETAIL_BLOCK, DETAIL_WARPS = tl.constexpr(256), 4


@triton.jit
def _place(height: tl.tensor, width: tl.tensor, windows: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """This program's picture, window and part, and its quadrant's top row and left column."""
    quadrant = tl.program_id(0) // (windows * parts)
    window, part = tl.program_id(0) // parts % windows, tl.program_id(0) % parts
    return (quadrant // 4).to(tl.int64), window, part, quadrant // 2 % 2 * (height // 2), quadrant % 2 * (width // 2)


@any_size("maps")
def moments_kernel(
    maps: tl.tensor,
    origins: tl.tensor,
    sums: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    windows: tl.int32,
    parts: tl.int32,
    P: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For maps LOW to HIGH of P: rough means, origins (B, 4, P); and sums (..., P + 1, P) of the values less those.

    The last row has the plain sums, and the others the sums of products with all maps up to the same one.
    """
    picture, window, part, top, left = _place(height, width, windows, parts)
    columns, count, area = width // 2, (height // 2) * (width // 2), height.to(tl.int64) * width
    corner = maps + picture * windows * P * area + top * width + left
    zeros, lane = tl.zeros((BLOCK,), tl.float32), tl.arange(0, BLOCK)

    # Little cancels in moments about a rough mean. All of a quadrant's programs take it from the same samples.
    spread = lane * (count // BLOCK + 7) % count
    rough, totals, products = (), (), ()
    for d in tl.static_range(HIGH):
        rough += (tl.sum(tl.load(corner + d * area + spread // columns * width + spread % columns)) / BLOCK,)
    for d in tl.static_range(LOW, HIGH):
        totals += (zeros,)
        for _ in tl.static_range(d + 1):
            products += (zeros,)

    corner += window * P * area
    for start in range(part * (TURNS * BLOCK), tl.minimum(count, (part + 1) * (TURNS * BLOCK)), BLOCK):
        sample = start + lane
        pixel = corner + sample // columns * width + sample % columns
        values, new_totals, new_products = (), (), ()
        for d in tl.static_range(HIGH):
            values += (tl.load(pixel + d * area, mask=sample < count, other=rough[d]) - rough[d],)
        for d in tl.static_range(LOW, HIGH):
            new_totals += (totals[d - LOW] + values[d],)
            for e in tl.static_range(d + 1):
                new_products += (products[(d * (d + 1) - LOW * (LOW + 1)) // 2 + e] + values[d] * values[e],)
        totals, products = new_totals, new_products

    origins += (tl.program_id(0) // (windows * parts)).to(tl.int64) * P
    sums += tl.program_id(0).to(tl.int64) * ((P + 1) * P)
    for d in tl.static_range(LOW, HIGH):
        tl.store(origins + d, rough[d], mask=window + part == 0)
        tl.store(sums + P * P + d, tl.sum(totals[d - LOW]))
        for e in tl.static_range(d + 1):
            product = tl.sum(products[(d * (d + 1) - LOW * (LOW + 1)) // 2 + e])
            tl.store(sums + d * P + e, product)
            tl.store(sums + e * P + d, product)


@any_size("gray")
def detail_kernel(
    gray: tl.tensor, sums: tl.tensor, height: tl.int32, width: tl.int32, windows: tl.int32, parts: tl.int32
) -> None:
    """gray (B, windows, height, width) -> sums (..., 5) of what `detail_means` averages."""
    picture, window, part, top, left = _place(height, width, windows, parts)
    columns, count = width // 2, (height // 2) * (width // 2)
    image = gray + (picture * windows + window) * height * width
    zeros = tl.zeros((DETAIL_BLOCK,), tl.float32)
    signs, signed_powers, powers, sizes, log_sizes = zeros, zeros, zeros, zeros, zeros
    end = tl.minimum(count, (part + 1) * (TURNS * DETAIL_BLOCK))
    for start in range(part * (TURNS * DETAIL_BLOCK), end, DETAIL_BLOCK):
        sample = start + tl.arange(0, DETAIL_BLOCK)
        real, sample = sample < count, tl.minimum(sample, count - 1)
        y, x, box = top + sample // columns, left + sample % columns, zeros
        for dy in tl.static_range(-1, 2):
            row = image + tl.minimum(tl.maximum(y + dy, 0), height - 1) * width
            for dx in tl.static_range(-1, 2):
                box += tl.load(row + tl.minimum(tl.maximum(x + dx, 0), width - 1))
        detail = tl.where(real, tl.load(image + y * width + x) - box / 9, 0.0)
        size = tl.abs(detail)
        signs += detail / (size + NOISE)
        signed_powers += detail * size
        powers += size * size
        sizes += tl.where(real, size + NOISE, 0.0)
        log_sizes += tl.where(real, tl.log(size + NOISE), 0.0)
    sums += tl.program_id(0).to(tl.int64) * 5
    tl.store(sums, tl.sum(signs))
    tl.store(sums + 1, tl.sum(signed_powers))
    tl.store(sums + 2, tl.sum(powers))
    tl.store(sums + 3, tl.sum(sizes))
    tl.store(sums + 4, tl.sum(log_sizes))


def _parts(maps: Tensor, block: int) -> tuple[int, int]:
    """The parts of a quadrant in one window, and its samples in all windows."""
    count = (maps.shape[3] // 2) * (maps.shape[4] // 2)
    return triton.cdiv(count, TURNS.value * block), count * maps.shape[1]


def quadrant_moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Maps (B, windows, d, h, w) -> means (B, 4, d) and covariances (B, 4, d, d)."""
    maps = maps.contiguous()
    count, windows, dims, height, width = maps.shape
    if dims < 13:
        warps, row_ranges = 4, [(0, dims)]
    else:  # a lane's 255 registers hold only half of such a triangle
        warps, row_ranges = 1, [(0, dims * 7 // 10), (dims * 7 // 10, dims)]
    parts, samples = _parts(maps, 32 * warps)
    origins, sums = maps.new_empty((count, 4, dims)), maps.new_empty((count, 4, windows * parts, dims + 1, dims))
    with on(maps):
        for low, high in row_ranges:
            moments_kernel[(sums.shape[:3].numel(),)](
                maps, origins, sums, height, width, windows, parts, dims, low, high, 32 * warps, num_warps=warps
            )
    products, offsets = sums.sum(2).div_(samples).split(dims, 2)
    return origins.add_(offsets[:, :, 0]), torch.addcmul(products, offsets, offsets.mT, value=-1)


def detail_means(gray: Tensor) -> Tensor:
    """Gray maps (B, windows, 1, h, w) -> (B, 4, 5)."""
    count, windows, _, height, width = gray.shape
    parts, samples = _parts(gray, DETAIL_BLOCK.value)
    sums = gray.new_empty((count, 4, windows * parts, 5))
    with on(gray):
        detail_kernel[(sums.shape[:3].numel(),)](
            gray.contiguous(), sums, height, width, windows, parts, num_warps=DETAIL_WARPS
        )
    return sums.sum(2).div_(samples)
