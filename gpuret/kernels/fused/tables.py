"""The Triton kernel of `kernels.tables.score_table`: sum the series, and join its values by lines, in float64."""

import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import tables
from gpuret.kernels.fused.launch import any_size, on

CELLS = tl.constexpr(tables.CELLS)
MAX_EXPONENT = tl.constexpr(tables.MAX_EXPONENT)
MIN_DOF = tl.constexpr(tables.MIN_DOF)
BLOCK = tl.constexpr(128)
BLOCKS = tl.constexpr(triton.cdiv(tables.CELLS + 1, BLOCK.value))
WARPS = 4


@triton.jit
def bounded_exp(x: tl.tensor) -> tl.tensor:
    """As `tables.bounded_exp`."""
    capped = tl.minimum(x, MAX_EXPONENT)
    return tl.exp(capped) * (x - capped + 1)


@triton.jit
def look_up(lines: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Interpolate one model's table, in which a cell's intercept and slope are one 64-bit word."""
    line = tl.load(lines + position.to(tl.int32))
    intercept = line.to(tl.int32).to(tl.float32, bitcast=True)
    return intercept + position * (line >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _score(series: tl.tensor, dof: tl.tensor, model: tl.tensor, cell: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    if dof is None:
        x = tl.full((), -1.0, tl.float64)
    else:
        x = tl.minimum(2 / tl.sqrt(tl.load(dof + model) / MIN_DOF) - 1, 1.0)
    s = tl.load(series + cell)
    before, chebyshev = tl.full((), 1.0, tl.float64), x
    for term in tl.static_range(1, TERMS):
        s += chebyshev * tl.load(series + term * (CELLS + 1) + cell)
        before, chebyshev = chebyshev, 2 * x * chebyshev - before
    if dof is not None:
        size = tl.sqrt(tl.exp(s * s / tl.load(dof + model)) - 1)
        s = tl.where(s < 0, -size, size)
    return s


@any_size("dof")
def table_kernel(series: tl.tensor, dof: tl.tensor, counts: tl.tensor, out: tl.tensor, TERMS: tl.constexpr) -> None:
    """series (TERMS, CELLS + 1) and dof (B,) -> out (B, CELLS + 1, 2). Both dof and counts may be None."""
    model = (tl.program_id(0) // BLOCKS).to(tl.int64)
    if counts is not None:  # noqa: SIM102 (the outer test is settled when compiling)
        if tl.load(counts + model) == 0:
            return
    cell = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    value = _score(series, dof, model, tl.minimum(cell, CELLS), TERMS)
    slope = _score(series, dof, model, tl.minimum(cell + 1, CELLS), TERMS) - value
    line = out + (model * (CELLS + 1) + cell) * 2
    tl.store(line, value - slope * cell, mask=cell <= CELLS)
    tl.store(line + 1, slope, mask=cell <= CELLS)


def score_table(like: Tensor, series: Tensor, dof: Tensor | None, counts: Tensor | None) -> Tensor:
    """The table (B, CELLS + 1, 2) for `dof` (B,)."""
    out = like.new_empty((len(like), tables.CELLS + 1, 2))
    dof = None if dof is None else dof.double().contiguous()
    with on(out):
        table_kernel[(len(out) * BLOCKS.value,)](series, dof, counts, out, TERMS=len(series), num_warps=WARPS)
    return out
