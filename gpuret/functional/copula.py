"""Weibull margins joined by a copula: the fit, samples and the log-density. Samples are (..., p, n)."""

import math

import torch
from torch import Tensor

from gpuret.distances.copula import log_samples, scorer_of
from gpuret.functional.arguments import (
    Array,
    Seed,
    broadcast_shape,
    common_device,
    draw_count,
    flag,
    generator_for,
    own_settings,
    real_tensor,
    require_all,
    require_positive,
)
from gpuret.functional.batches import Pairing, in_blocks
from gpuret.functional.margins import require_weibull_samples
from gpuret.functional.models import MAX_FLOAT32_MARGINS, MAX_MARGINS, CopulaModel, checked
from gpuret.kernels import tables
from gpuret.kernels.copula import log_normaliser
from gpuret.kernels.density import sample_densities
from gpuret.kernels.matrices import cholesky, identity, positive_definite, unit_diagonal
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import Features
from gpuret.stats import copula, weibull

TABLE_ELEMENTS = (tables.CELLS + 1) * len(tables.CELL_NODES)  # in one model's precise table
_LEAST_EIGENVALUE = 1e-9  # of the log samples' correlation; below it, some margin is a function of the others


def _independent_margins(x: Tensor) -> list[Tensor]:
    """Samples (B, p, n) -> booleans (B,): whether no margin is fixed by the others."""
    y = x.double().log()
    y -= y.mean(-1, keepdim=True)
    correlation = unit_diagonal(y @ y.mT)
    return [positive_definite(correlation - _LEAST_EIGENVALUE * identity(correlation))]


