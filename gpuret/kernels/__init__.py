"""Hot operations in PyTorch, each the twin of a Triton kernel of the same signature under `fused`."""

from collections.abc import Callable
from functools import update_wrapper
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from gpuret.kernels.linear import needs_gradient

if TYPE_CHECKING:
    from gpuret.kernels.verdicts import Verdicts

P = ParamSpec("P")
R = TypeVar("R")


class Twinned(Generic[P, R]):
    """A PyTorch operation that runs as a Triton kernel where it can: see `twinned`."""

    __name__: str
    __wrapped__: Callable[P, R]
    """The PyTorch twin alone."""

    def __init__(self, operation: Callable[P, R], dtypes: tuple[torch.dtype, ...]) -> None:
        update_wrapper(self, operation)
        self._home, self._dtypes = f"{__name__}.fused.{operation.__module__.rpartition('.')[2]}", dtypes

    def kernel(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the Triton kernel alone."""
        return getattr(import_module(self._home), self.__name__)(*args, **kwargs)

    def is_fused(self, *args: P.args, **kwargs: P.kwargs) -> bool:
        """Whether a call with these arguments runs the kernel."""
        x = deciding_tensor(args)
        if x.dtype not in self._dtypes or not _has_kernels(x.device) or needs_gradient(x):
            return False
        return _verdicts_on(x.device).allow(self.__name__, args, kwargs)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self.is_fused(*args, **kwargs):
            try:
                return self.kernel(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler, the assembler and the driver each have their own types
                _verdicts_on(deciding_tensor(args).device).reject(self.__name__, error)
        return self.__wrapped__(*args, **kwargs)


def twinned(operation: Callable[P, R]) -> Twinned[P, R]:
    """Pair a PyTorch operation with its Triton kernel: the function of the same name in the same file under `fused`.

    The kernel runs if the first tensor among the arguments is float32, needs no gradient, and is on a card where the
    kernel has passed its `Trial`. If no argument is a tensor, the first must be a tuple that starts with one.
    The kernel must not change its arguments.
    """
    return Twinned(operation, (torch.float32,))


def twinned_in_float64_too(operation: Callable[P, R]) -> Twinned[P, R]:
    """`twinned`, for a kernel that also takes float64."""
    return Twinned(operation, (torch.float32, torch.float64))


def deciding_tensor(arguments: tuple[Any, ...]) -> Tensor:
    """The tensor among an operation's arguments whose type and device decide which path runs."""
    for value in arguments:
        if isinstance(value, Tensor):
            return value
    return arguments[0][0]


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def _verdicts_on(device: torch.device) -> "Verdicts":
    from gpuret.kernels.verdicts import verdicts_on  # its trials import the operations, which import this module

    return verdicts_on(device)


def kernel_name(device: torch.device) -> str:
    """Which kernels run on a device: "Triton" or "PyTorch"."""
    return "Triton" if _has_kernels(device) and _verdicts_on(device).triton_runs() else "PyTorch"
