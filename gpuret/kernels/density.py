"""The pair loop of the Monte-Carlo KL: one model's mean log-density over another's samples.

Terms that depend on one model alone cancel in the symmetric divergence and are left out. What remains,
with t the scores of the samples under the scoring model and q = |whiten t|^2, is

    Student:   (nu + 1) / 2 * sum_d log(1 + t_d^2) - (nu + p) / 2 * log(1 + q)
    Gaussian:  (|t|^2 - q) / 2

plus sum_d (z_d - exp z_d) if the Weibull margins are sampled too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.kernels import tables, twinned
from gpuret.kernels.tables import bounded_exp
from gpuret.runtime.memory import Workspace, working_elements
from gpuret.runtime.tensors import as_slice, spans

Pairs = tuple[Tensor, Tensor]


class Models(NamedTuple):
    """What scoring needs of N models. Log sample y lies at slope * y + offset on the table's grid."""

    slope: Tensor  # (N, p)
    offset: Tensor  # (N, p)
    table: Tensor  # (N, CELLS + 1, 2), or a precise table
    whiten: Tensor  # (N, p, p), the inverse Cholesky factor
    dof: Tensor  # (N,), unused by the Gaussian copula


@twinned
def mean_density(models: Models, samples: Tensor, pairs: Pairs | None, gaussian: bool, margins: bool) -> Tensor:
    """Score log samples (M, p, n): all (N, M) pairs, or the listed (model, sample set) pairs."""
    dims, count = samples.shape[1:]
    budget = working_elements(samples.device) // dims
    if count > budget:
        parts = samples.split(budget, 2)
        sums = [mean_density.__wrapped__(models, y, pairs, gaussian, margins) * y.shape[2] for y in parts]
        return torch.stack(sums).sum(0) / count
    per_block, work = budget // count, Workspace()
    if pairs is not None:
        out = samples.new_empty(len(pairs[0]))
        for span in map(as_slice, spans(len(out), per_block)):
            chosen = Models(*(field.index_select(0, pairs[0][span]) for field in models))
            y = samples.index_select(0, pairs[1][span])
            out[span] = sample_densities(chosen, y, gaussian, margins, work).mean(1)
        return out
    out = samples.new_empty((len(models.dof), len(samples)))
    # A few sample sets side by side make long rows, which stay in cache while the models go by.
    width = max(per_block // len(out), per_block // 32, 1) if len(out) else 1
    for columns in map(as_slice, spans(len(samples), width)):
        y = samples[columns].transpose(0, 1).reshape(1, dims, -1)
        for rows in map(as_slice, spans(len(out), budget // y.shape[2])):
            chosen = Models(*(field[rows] for field in models))
            densities = sample_densities(chosen, y, gaussian, margins, work)
            out[rows, columns] = densities.unflatten(1, (-1, count)).mean(2)
    return out


def sample_densities(models: Models, y: Tensor, gaussian: bool, margins: bool, work: Workspace | None) -> Tensor:
    """(N, n) values for log samples (N or 1, p, n). With precise tables and no `work`, they can be differentiated."""
    # Two steps: addcmul is not vectorised on a CPU when two of its inputs are broadcast.
    spare = work.get("position", (len(models.dof), *y.shape[1:]), y) if work else None
    position = torch.mul(y, models.slope[..., None], out=spare).add_(models.offset[..., None])
    weibull: Tensor | float = 0.0
    if margins:
        z = tables.Z_HIGH - position / tables.CELLS_PER_Z
        weibull = (z - bounded_exp(z)).sum(1)
    t = tables.look_up(models.table, *tables.locate(position, work), work)
    white = torch.bmm(models.whiten, t, out=spare)
    radius = torch.mul(white, white, out=spare).sum(1)
    if gaussian:
        return torch.mul(t, t, out=t if work else None).sum(1).sub_(radius).mul_(0.5).add_(weibull)
    nu = models.dof[:, None]
    joint = radius.log1p_().mul_((nu + y.shape[1]) / 2)
    return tables.sum_log1p_squares(t, spare).mul_((nu + 1) / 2).sub_(joint).add_(weibull)
