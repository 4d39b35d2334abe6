"""The Triton twin of `kernels.weighted_l1`: a square of pairs in registers, one dimension at a time."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels.fused.launch import on

SIDE = 64
WARPS = 8


@triton.jit(do_not_specialize=["rows", "columns"])
def weighted_l1_kernel(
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
    down, along, lanes = program // across, program % across, tl.arange(0, SIDE)
    left, right = a + down * (DIMS * SIDE), b + along * (DIMS * SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for d in range(DIMS):
        x, y = tl.load(left + d * SIDE + lanes[:, None]), tl.load(right + d * SIDE + lanes[None, :])
        term = tl.abs(x - y)
        if RELATIVE:
            term = tl.fdiv(term, (x + 0.5) + (y + 0.5))
        total += term * tl.load(weights + d)
    i, j = (down * SIDE + lanes)[:, None], (along * SIDE + lanes)[None, :]
    tl.store(out + i * columns + j, total, mask=(i < rows) & (j < columns))


def _panels(x: Tensor) -> Tensor:
    """(N, D) -> (N / SIDE, D, SIDE), padded, so that every load is whole and at a constant offset."""
    return pad(x, (0, 0, 0, -len(x) % SIDE)).unflatten(0, (-1, SIDE)).mT.contiguous()


def constants(dims: int, relative: bool) -> dict[str, int]:
    return {"DIMS": dims, "SIDE": SIDE, "RELATIVE": relative}


def weighted_l1(a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Tensor:
    out = a.new_empty((len(a), len(b)))
    if out.numel():
        with on(out):
            weighted_l1_kernel[(triton.cdiv(len(a), SIDE) * triton.cdiv(len(b), SIDE),)](
                *(_panels(a), _panels(b), weights.contiguous(), out, len(a), len(b)),
                **constants(len(weights), relative),
                num_warps=WARPS,
            )
    return out