@true_float32()
def fit_copula(x: Array, *, gaussian: bool = False) -> CopulaModel:
    """Fit models (...) to n joint samples of p positive variables, x (..., p, n). There are no gradients.

    The Weibull margins are fitted first, and then the copula with them held fixed, both by maximum likelihood.
    It is a t copula with 2 to 200 degrees of freedom, unless `gaussian`. Float32 takes the `copula` method's steps,
    and float64 goes on until it converges. n must exceed p + 1, and no margin may be constant or a copy of another.
    """
    x, gaussian = real_tensor("x", x, "p", "n"), flag("gaussian", gaussian)
    leading, (dims, count) = x.shape[:-2], x.shape[-2:]
    require(2 <= dims <= MAX_MARGINS, f"x {tuple(x.shape)} must be (..., p, n) with 2 to {MAX_MARGINS} margins p")
    require_weibull_samples(x, dims + 2)
    items = [(dims,), (dims,), (dims, dims), ()][: 3 if gaussian else 4]
    if not x.numel():
        return CopulaModel(*(x.new_empty((*leading, *item)) for item in items))
    batch = x.contiguous().view(-1, dims, count)
    independent = in_blocks(_independent_margins, [batch], 1, dims * count)[0].view(leading)
    require_all("x", independent, "has a margin that the others fix, as equal colour channels do; see dither")
    precise = x.dtype == torch.float64 or dims > MAX_FLOAT32_MARGINS

    def fit(block: Tensor) -> list[Tensor]:
        y = block.double().log()
        shape, log_scale = weibull.fit_converged(y, x.dtype)
        z = weibull.standardised(y, shape, log_scale)
        sample = copula.Sample(z if precise else z.float(), precise=precise)
        return [shape, log_scale.exp(), *copula.fit(sample, gaussian).values()]

    # A fit is thousands of small operations, so its blocks are larger than the cache.
    fitted = in_blocks(fit, [batch], 1, (dims * count + TABLE_ELEMENTS) // 4)
    return CopulaModel(*(value.reshape((*leading, *item)).to(x.dtype) for value, item in zip(fitted, items)))


@true_float32()
def sample_copula(model: CopulaModel, n: int, *, seed: Seed = None) -> Tensor:
    """`n` independent joint samples of each model (...): (..., p, n). There are no gradients.

    `seed` is a number, a torch.Generator, or None for torch's own generator.
    """
    model = checked("model", model, CopulaModel)
    count, dims, like = model.batch_shape.numel(), model.shape.shape[-1], model.shape
    n, (generator, device) = draw_count(n, count * dims), generator_for(seed, like.device)
    if not count * n:
        return like.new_empty((*model.batch_shape, dims, n))
    parameters = {name: x.reshape(count, *x.shape[like.ndim - 1 :]) for name, x in model.parameters.items()}
    normals = torch.randn((count, dims + 1, n), dtype=torch.float64, device=device, generator=generator)

    def draw(points: Tensor, *values: Tensor) -> list[Tensor]:
        block = {name: value.double() for name, value in zip(parameters, values)}
        parts = points.split(max(1, working_elements(like.device) // dims), 2)
        return [torch.cat([log_samples(block, part, precise=True).exp_().to(like.dtype) for part in parts], 2)]

    samples = in_blocks(draw, [normals.to(like.device), *parameters.values()], 1, dims * n + TABLE_ELEMENTS)[0]
    return samples.view(*model.batch_shape, dims, n)


def _log_densities(model: Features, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Models (S, A, ...) and samples (S, p, n) -> (S, A, n). The work is done in float64."""
    shared, each, dims = model["shape"].shape
    flat = {name: value.flatten(0, 1).double() for name, value in model.items()}
    flat["correlation"] = (flat["correlation"] + flat["correlation"].mT) / 2
    scorer = scorer_of(flat, precise=True)
    constant = log_normaliser(cholesky(flat["correlation"]), flat.get("dof"))[:, None]
    parts = []
    for part in x.split(max(1, working_elements(x.device) // dims), 2):
        part = part.double().repeat_interleave(each, 0) if shared > 1 else part.double()
        margins = weibull.log_density(flat["shape"][..., None], flat["scale"][..., None], part).sum(1)
        dependence = sample_densities(scorer, part.log(), gaussian="dof" not in flat, margins=False, work=None)
        parts.append((margins + dependence + constant).to(dtype))
    return torch.cat(parts, 1).unflatten(0, (shared, each))


@own_settings()
def copula_log_density(model: CopulaModel, x: Array) -> Tensor:
    """The joint log-density (..., n) of positive samples x (..., p, n) under models (...).

    Their leading axes broadcast. It can be differentiated in x and in the parameters. As in the `copula` method,
    the margins' probabilities are clamped to [1e-12, 1 - 1e-12] before they enter the copula.
    """
    model, x = checked("model", model, CopulaModel), real_tensor("x", x, "p", "n")
    dims, count = model.shape.shape[-1], x.shape[-1]
    require(x.shape[-2] == dims, f"x {tuple(x.shape)} must be (..., {dims}, n), since the model has {dims} margins")
    leading = broadcast_shape({"model": model.batch_shape, "x": x.shape[:-2]}, count)
    common_device({"model": model.shape, "x": x})
    require_positive("x", x)
    dtype = torch.result_type(model.shape, x)
    if not math.prod(leading) * count:
        return x.new_empty((*leading, count), dtype=dtype)
    # Samples that meet the same model are put side by side, so that each model's table is made once.
    pairing = Pairing(model.batch_shape, x.shape[:-2])
    parameters = {
        name: pairing.arrange(value, 0, len(model.item_axes[name])) for name, value in model.parameters.items()
    }
    samples = pairing.arrange(x, 1, 2).transpose(1, 2).flatten(2)[:, None]

    def score(samples: Tensor, *values: Tensor) -> list[Tensor]:
        return [_log_densities(dict(zip(parameters, values)), samples[:, 0], dtype)]

    out = in_blocks(score, [samples, *parameters.values()], 2, dims * samples.shape[-1] + TABLE_ELEMENTS)[0]
    return pairing.restore(out.unflatten(2, (-1, count)))
