# mypy: disable-error-code="assignment"
"""Matrices of up to 32 x 32 in the registers of one warp, for kernels that are launched with num_warps=1.

A matrix is a tuple of its P rows, and a row is a tensor (32,), so lane j holds column j. Lanes from P on hold
zeros. Reading another lane is a warp shuffle, so nothing here needs shared memory or a barrier.

A tuple cannot be indexed at run time. So a loop over rows works on the first one and then moves it to the end:
after P turns, the rows are back in order.
"""

import triton
import triton.language as tl


@triton.jit
def lanes() -> tl.tensor:
    """The column that each lane holds, (32,)."""
    return tl.arange(0, 32)


@triton.jit
def entry(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """One entry of a row, in all lanes."""
    return tl.gather(row, tl.zeros((32,), tl.int32) + column, 0)


@triton.jit
def load(matrix: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The matrix (P, P) at a pointer."""
    rows = ()
    for i in tl.static_range(P):
        rows += (tl.load(matrix + i * P + lanes(), mask=lanes() < P, other=0.0),)
    return rows


@triton.jit
def load_transposed(matrix: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The transpose of the matrix (P, P) at a pointer."""
    rows = ()
    for i in tl.static_range(P):
        rows += (tl.load(matrix + lanes() * P + i, mask=lanes() < P, other=0.0),)
    return rows


@triton.jit
def from_diagonal(values: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The diagonal matrix of `values` (32,)."""
    rows = ()
    for i in tl.static_range(P):
        rows += (tl.where(lanes() == i, values, 0.0),)
    return rows


@triton.jit
def diagonal(rows: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """The diagonal, (32,)."""
    values = rows[0]
    for i in tl.static_range(1, P):
        values = tl.where(lanes() == i, rows[i], values)
    return values


@triton.jit
def add_diagonal(rows: tl.tuple, values: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """rows + diag(values), for a scalar or (32,)."""
    out = ()
    for i in tl.static_range(P):
        out += (tl.where(lanes() == i, rows[i] + values, rows[i]),)
    return out


@triton.jit
def add_scaled(rows: tl.tuple, scale: tl.tensor, other: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """rows + scale * other."""
    out = ()
    for i in tl.static_range(P):
        out += (rows[i] + scale * other[i],)
    return out


@triton.jit
def add_outer(rows: tl.tuple, left: tl.tensor, right: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """rows + left right^T, for vectors (32,)."""
    out = ()
    for i in tl.static_range(P):
        out += (rows[i] + entry(left, i) * right,)
    return out


@triton.jit
def combine_rows(weights: tl.tensor, rows: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """The vector `weights` (32,) times the matrix, (32,)."""
    total = entry(weights, 0) * rows[0]
    for i in tl.static_range(1, P):
        total += entry(weights, i) * rows[i]
    return total


@triton.jit
def turn(rows: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """The rows with the first moved to the end."""
    out = ()
    for i in tl.static_range(P):
        out += (rows[(i + 1) % P],)
    return out


@triton.jit
def unit_diagonal(rows: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """A covariance -> its correlation."""
    scale = 1 / tl.sqrt(tl.where(lanes() < P, diagonal(rows, P), 1.0))
    out = ()
    for i in tl.static_range(P):
        out += (rows[i] * entry(scale, i) * scale,)
    return out


@triton.jit
def _eliminate(rows: tl.tuple, k: tl.tensor, pivot: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Step k of Gauss-Jordan elimination in place. The pivot's row comes in first, and goes out last.

    The inverse grows in the columns up to k, which the elimination frees.
    """
    here = lanes() == k
    pivot_row = tl.where(here, 1.0, rows[0]) / pivot
    out = ()
    for i in tl.static_range(1, P):
        out += (tl.where(here, 0.0, rows[i]) - entry(rows[i], k) * pivot_row,)
    out += (pivot_row,)
    return out


@triton.jit
def invert(rows: tl.tuple, least_pivots: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The inverse of a positive definite matrix.

    Pivots are kept positive and at least `least_pivots` (a scalar or (32,)), whatever rounding did to the matrix.
    """
    for k in range(P):
        rows = _eliminate(rows, k, entry(tl.maximum(tl.abs(rows[0]), least_pivots), k), P)
    return rows


@triton.jit
def positive_definite(rows: tl.tuple, P: tl.constexpr) -> tl.tensor:
    """Whether the matrix has a Cholesky factor, as a scalar."""
    positive = lanes() >= 0
    for k in range(P):
        pivot = entry(rows[0], k)
        positive &= pivot > 0
        rows = _eliminate(rows, k, pivot, P)
    return tl.min(positive.to(tl.int32)) == 1


@triton.jit
def store_cholesky(rows: tl.tuple, lower: tl.tensor, inverse: tl.tensor, P: tl.constexpr) -> None:
    """Write the lower Cholesky factor (P, P) of a positive definite matrix, and the factor's inverse.

    Over the root of its pivot, row k holds the factor's column k from lane k on, and the inverse's row k before it.
    """
    j = lanes()
    for k in range(P):
        pivot = tl.abs(entry(rows[0], k))
        scale = 1 / tl.sqrt(pivot)
        tl.store(lower + j * P + k, tl.where(j < k, 0.0, tl.where(j == k, pivot, rows[0]) * scale), mask=j < P)
        tl.store(inverse + k * P + j, tl.where(j > k, 0.0, tl.where(j == k, 1.0, rows[0]) * scale), mask=j < P)
        rows = _eliminate(rows, k, pivot, P)
