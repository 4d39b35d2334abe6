"""Batches of distributions. They hold checked parameters, and are indexed like tensors of their leading axes."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from gpuret.functional.arguments import (
    Array,
    broadcast_shape,
    common_device,
    own_settings,
    real_tensor,
    require_all,
    require_between,
    require_positive,
)
from gpuret.kernels.matrices import positive_definite
from gpuret.runtime.errors import UsageError, require
from gpuret.runtime.tensors import Features

Parameter = Array | float

MAX_MARGINS = 256
MAX_FLOAT32_MARGINS = 32  # with more, a copula is fitted and compared in float64
DOF_RANGE = 1.0, 1e6
_ROUNDING = 1e-5  # by which a correlation matrix may miss symmetry or a unit diagonal


@dataclass(frozen=True, init=False, eq=False)
class Model:
    """What all models share. The parameters have one dtype, one device, and the same leading axes."""

    item_axes: ClassVar[dict[str, tuple[str, ...]]] = {"shape": (), "scale": ()}
    """The axes of each parameter after the leading ones."""

    shape: Tensor
    scale: Tensor

    def __init__(self, shape: Parameter, scale: Parameter) -> None:
        self._set({"shape": shape, "scale": scale})

    @own_settings()
    def _set(self, given: dict[str, Any]) -> None:
        numbers = {name for name, value in given.items() if isinstance(value, Real) and not isinstance(value, bool)}
        tensors = {}
        for name, value in given.items():
            value = torch.tensor(float(value), dtype=torch.float64) if name in numbers else value
            tensors[name] = real_tensor(name, value, *self.item_axes[name])
        dtypes = {value.dtype for name, value in tensors.items() if name not in numbers}
        dtype, device = torch.float32 if dtypes == {torch.float32} else torch.float64, common_device(tensors)
        tensors = {name: value.to(device, dtype) for name, value in tensors.items()}
        self._check(tensors)
        cuts = {name: value.ndim - len(self.item_axes[name]) for name, value in tensors.items()}
        leading = broadcast_shape({name: value.shape[: cuts[name]] for name, value in tensors.items()})
        for name, value in tensors.items():
            shape = leading + value.shape[cuts[name] :]
            object.__setattr__(self, name, value if value.shape == shape else value.expand(shape))

    def _check(self, parameters: Features) -> None:
        require_positive("shape", parameters["shape"])
        require_positive("scale", parameters["scale"])

    @property
    def parameters(self) -> Features:
        """The tensors by name, as `Index.features` names them. A Gaussian copula has no `dof`."""
        return {name: value for name in self.item_axes if (value := getattr(self, name)) is not None}

    @property
    def batch_shape(self) -> torch.Size:
        """The leading axes, which count the models."""
        return self.shape.shape[: self.shape.ndim - len(self.item_axes["shape"])]

    def __getitem__(self, index: Any) -> Self:
        """Index the leading axes, as in `models[3]` or `models[:, None]`."""
        index = index if isinstance(index, tuple) else (index,)
        items = {name: (slice(None),) * len(axes) for name, axes in self.item_axes.items()}
        return replace(self, **{name: value[index + items[name]] for name, value in self.parameters.items()})

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """The same models on another device or in another dtype. The arguments are those of `Tensor.to`."""
        return replace(self, **{name: value.to(*arguments, **keywords) for name, value in self.parameters.items()})


class WeibullModel(Model):
    """Weibull distributions, with P(X > x) = exp(-(x / scale)^shape).

    `shape` and `scale` are positive tensors, arrays or numbers that broadcast to (...). Numbers alone give float64.
    """


class GGDModel(Model):
    """Zero-mean generalised Gaussians, with a density proportional to exp(-|x / scale|^shape).

    `shape` and `scale` are positive tensors, arrays or numbers that broadcast to (...). Numbers alone give float64.
    """


@dataclass(frozen=True, init=False, eq=False)
class CopulaModel(Model):
    """Distributions of p positive variables: Weibull margins joined by a Student t or Gaussian copula.

    `shape` and `scale` are (..., p), with p from 2 to 256, and `correlation` is (..., p, p). `dof` (...) has the t
    copula's degrees of freedom, from 1 to 1e6, or is None for the Gaussian copula. The leading axes broadcast.
    """

    item_axes: ClassVar = {"shape": ("p",), "scale": ("p",), "correlation": ("p", "p"), "dof": ()}

    correlation: Tensor
    dof: Tensor | None = None

    def __init__(self, shape: Array, scale: Array, correlation: Array, dof: Parameter | None = None) -> None:
        self._set({"shape": shape, "scale": scale, "correlation": correlation} | ({} if dof is None else {"dof": dof}))

    def _check(self, parameters: Features) -> None:
        super()._check(parameters)
        shape, scale, correlation = (parameters[name].detach() for name in ("shape", "scale", "correlation"))
        dims = shape.shape[-1]
        require(2 <= dims <= MAX_MARGINS, f"shape {tuple(shape.shape)} must end in 2 to {MAX_MARGINS} margins")
        require(scale.shape[-1] == dims, f"scale {tuple(scale.shape)} must end in {dims} margins, as shape does")
        square = correlation.shape[-2:] == (dims, dims)
        require(square, f"correlation {tuple(correlation.shape)} must end in ({dims}, {dims}), for {dims} margins")
        require_between("correlation", correlation, -1 - _ROUNDING, 1 + _ROUNDING, "must lie from -1 to 1")
        symmetric = (correlation - correlation.mT).abs() <= _ROUNDING
        require_all("correlation", symmetric, "must equal the entry across the diagonal", correlation)
        off_diagonal = ~torch.eye(dims, dtype=torch.bool, device=correlation.device)
        require_all("correlation", off_diagonal | (correlation >= 1 - _ROUNDING), "must be 1", correlation)
        require_all("correlation", positive_definite(correlation.double()), "is not positive definite")
        if "dof" in parameters:
            least, most = DOF_RANGE
            problem = f"must lie from {least:g} to {most:g}; dof=None gives the Gaussian copula"
            require_between("dof", parameters["dof"], math.nextafter(least, 0), math.nextafter(most, math.inf), problem)

    @property
    def margins(self) -> WeibullModel:
        """The margins on their own, with the leading axes (..., p)."""
        return WeibullModel(self.shape, self.scale)


M = TypeVar("M", bound=Model)


def checked(name: str, model: object, kind: type[M]) -> M:
    """The argument, which must be of `kind`. It is checked again, since an optimiser may have changed its tensors."""
    if not isinstance(model, kind):
        raise UsageError(f"{name} must be a {kind.__name__}, not {type(model).__name__}")
    return replace(model)
