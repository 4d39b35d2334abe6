"""Independent Weibull models of DT-CWT magnitudes (Kwitt and Uhl 2008)."""

from dataclasses import dataclass

from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.distances.closed_form import WeibullKL
from gpuret.methods.subbands import SubbandModel
from gpuret.runtime.tensors import Features
from gpuret.stats import weibull


def margins(shape: Tensor, log_scale: Tensor) -> Features:
    """Fitted margins (B, p) as features."""
    return {"shape": shape, "scale": log_scale.exp()}


@dataclass(frozen=True)
class Weibull(SubbandModel):
    """A Weibull distribution for each DT-CWT subband and colour: `shape` and `scale`, (N, 6 C), compared by KL."""

    name = "weibull"

    def fit(self, *batches: Tensor) -> Features:
        """Log magnitudes (b, 6 C, n) -> `shape` and `scale`, (B, 6 C)."""
        return margins(*weibull.fit(*batches))

    @property
    def distance(self) -> Distance:
        return WeibullKL()
