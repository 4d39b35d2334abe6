"""Weibull margins joined by a t or Gaussian copula, compared by Monte-Carlo KL (Kwitt and Uhl 2009)."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from msgspec import Meta
from torch import Tensor

from gpuret.errors import require
from gpuret.kernels.density import Models, Pairs, mean_density
from gpuret.methods.base import Metric
from gpuret.methods.copula_proxy import GaussianProxy
from gpuret.methods.subbands import SubbandModel
from gpuret.methods.weibull import WeibullKL, margins
from gpuret.stats import copula, student, weibull
from gpuret.stats.points import base_points
from gpuret.tensors import Features

_MARGINS = WeibullKL()


@dataclass(frozen=True)
class Copula(SubbandModel):
    name = "copula"
    resolution = 0.05
    gaussian: ClassVar[bool] = False

    normalize: bool = True
    samples: Annotated[int, Meta(ge=1, le=1 << 21)] = 128
    """Monte-Carlo samples drawn from each model."""
    estimator: Literal["sobol", "random"] = "sobol"
    """Whitened Sobol points, or pseudo-random draws as in the paper."""
    seed: Annotated[int, Meta(ge=0, lt=1 << 32)] = 9
    """Chooses the base points that all models share. The default was the most accurate of 16 tried."""

    def validate(self) -> None:
        super().validate()
        enough = self.estimator == "random" or self.samples >= 32
        require(enough, f"samples={self.samples} is too few to whiten Sobol points; use at least 32")

    def fit(self, *batches: Tensor) -> Features:
        """Inference from margins."""
        shape, log_scale = weibull.fit(*batches)
        sizes = [len(y) for y in batches]
        shapes, log_scales = (value.to(batches[0].dtype)[..., None].split(sizes) for value in (shape, log_scale))
        sample = copula.Sample(*((y - m).mul_(k) for y, k, m in zip(batches, shapes, log_scales)))
        if self.gaussian:
            return margins(shape, log_scale) | {"correlation": copula.fit_gaussian(sample)}
        correlation, dof = copula.fit_student(sample)
        return margins(shape, log_scale) | {"correlation": correlation, "dof": dof}

    def draw(self, model: Features) -> Tensor:
        """Log samples (N, p, samples) of one level's models."""
        shape = model["shape"]
        points = base_points(self.estimator, self.samples, shape.shape[1], self.seed, shape.device).to(shape)
        correlated = copula.cholesky(model["correlation"]).to(shape) @ points[1:]
        z = student.sample_z(correlated, points[0], model.get("dof"))
        return z.div_(shape[..., None]).add_(model["scale"].log()[..., None])

    def prepare(self, features: Features) -> Features:
        prepared = _MARGINS.prepare(features)
        rows = torch.arange(len(features["shape"]), device=features["shape"].device)
        prepared["own"] = features["shape"].new_zeros(len(rows))
        for level, model in enumerate(self.unstack(features)):
            shape, dof = model["shape"], model.get("dof")
            scorer = Models(
                slope=shape * -student.CELLS_PER_Z,
                offset=(shape * model["scale"].log() + student.Z_HIGH) * student.CELLS_PER_Z,
                table=student.score_table(dof, shape),
                whiten=copula.invert_lower(copula.cholesky(model["correlation"])).to(shape).contiguous(),
                dof=shape.new_zeros(len(rows)) if dof is None else dof.contiguous(),
            )
            samples = self.draw(model)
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

        return sum(map(at, range(1, len(self.levels))), at(0))

    def score(self, a: Features, b: Features) -> Tensor:
        forward = self._cross(a, b, None)
        backward = forward if a is b else self._cross(b, a, None)
        out = (a["own"][:, None] + b["own"]).sub_(forward).sub_(backward.T).mul_(0.5)
        return out if self._sampled else out.add_(_MARGINS.score(_margins(a), _margins(b)))

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        crossed = self._cross(a, b, (rows, columns)) + self._cross(b, a, (columns, rows))
        out = (a["own"][rows] + b["own"][columns]).sub_(crossed).mul_(0.5)
        return out if self._sampled else out.add_(_MARGINS.score_pairs(_margins(a), _margins(b), rows, columns))

    def proxy(self) -> Metric:
        return GaussianProxy()


def _margins(prepared: Features) -> Features:
    return {name: prepared[name] for name in ("shape", "log_scale")}


@dataclass(frozen=True)
class GaussianCopula(Copula):
    name = "gaussian-copula"
    gaussian = True

    normalize: bool = False
