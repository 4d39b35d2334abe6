"""How well Weibull margins and each copula describe one picture's DT-CWT magnitudes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, stats
from torch import Tensor

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.rules import WHOLE_AREA, Rules
from gpuret.kernels import tables
from gpuret.kernels.matrices import cholesky
from gpuret.methods.base import Extractor
from gpuret.methods.copula import Copula
from gpuret.queries import extract_in_order
from gpuret.runtime.device import DeviceLike, Resources, cpu_by_default, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features
from gpuret.sources.objects import Images
from gpuret.stats import copula
from gpuret.store.settings import Settings, given_values
from gpuret.transforms.dtcwt import ORIENTATIONS

CHI_POINTS = 2000  # a chi-plot costs the square of this
MODEL_SAMPLES = 5000


@dataclass(frozen=True)
class ChiPlot:
    """Fisher and Switzer's plot. Independent variables keep about 95% of `chi` within `band` of 0."""

    lambdas: np.ndarray
    chi: np.ndarray
    band: float
    pearson: float
    spearman: float
    kendall: float


@dataclass(frozen=True)
class CopulaFit:
    """A copula's maximised log-likelihood, with what the information criteria need."""

    log_likelihood: float
    parameters: int
    observations: int

    @property
    def aic(self) -> float:
        """Akaike's criterion: lower is better."""
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian criterion: lower is better."""
        return self.parameters * math.log(self.observations) - 2 * self.log_likelihood


@dataclass(frozen=True)
class Diagnosis:
    """One picture's p subbands of n magnitudes, with the models fitted to them."""

    name: str
    subbands: list[str]
    magnitudes: np.ndarray
    """(p, n), as the model sees them."""
    samples: np.ndarray
    """(p, MODEL_SAMPLES), drawn from the fitted t copula model."""
    shape: np.ndarray
    scale: np.ndarray
    dof: float
    margin_gaps: np.ndarray
    """Each margin's Kolmogorov-Smirnov distance from its Weibull fit."""
    copulas: dict[str, CopulaFit]

    def chi_plot(self, first: int, second: int) -> ChiPlot:
        """The chi-plot of two subbands, by their positions in `subbands`."""
        return chi_plot(self.magnitudes[first], self.magnitudes[second])

    def verdict(self) -> str:
        """Two sentences on which copula is best, and how well the margins fit."""
        best = min(self.copulas, key=lambda name: self.copulas[name].bic)
        gap = float(np.median(self.margin_gaps))
        margins = "fit well" if gap < 0.05 else "fit roughly" if gap < 0.1 else "fit poorly; try --tile, or signature"
        return (
            f"The {best} copula is best by BIC; the t copula has {self.dof:.1f} degrees of freedom.\n"
            f"At a median Kolmogorov-Smirnov distance of {gap:.3f}, the Weibull margins {margins}."
        )


def chi_plot(x: np.ndarray, y: np.ndarray) -> ChiPlot:
    """The coefficients use all pairs of values; the plot, at most CHI_POINTS of them."""
    coefficients = [float(test(x, y).statistic) for test in (stats.pearsonr, stats.spearmanr, stats.kendalltau)]
    chosen = np.random.RandomState(0).permutation(len(x))[:CHI_POINTS]
    others = len(chosen) - 1
    below_x, below_y = (values[chosen] <= values[chosen, None] for values in (x, y))
    f, g, h = ((below.sum(1) - 1) / others for below in (below_x, below_y, below_x & below_y))
    lambdas = 4 * np.sign((f - 0.5) * (g - 0.5)) * np.maximum((f - 0.5) ** 2, (g - 0.5) ** 2)
    inner = np.maximum(abs(f - 0.5), abs(g - 0.5)) < 0.5 - 1 / others  # chi is erratic at the extremes
    f, g, h = f[inner], g[inner], h[inner]
    chi = (h - f * g) / np.sqrt(f * (1 - f) * g * (1 - g))
    return ChiPlot(lambdas[inner], chi, 1.78 / math.sqrt(len(chosen)), *coefficients)


