"""The KL divergence of copula models, by Monte Carlo, in either direction or both."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from gpuret.distances.copula import CopulaKL
from gpuret.functional.arguments import broadcast_shape, common_device, flag, whole_number
from gpuret.functional.batches import Pairing, in_blocks
from gpuret.functional.copula import TABLE_ELEMENTS
from gpuret.functional.models import MAX_FLOAT32_MARGINS, CopulaModel, checked
from gpuret.kernels import tables
from gpuret.kernels.closed_form import directed_weibull_kl
from gpuret.kernels.copula import log_normaliser
from gpuret.kernels.matrices import cholesky
from gpuret.methods.copula import Copula
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import Features, as_slice, move, spans
from gpuret.stats import student

MAX_SAMPLES, MAX_SAMPLED_VALUES = 1 << 21, 1 << 26  # of one model
DIRECTED_SAMPLES = 4096  # the errors of the two directions mostly cancel in their mean, so one alone needs more


def _directed(distance_for: Callable[..., CopulaKL], a: Features, b: Features) -> Tensor:
    """KL(a||b) of models (S, A, ...) and (S, B, ...): (S, A, B). Only a block of each side is prepared at a time.

    It is one half of the method's estimate, with the terms that cancel between the two halves.
    """
    of_a, of_b = (distance_for(gaussian="dof" not in models) for models in (a, b))
    (shared, rows, dims), columns = a["shape"].shape, b["shape"].shape[1]
    out = a["shape"].new_empty((shared, rows, columns))
    side = max(1, 4 * working_elements(out.device) // ((dims + 1) * of_a.samples + TABLE_ELEMENTS))

    def flat(models: Features) -> Features:
        return move({name: x.flatten(0, 1) for name, x in models.items()}, torch.float64 if of_a.precise else out.dtype)

    for s, i in product(map(as_slice, spans(shared, side // (rows * columns))), map(as_slice, spans(rows, side))):
        sampled = {name: value[s, i] for name, value in a.items()}
        prepared = of_a.prepare(flat(sampled))
        own = prepared["own"].view(sampled["shape"].shape[:2]) + _constants(sampled, of_a.samples_margins)
        for j in map(as_slice, spans(columns, side)):
            scoring = {name: value[s, j] for name, value in b.items()}
            block = own[..., None] - _constants(scoring, of_b.samples_margins)[:, None]
            block -= _cross(of_b, of_b.scorers(flat(scoring)), prepared, block.shape)
            out[s, i, j] = block if of_a.samples_margins else block + _margins_kl(sampled, scoring)
    return out


def _cross(distance: CopulaKL, scorers: Features, prepared: Features, shape: torch.Size) -> Tensor:
    """S * B scorers over the samples of S * A prepared models, as `shape`, which is (S, A, B)."""
    shared, rows, columns = shape
    if shared == 1:
        return distance.cross(scorers, prepared, None).T[None]
    pair = torch.arange(shape.numel(), device=prepared["own"].device)
    pairs = pair // (rows * columns) * columns + pair % columns, pair // columns
    return distance.cross(scorers, prepared, pairs).view(shape)


def _constants(models: Features, with_margins: bool) -> Tensor:
    """The terms of the log-density of models (S, A, ...) that no sample changes: (S, A) in float64."""
    constants = log_normaliser(cholesky(models["correlation"]), models["dof"].double() if "dof" in models else None)
    return constants + models["shape"].double().log().sum(-1) if with_margins else constants


def _margins_kl(a: Features, b: Features) -> Tensor:
    """The margins' part, for models (S, A, ...) and (S, B, ...): (S, A, B) in float64."""

    def summed(shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor) -> list[Tensor]:
        return [directed_weibull_kl(shape_a, shape_b, log_scale_a - log_scale_b, tables.MAX_EXPONENT).sum(-1)]

    sides = [(one["shape"].double(), one["scale"].double().log()) for one in (a, b)]
    tensors = [x[:, :, None] for x in sides[0]] + [x[:, None] for x in sides[1]]
    return in_blocks(summed, tensors, 3, 2 * a["shape"].shape[-1])[0]


