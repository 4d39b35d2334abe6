"""Large float32 matrix products on a CPU.

PyTorch gives them to MKL, which runs at half speed on AMD's newer cores. oneDNN, which PyTorch also carries, does not.
It is reached through the private operator that torch.compile itself calls, so each process tries that first.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gpuret.kernels.fallback import Fallbacks
from gpuret.kernels.trial import Inputs, Trial, on_trial

_LEAST_WORK = 1 << 24  # multiplications; for fewer, building oneDNN's kernel for a new shape costs more than it saves
_READING = 32  # reading y from memory costs about as much as multiplying it by this many rows
_CPU = torch.device("cpu")
_fallbacks = Fallbacks()


def product(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    """x (..., D) times the transpose of y (M, D), plus `bias` (M,): (..., M). There are no gradients."""
    work = (x.numel() + _READING * y.shape[1]) * len(y)
    if x.is_cpu and x.dtype == y.dtype == torch.float32 and work >= _LEAST_WORK and _may_use(_FLOAT32):
        return _onednn_product(x, y, bias)
    return linear(x, y, bias)


def _onednn_product(x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()  # its strides would be ignored
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), y.contiguous(), bias, "none", [], "")


def has_quick_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself, at twice the speed of float32 or more."""
    return _may_use(_BFLOAT16)


def positive_product(x: Tensor, y: Tensor) -> Tensor:
    """`product` for bfloat16 where `has_quick_bfloat16`: summed in float32, raised to 0, and rounded once."""
    return torch.ops.mkldnn._linear_pointwise(x, y, None, "relu", [], "")


class OneDnnProduct(Trial, frozen=True):
    """Whole numbers, whose sums are exact in float32 in any order, so the results must be equal."""

    bfloat16: bool

    def suits(self, capability: int) -> bool:
        """On x86 only, and not if the environment lets oneDNN round float32 to fewer bits."""
        rounds = any(name.endswith("_DEFAULT_FPMATH_MODE") for name in os.environ)
        if rounds or not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability()[:3] != "AVX":
            return False
        return not self.bfloat16 or bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    @property
    def tolerance(self) -> float:
        return 0

    @property
    def name(self) -> str:
        return "positive_product" if self.bfloat16 else "product"

    def paths(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if self.bfloat16:
            return positive_product, lambda x, y: linear(x.float(), y.float()).relu_().bfloat16()
        return _onednn_product, linear

    def arguments(self, inputs: Inputs) -> tuple[Any, ...]:
        x, y = (inputs.uniform(-9, 9, inputs.side(count), 67).round_() for count in (37, 70))
        # With up to 14 bits, x would lose some in bfloat16 or TF32.
        return (x.bfloat16(), y.bfloat16()) if self.bfloat16 else (1025 * x, y, y[:, 0])


USUAL = _FLOAT32, _BFLOAT16 = OneDnnProduct(bfloat16=False), OneDnnProduct(bfloat16=True)


@cache
def _verdict(trial: OneDnnProduct) -> tuple[bool, str | None]:
    """Whether the product suits this CPU, and if so its fault."""
    suits = trial.suits(0)
    return suits, on_trial(_CPU, lambda: trial.fault(trial.arguments(Inputs.fresh(_CPU)))) if suits else None


def _may_use(trial: OneDnnProduct) -> bool:
    suits, fault = _verdict(trial) if torch.backends.mkldnn.enabled else (False, None)
    if fault:
        _fallbacks.note(f"oneDNN's {trial.name}", fault)
    return suits and not fault
