"""A decoded picture at its own depth, and its conversion to the floats that methods see."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from gpuret.ingest.raster import Raster
from gpuret.ingest.rules import WINDOW, Range, Rules, usual_range
from gpuret.runtime.errors import ImageError
from gpuret.runtime.tensors import as_slice, spans

LUMINANCE = (0.299, 0.587, 0.114)
BACKGROUND = 127.5  # under transparent pixels: both black and white strokes stay visible on it
STRIP_PIXELS = 1 << 21

Block = np.ndarray | Tensor


class Encoding(NamedTuple):
    """How stored values become gray levels."""

    low: float
    high: float
    opaque: float | None
    """The value of an opaque pixel in the last band, if that band is alpha."""


def _extremes(raster: Raster) -> Range | None:
    height, width, bands = raster.pixels.shape
    grid = raster.pixels[:: max(1, height // 256), :: max(1, width // 256)][..., : bands - raster.alpha]
    values = grid.double().cpu().numpy() if isinstance(grid, Tensor) else grid.astype(np.float64)
    values = values[np.isfinite(values)]
    return tuple(np.quantile(values, [0.001, 0.999]).tolist()) if values.size else None


def encoding_of(raster: Raster, rules: Rules, ranges: dict[str, Range]) -> Encoding:
    kind, given = raster.kind, rules.value_range
    if kind == "fixed":
        white = raster.white or 255.0
        low, high = given if given and 1 < given[1] <= white else (0.0, white)
    else:
        low, high = given or ranges.get(kind) or shared_ranges([raster]).get(kind, (0.0, 1.0))
        white = 65535.0 if str(raster.pixels.dtype).endswith("uint16") else high
    return Encoding(low, high, white if raster.alpha else None)


def shared_ranges(sample: Iterable[Raster]) -> dict[str, Range]:
    """One value range for the deep integer pictures of a sample, and one for its float pictures."""
    seen: dict[str, list[Range]] = {}
    for raster in sample:
        if raster.kind != "fixed" and (extremes := _extremes(raster)):
            seen.setdefault(raster.kind, []).append(extremes)
    ranges = {}
    for kind, pairs in seen.items():
        # Outer deciles, so that one stray picture does not flatten all the others.
        lows, highs = (sorted(side) for side in zip(*pairs))
        ranges[kind] = usual_range(lows[len(lows) // 10], highs[-1 - len(highs) // 10], kind)
    return ranges


def to_levels(blocks: Sequence[Block] | Block, encoding: Encoding, device: torch.device) -> Tensor:
    """Blocks of one shape (..., H, W, C) -> new float32 (B, ..., 1 or 3, H, W), 0 to 255 but never clipped."""
    if isinstance(blocks, Tensor):
        stored = blocks.detach().movedim(-1, -3).to(device, copy=True)
    elif isinstance(blocks[0], Tensor):
        stored = torch.stack([block.movedim(-1, -3) for block in blocks]).to(device)  # type: ignore[union-attr]
    else:
        host = torch.from_numpy(np.array(blocks, dtype=blocks[0].dtype.newbyteorder("="), order="C"))
        stored = (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
        stored = stored.movedim(-1, -3)
    wide = stored.element_size() > 2 and stored.dtype != torch.float32
    x = stored.to(torch.float64 if wide else torch.float32, memory_format=torch.contiguous_format).contiguous()
    colour = x[..., :-1, :, :] if encoding.opaque else x
    if (encoding.low, encoding.high) != (0, 255):
        colour.sub_(encoding.low).div_((encoding.high - encoding.low) / 255)
    if encoding.opaque:
        cover = (x[..., -1:, :, :] / encoding.opaque).clamp_(0, 1)
        colour = torch.where(cover == 0, BACKGROUND, colour * cover + BACKGROUND * (1 - cover))
    return colour.float()


def with_channels(x: Tensor, gray: bool) -> Tensor:
    """(..., 1 or 3, H, W) -> luminance, or three channels."""
    if not gray:
        return x.expand(*x.shape[:-3], 3, -1, -1)
    if x.shape[-3] == 1:
        return x
    red, green, blue = x.split(1, -3)
    # Written around green, so that equal channels give exactly their own value.
    return (red - green).mul_(LUMINANCE[0]).add_(blue - green, alpha=LUMINANCE[2]).add_(green)


def shrink(raster: Raster, encoding: Encoding, side: int) -> tuple[Raster, Encoding]:
    """Resample so that the longer side is at most `side`. Only a strip at a time is held as floats."""
    height, width = raster.pixels.shape[:2]
    if max(height, width) <= side:
        return raster, encoding
    size = [max(1, round(length * side / max(height, width))) for length in (height, width)]
    device = torch.device(raster.pixels[:1, :1].device)
    strips = (
        to_levels([raster.pixels[as_slice(rows), :]], encoding, device) for rows in spans(height, STRIP_PIXELS // width)
    )
    narrow = [interpolate(x, (x.shape[2], size[1]), mode="bilinear", antialias=True) for x in strips]
    small = interpolate(torch.cat(narrow, 2), size, mode="bilinear", antialias=True)
    return Raster(small[0].permute(1, 2, 0)), Encoding(0.0, 255.0, None)


def _windows(pixels: Any, top: int, left: int, height: int, width: int, max_area: int) -> Block:
    """A region as (windows, h, w, C): whole, or if it is too large, one window in each cell of a grid."""
    if height * width <= max_area:
        return pixels[top : top + height, left : left + width][None]
    h, w = min(height, WINDOW), min(width, WINDOW)
    count = max_area // (h * w)
    down = min(max(1, round((count * height * w / (width * h)) ** 0.5)), height // h, count)
    across = min(count // down, width // w)
    tops = [top + (2 * i + 1) * height // (2 * down) - h // 2 for i in range(down)]
    lefts = [left + (2 * i + 1) * width // (2 * across) - w // 2 for i in range(across)]
    blocks = [pixels[y : y + h, x : x + w] for y in tops for x in lefts]
    return torch.stack(blocks) if isinstance(blocks[0], Tensor) else np.stack(blocks)


def pieces(raster: Raster, rules: Rules, min_side: int, query: bool) -> Iterator[tuple[str, Block]]:
    """Each row of the picture: its key's suffix and its pixels.

    A query is covered to its edges by overlapping tiles, and may be smaller than a tile.
    """
    pixels, tile = raster.pixels, rules.tile
    height, width = pixels.shape[:2]
    least = tile if tile and not query else min_side
    if min(height, width) < least:
        why = "one tile" if least == tile else "the method"
        raise ImageError(f"too small: {width}x{height}, and {why} needs at least {least}x{least}")
    if not tile:
        yield "", _windows(pixels, 0, 0, height, width, rules.max_area)
        return
    h, w = min(tile, height), min(tile, width)
    tops, lefts = (
        sorted({*range(0, length - side + 1, side), (length - side) * query})
        for length, side in ((height, h), (width, w))
    )
    for top in tops:
        strip = pixels[top : top + h, :]
        if isinstance(pixels, np.ndarray) and height * width > 8 * STRIP_PIXELS:
            strip = strip.copy()  # a waiting tile must not keep a whole scan alive
        for left in lefts:
            yield f"#{top},{left}", _windows(strip, 0, left, h, w, rules.max_area)
