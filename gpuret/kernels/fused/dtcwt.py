"""The Triton kernel of `kernels.dtcwt`: both banded products, the trees' combination and the logarithm at once.

A program makes SIDE x SIDE coefficients of all six subbands, and writes nothing but their log magnitudes.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels.banded import FilterBank, Template
from gpuret.kernels.fused.launch import any_size, on

SIDE = tl.constexpr(16)
ROWS = tl.constexpr(4 * SIDE.value)  # of a block's matrix: SIDE outputs in each of a bank's four bands
CHUNK = tl.constexpr(32)  # inputs in one matrix product
WARPS, STAGES = 4, 1


@any_size("x", "offset")
def dtcwt_kernel(
    x: tl.tensor,
    offset: tl.tensor,
    down_taps: tl.tensor,
    across_taps: tl.tensor,
    down_origins: tl.tensor,
    across_origins: tl.tensor,
    out: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    down_chunks: tl.int32,
    across_chunks: tl.int32,
    floor: tl.float32,
    add: tl.float32,
) -> None:
    """Planes x (N, height, width) -> out (N, 6, out_height, out_width). Taps and origins are those of `_Axis`."""
    per_row = tl.cdiv(out_width, SIDE)
    per_plane = per_row * tl.cdiv(out_height, SIDE)
    plane, patch = (tl.program_id(0) // per_plane).to(tl.int64), tl.program_id(0) % per_plane
    down_block, across_block = patch // per_row, patch % per_row
    top, left = tl.load(down_origins + 2 * down_block), tl.load(across_origins + 2 * across_block)
    down_taps += tl.load(down_origins + 2 * down_block + 1) * down_chunks * (ROWS * CHUNK)
    across_taps += tl.load(across_origins + 2 * across_block + 1) * across_chunks * (ROWS * CHUNK)

    outputs, inputs = tl.arange(0, ROWS), tl.arange(0, CHUNK)
    filtered = tl.zeros((ROWS, ROWS), tl.float32)
    for across in range(across_chunks):
        columns = left + across * CHUNK + inputs
        filtered_down = tl.zeros((ROWS, CHUNK), tl.float32)
        for down in range(down_chunks):
            rows = top + down * CHUNK + inputs
            inside = (rows < height)[:, None] & (columns < width)[None, :]
            pixels = tl.load(x + (plane * height + rows[:, None]) * width + columns[None, :], mask=inside, other=0.0)
            taps = tl.load(down_taps + (down * ROWS + outputs[:, None]) * CHUNK + inputs[None, :])
            # Three TF32 products on the tensor cores come within a few roundings of a float32 product.
            filtered_down = tl.dot(taps, pixels, filtered_down, input_precision="tf32x3")
        transposed = tl.load(across_taps + (across * ROWS + outputs[None, :]) * CHUNK + inputs[:, None])
        filtered = tl.dot(filtered_down, transposed, filtered, input_precision="tf32x3")

    # The axes are (highpass down, tree down, row, highpass across, tree across, column). The trees go last.
    trees = tl.permute(tl.reshape(filtered, (2, 2, SIDE, 2, 2, SIDE)), (0, 3, 2, 5, 1, 4))
    across_a, across_b = tl.split(tl.reshape(trees, (4, SIDE, SIDE, 2, 2)))
    aa, ba = tl.split(across_a)
    ab, bb = tl.split(across_b)
    passes = tl.arange(0, 4)[:, None, None]  # 2 * highpass down + highpass across
    band = tl.where(passes == 1, 2, passes - 2)
    i = down_block * SIDE + tl.arange(0, SIDE)[None, :, None]
    j = across_block * SIDE + tl.arange(0, SIDE)[None, None, :]
    wanted = (passes > 0) & (i < out_height) & (j < out_width)
    first = tl.log(tl.maximum(tl.sqrt((aa - bb) * (aa - bb) + (ab + ba) * (ab + ba)), floor) + add)
    mirrored = tl.log(tl.maximum(tl.sqrt((aa + bb) * (aa + bb) + (ab - ba) * (ab - ba)), floor) + add)
    if offset is not None:
        first += tl.load(offset + plane)
        mirrored += tl.load(offset + plane)
    tl.store(out + ((plane * 6 + band) * out_height + i) * out_width + j, first, mask=wanted)
    tl.store(out + ((plane * 6 + 5 - band) * out_height + i) * out_width + j, mirrored, mask=wanted)


class _Axis(NamedTuple):
    """A filter bank as the kernel reads it."""

    taps: Tensor  # (matrices, chunks, ROWS, CHUNK); all the blocks in the middle of an axis share one matrix
    origins: Tensor  # (blocks, 2) in int32: each block's first input, and the number of its matrix
    outputs: int


@lru_cache(maxsize=1024)
def _taps(template: Template, distinct: tuple[range, ...]) -> tuple[Tensor, list[int]]:
    """The matrices of some ranges of outputs, padded with zeros to one size, and the first input of each."""
    matrices, firsts = [], []
    for first, matrix in map(template.dense, distinct):
        used = np.flatnonzero(matrix.any(axis=(0, 1)))
        matrices.append(matrix[..., used[0] : used[-1] + 1])
        firsts.append(first + int(used[0]))
    chunks = triton.cdiv(max(matrix.shape[2] for matrix in matrices), CHUNK.value)
    taps = np.zeros((len(matrices), 4, SIDE.value, chunks * CHUNK.value), np.float32)
    for padded, matrix in zip(taps, matrices):
        padded[:, : matrix.shape[1], : matrix.shape[2]] = matrix
    by_chunk = taps.reshape(len(matrices), ROWS.value, chunks, CHUNK.value).swapaxes(1, 2)
    return torch.tensor(np.ascontiguousarray(by_chunk), device=template.device), firsts


@lru_cache(maxsize=1024)
def _axis(bank: FilterBank) -> _Axis:
    template, blocks = bank.blocks(SIDE.value)
    distinct = tuple(dict.fromkeys(block.outputs for block in blocks))
    taps, firsts = _taps(template, distinct)
    numbers = [distinct.index(block.outputs) for block in blocks]
    origins = [(firsts[number] + block.shift, number) for number, block in zip(numbers, blocks)]
    outputs = sum(len(block.outputs) for block in blocks)
    return _Axis(taps, torch.tensor(origins, dtype=torch.int32, device=template.device), outputs)


def log_magnitudes(
    x: Tensor, vertical: FilterBank, horizontal: FilterBank, floor: float, add: float, offset: Tensor | None
) -> Tensor:
    """Planes (N, H, W) and offsets (N,) -> (N, 6, h, w)."""
    down, across = _axis(vertical), _axis(horizontal)
    out = x.new_empty((len(x), 6, down.outputs, across.outputs))
    with on(out):
        dtcwt_kernel[(len(x) * len(down.origins) * len(across.origins),)](
            *(x.contiguous(), None if offset is None else offset.contiguous()),
            *(down.taps, across.taps, down.origins, across.origins, out),
            *(*x.shape[1:], down.outputs, across.outputs, down.taps.shape[1], across.taps.shape[1], floor, add),
            num_warps=WARPS,
            num_stages=STAGES,
        )
    return out
