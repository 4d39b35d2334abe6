"""The Triton twin of `kernels.absolute`: a square of pairs in registers, one dimension at a time."""

import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels.fused.launch import on

SIDE = 64
WARPS = 4


@triton.jit(do_not_specialize=["rows", "columns"])
def absolute_kernel(
    a: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    DIMS: tl.constexpr,
    SIDE: tl.constexpr,
    RELATIVE: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, SIDE)
    program = tl.program_id(0).to(tl.int64)
    i = (program // across * SIDE + tl.arange(0, SIDE))[:, None]
    j = (program % across * SIDE + tl.arange(0, SIDE))[None, :]
    left, right = a + tl.minimum(i, rows - 1), b + tl.minimum(j, columns - 1)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for d in range(DIMS):
        x, y = tl.load(left), tl.load(right)
        term = tl.abs(x - y)
        if RELATIVE:
            term = tl.fdiv(term, (x + 0.5) + (y + 0.5))
        total += term * tl.load(weights + d)
        left += rows
        right += columns
    tl.store(out + i * columns + j, total, mask=(i < rows) & (j < columns))


def constants(dims: int, relative: bool) -> dict[str, int]:
    return {"DIMS": dims, "SIDE": SIDE, "RELATIVE": relative}


def absolute_distances(a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Tensor:
    out = a.new_empty((len(a), len(b)))
    if out.numel():
        with on(out):
            absolute_kernel[(triton.cdiv(len(a), SIDE) * triton.cdiv(len(b), SIDE),)](
                *(a.T.contiguous(), b.T.contiguous(), weights.contiguous(), out, len(a), len(b)),
                **constants(len(weights), relative),
                num_warps=WARPS,
            )
    return out
