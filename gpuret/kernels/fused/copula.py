# mypy: disable-error-code="assignment"
"""The Triton kernels of `kernels.copula`. A pass over the samples leaves partial sums, which `copula_algebra` finishes.

A program takes SPAN samples of one picture, and exits at once if the picture's count is 0. Where `dof` is None,
the copula is Gaussian.
"""

import torch
import triton.language as tl
from torch import Tensor

from gpuret.kernels import tables
from gpuret.kernels.copula import Factor, Scores
from gpuret.kernels.fused.copula_algebra import first_factor_kernel, likelihood_kernel, step_kernel
from gpuret.kernels.fused.launch import any_size, on
from gpuret.kernels.fused.tables import look_up

CELLS = tl.constexpr(tables.CELLS)
SPAN = tl.constexpr(2048)
PASS_BLOCK, PASS_WARPS = tl.constexpr(256), 4
GRAM_BLOCK, GRAM_WARPS = tl.constexpr(32), 1


@any_size("whiten", "dof")
def pass_kernel(
    positions: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    dof: tl.tensor,
    whiten: tl.tensor,
    out: tl.tensor,
    pitch: tl.int32,
    parts: tl.int32,
    P: tl.constexpr,
    LIKELIHOOD: tl.constexpr,
) -> None:
    """Look up positions (B, P, pitch) and whiten the scores, unless `whiten` is None. A lane takes a sample.

    With LIKELIHOOD, out is (B, parts): partial sums of the log-density less its constant. Otherwise it is
    (B, P, pitch): the whitened scores times the roots of their weights, for `gram_kernel`.
    """
    picture, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    count = tl.load(counts + picture).to(tl.int32)
    if count == 0:
        return
    if dof is not None:
        nu = tl.load(dof + picture).to(tl.float32)
    lines, zeros = table + picture * (CELLS + 1), tl.zeros((PASS_BLOCK,), tl.float32)
    total, end = zeros, tl.minimum(count, (part + 1) * SPAN)
    for start in range(part * SPAN, end, PASS_BLOCK):
        sample = start + tl.arange(0, PASS_BLOCK)
        real = sample < end
        scores, whites = (), ()
        radius, logs, product = zeros, zeros, zeros + 1
        for d in tl.static_range(P):
            t = look_up(lines, tl.load(positions + (picture * P + d) * pitch + sample, mask=real, other=0.0))
            scores += (t,)
            white = t
            if whiten is not None:
                white *= tl.load(whiten + picture * (P * P) + d * P + d)
                for e in tl.static_range(d):
                    white += scores[e] * tl.load(whiten + picture * (P * P) + d * P + e)
            whites += (white,)
            if dof is None:
                logs += t * t - white * white
            else:
                radius += white * white
                product *= 1 + t * t
                if d % 3 == 2 or d == P - 1:  # three factors always fit float32
                    logs += tl.log(product)
                    product = zeros + 1
        if LIKELIHOOD:
            twice = logs if dof is None else (nu + 1) * logs - (nu + P) * tl.log(1 + radius)
            total += tl.where(real, twice, 0.0)
        else:
            root_weight = 1.0 if dof is None else tl.sqrt((nu + P) / (1 + radius))
            for d in tl.static_range(P):
                tl.store(out + (picture * P + d) * pitch + sample, whites[d] * root_weight, mask=real)
    if LIKELIHOOD:
        tl.store(out + tl.program_id(0), tl.sum(total.to(tl.float64)) / 2)


@any_size()
def gram_kernel(
    x: tl.tensor, counts: tl.tensor, out: tl.tensor, pitch: tl.int32, parts: tl.int32, P: tl.constexpr
) -> None:
    """x (B, P, pitch) -> out (B, parts, P, P), the partial sums of x x^T."""
    picture, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    count = tl.load(counts + picture).to(tl.int32)
    if count == 0:
        return
    i, j = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(part * SPAN, tl.minimum(count, (part + 1) * SPAN), GRAM_BLOCK):
        sample = start + tl.arange(0, GRAM_BLOCK)[None, :]
        values = tl.load(x + (picture * P + i) * pitch + sample, mask=(i < P) & (sample < count), other=0.0)
        total = tl.dot(values, tl.trans(values), total, input_precision="tf32x3")
    tl.store(out + tl.program_id(0).to(tl.int64) * (P * P) + i * P + j, total, mask=(i < P) & (j < P))


def _parts(scores: Scores) -> int:
    return -(-scores.positions.values.shape[2] // SPAN.value)


def _pass(scores: Scores, dof: Tensor | None, whiten: Tensor | None, out: Tensor, likelihood: bool) -> None:
    positions, parts = scores.positions.values, _parts(scores)
    count, dims, pitch = positions.shape
    pass_kernel[(count * parts,)](
        *(positions, scores.counts, scores.table.view(torch.int64), dof, whiten, out, pitch, parts, dims, likelihood),
        num_warps=PASS_WARPS,
    )


def _scatters(scores: Scores, dof: Tensor | None, whiten: Tensor | None) -> Tensor:
    """Partial sums (B, parts, p, p) of the scatter. It is weighted if `dof` is given, and whitened if `whiten` is."""
    weighted, parts = torch.empty_like(scores.positions.values), _parts(scores)
    count, dims, pitch = weighted.shape
    out = weighted.new_empty((count, parts, dims, dims))
    _pass(scores, dof, whiten, weighted, likelihood=False)
    gram_kernel[(count * parts,)](weighted, scores.counts, out, pitch, parts, dims, num_warps=GRAM_WARPS)
    return out


def _empty_factor(scores: Scores) -> Factor:
    count, dims, _ = scores.positions.values.shape
    return Factor(scores.table.new_empty((count, dims, dims)), scores.counts.new_empty((count, dims, dims)))


def first_factor(scores: Scores) -> Factor:
    """A start for the correlation, (B, p, p)."""
    out = _empty_factor(scores)
    count, dims, _ = out.lower.shape
    with on(out.lower):
        scatters = _scatters(scores, None, None)
        first_factor_kernel[(count,)](scatters, scores.counts, *out, _parts(scores), dims, num_warps=1)
    return out


def scoring_step(factor: Factor, scores: Scores) -> Factor:
    """One Fisher-scoring step on the correlation, (B, p, p)."""
    out = _empty_factor(scores)
    count, dims, _ = out.lower.shape
    with on(out.lower):
        scatters = _scatters(scores, scores.dof, factor.whiten.contiguous())
        step_kernel[(count,)](
            *(scatters, scores.counts, scores.dof, factor.lower.contiguous(), *out, _parts(scores), dims),
            num_warps=1,
            maxnreg=255,  # left to itself, the assembler would spill to save registers
        )
    return out


def log_likelihood(factor: Factor, scores: Scores) -> Tensor:
    """The copula's log-likelihood, (B,) in float64."""
    (count, dims, _), parts = factor.lower.shape, _parts(scores)
    sums, out = scores.counts.new_empty((count, parts)), torch.empty_like(scores.counts)
    with on(out):
        _pass(scores, scores.dof, factor.whiten.contiguous(), sums, likelihood=True)
        likelihood_kernel[(count,)](
            sums, scores.counts, scores.dof, factor.lower.contiguous(), out, parts, dims, num_warps=1
        )
    return out
