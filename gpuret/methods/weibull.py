"""Independent Weibull models of DT-CWT magnitudes (Kwitt and Uhl 2008)."""

from dataclasses import dataclass

from torch import Tensor

from gpuret.methods.base import ClosedForm
from gpuret.methods.subbands import SubbandModel
from gpuret.stats import weibull
from gpuret.tensors import Features


def margins(shape: Tensor, log_scale: Tensor) -> Features:
    return {"shape": shape, "scale": log_scale.exp()}


def flat_margins(features: Features) -> Features:
    return {"shape": features["shape"].flatten(1), "log_scale": features["scale"].flatten(1).log()}


class WeibullKL(ClosedForm):
    """The symmetrised KL divergence of Weibull margins, summed over subbands and levels."""

    def prepare(self, features: Features) -> Features:
        return flat_margins(features)

    def formula(self, a: Features, b: Features) -> Tensor:
        return weibull.symmetric_kl(a["shape"], a["log_scale"], b["shape"], b["log_scale"]).sum(-1)


@dataclass(frozen=True)
class Weibull(WeibullKL, SubbandModel):
    name = "weibull"

    def fit(self, *batches: Tensor) -> Features:
        return margins(*weibull.fit(*batches))
