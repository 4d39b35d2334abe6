"""The Triton kernel of `kernels.weighted_l1`: a square of pairs in registers, one dimension at a time."""

import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels.fused.squares import launch, locate, store

SIDE = 64
WARPS = 8


@triton.jit(do_not_specialize=["rows", "columns"])
def weighted_l1_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    weights: tl.tensor,
    DIMS: tl.constexpr,
    SIDE: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> None:
    """`out` (rows, columns) gets the weighted distances."""
    left, right = locate(a, b, columns, DIMS, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for d in range(DIMS):
        x, y = tl.load(left + d * SIDE), tl.load(right + d * SIDE)
        term = tl.abs(x - y)
        if RELATIVE:
            term = tl.fdiv(term, (x + 0.5) + (y + 0.5))
        total += term * tl.load(weights + d)
    store(out, total, rows, columns, SIDE)


def constants(dims: int, relative: bool) -> dict[str, int]:
    """Compile-time arguments. They follow from the index's settings, never from the number of images."""
    return {"DIMS": dims, "SIDE": SIDE, "RELATIVE": relative}


def weighted_l1(a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Tensor:
    """(N, D) against (M, D) -> (N, M)."""
    return launch(weighted_l1_kernel, a, b, weights.contiguous(), **constants(len(weights), relative), num_warps=WARPS)
