"""Counting, in one subband, the pixels in each bin and the pairs of pixels that share a bin."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.kernels import twinned

BINS = 4
TIE = 1e-3  # gray levels: neighbours this close are both maxima, whatever the rounding

Offset = tuple[int, int]


class Geometry(NamedTuple):
    """The directions in which a subband is counted, as offsets of (rows, columns)."""

    across: Offset | None
    """A pixel counts only if it is no lower than its two neighbours this way. None keeps all."""
    partners: tuple[Offset, ...]
    """Where each pixel's partners lie."""


def overlap(x: Tensor, offset: Offset) -> tuple[Tensor, Tensor]:
    """Two views of x (..., H, W): each pixel, and its partner at (rows, columns) `offset`, where both lie inside."""
    first, second = (
        [slice(max(0, -sign * step), max(0, size - max(0, sign * step))) for step, size in zip(offset, x.shape[-2:])]
        for sign in (1, -1)
    )
    return x[..., first[0], first[1]], x[..., second[0], second[1]]


def ridges(response: Tensor, across: Offset | None) -> Tensor:
    """The float32 response (..., H, W) with its non-maxima and negative values set to 0.

    Comparisons here and below go through sign bits, which a CPU does ten times faster than booleans.
    """
    if across is None:
        return response.clamp_min(0)
    highest = response.clone(memory_format=torch.contiguous_format)
    for side in (0, 1):
        mine = overlap(highest, across)[side]
        torch.maximum(mine, overlap(response, across)[1 - side], out=mine)
    beaten = torch.sub(response, highest.sub_(TIE), out=highest).view(torch.int32).bitwise_right_shift_(31)
    return beaten.bitwise_or_(response.view(torch.int32)).clamp_min_(0).view(torch.float32)


@twinned
def bin_counts(response: Tensor, thresholds: tuple[float, ...], geometry: Geometry) -> Tensor:
    """(B, H, W) -> integers (B, 1 + partners, BINS): the pixels, then the pairs at each offset.

    A value is in bin i if it is above thresholds[i] and not above the next.
    """
    values = ridges(response, geometry.across).view(torch.int32)  # these order as the floats do
    # Bin i becomes a 1 in byte i of an int32. Then AND finds the matches of all bins, and one sum counts them.
    scratch, code = torch.empty_like(values), torch.full_like(values, 256 ** (BINS - 1))
    for byte, threshold in enumerate(np.array(thresholds, np.float32).view(np.int32).tolist()):
        not_above = torch.sub(values, threshold + 1, out=scratch).bitwise_right_shift_(31)
        code.add_(not_above, alpha=256**byte - 256**byte // 256)
    counts = [_byte_sums(code)]
    for offset in geometry.partners:
        counts.append(_byte_sums(torch.bitwise_and(*overlap(code, offset), out=overlap(scratch, offset)[0])))
    return torch.stack(counts, 1)


def _byte_sums(plane: Tensor) -> Tensor:
    columns = torch.cat([rows.sum(1, dtype=torch.int32) for rows in plane.split(255, 1)], 1)
    shifts = torch.arange(0, 8 * BINS, 8, dtype=torch.int32, device=plane.device)[:, None]
    return (columns[:, None] >> shifts).bitwise_and_(255).sum(2, dtype=torch.int32).long()
