"""What the kernels share that hold a square of pairs in registers and take one dimension at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels.fused.launch import on


@triton.jit
def locate(a: tl.tensor, b: tl.tensor, columns: tl.tensor, DIMS: tl.constexpr, SIDE: tl.constexpr) -> tuple:
    """Pointers to the first dimension of this program's rows, (SIDE, 1), and columns, (1, SIDE).

    Dimension d lies d * SIDE further on.
    """
    across, program, lanes = tl.cdiv(columns, SIDE), tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)
    left, right = a + program // across * (DIMS * SIDE), b + program % across * (DIMS * SIDE)
    return left + lanes[:, None], right + lanes[None, :]


@triton.jit
def store(out: tl.tensor, values: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIDE: tl.constexpr) -> None:
    """Write this program's square into the (rows, columns) matrix."""
    across, program, lanes = tl.cdiv(columns, SIDE), tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)
    i, j = (program // across * SIDE + lanes)[:, None], (program % across * SIDE + lanes)[None, :]
    tl.store(out + i * columns + j, values, mask=(i < rows) & (j < columns))


def _panels(x: Tensor, side: int) -> Tensor:
    """(N, D) -> (N / side, D, side), padded with ones, so that every load is whole and at a constant offset."""
    return pad(x, (0, 0, 0, -len(x) % side), value=1.0).unflatten(0, (-1, side)).mT.contiguous()


def launch(kernel: Any, a: Tensor, b: Tensor, *arguments: Tensor | float, **constants: int) -> Tensor:
    """Run `kernel(a, b, out, rows, columns, *arguments)` on (N, D) against (M, D): (N, M) in float32."""
    out, side = a.new_empty((len(a), len(b)), dtype=torch.float32), constants["SIDE"]
    if out.numel():
        with on(out):
            programs = triton.cdiv(len(a), side) * triton.cdiv(len(b), side)
            kernel[(programs,)](_panels(a, side), _panels(b, side), out, len(a), len(b), *arguments, **constants)
    return out
