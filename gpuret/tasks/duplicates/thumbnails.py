"""Pixels -> the small square of luminance, without borders, by which copies are recognised."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from gpuret.methods.base import Extractor
from gpuret.runtime.tensors import Features, as_slice, join, spans

SIDE = 64
_TRIM_SIDE = 128  # pictures of all shapes are squashed to this, and then trimmed together
FLAT_RANGE = 1e-3  # gray levels, which rounding may leave in a flat picture
_BORDER_TOLERANCE = 3.0  # gray levels, which compression adds to a border
_LEAST_CONTENT = 8  # lines that trimming must leave


class Thumbnails(Extractor):
    """Gives these features for B pictures:

    - `thumbnail` (B, SIDE, SIDE) uint8: the luminance within the borders, squashed and stretched to full contrast;
    - `halved` (B, SIDE / 2, SIDE / 2) uint8: the same at half the size, which is all that most pairs need;
    - `box` (B, 4): the middle and the half-sides of that area, x before y, in a picture that runs from -1 to 1;
    - `tone` (B,): the picture's darkest luminance, and `spread` (B,): how much brighter its brightest is.
    """

    cpu_batch_pixels = 1 << 21
    gray = True

    @property
    def min_side(self) -> int:
        return 1

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        # Tiny pictures grow when they are squashed, so a batch is taken in parts of about its own size.
        most = max(16, 4 * sum(stack.numel() for stack in stacks) // _TRIM_SIDE**2)
        parts = [stack[as_slice(span), 0] for stack in stacks for span in spans(len(stack), most)]
        if sum(map(len, parts)) <= most:
            return _describe(torch.cat([_squashed(part) for part in parts]))
        return join([_describe(_squashed(part)) for part in parts])


def _squashed(gray: Tensor) -> Tensor:
    """(B, 1, H, W) -> (B, _TRIM_SIDE, _TRIM_SIDE)."""
    return interpolate(gray, (_TRIM_SIDE, _TRIM_SIDE), mode="bilinear", antialias=True)[:, 0]


def _describe(gray: Tensor) -> Features:
    tone = gray.amin((1, 2))
    spread = gray.amax((1, 2)) - tone
    tolerance = (spread / 40).clamp(max=_BORDER_TOLERANCE)[:, None]
    rows = columns = torch.ones_like(gray[:, 0])
    for _ in range(2):  # a border may surround another, or a plain background
        rows = _without_border(gray, rows, columns, tolerance)
        columns = _without_border(gray.mT, columns, rows, tolerance)
    thumbnail = _resampling(rows) @ gray @ _resampling(columns).mT
    darkest, brightest = thumbnail.amin((1, 2), keepdim=True), thumbnail.amax((1, 2), keepdim=True)
    stretched = (thumbnail - darkest) * (255 / (brightest - darkest).clamp(min=FLAT_RANGE))
    return {
        "halved": avg_pool2d(stretched, 2).round_().to(torch.uint8),
        "thumbnail": stretched.round_().to(torch.uint8),
        "box": torch.stack([_middle(columns), _middle(rows), columns.mean(1), rows.mean(1)], 1),
        "spread": spread,
        "tone": tone,
    }


def _without_border(gray: Tensor, rows: Tensor, columns: Tensor, tolerance: Tensor) -> Tensor:
    """Of the `rows` (B, S) that are 1, clear those at each end that have one flat colour within `columns` (B, S)."""
    inner = columns * columns.roll(1, 1) * columns.roll(-1, 1)
    weights = (inner / inner.sum(1, keepdim=True))[:, None]
    means = (gray * weights).sum(2)
    deviations = (gray - means[:, :, None]).square_().mul_(weights).sum(2).sqrt_()

    def after_border(rows: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
        # The first row may still be blended with an outer border, so the second speaks for it.
        first = rows.argmax(1, keepdim=True)
        differs = (deviations + (means - means.gather(1, first + 1)).abs() > tolerance) * rows
        differs.scatter_(1, first, differs.gather(1, first + 1))
        return (differs.cumsum(1) > 0) * rows

    kept = after_border(rows, means, deviations) * after_border(rows.flip(1), means.flip(1), deviations.flip(1)).flip(1)
    # The row beside a border is blended with it.
    is_cleared = rows - kept
    kept[:, 1:] *= 1 - is_cleared[:, :-1]
    kept[:, :-1] *= 1 - is_cleared[:, 1:]
    return torch.where(kept.sum(1, keepdim=True) >= _LEAST_CONTENT, kept, rows)


def _middle(lines: Tensor) -> Tensor:
    """(B,): where the middle of the run of `lines` (B, S) that are 1 lies, from -1 to 1."""
    return (2 * lines.argmax(1) + lines.sum(1)) / _TRIM_SIDE - 1


def _resampling(lines: Tensor) -> Tensor:
    """The triangle filters (B, SIDE, S) that resample the run of `lines` (B, S) that are 1."""
    first, step = lines.argmax(1)[:, None, None], lines.sum(1)[:, None, None] / SIDE
    positions = torch.arange(_TRIM_SIDE, dtype=torch.float32, device=lines.device) + 0.5
    centres = first + step * positions[:SIDE, None]
    weights = (positions - centres).abs_().div_(-step.clamp(min=1)).add_(1).clamp_(min=0).mul_(lines[:, None])
    return weights.div_(weights.sum(2, keepdim=True))
