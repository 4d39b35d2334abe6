"""The trials of the kernels that turn pixels into features. The arguments of each `of` are its operation's."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from gpuret.kernels import copula, correlogram, dtcwt, maps, matrices, quadrants, tables, weibull
from gpuret.kernels.banded import Band, FilterBank, Template
from gpuret.kernels.copula import Factor, Positions, Scores
from gpuret.kernels.correlogram import Geometry
from gpuret.kernels.samples import join_samples
from gpuret.kernels.trial import Inputs, Trial

_SERIES_TERMS = 16


def made_up_series(inputs: Inputs, terms: int = _SERIES_TERMS) -> Tensor:
    """A series (terms, CELLS + 1) like that of the Student score: the normal score, and ever smaller shares of it."""
    z = torch.linspace(tables.Z_HIGH, tables.Z_LOW, tables.CELLS + 1, dtype=torch.float64)
    normal_score = -torch.special.ndtri((-z.exp()).exp()).numpy()
    shares = inputs.random.uniform(0.025, 0.05, terms - 1) / np.arange(1, terms)
    return inputs.tensor(np.outer([1, *shares], normal_score), torch.float64)


def correlated_margins(inputs: Inputs, count: int, margins: int, samples: int) -> Tensor:
    """Standardised log Weibull samples z (count, margins, samples) whose margins depend on each other."""
    normal = inputs.normal(count, margins, samples).mul_(0.8)
    normal.addcmul_(inputs.uniform(-0.6, 0.6, count, margins, 1), inputs.normal(count, 1, samples))
    return torch.special.ndtr(normal.clamp_(-4, 4)).log_().neg_().log_()


class LogMagnitudes(Trial, frozen=True):
    """Two filter banks of random taps, as long as those of the DT-CWT's second level."""

    operation = dtcwt.log_magnitudes
    offset: bool

    @classmethod
    def of(cls, x: Tensor, vertical: Any, horizontal: Any, floor: float, add: float, offset: Tensor | None) -> Self:
        return cls(offset is not None)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        def bank(size: int) -> FilterBank:
            taps = inputs.random.standard_normal((4, 45)) / 45**0.5

            def template(length: int) -> Template:
                bands = [Band.identity(length).convolve(row, np.arange(0, length, 4) + 22) for row in taps]
                return Template(bands, inputs.device)

            return FilterBank(template, size, stride=4, reach=32)

        count, height, width = inputs.batch(2), 75, 141
        offset = inputs.normal(count) if self.offset else None
        return inputs.normal(count, height, width), bank(height), bank(width), 0.5, 0.25, offset


class FitWeibull(Trial, frozen=True):
    """Samples of two lengths."""

    operation = weibull.fit_weibull

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        shapes = inputs.tensor([[0.5], [1.7], [9.0]])
        return join_samples([correlated_margins(inputs, inputs.batch(1), 3, n) / shapes + 2 for n in (601, 70)])


class ScoreTable(Trial, frozen=True):
    """Tables from 3 to 200 degrees of freedom."""

    operation = tables.score_table
    terms: int
    gaussian: bool
    counted: bool

    @classmethod
    def of(cls, like: Tensor, series: Tensor, dof: Tensor | None, counts: Tensor | None) -> Self:
        return cls(len(series), dof is None, counts is not None)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        dof = inputs.tensor(np.geomspace(3, 200, inputs.batch(2)), torch.float64)
        counts = torch.ones_like(dof) if self.counted else None
        return dof.float(), made_up_series(inputs, self.terms), None if self.gaussian else dof, counts


class _CopulaTrial(Trial, frozen=True):
    """One picture has more samples than one program takes, and the other ends within the first program's."""

    margins: int

    def suits(self, capability: int) -> bool:
        return self.margins <= copula.MAX_FUSED_MARGINS

    def scores(self, inputs: Inputs, gaussian: bool) -> Scores:
        z, lengths = join_samples([correlated_margins(inputs, inputs.batch(1), self.margins, n) for n in (2101, 250)])
        dof = None if gaussian else inputs.uniform(5, 30, len(z), dtype=torch.float64)
        table = tables.score_table.__wrapped__(z, made_up_series(inputs), dof, None)
        return Scores(table, dof, Positions(tables.grid_position(z), lengths))


class FirstFactor(_CopulaTrial, frozen=True):
    """The plain scatter of Student scores."""

    operation = copula.first_factor

    @classmethod
    def of(cls, scores: Scores) -> Self:
        return cls(scores.positions.values.shape[1])

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return (self.scores(inputs, gaussian=False),)


