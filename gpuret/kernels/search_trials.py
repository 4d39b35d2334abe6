"""The trials of the kernels that compare features. The arguments of each `of` are its operation's."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpuret.kernels import closed_form, density, matrices, tables, vectors, weighted_l1
from gpuret.kernels.density import Models, Pairs
from gpuret.kernels.extraction_trials import correlated_margins, made_up_series
from gpuret.kernels.trial import Inputs, Trial

_ROWS, _COLUMNS = 37, 70  # of a matrix of pairs
_FLOAT64_ERROR = 1e-12  # of a squared distance from a matrix product
_MOST_NUMBERS = 1 << 21  # in one input at scale 1; very long rows come in smaller numbers


class MeanDensity(Trial, frozen=True):
    """Models that are near those from which the samples come."""

    operation = density.mean_density
    margins: int
    samples: int
    listed: bool
    gaussian: bool
    sampled_margins: bool

    @classmethod
    def of(cls, models: Models, samples: Tensor, pairs: Pairs | None, gaussian: bool, margins: bool) -> Self:
        return cls(samples.shape[1], samples.shape[2], pairs is not None, gaussian, margins)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        fitting = max(1, _MOST_NUMBERS // (self.margins * self.samples))
        count, sets = inputs.side(max(2, min(6, fitting))), inputs.side(min(3, fitting))
        shape, log_scale = (inputs.uniform(*limits, count, self.margins) for limits in ((0.8, 1.2), (-0.2, 0.2)))
        dof, mixing = inputs.uniform(5, 30, count), inputs.normal(count, self.margins, self.margins)
        models = Models(
            slope=shape * -tables.CELLS_PER_Z,
            offset=(shape * log_scale + tables.Z_HIGH) * tables.CELLS_PER_Z,
            table=tables.score_table.__wrapped__(shape, made_up_series(inputs), None if self.gaussian else dof, None),
            whiten=mixing.tril_() / self.margins**0.5 + matrices.identity(mixing),
            dof=dof,
        )
        listed = tuple(inputs.tensor(inputs.random.integers(n, size=count * sets), torch.int64) for n in (count, sets))
        samples = correlated_margins(inputs, sets, self.margins, self.samples)
        return models, samples, listed if self.listed else None, self.gaussian, self.sampled_margins


class MarginsKL(Trial, frozen=True):
    """Margins whose shapes and scales lie within a factor of two."""

    operation = closed_form.margins_kl_matrix
    margins: int
    weibull: bool

    @classmethod
    def of(cls, shape_a: Tensor, log_scale_a: Tensor, shape_b: Tensor, log_scale_b: Tensor, weibull: bool) -> Self:
        return cls(shape_a.shape[1], weibull)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        sides = [inputs.uniform(0.9, 1.7, 2, inputs.side(count), self.margins) for count in (_ROWS, _COLUMNS)]
        return *(part for shape, scale in sides for part in (shape, scale.log())), self.weibull


class Geodesic(Trial, frozen=True):
    """Random dispersions."""

    operation = closed_form.geodesic_matrix
    subbands: int
    colours: int

    @classmethod
    def of(cls, log_det_a: Tensor, unit_a: Tensor, *others: Any, **named: Any) -> Self:
        return cls(unit_a.shape[1], math.isqrt(unit_a.shape[2]))

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        def side(count: int) -> list[Tensor]:
            x = inputs.random.standard_normal((inputs.side(count), self.subbands, self.colours, 12))
            log_det = np.linalg.slogdet(x @ x.mT).logabsdet
            unit = x @ x.mT / np.exp(log_det / self.colours)[..., None, None]
            both_ways = (inputs.tensor(matrix, torch.float64).flatten(2) for matrix in (unit, np.linalg.inv(unit)))
            return [inputs.tensor(log_det), *both_ways]

        return *side(_ROWS), *side(_COLUMNS), 0.5


class WeightedL1(Trial, frozen=True):
    """Rows of frequencies."""

    operation = weighted_l1.weighted_l1
    dims: int
    relative: bool

    @classmethod
    def of(cls, a: Tensor, b: Tensor, weights: Tensor, relative: bool) -> Self:
        return cls(len(weights), relative)

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        a, b = (inputs.uniform(0, 1, inputs.side(count), self.dims) for count in (67, 131))
        return a, b, inputs.uniform(0, 1, self.dims), self.relative


class _VectorTrial(Trial, frozen=True):
    """Vectors that lie within about 1 of each other."""

    dims: int
    float64_rows: bool
    float64_columns: bool

    @staticmethod
    def fields_of(x: Tensor, y: Tensor) -> tuple[int, bool, bool]:
        return x.shape[1], x.dtype == torch.float64, y.dtype == torch.float64

    def vectors(self, inputs: Inputs, rows: int, columns: int, centre: float) -> list[Tensor]:
        most, reach = max(vectors.GROUP + 1, _MOST_NUMBERS // self.dims), self.dims**-0.5

        def side(count: int, is_float64: bool) -> Tensor:
            dtype = torch.float64 if is_float64 else torch.float32
            return inputs.uniform(centre - reach, centre + reach, inputs.side(min(count, most)), self.dims, dtype=dtype)

        return [side(rows, self.float64_rows), side(columns, self.float64_columns)]


def _squares_by_group(x: Tensor, y: Tensor) -> Tensor:
    """Squared distances in float64, (N, groups, GROUP), infinite past the last column."""
    centre = y[0].double()
    squares = torch.cdist(x - centre, y - centre).square_()
    return pad(squares, (0, -len(y) % vectors.GROUP), value=math.inf).unflatten(1, (-1, vectors.GROUP))


class _GroupTrial(_VectorTrial, frozen=True):
    """Exact search rests on the bounds on `squares`, so however near the twin's they are, none may be too high."""

    squares: bool

    def true_squares(self, *arguments: Any) -> Tensor:
        """What the operation's results are bounds on, in float64 and in their shape."""
        raise NotImplementedError

    def disagreement(self, actual: list[Tensor], expected: list[Tensor], arguments: tuple[Any, ...]) -> str | None:
        if (found := super().disagreement(actual, expected, arguments)) or not self.squares:
            return found
        holds = (actual[0] <= self.true_squares(*arguments).cpu() + _FLOAT64_ERROR).all()
        return None if holds else "its lower bounds are above the true distances"


