"""The symmetrised KL divergence of copula models, by Monte Carlo."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.distances.closed_form import WeibullKL
from gpuret.distances.copula_proxy import GaussianProxy
from gpuret.kernels import tables
from gpuret.kernels.density import Models, Pairs, mean_density
from gpuret.kernels.matrices import cholesky, invert_lower
from gpuret.runtime.tensors import Features
from gpuret.stats import student
from gpuret.stats.points import base_points

_MARGINS = WeibullKL()


def scorer_of(model: Features, precise: bool = False) -> Models:
    """What `mean_density` needs of N models of one level. With `precise`, they are float64 and get precise tables."""
    shape, dof = model["shape"], model.get("dof")
    return Models(
        slope=shape * -tables.CELLS_PER_Z,
        offset=(shape * model["scale"].log() + tables.Z_HIGH) * tables.CELLS_PER_Z,
        table=student.score_table(dof, shape, precise=precise),
        whiten=invert_lower(cholesky(model["correlation"])).to(shape).contiguous(),
        dof=shape.new_zeros(len(shape)) if dof is None else dof.contiguous(),
    )


def log_samples(model: Features, points: Tensor, precise: bool = False) -> Tensor:
    """Log samples (N, p, n) of N models of one level, from standard normals (p + 1, n) or (N, p + 1, n)."""
    shape = model["shape"]
    correlated = cholesky(model["correlation"]).to(shape) @ points[..., 1:, :]
    z = student.sample_z(correlated, points[..., :1, :], model.get("dof"), precise)
    return z.div_(shape[..., None]).add_(model["scale"].log()[..., None])


@dataclass(frozen=True)
class CopulaKL(Distance):
    """Compares `shape`, `scale` (N, p), `correlation` (N, p, p) and, unless `gaussian`, `dof` (N,).

    With several `levels`, each feature has a level axis after N and the divergences add. Every model turns
    the same `samples` base points, which `estimator` and `seed` choose, into samples of its own.
    """

    non_negative = True
    resolution = 0.05

    levels: int
    gaussian: bool
    samples: int
    estimator: str
    seed: int

    def _by_level(self, features: Features) -> list[Features]:
        if self.levels == 1:
            return [features]
        return [{name: value[:, i] for name, value in features.items()} for i in range(self.levels)]

    def draw(self, model: Features) -> Tensor:
        """Log samples (N, p, samples) of one level's models."""
        shape = model["shape"]
        points = base_points(self.estimator, self.samples, shape.shape[1], self.seed, shape.device).to(shape)
        return log_samples(model, points)

    def prepare(self, features: Features) -> Features:
        prepared = _MARGINS.prepare(features)
        rows = torch.arange(len(features["shape"]), device=features["shape"].device)
        prepared["own"] = features["shape"].new_zeros(len(rows))
        for level, model in enumerate(self._by_level(features)):
            scorer, samples = scorer_of(model), self.draw(model)
            prepared["own"] += mean_density(scorer, samples, (rows, rows), self.gaussian, self._sampled)
            prepared |= {f"{name}{level}": value for name, value in scorer._asdict().items()}
            prepared[f"samples{level}"] = samples
        return prepared

    @property
    def _sampled(self) -> bool:
        """Whether the margins are sampled. Random draws need that, for the two parts' errors to cancel."""
        return self.estimator == "random"

    def _cross(self, scoring: Features, sampled: Features, pairs: Pairs | None) -> Tensor:
        def at(level: int) -> Tensor:
            models = Models(*(scoring[f"{name}{level}"] for name in Models._fields))
            return mean_density(models, sampled[f"samples{level}"], pairs, self.gaussian, self._sampled)

        return sum(map(at, range(1, self.levels)), at(0))

    def score(self, a: Features, b: Features) -> Tensor:
        forward = self._cross(a, b, None)
        backward = forward if a is b else self._cross(b, a, None)
        out = (a["own"][:, None] + b["own"]).sub_(forward).sub_(backward.T).mul_(0.5)
        return out if self._sampled else out.add_(_MARGINS.score(a, b))

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        crossed = self._cross(a, b, (rows, columns)) + self._cross(b, a, (columns, rows))
        out = (a["own"][rows] + b["own"][columns]).sub_(crossed).mul_(0.5)
        return out if self._sampled else out.add_(_MARGINS.score_pairs(a, b, rows, columns))

    def proxy(self) -> Distance:
        return GaussianProxy()
