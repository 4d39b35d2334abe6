"""A trial runs a kernel and its PyTorch twin on the same built-in inputs, and compares their results."""

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from gpuret.kernels import deciding_tensor
from gpuret.runtime.cards import wait_for
from gpuret.runtime.device import true_float32
from gpuret.runtime.threads import in_new_thread

T = TypeVar("T")
_SEEDS = itertools.count(1)


class Inputs:
    """Makes a trial's tensors on a device, from seeded random numbers. Its work grows as the square of `scale`."""

    def __init__(self, device: torch.device, scale: int = 1, seed: int = 0) -> None:
        self.device, self.scale, self.random = device, scale, np.random.default_rng(seed)

    @classmethod
    def fresh(cls, device: torch.device, scale: int = 1) -> Self:
        """With a seed that is new to this process, so that no freed memory holds the right results already.

        A kernel that wrote nothing could otherwise pass, by being handed that memory for its own.
        """
        return cls(device, scale, next(_SEEDS))

    def side(self, count: int) -> int:
        """The length of one side of a matrix of pairs, which is `count` at scale 1."""
        return count * self.scale

    def batch(self, count: int) -> int:
        """The same for the length of a batch."""
        return count * self.scale**2

    def tensor(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        """An array as a contiguous tensor of the same shape."""
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values of that shape."""
        return self.tensor(self.random.standard_normal(shape, np.float32))

    def uniform(self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Uniform values of that shape."""
        return self.tensor(self.random.uniform(low, high, shape), dtype)


class Trial(msgspec.Struct, frozen=True, tag=True):
    """The trial of one variant of a kernel. Its fields are what the kernel is compiled for.

    Triton compiles each variant separately, so one that is right proves nothing about another. The inputs have odd
    sizes that span several of the kernel's blocks. They are well conditioned, so that rounding stays far below the
    tolerance.
    """

    operation: ClassVar[Any]
    """The `Twinned` operation."""

    @classmethod
    def of(cls, *arguments: Any, **keywords: Any) -> Self:
        """The variant that a call of the operation needs."""
        return cls()

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        """Arguments for the operation that need this variant."""
        raise NotImplementedError

    def suits(self, capability: int) -> bool:
        """Whether the kernel is meant for this variant, on a card of that compute capability."""
        return True

    @property
    def tolerance(self) -> float:
        """The most that a result may differ from the twin's result x, as a share of 1 + |x|."""
        return 1e-4

    @property
    def name(self) -> str:
        """The operation's name."""
        return str(self.operation.__name__)

    @property
    def variant(self) -> str:
        """The fields as text, such as "dims=64 coarse". Those that are false are left out."""
        fields = msgspec.structs.asdict(self).items()
        return " ".join(name if value is True else f"{name}={value}" for name, value in fields if value)

    def paths(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The kernel and its twin."""
        return self.operation.kernel, self.operation.__wrapped__

    def fault(self, arguments: tuple[Any, ...]) -> str | None:
        """What is wrong with the kernel on these arguments, in one line, or None.

        What is not the kernel's fault is raised: a lack of memory, an OSError such as a full disk, and the error of a
        card that was failing already.
        """
        kernel, twin = self.paths()
        wait_for(deciding_tensor(arguments).device)
        try:
            actual = _on_host(kernel(*arguments))  # before the twin, which leaves its results in freed memory
        except (torch.OutOfMemoryError, MemoryError, OSError):
            raise
        except Exception as error:  # the compiler, the assembler and the driver each have their own types
            if "out of memory" in str(error):  # CUDA's words, when Triton finds no room to load a kernel
                raise torch.OutOfMemoryError(str(error)) from error
            return cannot_run(error)
        return self.disagreement(actual, _on_host(twin(*arguments)), arguments)

    def disagreement(self, actual: list[Tensor], expected: list[Tensor], arguments: tuple[Any, ...]) -> str | None:
        """How the kernel's results differ from the twin's, if they do. Both are on the host."""
        if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
            return "its results have the wrong shape or type"
        errors = [torch.where(a == b, 0, (a.double() - b) / (1 + b.double().abs())) for a, b in zip(actual, expected)]
        worst = float(torch.cat([error.flatten() for error in errors]).abs().max())  # NaN if any is
        if worst <= self.tolerance:
            return None
        return f"its results are off by {worst:.2g}, where {self.tolerance:.2g} is allowed"


def on_trial(device: torch.device, work: Callable[[], T]) -> T:
    """Run a trial's work in a thread of its own, so that no mode or transform of the caller's can sway the verdict."""

    def run() -> T:
        with true_float32(), torch.cuda.device(device if device.type == "cuda" else -1):
            return work()

    return in_new_thread(run)


def _on_host(result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [part.cpu() for part in (result if isinstance(result, tuple) else [result])]


def cannot_run(error: Exception) -> str:
    """The fault of a kernel that raised `error`, in one line. A compiler's message ends with the cause."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"
    return f"it cannot run ({type(error).__name__}: {text})"
