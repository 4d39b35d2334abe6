"""The symmetrised KL divergence of copula models, by Monte Carlo."""

from dataclasses import dataclass, field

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
    the same `samples` base points, which `estimator` and `seed` choose, into samples of its own. With `precise`, the
    features are float64 and get precise tables.
    """

    non_negative = True
    resolution = 0.05

    levels: int
    gaussian: bool
    samples: int
    estimator: str
    seed: int
    precise: bool = field(default=False, repr=False)

    def _by_level(self, features: Features) -> list[Features]:
        if self.levels == 1:
            return [features]
        return [{name: value[:, i] for name, value in features.items()} for i in range(self.levels)]

    def draw(self, model: Features) -> Tensor:
        """Log samples (N, p, samples) of one level's models."""
        shape = model["shape"]
        points = base_points(self.estimator, self.samples, shape.shape[1], self.seed, shape.device).to(shape)
        return log_samples(model, points, self.precise)

    def scorers(self, features: Features) -> Features:
        """The part of `prepare` that a model needs to score the samples of others."""
        levels = enumerate(scorer_of(model, self.precise) for model in self._by_level(features))
        return {f"{name}{level}": value for level, scorer in levels for name, value in scorer._asdict().items()}

    def prepare(self, features: Features) -> Features:
        prepared = _MARGINS.prepare(features) | self.scorers(features)
        prepared |= {f"samples{level}": self.draw(model) for level, model in enumerate(self._by_level(features))}
        rows = torch.arange(len(features["shape"]), device=features["shape"].device)
        return prepared | {"own": self.cross(prepared, prepared, (rows, rows))}

    @property
    def samples_margins(self) -> bool:
        """Whether the margins are sampled. Random draws need that, for the two parts' errors to cancel."""
        return self.estimator == "random"

    def cross(self, scoring: Features, sampled: Features, pairs: Pairs | None) -> Tensor:
        """The `mean_density` of N `scorers` over the samples of M prepared models: (N, M), or (P,) for listed pairs."""

        def at(level: int) -> Tensor:
            models = Models(*(scoring[f"{name}{level}"] for name in Models._fields))
            return mean_density(models, sampled[f"samples{level}"], pairs, self.gaussian, self.samples_margins)

        return sum(map(at, range(1, self.levels)), at(0))

    def score(self, a: Features, b: Features) -> Tensor:
        forward = self.cross(a, b, None)
        backward = forward if a is b else self.cross(b, a, None)
        out = (a["own"][:, None] + b["own"]).sub_(forward).sub_(backward.T).mul_(0.5)
        return out if self.samples_margins else out.add_(_MARGINS.score(a, b))

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        crossed = self.cross(a, b, (rows, columns)) + self.cross(b, a, (columns, rows))
        out = (a["own"][rows] + b["own"][columns]).sub_(crossed).mul_(0.5)
        return out if self.samples_margins else out.add_(_MARGINS.score_pairs(a, b, rows, columns))

    def proxy(self) -> Distance:
        return GaussianProxy()
