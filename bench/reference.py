"""The copula paper's method in float64 SciPy, vectorised over samples: the oracle and the baseline."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

CLAMP = 1e-12


@dataclass
class Model:
    shape: np.ndarray
    scale: np.ndarray
    correlation: np.ndarray
    dof: float | None = None

    @classmethod
    def of(cls, features: dict[str, Any], row: int) -> "Model":
        values = {name: value[row].double().cpu().numpy() for name, value in features.items()}
        return cls(
            values["shape"], values["scale"], values["correlation"], float(values["dof"]) if "dof" in values else None
        )

    def laws(self) -> tuple[Any, Any]:
        """The distribution of one score, and of all."""
        if self.dof is None:
            return stats.norm, stats.multivariate_normal(cov=self.correlation)
        return stats.t(self.dof), stats.multivariate_t(shape=self.correlation, df=self.dof)

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        single, joint = self.laws()
        return self.scale * (-single.logsf(joint.rvs(count, random_state=random))) ** (1 / self.shape)

    def copula_log_density(self, x: np.ndarray) -> np.ndarray:
        single, joint = self.laws()
        hazard = (x / self.scale) ** self.shape
        lower, upper = -np.expm1(-hazard), np.exp(-hazard)
        scores = np.where(lower < upper, 1, -1) * single.ppf(np.maximum(np.minimum(lower, upper), CLAMP))
        return joint.logpdf(scores) - single.logpdf(scores).sum(1)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return self.copula_log_density(x) + stats.weibull_min.logpdf(x, self.shape, scale=self.scale).sum(1)


def distances(model: Model, others: list[Model], count: int, seed: int = 0) -> np.ndarray:
    """Symmetrised Monte-Carlo KL. All models share their random numbers, which makes near pairs precise."""

    def draw(one: Model) -> np.ndarray:
        random = np.random.default_rng(seed)
        scores = random.standard_normal((count, len(one.shape))) @ np.linalg.cholesky(one.correlation).T
        if one.dof is not None:
            scores /= np.sqrt(stats.chi2.ppf(random.random((count, 1)), one.dof) / one.dof)
        return one.scale * (-one.laws()[0].logsf(scores)) ** (1 / one.shape)

    x = draw(model)
    own = model.log_density(x).mean()
    out = []
    for other in others:
        y = draw(other)
        out.append((own - other.log_density(x).mean() + (other.log_density(y) - model.log_density(y)).mean()) / 2)
    return np.array(out)
