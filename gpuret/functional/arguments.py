"""Checking what a caller passes, and keeping the caller's torch settings out of the result."""

import math
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import UsageError, require

Array = Tensor | np.ndarray
Seed = int | torch.Generator | None

MAX_RESULTS = 1 << 32  # values that broadcasting may ask for
MAX_DRAWS = 1 << 30  # values that one call may sample


@contextmanager
def own_settings() -> Iterator[None]:
    """`true_float32`, except that gradients stay as the caller has them. It also decorates a function."""
    gradients = torch.is_grad_enabled()
    with true_float32(), torch.set_grad_enabled(gradients):
        yield


def real_tensor(name: str, value: object, *axes: str) -> Tensor:
    """A float64 tensor if `value` is float64, and else a float32 one. It must end in the named `axes`."""
    if isinstance(value, np.ndarray):
        require(value.dtype.kind in "iuf", f"{name} must hold real numbers, not {value.dtype}")
        require(not np.ma.is_masked(value), f"{name} has masked values; fill or remove them")
        is_double = value.dtype.kind == "f" and value.dtype.itemsize >= 8
        value = torch.from_numpy(np.array(value, np.float64 if is_double else np.float32, order="C"))
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} must be a tensor or a NumPy array, not {type(value).__name__} {reprlib.repr(value)}")
    is_real = not (value.is_complex() or value.is_quantized or value.dtype == torch.bool)
    require(is_real, f"{name} must hold real numbers, not {value.dtype}")
    require(value.layout == torch.strided and not value.is_nested, f"{name} must be dense, not sparse or nested")
    require(value.ndim >= len(axes), f"{name} must have the shape (..., {', '.join(axes)}), not {tuple(value.shape)}")
    return value if value.dtype == torch.float64 else value.float()


def whole_number(name: str, value: object, least: int, most: int, why: str = "") -> int:
    """`value` as an int, which must lie from `least` to `most`. `why` ends the message."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise UsageError(f"{name}={reprlib.repr(value)} must be a whole number from {least:,} to {most:,}{why}")
    return int(value)


def real_number(name: str, value: object, least: float, most: float) -> float:
    """`value` as a float, which must lie from `least` to `most`."""
    if not isinstance(value, Real) or isinstance(value, bool) or not least <= float(value) <= most:
        raise UsageError(f"{name}={reprlib.repr(value)} must be a number from {least:g} to {most:g}")
    return float(value)


def flag(name: str, value: object) -> bool:
    """`value`, which must be True or False."""
    require(isinstance(value, bool | np.bool_), f"{name}={reprlib.repr(value)} must be True or False")
    return bool(value)


def require_all(name: str, good: Tensor, problem: str, values: Tensor | None = None) -> None:
    """Raise UsageError unless `good` is true everywhere. It names the first bad index, and its entry in `values`."""
    if not good.all():
        at = tuple(map(int, np.unravel_index(int(good.flatten().byte().argmin()), good.shape)))
        value = "" if values is None else f" is {values[at].item():.9g}, but"
        raise UsageError(f"{name}{list(at) if at else ''}{value} {problem}")


def require_between(name: str, x: Tensor, above: float, below: float, problem: str) -> None:
    """Raise UsageError unless all of x lies strictly between two bounds, which NaN does not."""
    if x.numel():
        least, most = torch.stack(x.detach().aminmax()).tolist()
        if not above < least <= most < below:
            require_all(name, (x.double() > above) & (x.double() < below), problem, x)


def require_finite(name: str, x: Tensor) -> None:
    """Raise UsageError if x has a NaN or an infinity."""
    require_between(name, x, -math.inf, math.inf, "must be finite")


def require_positive(name: str, x: Tensor, remedy: str = "") -> None:
    """Raise UsageError unless all of x is positive and finite. `remedy` ends the message."""
    require_between(name, x, 0, math.inf, f"must be positive and finite{remedy}")


def broadcast_shape(shapes: dict[str, Sequence[int]], values_each: int = 1) -> torch.Size:
    """The shape to which some leading axes broadcast, for a result with `values_each` at every index."""
    listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
    try:
        shape = torch.broadcast_shapes(*shapes.values())
    except RuntimeError:
        raise UsageError(f"the leading axes of {listed} do not broadcast") from None
    count = math.prod(shape) * values_each
    require(count <= MAX_RESULTS, f"{listed} ask for {count:,} values, and the limit is {MAX_RESULTS:,}")
    return shape


def common_device(tensors: dict[str, Tensor]) -> torch.device:
    """The one device of some tensors. As in torch, a single number on the CPU goes with any."""
    devices = {name: x.device for name, x in tensors.items() if x.ndim or not x.is_cpu}
    listed = " and ".join(f"{name} is on {device}" for name, device in devices.items())
    require(len(set(devices.values())) <= 1, f"{listed}; move them to one device")
    return next(iter(devices.values()), torch.device("cpu"))


def draw_count(n: object, values_each: int) -> int:
    """The number of samples asked for, where one more sample is `values_each` more values."""
    return whole_number("n", n, 0, MAX_DRAWS // max(1, values_each), f", since a call draws up to {MAX_DRAWS:,} values")


def generator_for(seed: Seed, device: torch.device) -> tuple[torch.Generator | None, torch.device]:
    """The generator that `seed` stands for, None being torch's own, and the device on which it draws."""
    if seed is None:
        return None, device
    if isinstance(seed, torch.Generator):
        return seed, seed.device
    number = whole_number("seed", seed, 0, (1 << 32) - 1, ", a torch.Generator or None")
    return torch.Generator(device).manual_seed(number), device
