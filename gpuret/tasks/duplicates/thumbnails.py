"""Pixels -> the small square of luminance, without borders, by which copies are recognised."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from gpuret.ingest.pixels import with_channels
from gpuret.methods.base import Extractor
from gpuret.runtime.tensors import Features, as_slice, join, spans

SIDE = 64
_TRIM_SIDE = 128  # pictures of all shapes are squashed to this, and then trimmed together
_SAMPLE_SIDE = 32  # of the grid of pixels that colours are taken from
_CHROMA_SIDE = 8
_FLAT_RANGE = 1.5  # gray levels
_BORDER_TOLERANCE = 3.0  # gray levels, which compression adds to a border
_BLURRED_CORNERS = 0.06  # the share of a thumbnail that the blurred edges of blank corners take
_MOST_BLANK = 0.2  # a larger share is a plain background
_LEAST_CONTENT = 8  # lines that trimming must leave


class Thumbnails(Extractor):
    """Gives these features for B pictures:

    - `thumbnail` (B, SIDE, SIDE) uint8: the luminance within the borders, squashed and stretched to full contrast;
    - `chroma` (B, 2, 8, 8) int8: half of red and of blue less the luminance, over the same area;
    - `content` (B,): the share of the picture's area that the thumbnail shows;
    - `filled` (B,): the share of the thumbnail that is not the blank corners left by a rotation;
    - `colour` (B,) int32: the mean colour of some pixels, as 0xRRGGBB;
    - `is_flat` (B,): whether the whole picture has that colour.
    """

    cpu_batch_pixels = 1 << 21

    @property
    def min_side(self) -> int:
        return 1

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        # Tiny pictures grow when they are squashed, so a batch is taken in parts of about its own size.
        pixel_count = sum(stack[:, :, 0].numel() for stack in stacks)
        most = max(16, 4 * pixel_count // _TRIM_SIDE**2)
        parts = [stack[as_slice(span), 0] for stack in stacks for span in spans(len(stack), most)]
        if sum(map(len, parts)) <= most:
            return _describe(join([_squashed(part) for part in parts]))
        return join([_describe(_squashed(part)) for part in parts])


def _squashed(pixels: Tensor) -> Features:
    """RGB (B, 3, H, W) -> `gray` (B, _TRIM_SIDE, _TRIM_SIDE), and a `sample` (B, 3, _SAMPLE_SIDE, _SAMPLE_SIDE)."""
    gray = interpolate(with_channels(pixels, gray=True), (_TRIM_SIDE, _TRIM_SIDE), mode="bilinear", antialias=True)
    odd = torch.arange(1, 2 * _SAMPLE_SIDE, 2, device=pixels.device)
    rows, columns = (odd * length // (2 * _SAMPLE_SIDE) for length in pixels.shape[2:])
    return {"gray": gray[:, 0], "sample": pixels.index_select(2, rows)[..., columns]}


def _describe(squashed: Features) -> Features:
    gray, sample = squashed["gray"], squashed["sample"]
    spread = gray.amax((1, 2)) - gray.amin((1, 2))
    is_flat = torch.maximum(spread, (sample.amax((2, 3)) - sample.amin((2, 3))).amax(1)) <= _FLAT_RANGE
    red, green, blue = sample.mean((2, 3)).round().clamp(0, 255).int().unbind(1)

    tolerance = (spread / 40).clamp(max=_BORDER_TOLERANCE)[:, None]
    rows = columns = torch.ones_like(gray[:, 0])
    for _ in range(2):  # a border may surround another, or a plain background
        rows = _without_border(gray, rows, columns, tolerance)
        columns = _without_border(gray.mT, columns, rows, tolerance)
    down, across = _resampling(rows), _resampling(columns)
    thumbnail = down @ gray @ across.mT
    blocks = SIDE // _CHROMA_SIDE, _TRIM_SIDE // _SAMPLE_SIDE
    down, across = (avg_pool2d(weights[:, None], blocks) * blocks[1] for weights in (down, across))
    chroma = down @ (sample[:, ::2] - with_channels(sample, gray=True)) @ across.mT

    darkest, brightest = thumbnail.amin((1, 2), keepdim=True), thumbnail.amax((1, 2), keepdim=True)
    stretched = (thumbnail - darkest) * (255 / (brightest - darkest).clamp(min=_FLAT_RANGE))
    return {
        "thumbnail": stretched.round_().to(torch.uint8),
        "chroma": (chroma / 2).round_().clamp_(-127, 127).to(torch.int8),
        "content": rows.mean(1) * columns.mean(1),
        "filled": 1 - _blank_corners(thumbnail),
        "colour": red << 16 | green << 8 | blue,
        "is_flat": is_flat,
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


def _resampling(lines: Tensor) -> Tensor:
    """The triangle filters (B, SIDE, S) that resample the run of `lines` (B, S) that are 1."""
    first, step = lines.argmax(1)[:, None, None], lines.sum(1)[:, None, None] / SIDE
    positions = torch.arange(_TRIM_SIDE, dtype=torch.float32, device=lines.device) + 0.5
    centres = first + step * positions[:SIDE, None]
    weights = (positions - centres).abs_().div_(-step.clamp(min=1)).add_(1).clamp_(min=0).mul_(lines[:, None])
    return weights.div_(weights.sum(2, keepdim=True))


def _blank_corners(thumbnail: Tensor) -> Tensor:
    """The share (B,) of each thumbnail that a rotation has filled with black or white."""
    corners = thumbnail[:, :: SIDE - 1, :: SIDE - 1].flatten(1)
    colour = corners.median(1, keepdim=True).values
    is_blank = ((thumbnail - colour[:, None]).abs_() < 2 * _BORDER_TOLERANCE).float()
    share, inner_share = is_blank.mean((1, 2)), is_blank[:, 8:-8, 8:-8].mean((1, 2))
    agree = ((corners - colour).abs() < 4 * _BORDER_TOLERANCE).sum(1) >= 3
    is_fill = (colour[:, 0] - 127.5).abs() > 127.5 - 2 * _BORDER_TOLERANCE
    return (share + _BLURRED_CORNERS) * (agree & is_fill & (inner_share < share) & (share < _MOST_BLANK))
