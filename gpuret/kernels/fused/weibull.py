"""The Triton kernel of `kernels.weibull`: one warp fits one subband, whose samples stay in cache between the steps."""

import math

import torch
import triton.language as tl
from torch import Tensor

from gpuret.kernels import weibull
from gpuret.kernels.fused.launch import any_size, on
from gpuret.kernels.samples import Lengths

MAX_SHAPE = tl.constexpr(weibull.MAX_SHAPE)
NEWTON_STEPS = tl.constexpr(weibull.NEWTON_STEPS)
GUMBEL_DEVIATION = tl.constexpr(math.pi / math.sqrt(6))
LOG2_E = tl.constexpr(1 / math.log(2))
BLOCK = tl.constexpr(256)
WARPS = 1


@any_size("y")
def weibull_kernel(
    y: tl.tensor, counts: tl.tensor, shapes: tl.tensor, log_scales: tl.tensor, dims: tl.int32, pitch: tl.int32
) -> None:
    """y (B, dims, pitch) and counts (B,) -> shapes and log_scales (B, dims)."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count = tl.load(counts + tl.program_id(0) // dims).to(tl.int32)
    y += row * pitch
    origin, zeros = tl.load(y), tl.zeros((BLOCK,), tl.float32)  # moments about a sample cancel less than about 0
    tops, sums, squares = zeros + origin, zeros, zeros
    for start in range(0, count, BLOCK):
        values = tl.load(y + start + lane, mask=start + lane < count, other=origin)
        tops = tl.maximum(tops, values)
        sums += values - origin
        squares += (values - origin) * (values - origin)
    top, mean = tl.max(tops), tl.sum(sums) / count
    variance = tl.maximum(tl.sum(squares) / count - mean * mean, 1e-12)
    shape = tl.minimum(tl.rsqrt(variance) * GUMBEL_DEVIATION, MAX_SHAPE)
    mean += origin - top

    for step in range(NEWTON_STEPS + 1):  # the last pass gives the scale
        powers, firsts, seconds = zeros, zeros, zeros
        for start in range(0, count, BLOCK):
            below = tl.load(y + start + lane, mask=start + lane < count, other=-1e4) - top
            power = tl.exp2(below * (shape * LOG2_E))
            powers += power
            firsts += power * below
            seconds += power * below * below
        total = tl.sum(powers)
        if step == NEWTON_STEPS:
            tl.store(shapes + row, shape)
            tl.store(log_scales + row, top + tl.log(total / count) / shape)
        weighted_mean = tl.sum(firsts) / total
        weighted_variance = tl.maximum(tl.sum(seconds) / total - weighted_mean * weighted_mean, 0.0)
        lift = tl.maximum(weighted_mean - mean, 1e-12)
        shape = tl.minimum(shape * tl.exp(-tl.log(shape * lift) / (1 + shape * weighted_variance / lift)), MAX_SHAPE)


def fit_weibull(y: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
    """Log samples (B, p, n) -> shape and log scale, each (B, p) in float64."""
    shape, log_scale = (y.new_empty(y.shape[:2], dtype=torch.float64) for _ in range(2))
    with on(y):
        weibull_kernel[(shape.numel(),)](
            y.contiguous(), lengths.counts, shape, log_scale, *y.shape[1:], num_warps=WARPS
        )
    return shape, log_scale