class ScoringStep(_CopulaTrial, frozen=True):
    """A step from a correlation that is some way from the best one."""

    operation: ClassVar[Any] = copula.scoring_step
    gaussian: bool

    @classmethod
    def of(cls, factor: Factor, scores: Scores) -> Self:
        return cls(factor.lower.shape[1], scores.dof is None)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        scores = self.scores(inputs, self.gaussian)
        lower = copula.first_factor.__wrapped__(scores).lower
        start = matrices.cholesky(0.7 * lower @ lower.mT + 0.3 * matrices.identity(lower))
        return Factor.of(start, torch.float32), scores


class LogLikelihood(ScoringStep, frozen=True):
    """The likelihood at the same correlation."""

    operation = copula.log_likelihood

    def disagreement(self, actual: list[Tensor], expected: list[Tensor], arguments: tuple[Any, ...]) -> str | None:
        """For each sample, since the sum may come near 0 while its rounding does not."""
        counts = arguments[1].counts.cpu()
        return super().disagreement([x / counts for x in actual], [x / counts for x in expected], arguments)


class LogColours(Trial, frozen=True):
    """Pixels within the range, and below it."""

    operation = maps.log_colours

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return (inputs.uniform(-20, 255, inputs.batch(2), 1, 3, 17, 19),)


class JointMaps(Trial, frozen=True):
    """Levels whose grids do not quite cover each other."""

    operation = maps.joint_maps
    colours: int

    @classmethod
    def of(cls, fine: Tensor, middle: Tensor, coarse: Tensor, colours: Tensor) -> Self:
        return cls(colours.shape[2])

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        planes = inputs.batch(2), 1, self.colours
        levels = [inputs.normal(*planes, 6, *size) for size in ((24, 31), (12, 16), (6, 8))]
        return *levels, inputs.normal(*planes, 47, 61)


class QuadrantMoments(Trial, frozen=True):
    """Maps that are correlated, and far from 0."""

    operation = quadrants.quadrant_moments
    maps: int

    @classmethod
    def of(cls, maps: Tensor) -> Self:
        return cls(maps.shape[2])

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        count = inputs.batch(1)
        return (inputs.normal(count, 2, self.maps, 27, 25) + inputs.normal(count, 2, 1, 27, 25) + 30,)


class DetailMeans(Trial, frozen=True):
    """Noise in two windows."""

    operation = quadrants.detail_means

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return (3 * inputs.normal(inputs.batch(2), 2, 1, 37, 35),)


class LogTriangle(Trial, frozen=True):
    """Covariances of three magnitudes, which take different numbers of terms."""

    operation = matrices.log_triangle
    dims: int

    @classmethod
    def of(cls, covariance: Tensor, ridge: float) -> Self:
        return cls(covariance.shape[1])

    @property
    def tolerance(self) -> float:
        return 1e-3  # each path is a different sum that comes within 1e-4 of the logarithm

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        x = inputs.normal(inputs.batch(1), 3, self.dims, 4 * self.dims) * inputs.tensor([0.03, 0.1, 0.5])[:, None, None]
        return (x @ x.mT).flatten(0, 1) / x.shape[3], 0.02


class BinCounts(Trial, frozen=True):
    """Counts, which must be equal."""

    operation = correlogram.bin_counts
    partners: int
    ridges: bool

    @classmethod
    def of(cls, response: Tensor, thresholds: Any, geometry: Geometry) -> Self:
        return cls(len(geometry.partners), geometry.across is not None)

    @property
    def tolerance(self) -> float:
        return 0

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        partners = tuple((step, (-1) ** step * step) for step in range(1, self.partners + 1))
        response = inputs.normal(inputs.batch(2), 41, 83)[:, 3:, 2:-4]
        return response, (0.1, 0.4, 0.9, 1.5), Geometry((1, -1) if self.ridges else None, partners)


USUAL = [
    *(LogMagnitudes(offset) for offset in (True, False)),
    FitWeibull(),
    *(ScoreTable(_SERIES_TERMS, gaussian, counted) for gaussian in (False, True) for counted in (True, False)),
    FirstFactor(18),
    *(ScoringStep(18, gaussian) for gaussian in (False, True)),
    LogLikelihood(18, gaussian=False),
    LogColours(),
    JointMaps(3),
    *(QuadrantMoments(count) for count in (18, 3, 21)),
    DetailMeans(),
    *(LogTriangle(dims) for dims in (18, 3, 21)),
    *(BinCounts(4, ridges) for ridges in (True, False)),
]
"""The variants that the methods need with their default options."""
