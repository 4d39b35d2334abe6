"""The Triton kernel of `kernels.density`: look up, triangular product, logarithm, mean.

One warp scores one pair at a time, its samples spread over the lanes. The triangle is unrolled into
scalar multiply-adds, so nothing is padded and nothing goes through TF32. A program walks consecutive
pairs, which share their samples and find them in L1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import tables
from gpuret.kernels.density import Models, Pairs
from gpuret.kernels.fused.launch import on
from gpuret.kernels.fused.tables import bounded_exp, look_up

CELLS = tl.constexpr(tables.CELLS)
Z_HIGH = tl.constexpr(tables.Z_HIGH)
Z_PER_CELL = tl.constexpr(1 / tables.CELLS_PER_Z)
PAIRS_PER_PROGRAM = 16
WARPS = 1


@triton.jit(do_not_specialize=["model_count", "pair_count"])
def density_kernel(
    slope: tl.tensor,
    offset: tl.tensor,
    table: tl.tensor,
    whiten: tl.tensor,
    dof: tl.tensor,
    samples: tl.tensor,
    model_ids: tl.tensor,
    sample_ids: tl.tensor,
    out: tl.tensor,
    model_count: tl.int64,
    pair_count: tl.int64,
    DIMS: tl.constexpr,
    SAMPLES: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    LISTED: tl.constexpr,
    GAUSSIAN: tl.constexpr,
    MARGINS: tl.constexpr,
) -> None:
    """`out` (pair_count,) gets the LISTED pairs, or else all pairs with the model running fastest."""
    for step in range(PAIRS):
        # The last program repeats the last pair, which spares every load a mask.
        pair = tl.minimum(tl.program_id(0).to(tl.int64) * PAIRS + step, pair_count - 1)
        if LISTED:
            model, source = tl.load(model_ids + pair), tl.load(sample_ids + pair)
        else:
            source = pair // model_count
            model = pair - source * model_count
        lines = table + model * (CELLS + 1)
        triangle = whiten + model * (DIMS * DIMS)
        total = tl.zeros((LANES,), tl.float32)
        for first in range(0, SAMPLES, LANES):
            lane = first + tl.arange(0, LANES)
            logs = samples + source * (DIMS * SAMPLES) + (lane if SAMPLES % LANES == 0 else lane % SAMPLES)
            extra = tl.zeros((LANES,), tl.float32)
            single = tl.zeros((LANES,), tl.float32)
            radius = tl.zeros((LANES,), tl.float32)
            product = tl.full((LANES,), 1.0, tl.float32)
            scores = ()
            for d in tl.static_range(DIMS):
                y = tl.load(logs + d * SAMPLES)
                position = y * tl.load(slope + model * DIMS + d) + tl.load(offset + model * DIMS + d)
                if MARGINS:
                    z = Z_HIGH - position * Z_PER_CELL
                    extra += z - bounded_exp(z)
                t = look_up(lines, tl.minimum(tl.maximum(position, 0.0), CELLS * 1.0))
                scores = scores + (t,)  # type: ignore[assignment]  # noqa: RUF005
                white = t * tl.load(triangle + d * DIMS + d)
                for e in tl.static_range(d):
                    white += scores[e] * tl.load(triangle + d * DIMS + e)
                radius += white * white
                if GAUSSIAN:
                    single += t * t
                else:
                    product *= 1 + t * t
                    if d % 3 == 2 or d == DIMS - 1:
                        single += tl.log(product)
                        product = tl.full((LANES,), 1.0, tl.float32)
            if GAUSSIAN:
                density = (single - radius) * 0.5
            else:
                nu = tl.load(dof + model)
                density = ((nu + 1) * single - (nu + DIMS) * tl.log(1 + radius)) * 0.5
            total += tl.where(lane < SAMPLES, density + extra, 0.0)
        tl.store(out + pair, tl.sum(total) / SAMPLES)


def constants(dims: int, count: int, listed: bool, gaussian: bool, margins: bool) -> dict[str, int]:
    """Compile-time arguments. They follow from the index's settings, never from the number of images."""
    return {
        "DIMS": dims,
        "SAMPLES": count,
        "LANES": min(128, max(32, triton.next_power_of_2(count))),
        "PAIRS": PAIRS_PER_PROGRAM,
        "LISTED": listed,
        "GAUSSIAN": gaussian,
        "MARGINS": margins,
    }


def mean_density(models: Models, samples: Tensor, pairs: Pairs | None, gaussian: bool, margins: bool) -> Tensor:
    """N models over log samples (M, p, n) -> (N, M), or (P,) for listed pairs."""
    slope, offset, table, whiten, dof = (field.contiguous() for field in models)
    out = samples.new_empty(len(pairs[0]) if pairs else len(samples) * len(dof))
    words = table.view(torch.int64)
    ids = [side.contiguous() for side in pairs] if pairs else [words, words]
    if len(out):
        with on(out):
            density_kernel[(triton.cdiv(len(out), PAIRS_PER_PROGRAM),)](
                *(slope, offset, words, whiten, dof, samples.contiguous(), *ids, out, len(dof), len(out)),
                **constants(samples.shape[1], samples.shape[2], pairs is not None, gaussian, margins),
                num_warps=WARPS,
            )
    return out if pairs else out.view(len(samples), len(dof)).T