class GroupMinima(_GroupTrial, frozen=True):
    """More rows and more groups than one program takes."""

    operation = vectors.group_minima
    coarse: bool

    @classmethod
    def of(cls, x: Tensor, y: Tensor, squares: bool, coarse: bool) -> Self:
        return cls(*cls.fields_of(x, y), squares, squares and coarse)

    def suits(self, capability: int) -> bool:
        return capability >= 80  # older cards get no tensor cores from Triton, and have too little shared memory

    @property
    def tolerance(self) -> float:
        """The kernel's bounds have more slack than the twin's: see `fused.vectors.slack`. Lower ones cost only time."""
        return self.coarse * 2**-6 + 64 * (self.dims + 16) * vectors.ROUNDING if self.squares else 1e-5

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return *self.vectors(inputs, 259, 2113, centre=self.squares), self.squares, self.coarse

    def true_squares(self, *arguments: Any) -> Tensor:
        x, y, *_ = arguments
        return torch.cat([_squares_by_group(rows, y).amin(2) for rows in x.split(512)])


class GroupMembers(_GroupTrial, frozen=True):
    """A whole group, and one that ends early."""

    operation = vectors.group_members

    @classmethod
    def of(cls, x: Tensor, y: Tensor, rows: Tensor, groups: Tensor, squares: bool) -> Self:
        return cls(*cls.fields_of(x, y), squares)

    @property
    def tolerance(self) -> float:
        return 1e-5 + self.dims * vectors.ROUNDING

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        x, y = self.vectors(inputs, 3, 67, centre=self.squares)
        slots = torch.arange(inputs.batch(6), device=inputs.device)
        return x, y, slots % len(x), slots % math.ceil(len(y) / vectors.GROUP), self.squares

    def true_squares(self, *arguments: Any) -> Tensor:
        x, y, rows, groups, _ = arguments
        return _squares_by_group(x, y)[rows, groups]


class ExactDistances(_VectorTrial, frozen=True):
    """Both paths sum in float64, so only the last rounding can differ."""

    operation = vectors.exact_distances

    @classmethod
    def of(cls, x: Tensor, y: Tensor) -> Self:
        return cls(*cls.fields_of(x, y))

    @property
    def tolerance(self) -> float:
        return 1e-7

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        return tuple(self.vectors(inputs, _ROWS, _COLUMNS, centre=1))


_SIGNATURE, _COPULA_PROXY = (64, False, False), (380, False, False)

USUAL = [
    *(MeanDensity(18, 128, listed, gaussian, False) for gaussian in (False, True) for listed in (False, True)),
    MarginsKL(18, weibull=True),
    MarginsKL(9, weibull=False),
    Geodesic(3, 3),
    WeightedL1(192, relative=True),
    *(WeightedL1(96, relative) for relative in (True, False)),
    *(GroupMinima(*_SIGNATURE, squares=True, coarse=coarse) for coarse in (True, False)),
    GroupMinima(*_COPULA_PROXY, squares=False, coarse=False),
    GroupMembers(*_SIGNATURE, squares=True),
    GroupMembers(*_COPULA_PROXY, squares=False),
    ExactDistances(*_SIGNATURE),
]
"""The variants that the methods need with their default options."""