def clayton_log_likelihood(log_u: Tensor, theta: float) -> float:
    """For log uniforms (p, n)."""
    dims, count = log_u.shape
    total = (-theta * log_u).expm1().sum(0).log1p().sum()
    constant = sum(math.log1p(k * theta) for k in range(dims))
    return float(count * constant - (1 + theta) * log_u.sum() - (dims + 1 / theta) * total)


def _clayton(log_u: Tensor) -> CopulaFit:
    best = optimize.minimize_scalar(lambda t: -clayton_log_likelihood(log_u, math.exp(t)), bounds=(-9, 3))
    return CopulaFit(-float(best.fun), 1, log_u.shape[1])


def compare_copulas(z: Tensor, model: Features) -> dict[str, CopulaFit]:
    """For standardised margins (1, p, n) and their fitted t copula. The shared margins' terms are left out."""
    dims, count = z.shape[1:]
    pairs, sample = dims * (dims - 1) // 2, copula.Sample(z)

    def elliptical(correlation: Tensor, dof: Tensor | None) -> float:
        return float(copula.log_likelihood(cholesky(correlation), sample.scores(dof)))

    hazard = z[0].double().clamp(tables.Z_LOW, tables.Z_HIGH).exp()
    return {
        "t": CopulaFit(elliptical(model["correlation"], model["dof"]), pairs + 1, count),
        "Gaussian": CopulaFit(elliptical(copula.fit_gaussian(sample), None), pairs, count),
        "Clayton": _clayton((-(-hazard).expm1()).log()),
        "survival Clayton": _clayton(-hazard),
    }


@dataclass(frozen=True)
class _LogMagnitudes(Extractor):
    """What a copula method fits: `logs`, (B, p, n)."""

    method: Copula

    @property
    def min_side(self) -> int:
        return self.method.min_side

    def extract(self, pixels: Tensor) -> Features:
        return {"logs": self.method.coefficients(pixels)[0]}

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        require(len(stacks) == 1, "diagnose takes one picture, and got several")
        return self.extract(stacks[0])


@cpu_by_default()
def diagnose(
    image: Images, *, level: int = 2, device: DeviceLike = "auto", memory: int | str | None = None, **rules: Any
) -> Diagnosis:
    """Fit the copula method's model to one picture. `rules` are those of `Index.build`, except `tile`."""
    method = Copula(levels=(level,), estimator="random", samples=MODEL_SAMPLES)
    rules |= {"pages": "first", "max_area": rules.get("max_area") or WHOLE_AREA}  # the plots show one fit
    settings = Settings(method, Rules(**given_values(rules)))
    require(not settings.rules.tile, "diagnose takes one whole picture, and no tiles")
    ranges, resources, seen = ValueRanges(settings.rules), Resources.choose(device, memory), list[int]()

    def only_one(features: Features) -> Features:
        seen.append(len(features["logs"]))
        require(sum(seen) == 1, "diagnose takes one picture, and got several")
        return features

    found = extract_in_order(image, _LogMagnitudes(method), ranges, resources, workers=0, convert=only_one)
    with true_float32():
        logs = found.features["logs"]
        model = method.fit(logs)
        z = ((logs - model["scale"].log()[..., None]) * model["shape"][..., None]).float()
        copulas, samples = compare_copulas(z, model), method.distance.draw(model)[0].exp().cpu().numpy()
    uniform = -np.expm1(-np.exp(z[0].double().cpu().numpy()))
    channels = [""] if settings.gray else ["red ", "green ", "blue "]
    return Diagnosis(
        name=found.names[0],
        subbands=[f"{channel}{angle}°" for channel in channels for angle in ORIENTATIONS],
        magnitudes=logs[0].exp().cpu().numpy(),
        samples=samples,
        shape=model["shape"][0].cpu().numpy(),
        scale=model["scale"][0].cpu().numpy(),
        dof=float(model["dof"]),
        margin_gaps=stats.ks_1samp(uniform, lambda u: u, axis=1, method="asymp").statistic,
        copulas=copulas,
    )
