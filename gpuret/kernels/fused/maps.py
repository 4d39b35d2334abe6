"""The Triton kernels of `kernels.maps`, each one pass in which a lane makes one output pixel."""

import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import maps
from gpuret.kernels.fused.launch import any_size, on

COLOUR_OFFSET, COLOUR_GAIN = tl.constexpr(maps.COLOUR_OFFSET), tl.constexpr(maps.COLOUR_GAIN)
COLOUR_BLOCK, JOINT_BLOCK = tl.constexpr(1024), tl.constexpr(128)
WARPS = 4


@any_size("pixels")
def colours_kernel(pixels: tl.tensor, out: tl.tensor, count: tl.int64) -> None:
    """pixels (count,) -> out (count,)."""
    at = tl.program_id(0).to(tl.int64) * COLOUR_BLOCK + tl.arange(0, COLOUR_BLOCK)
    x = tl.load(pixels + at, mask=at < count, other=0.0)
    logs = tl.log(tl.maximum(x, 0.0) + COLOUR_OFFSET) + tl.minimum(x, 0.0) / COLOUR_OFFSET
    tl.store(out + at, logs * COLOUR_GAIN, mask=at < count)


@triton.jit
def _square_mean(plane: tl.tensor, y: tl.tensor, x: tl.tensor, width: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The mean of the plane's square (y, x) of SIDE x SIDE values."""
    corner, total = plane + (y * width + x) * SIDE, tl.zeros(y.shape, tl.float32)
    for dy in tl.static_range(SIDE):
        for dx in tl.static_range(SIDE):
            total += tl.load(corner + dy * width + dx)
    return total / (SIDE * SIDE)


@triton.jit
def _doubled(plane: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The plane at (y, x) of a grid twice as fine: along each axis, 3/4 of the nearest value and 1/4 of the next."""
    near_row = plane + y // 2 * width
    far_row = plane + tl.minimum(tl.maximum(y // 2 + y % 2 * 2 - 1, 0), height - 1) * width
    near, far = x // 2, tl.minimum(tl.maximum(x // 2 + x % 2 * 2 - 1, 0), width - 1)
    sides = tl.load(near_row + far) + tl.load(far_row + near)
    return (9 * tl.load(near_row + near) + 3 * sides + tl.load(far_row + far)) / 16


@any_size("fine", "middle", "coarse", "colours")
def joint_kernel(
    fine: tl.tensor,
    middle: tl.tensor,
    coarse: tl.tensor,
    colours: tl.tensor,
    out: tl.tensor,
    fine_height: tl.int32,
    fine_width: tl.int32,
    middle_height: tl.int32,
    middle_width: tl.int32,
    coarse_height: tl.int32,
    coarse_width: tl.int32,
    colours_height: tl.int32,
    colours_width: tl.int32,
    height: tl.int32,
    width: tl.int32,
    C: tl.constexpr,
) -> None:
    """Levels (N, C, 6, ...) and colours (N, C, ...) -> out (N, 18 + C, height, width)."""
    area = height * width
    blocks = tl.cdiv(area, JOINT_BLOCK)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    pixel = tl.program_id(0) % blocks * JOINT_BLOCK + tl.arange(0, JOINT_BLOCK)
    real, pixel = pixel < area, tl.minimum(pixel, area - 1)
    y, x, zeros = pixel // width, pixel % width, tl.zeros((JOINT_BLOCK,), tl.float32)
    out += image * (18 + C) * area + pixel
    for band in range(6):
        fine_sum, middle_sum, coarse_sum = zeros, zeros, zeros
        for channel in tl.static_range(C):
            plane = (image * C + channel) * 6 + band
            fine_sum += _square_mean(fine + plane * fine_height * fine_width, y, x, fine_width, 2)
            middle_sum += _square_mean(middle + plane * middle_height * middle_width, y, x, middle_width, 1)
            coarse_sum += _doubled(coarse + plane * coarse_height * coarse_width, y, x, coarse_height, coarse_width)
        tl.store(out + band * area, fine_sum / C, mask=real)
        tl.store(out + (6 + band) * area, middle_sum / C, mask=real)
        tl.store(out + (12 + band) * area, coarse_sum / C, mask=real)
    for channel in tl.static_range(C):
        colour = colours + (image * C + channel) * colours_height * colours_width
        tl.store(out + (18 + channel) * area, _square_mean(colour, y, x, colours_width, 4), mask=real)


def log_colours(pixels: Tensor) -> Tensor:
    """Pixels of any shape -> their log colours."""
    out = pixels.new_empty(pixels.shape)
    with on(out):
        grid = (triton.cdiv(out.numel(), COLOUR_BLOCK.value),)
        colours_kernel[grid](pixels.contiguous(), out, out.numel(), num_warps=WARPS)
    return out


def joint_maps(fine: Tensor, middle: Tensor, coarse: Tensor, colours: Tensor) -> Tensor:
    """Three levels (B, windows, C, 6, ...) and colours (B, windows, C, H, W) -> (B, windows, 18 + C, h, w)."""
    inputs = [one.contiguous() for one in (fine, middle, coarse, colours)]
    (count, windows, channels), (h, w) = colours.shape[:3], maps.joint_size(*inputs)
    out = colours.new_empty((count, windows, 18 + channels, h, w))
    sides = [side for one in (*inputs, out) for side in one.shape[-2:]]
    with on(out):
        grid = (count * windows * triton.cdiv(h * w, JOINT_BLOCK.value),)
        joint_kernel[grid](*inputs, out, *sides, channels, num_warps=WARPS)
    return out