def _identical(a: Features, b: Features) -> Tensor:
    """Which of the models (S, A, ...) and (S, B, ...), of one kind, have the same parameters: (S, A, B)."""
    rows = [torch.cat([x.reshape(*x.shape[:2], -1) for x in one.values()], 2) for one in (a, b)]
    ids = torch.cat(rows, 1).flatten(0, 1).unique(dim=0, return_inverse=True)[1].view(len(rows[0]), -1)
    return ids[:, : rows[0].shape[1], None] == ids[:, None, rows[0].shape[1] :]


def _plain_tables_serve(model: CopulaModel) -> bool:
    """Whether the method's float32 tables and kernels cover these models."""
    if model.shape.dtype == torch.float64 or model.shape.shape[-1] > MAX_FLOAT32_MARGINS:
        return False
    return model.dof is None or bool(((model.dof >= tables.MIN_DOF) & (model.dof <= student.MAX_DOF)).all())


@true_float32()
def copula_kl(
    a: CopulaModel,
    b: CopulaModel,
    *,
    symmetric: bool = False,
    samples: int | None = None,
    estimator: Literal["sobol", "random"] = Copula.estimator,
    seed: int = Copula.seed,
) -> Tensor:
    """An estimate of KL(a || b) in nats, or with `symmetric` of the mean of both directions. There are no gradients.

    The models' leading axes broadcast to the result's, so `copula_kl(a[:, None], b[None])` gives all pairs. One side
    may have t copulas and the other Gaussian ones. The result is never negative, and is 0 for equal models.

    Every model turns the same base points, which `seed` chooses, into its `samples`. With the "sobol" estimator they
    are whitened Sobol points, and the margins' part is exact; with "random" they are pseudo-random, and everything
    is sampled. By default there are 4,096 samples, or 128 if `symmetric`, which gives the `copula` method's distance.
    """
    a, b, symmetric = checked("a", a, CopulaModel), checked("b", b, CopulaModel), flag("symmetric", symmetric)
    dims = a.shape.shape[-1]
    require(b.shape.shape[-1] == dims, f"a has {dims} margins and b has {b.shape.shape[-1]}; they must have as many")
    leading = broadcast_shape({"a": a.batch_shape, "b": b.batch_shape})
    device, dtype = common_device({"a": a.shape, "b": b.shape}), torch.result_type(a.shape, b.shape)
    require(estimator in ("sobol", "random"), f"estimator={estimator!r} must be 'sobol' or 'random'")
    least, most = max(32, 3 * dims // 2) if estimator == "sobol" else 1, min(MAX_SAMPLES, MAX_SAMPLED_VALUES // dims)
    if samples is None:
        samples = max(least, Copula.samples if symmetric else DIRECTED_SAMPLES)
    samples = whole_number("samples", samples, least, most, f", for {dims} margins and the {estimator} estimator")
    seed = whole_number("seed", seed, 0, (1 << 32) - 1)
    if not math.prod(leading):
        return torch.empty(leading, dtype=dtype, device=device)

    precise = not (_plain_tables_serve(a) and _plain_tables_serve(b))
    directed = partial(
        _directed, partial(CopulaKL, 1, samples=samples, estimator=estimator, seed=seed, precise=precise)
    )
    pairing = Pairing(a.batch_shape, b.batch_shape)
    first, second = (
        {name: pairing.arrange(x.to(dtype), side, len(model.item_axes[name])) for name, x in model.parameters.items()}
        for side, model in enumerate((a, b))
    )
    one_kind = first.keys() == second.keys()
    out = directed(first, second)
    if symmetric:
        one_set = one_kind and all(torch.equal(first[name], second[name]) for name in first)
        out = (out + (out if one_set else directed(second, first)).mT).div_(2)
    if one_kind:
        out.masked_fill_(_identical(first, second), 0)
    return pairing.restore(out.clamp_min_(0))
