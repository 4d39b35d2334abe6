"""The Triton kernels of `kernels.closed_form`: a square of pairs in registers, one margin or subband at a time."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import closed_form
from gpuret.kernels.fused.squares import launch, locate, store
from gpuret.kernels.fused.tables import bounded_exp

EULER = tl.constexpr(closed_form.EULER)
HALF_LOG_TWO_PI = tl.constexpr(math.log(2 * math.pi) / 2)
SIDE = 32
WARPS = 4
GEODESIC_WARPS = 8  # its float64 values take twice the registers


@triton.jit
def log_gamma(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """For x > 0: Stirling's series at x + STEPS, and so many steps down. 3 suit float32, and 8 come within 1e-11."""
    z = x + STEPS
    r = 1 / z
    s = r * r
    series = r * (1 / 12 + s * (-1 / 360 + s * (1 / 1260 - s * (1 / 1680))))
    # z^STEPS goes into the second logarithm, which keeps both terms small and the product finite.
    product = x * r
    for k in tl.static_range(1, STEPS):
        product *= (x + k) * r
    return (x - 0.5) * tl.log(z) - tl.log(product) - z + (HALF_LOG_TWO_PI + series)


@triton.jit
def _one_way(own: tl.tensor, other: tl.tensor, SIDE: tl.constexpr, WEIBULL: tl.constexpr) -> tl.tensor:
    """One margin's KL(own||other), less the terms that cancel against the other way. See `_margin_fields`."""
    shape, reciprocal = tl.load(other), tl.load(own + 2 * SIDE)
    offset = shape * (tl.load(own + SIDE) - tl.load(other + SIDE))
    if WEIBULL:
        ratio = shape * reciprocal
        divergence = (bounded_exp(log_gamma(ratio + 1, 3) + offset) - 1) - offset + EULER * (ratio - 1)
    else:
        exponent = log_gamma((shape + 1) * reciprocal, 3) - tl.load(own + 3 * SIDE) + offset
        divergence = bounded_exp(exponent) - reciprocal
    return divergence


@triton.jit(do_not_specialize=["rows", "columns"])
def margins_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    MARGINS: tl.constexpr,
    SIDE: tl.constexpr,
    WEIBULL: tl.constexpr,
) -> None:
    """`out` (rows, columns) gets the symmetrised KL of two sets of `_margin_fields`."""
    left, right = locate(a, b, columns, 4 * MARGINS, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for margin in range(MARGINS):
        x, y = left + margin * (4 * SIDE), right + margin * (4 * SIDE)
        total += _one_way(x, y, SIDE, WEIBULL) + _one_way(y, x, SIDE, WEIBULL)
    store(out, total * 0.5, rows, columns, SIDE)


def _margin_fields(shape: Tensor, log_scale: Tensor) -> Tensor:
    """(N, 4 p): each margin's shape, log scale, 1 / shape and log Gamma(1 / shape)."""
    reciprocal = shape.reciprocal()
    return torch.stack([shape, log_scale, reciprocal, reciprocal.lgamma()], 2).flatten(1)


def margins_kl_matrix(
    shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor, weibull: bool
) -> Tensor:
    """Margins (N, p) against margins (M, p) -> (N, M)."""
    a, b = _margin_fields(shape_a, log_scale_a), _margin_fields(shape_b, log_scale_b)
    return launch(margins_kernel, a, b, MARGINS=shape_a.shape[1], SIDE=SIDE, WEIBULL=weibull, num_warps=WARPS)


@triton.jit
def _log_largest_root(trace: tl.tensor, inverse_trace: tl.tensor) -> tl.tensor:
    """The differences are taken in float64, and the rest in float32.

    There is no arc cosine here. With cos(acos(c) / 3) = 1/2 + u, the triple-angle formula becomes
    u sqrt(6 + 4 u) = sqrt(1 + c), which is so nearly linear that two Newton steps solve it.
    """
    mean = trace / 3
    spread = tl.maximum(mean * mean - inverse_trace / 3, 1e-30)
    root = tl.sqrt(spread)
    one_plus_cosine = 1 + (mean * (mean * mean - inverse_trace * 0.5) + 0.5) / (spread * root)
    target = tl.sqrt(tl.minimum(tl.maximum(one_plus_cosine, 0.0), 2.0).to(tl.float32))
    u = target / tl.sqrt(6 + 1.45 * target)
    for _ in tl.static_range(2):
        u -= (u * (6 + 4 * u) - target * tl.sqrt(6 + 4 * u)) / (6 + 6 * u)
    return tl.log(mean.to(tl.float32) + root.to(tl.float32) * (1 + 2 * u))


@triton.jit(do_not_specialize=["rows", "columns"])
def geodesic_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    shape_weight: tl.float32,
    size_weight: tl.float32,
    SUBBANDS: tl.constexpr,
    ENTRIES: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """A subband is 1 + 2 ENTRIES float64 numbers: its log determinant, its unit matrix and the inverse of that."""
    left, right = locate(a, b, columns, SUBBANDS * (1 + 2 * ENTRIES), SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for subband in range(SUBBANDS):
        x, y = left + subband * ((1 + 2 * ENTRIES) * SIDE), right + subband * ((1 + 2 * ENTRIES) * SIDE)
        log_ratio = (tl.load(y) - tl.load(x)).to(tl.float32)
        total += size_weight * log_ratio * log_ratio
        if ENTRIES > 1:
            forward, backward = tl.zeros((SIDE, SIDE), tl.float64), tl.zeros((SIDE, SIDE), tl.float64)
            for entry in range(1, 1 + ENTRIES):
                forward += tl.load(x + (ENTRIES + entry) * SIDE) * tl.load(y + entry * SIDE)
                backward += tl.load(y + (ENTRIES + entry) * SIDE) * tl.load(x + entry * SIDE)
            top, bottom = _log_largest_root(forward, backward), _log_largest_root(backward, forward)
            total += shape_weight * (top * top + bottom * bottom + (top - bottom) * (top - bottom))
    store(out, tl.sqrt(total), rows, columns, SIDE)


def geodesic_matrix(
    log_det_a: Tensor,
    unit_a: Tensor,
    inverse_a: Tensor,
    log_det_b: Tensor,
    unit_b: Tensor,
    inverse_b: Tensor,
    beta: float,
) -> Tensor:
    """N models against M models -> (N, M)."""
    a = torch.cat([log_det_a[..., None].double(), unit_a, inverse_a], 2).flatten(1)
    b = torch.cat([log_det_b[..., None].double(), unit_b, inverse_b], 2).flatten(1)
    subbands, entries = unit_a.shape[1:]
    weights = closed_form.geodesic_weights(math.isqrt(entries), beta)
    return launch(
        geodesic_kernel, a, b, *weights, SUBBANDS=subbands, ENTRIES=entries, SIDE=SIDE, num_warps=GEODESIC_WARPS
    )
