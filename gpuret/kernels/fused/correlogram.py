"""The Triton kernel of `kernels.correlogram`: suppress, quantise and count in one pass over the response."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import correlogram
from gpuret.kernels.correlogram import BINS, Geometry, Offset
from gpuret.kernels.fused.launch import any_size, on

TIE = tl.constexpr(correlogram.TIE)
ROWS, COLUMNS = 16, 64
WARPS = 4


@triton.jit
def _value(
    image: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.int32, width: tl.int32, pitch: tl.int32
) -> tl.tensor:
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(image + y.to(tl.int64) * pitch + x, mask=inside, other=float("-inf"))


@any_size("response")
def counts_kernel(
    response: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    first: tl.float32,
    second: tl.float32,
    third: tl.float32,
    fourth: tl.float32,
    height: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    image_stride: tl.int64,
    PLANES: tl.constexpr,
    SUPPRESS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add one patch of response (B, height, width) to out (B, PLANES, 4). Offsets are those of `_offsets`."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    number, patch = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    image = response + number.to(tl.int64) * image_stride
    top = (patch // across * ROWS + tl.arange(0, ROWS))[:, None]
    left = (patch % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    dy, dx = tl.load(offsets + 2 * PLANES), tl.load(offsets + 2 * PLANES + 1)
    shifts = tl.arange(0, 4).to(tl.int64) * 16
    own = tl.full((ROWS, COLUMNS), -1, tl.int64)
    for plane in tl.static_range(PLANES):  # plane 0 is the pixel itself
        y, x = top + tl.load(offsets + 2 * plane), left + tl.load(offsets + 2 * plane + 1)
        value = _value(image, y, x, height, width, pitch)
        if SUPPRESS:
            ahead = _value(image, y + dy, x + dx, height, width, pitch)
            behind = _value(image, y - dy, x - dx, height, width, pitch)
            value = tl.where(value >= tl.maximum(ahead, behind) - TIE, value, 0.0)
        # Bin i is a 1 in the i-th 16 bits, so one sum counts all four.
        above = (value > second).to(tl.int64) + (value > third).to(tl.int64) + (value > fourth).to(tl.int64)
        code = ((value > first).to(tl.int64) << (16 * above)) & own
        if plane == 0:
            own = code
        counts = ((tl.sum(code) >> shifts) & 0xFFFF).to(tl.int32)
        tl.atomic_add(out + (number.to(tl.int64) * PLANES + plane) * 4 + tl.arange(0, 4), counts, sem="relaxed")


def constants(geometry: Geometry) -> dict[str, int]:
    """Compile-time arguments. They follow from the method's options, never from the size of a picture."""
    return {
        "PLANES": 1 + len(geometry.partners),
        "SUPPRESS": geometry.across is not None,
        "ROWS": ROWS,
        "COLUMNS": COLUMNS,
    }


@lru_cache(maxsize=256)
def _offsets(geometry: Geometry, device: torch.device) -> Tensor:
    still: Offset = (0, 0)
    return torch.tensor([still, *geometry.partners, geometry.across or still], dtype=torch.int32, device=device)


def bin_counts(response: Tensor, thresholds: tuple[float, ...], geometry: Geometry) -> Tensor:
    """(B, H, W) -> integers (B, 1 + partners, BINS)."""
    response = response if response.stride(2) == 1 else response.contiguous()
    count, height, width = response.shape
    out = response.new_zeros((count, 1 + len(geometry.partners), BINS), dtype=torch.int32)
    with on(out):
        counts_kernel[(count * triton.cdiv(height, ROWS) * triton.cdiv(width, COLUMNS),)](
            *(response, _offsets(geometry, out.device), out, *thresholds),
            *(height, width, response.stride(1), response.stride(0)),
            **constants(geometry),
            num_warps=WARPS,
        )
    return out.long()
