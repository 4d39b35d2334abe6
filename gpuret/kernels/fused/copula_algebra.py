# mypy: disable-error-code="assignment"
"""The kernels of `fused.copula` that work on a picture's sums, in float64 and with one warp for each picture."""

import triton
import triton.language as tl

from gpuret.kernels import copula
from gpuret.kernels.fused import warp_matrix
from gpuret.kernels.fused.closed_form import log_gamma
from gpuret.kernels.fused.launch import any_size

RIDGE = tl.constexpr(copula.RIDGE)
FIRST_RIDGE = tl.constexpr(copula.FIRST_RIDGE)
MAX_BOOST = tl.constexpr(copula.MAX_BOOST)


@triton.jit
def _scatter_row(scatters: tl.tensor, i: tl.tensor, parts: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Row i of the sum of partial scatters (parts, P, P), which rounding leaves not quite symmetric."""
    j, row = warp_matrix.lanes(), tl.zeros((32,), tl.float64)
    for part in range(parts):
        row += tl.load(scatters + part * (P * P) + i * P + j, mask=j < P, other=0.0).to(tl.float64)
        row += tl.load(scatters + part * (P * P) + j * P + i, mask=j < P, other=0.0).to(tl.float64)
    return row * 0.5


@any_size()
def first_factor_kernel(
    scatters: tl.tensor, counts: tl.tensor, whiten: tl.tensor, lower: tl.tensor, parts: tl.int32, P: tl.constexpr
) -> None:
    """Partial scatters (B, parts, P, P) of the plain scores -> whiten and lower (B, P, P)."""
    picture = tl.program_id(0).to(tl.int64)
    if tl.load(counts + picture) == 0:
        return
    scatter = ()
    for i in tl.static_range(P):
        scatter += (_scatter_row(scatters + picture * parts * (P * P), i, parts, P),)
    correlation = warp_matrix.unit_diagonal(warp_matrix.add_diagonal(scatter, 1e-9, P), P)
    correlation = warp_matrix.add_diagonal(correlation, FIRST_RIDGE, P)
    warp_matrix.store_cholesky(correlation, lower + picture * (P * P), whiten + picture * (P * P), P)


@triton.jit
def _unwhiten(scatters: tl.tensor, lower: tl.tensor, count: tl.tensor, parts: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """With W the mean scatter in whitened axes: L W L^T + RIDGE I, and the trace of W."""
    j, white_diagonal = warp_matrix.lanes(), tl.zeros((32,), tl.float64)
    transposed, scatter = warp_matrix.load_transposed(lower, P), warp_matrix.from_diagonal(white_diagonal + RIDGE, P)
    for k in range(P):
        white_row = _scatter_row(scatters, k, parts, P) * (1 / count)
        white_diagonal = tl.where(j == k, white_row, white_diagonal)
        column = tl.load(lower + j * P + k, mask=j < P, other=0.0)
        scatter = warp_matrix.add_outer(scatter, column, warp_matrix.combine_rows(white_row, transposed, P), P)
    return scatter, tl.sum(white_diagonal)


@triton.jit
def _correlation(lower: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """L L^T. It is unrolled, because Triton 3.6 would keep one copy of a loop's result for each later use."""
    transposed, rows = warp_matrix.load_transposed(lower, P), ()
    for i in tl.static_range(P):
        row = tl.load(lower + i * P) * transposed[0]
        for k in tl.static_range(1, i + 1):
            row += tl.load(lower + i * P + k) * transposed[k]
        rows += (row,)
    return rows


@triton.jit
def _multipliers(current: tl.tuple, excess: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The solutions x (32,) of (R * R) x = excess, and of (R * R) x = 1."""
    squared = ()
    for i in tl.static_range(P):
        squared += (current[i] * current[i],)
    inverse = warp_matrix.invert(squared, 1e-30, P)
    response = inverse[0]
    for i in tl.static_range(1, P):
        response += inverse[i]
    return warp_matrix.combine_rows(excess, inverse, P), response


@any_size("dof", "lower")
def step_kernel(
    scatters: tl.tensor,
    counts: tl.tensor,
    dof: tl.tensor,
    lower: tl.tensor,
    new_whiten: tl.tensor,
    new_lower: tl.tensor,
    parts: tl.int32,
    P: tl.constexpr,
) -> None:
    """The algebra of `kernels.copula.scoring_step`, from partial weighted scatters (B, parts, P, P)."""
    picture = tl.program_id(0).to(tl.int64)
    count, matrix = tl.load(counts + picture), picture * (P * P)
    if count == 0:
        return
    b = tl.zeros((), tl.float64) if dof is None else 1 / (tl.load(dof + picture) + (P + 2))
    scatter, trace = _unwhiten(scatters + matrix * parts, lower + matrix, count, parts, P)
    current = _correlation(lower + matrix, P)
    step = warp_matrix.add_scaled(scatter, -1.0, current, P)  # the scatter's only use, as `_correlation` explains
    excess = 1 - warp_matrix.diagonal(step, P) - warp_matrix.diagonal(current, P)
    plain, response = _multipliers(current, excess, P)
    boost = b * (trace - P + tl.sum(plain)) / (1 - b * (P + 2 - tl.sum(response)))
    boost = tl.minimum(tl.maximum(boost, -MAX_BOOST), MAX_BOOST)
    multipliers = plain - boost * response

    step = warp_matrix.add_scaled(step, boost, current, P)
    for k in range(P):  # R diag(l) R
        step = warp_matrix.add_outer(step, current[0], current[0] * warp_matrix.entry(multipliers, k), P)
        current = warp_matrix.turn(current, P)
    proposal = warp_matrix.add_scaled(current, 1 / (1 - 2 * b), step, P)

    if not warp_matrix.positive_definite(warp_matrix.add_diagonal(proposal, -0.75 * RIDGE, P), P):
        # This is rare, so the scatter is made again rather than kept in registers.
        proposal = _unwhiten(scatters + matrix * parts, lower + matrix, count, parts, P)[0]
        proposal = warp_matrix.unit_diagonal(proposal, P)
        proposal = warp_matrix.unit_diagonal(warp_matrix.add_diagonal(proposal, RIDGE, P), P)
    warp_matrix.store_cholesky(proposal, new_lower + matrix, new_whiten + matrix, P)


@any_size("dof", "lower")
def likelihood_kernel(
    sums: tl.tensor,
    counts: tl.tensor,
    dof: tl.tensor,
    lower: tl.tensor,
    out: tl.tensor,
    parts: tl.int32,
    P: tl.constexpr,
) -> None:
    """Partial sums (B, parts) over the samples, plus the normalising constant -> out (B,)."""
    picture, j = tl.program_id(0).to(tl.int64), warp_matrix.lanes()
    count = tl.load(counts + picture)
    if count == 0:
        return
    constant = -tl.sum(tl.log(tl.load(lower + picture * (P * P) + j * (P + 1), mask=j < P, other=1.0)))
    if dof is not None:
        nu = tl.load(dof + picture)
        constant += log_gamma((nu + P) / 2, 8) + (P - 1) * log_gamma(nu / 2, 8) - P * log_gamma((nu + 1) / 2, 8)
    total = count * constant
    for part in range(parts):
        total += tl.load(sums + picture * parts + part)
    tl.store(out + picture, total)
