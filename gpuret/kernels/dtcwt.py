"""One level of the DT-CWT, from the filter banks of its two axes.

A bank has four bands: the lowpass of trees a and b, then the highpass of both.
"""

import torch
from torch import Tensor

from gpuret.kernels import twinned
from gpuret.kernels.banded import FilterBank, separable
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import as_slice, spans


def complex_subbands(x: Tensor, vertical: FilterBank, horizontal: FilterBank) -> tuple[Tensor, Tensor]:
    """Real and imaginary parts: (..., H, W) -> two of (..., 6, h, w)."""
    planes = separable(x, vertical, horizontal)
    real, imag = x.new_empty((2, *x.shape[:-2], 6, *planes.shape[-2:]))
    for band, (row, column) in enumerate([(2, 0), (2, 2), (0, 2)]):
        aa, ab, ba, bb = (planes[..., row + i, column + j, :, :] for i in (0, 1) for j in (0, 1))
        torch.sub(aa, bb, out=real[..., band, :, :])
        torch.add(ab, ba, out=imag[..., band, :, :])
        torch.add(aa, bb, out=real[..., 5 - band, :, :])
        torch.sub(ab, ba, out=imag[..., 5 - band, :, :])
    return real, imag


@twinned
def log_magnitudes(
    x: Tensor, vertical: FilterBank, horizontal: FilterBank, floor: float, add: float, offset: Tensor | None
) -> Tensor:
    """log(max(magnitude, floor) + add) + offset: planes (N, H, W) and offsets (N,) -> (N, 6, h, w)."""
    step = working_elements(x.device) * vertical.stride // (4 * x[0].numel()) if x.is_cpu else len(x)
    out = None
    for span in map(as_slice, spans(len(x), step)):  # on a CPU, as many as stay in cache
        real, imag = complex_subbands(x[span], vertical, horizontal)
        out = real.new_empty((len(x), *real.shape[1:])) if out is None else out
        power = real.mul_(real).addcmul_(imag, imag)
        if floor:
            power.clamp_min_(floor**2)
        if add:
            torch.log(power.sqrt_().add_(add), out=out[span])
        else:
            torch.mul(power.log_(), 0.5, out=out[span])
        if offset is not None:
            out[span].add_(offset[span, None, None, None])
    assert out is not None
    return out
