"""One level of the DT-CWT, from the filter banks of its two axes.

A bank has four bands: the lowpass of trees a and b, then the highpass of both.
"""

import torch
from torch import Tensor

from gpuret.kernels import twinned
from gpuret.kernels.banded import FilterBank
from gpuret.runtime.memory import working_elements
from gpuret.runtime.tensors import as_slice, spans


def complex_subbands(x: Tensor, vertical: FilterBank, horizontal: FilterBank) -> tuple[Tensor, Tensor]:
    """Real and imaginary parts: (..., H, W) -> two of (..., 6, h, w)."""
    # Along each axis the bands are the two trees' lowpass, and then their highpass. Low by low is not needed.
    low, high = vertical.down(x.flatten(0, -3)).flatten(1, 2).chunk(2, 1)
    low_high = horizontal.across(low, first_band=2).unflatten(1, (2, -1))  # (N, tree, h, tree, w)
    high_low, high_high = horizontal.across(high).unflatten(1, (2, -1)).chunk(2, 3)
    real, imag = x.new_empty((2, len(low), 6, low_high.shape[2], low_high.shape[4]))
    for band, trees in enumerate([high_low, high_high, low_high]):
        aa, ab, ba, bb = (trees[:, i, :, j] for i in (0, 1) for j in (0, 1))
        torch.sub(aa, bb, out=real[..., band, :, :])
        torch.add(ab, ba, out=imag[..., band, :, :])
        torch.add(aa, bb, out=real[..., 5 - band, :, :])
        torch.sub(ab, ba, out=imag[..., 5 - band, :, :])
    return real.unflatten(0, x.shape[:-2]), imag.unflatten(0, x.shape[:-2])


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
