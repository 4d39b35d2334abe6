"""The Triton kernels of `kernels.vectors`. Tensor cores multiply, and only each group's minimum leaves the registers.

Both sides are first packed: centred, padded to whole blocks and, for coarse bounds, scaled into float16.
Everything else multiplies as tf32x3, three TF32 products that together are about as accurate as float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpuret.kernels import vectors
from gpuret.kernels.fused.launch import on
from gpuret.kernels.fused.squares import launch, locate, store
from gpuret.runtime.cards import capability

GROUP = tl.constexpr(vectors.GROUP)
UNDERFLOW = tl.constexpr(vectors.UNDERFLOW)
LARGEST_SQUARE = tl.constexpr(vectors.LARGEST_SQUARE)
NO_BOUND = tl.constexpr(vectors.NO_BOUND)
HALF_LENGTH = tl.constexpr(2.0**14)  # the length that a vector is given in float16
CHUNK = tl.constexpr(32)  # dimensions taken at a time
PACK_ROWS = tl.constexpr(32)
RUN = tl.constexpr(32)  # groups that one program walks
EXACT_SIDE = 32
_RESIDENT_DIMS = 96  # with more, the rows and three stages of columns pass the 99 kB of shared memory of some cards


def slack(dims: int, half: bool) -> float:
    """The share of |x|^2 + |y|^2 that covers a squared distance's error.

    Tensor cores truncate their sums, which costs two roundings a term, and tf32x3 has three terms a dimension.
    Float16 moves each side by 2^-11 of its length, and so 2 x.y by 2^-10 (|x|^2 + |y|^2) and a little.
    """
    return 8 * (dims + 16) * vectors.ROUNDING + (2.0**-10 + 2.0**-18 if half else 0.0)


@triton.jit
def _centred(
    start: tl.tensor, centre: tl.tensor, first: tl.tensor, DIMS: tl.constexpr, SQUARES: tl.constexpr
) -> tl.tensor:
    d = first + tl.arange(0, CHUNK)[None, :]
    values = tl.load(start + d, mask=d < DIMS, other=0.0)
    if SQUARES:
        values = values - tl.load(centre + d, mask=d < DIMS, other=0.0)
    return values.to(tl.float32)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["centre"])
def pack_kernel(
    source: tl.tensor,
    centre: tl.tensor,
    least_length: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    count: tl.int64,
    DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SQUARES: tl.constexpr,
    HALF: tl.constexpr,
    SLACK: tl.constexpr,
) -> None:
    """Row - centre = scale * packed row, and offset is its squared length less the slack.

    The padding repeats the last row, which changes no group's minimum.
    """
    rows = tl.program_id(0).to(tl.int64) * PACK_ROWS + tl.arange(0, PACK_ROWS)
    start = source + tl.minimum(rows, count - 1)[:, None] * DIMS
    sums = tl.zeros((PACK_ROWS, CHUNK), tl.float32)
    for first in range(0, DIMS, CHUNK):
        values = _centred(start, centre, first, DIMS, SQUARES)
        sums += values * values
    square = tl.sum(sums, 1)
    usable = square < LARGEST_SQUARE
    square = tl.where(usable, square, 0.0)
    offset = square * (1 - SLACK) - UNDERFLOW
    scale = tl.full((PACK_ROWS,), 1.0, tl.float32)
    if HALF:
        scale = tl.maximum(tl.maximum(tl.sqrt(square), tl.load(least_length)), 1e-16) / HALF_LENGTH
        # A number too small for float16's normal range moves by up to 2^-25 scale. Over all dimensions that moves
        # 2 x.y by at most 2^-20 |y|^2, which is in the slack, and 2^-30 DIMS scale^2.
        offset -= scale * scale * (DIMS * 2.0**-29)
    tl.store(scales + rows, scale)
    tl.store(offsets + rows, tl.where(usable, offset, NO_BOUND))
    for first in range(0, WIDTH, CHUNK):
        values = _centred(start, centre, first, DIMS, SQUARES)
        if SQUARES:
            values = tl.where(usable[:, None], values, 0.0)
        if HALF:
            values *= (1 / scale)[:, None]
        d = first + tl.arange(0, CHUNK)[None, :]
        tl.store(packed + rows[:, None] * WIDTH + d, values.to(packed.dtype.element_ty), mask=d < WIDTH)


@triton.jit(do_not_specialize=["row_blocks"])
def minima_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_offsets: tl.tensor,
    y: tl.tensor,
    y_scales: tl.tensor,
    y_offsets: tl.tensor,
    out: tl.tensor,
    row_blocks: tl.int64,
    WIDTH: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    """`out` is (groups, rows). All rows of x have one scale.

    Short rows stay loaded, as their first HEAD dimensions and the rest. With HEAD = 0 they are read chunk by chunk.
    """
    program = tl.program_id(0).to(tl.int64)
    first_row, first_group = program % row_blocks * ROWS, program // row_blocks * RUN
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, GROUP)
    left = x + first_row * WIDTH + rows[:, None] * WIDTH
    row_offsets, factor = tl.load(x_offsets + first_row + rows), -2 * tl.load(x_scales)
    if HEAD > 0:
        head = tl.load(left + tl.arange(0, HEAD)[None, :])
        if WIDTH > HEAD:
            tail = tl.load(left + tl.arange(HEAD, WIDTH)[None, :])
    for step in range(RUN):
        first_column = (first_group + step) * GROUP
        right = y + first_column * WIDTH + lanes[None, :] * WIDTH
        if HEAD > 0:
            values = tl.dot(head, tl.load(right + tl.arange(0, HEAD)[:, None]))
            if WIDTH > HEAD:
                values = tl.dot(tail, tl.load(right + tl.arange(HEAD, WIDTH)[:, None]), values)
        else:
            values = tl.zeros((ROWS, GROUP), tl.float32)
            for first in range(0, WIDTH, CHUNK):
                d = first + tl.arange(0, CHUNK)
                values = tl.dot(tl.load(left + d[None, :]), tl.load(right + d[:, None]), values, "tf32x3")
        if SQUARES:
            scales = factor * tl.load(y_scales + first_column + lanes)
            least = tl.min(values * scales[None, :] + tl.load(y_offsets + first_column + lanes)[None, :], 1)
            least += row_offsets
        else:
            least = tl.min(values, 1)
        tl.store(out + (first_group + step) * row_blocks * ROWS + first_row + rows, least)


def minima_constants(dims: int, squares: bool, half: bool) -> dict[str, int]:
    """Compile-time arguments. They follow from the vectors' length, never from their number."""
    if half and dims <= _RESIDENT_DIMS:
        width = triton.cdiv(dims, 16) * 16
        head = 1 << (width.bit_length() - 1)  # the rest is then 0, 16 or 32
    else:
        width, head = triton.cdiv(dims, CHUNK.value) * CHUNK.value, 0
    return {"WIDTH": width, "HEAD": head, "ROWS": 256 if half else 128, "SQUARES": squares}


def minima_options(constants: dict[str, int], half: bool, card: int) -> dict[str, int]:
    """How `minima_kernel` is compiled for a card of that compute capability.

    On cards of 10.x and 11.x, Triton can pipeline products that share an accumulator wrongly (triton-lang/triton
    10821). A head and a tail share one, and so do the three products of tf32x3, so these get no pipeline there.
    """
    is_chained = not half or 0 < constants["HEAD"] < constants["WIDTH"]
    return {"num_warps": 8, "num_stages": 1 if is_chained and card // 10 in (10, 11) else 3}


def pack_constants(dims: int, squares: bool, half: bool) -> dict[str, float]:
    """The same for `pack_kernel`."""
    width = minima_constants(dims, squares, half)["WIDTH"]
    return {"DIMS": dims, "WIDTH": width, "SQUARES": squares, "HALF": half, "SLACK": slack(dims, half)}


def _pack(
    source: Tensor, centre: Tensor, least_length: Tensor, block: int, squares: bool, half: bool
) -> tuple[Tensor, Tensor, Tensor]:
    constants, padded = pack_constants(source.shape[1], squares, half), triton.cdiv(len(source), block) * block
    packed = source.new_empty((padded, int(constants["WIDTH"])), dtype=torch.float16 if half else torch.float32)
    scales, offsets = (source.new_empty(padded, dtype=torch.float32) for _ in range(2))
    pack_kernel[(padded // PACK_ROWS.value,)](
        source.contiguous(), centre, least_length, packed, scales, offsets, len(source), **constants
    )
    return packed, scales, offsets


def group_minima(x: Tensor, y: Tensor, squares: bool, coarse: bool) -> Tensor:
    """(N, D) against (M, D) -> (N, ceil(M / GROUP)), as a view of its transpose."""
    half, groups = squares and coarse, triton.cdiv(len(y), vectors.GROUP)
    if not len(x) or not groups:
        return x.new_empty((len(x), groups), dtype=torch.float32)
    constants, centre = minima_constants(x.shape[1], squares, half), vectors.centre_of(x).contiguous()
    longest = zero = x.new_zeros(1, dtype=torch.float32)
    if half:  # a length above that of every usable row gives them all one scale
        lengths = torch.linalg.vector_norm(x - centre, dim=1).nan_to_num_(0)
        longest = lengths.amax(0, keepdim=True).clamp_max_(vectors.LARGEST_SQUARE**0.5).mul_(1.01).float()
    with on(x):
        left = _pack(x, centre, longest, constants["ROWS"], squares, half)
        right = _pack(y, centre, zero, vectors.GROUP * RUN.value, squares, half)
        out = x.new_empty((len(right[0]) // vectors.GROUP, len(left[0])), dtype=torch.float32)
        row_blocks, runs = out.shape[1] // constants["ROWS"], len(out) // RUN.value
        options = minima_options(constants, half, capability(x.device))
        minima_kernel[(row_blocks * runs,)](*left, *right, out, row_blocks, **constants, **options)
    return out[:groups, : len(x)].T


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "groups"])
def members_kernel(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    DIMS: tl.constexpr,
    STEP: tl.constexpr,
    SQUARES: tl.constexpr,
    SLACK: tl.constexpr,
) -> None:
    """One program takes one row and one group. It sums in float32."""
    slot, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP)
    columns = tl.load(groups + slot) * GROUP + lanes
    left, right = x + tl.load(rows + slot) * DIMS, y + tl.minimum(columns, count - 1)[:, None] * DIMS
    sums = tl.zeros((GROUP, STEP), tl.float32)
    for first in range(0, DIMS, STEP):
        d = first + tl.arange(0, STEP)[None, :]
        a, b = tl.load(left + d, mask=d < DIMS, other=0.0), tl.load(right + d, mask=d < DIMS, other=0.0)
        if SQUARES:
            difference = (b - a).to(tl.float32)
            sums += difference * difference
        else:
            sums += (a * b).to(tl.float32)
    values = tl.sum(sums, 1)
    if SQUARES:
        values = tl.minimum(values, LARGEST_SQUARE) * (1 - SLACK) - UNDERFLOW
    tl.store(out + slot * GROUP + lanes, tl.where(columns < count, values, float("inf")))


def members_constants(dims: int, squares: bool) -> dict[str, float]:
    """The compile-time arguments of `members_kernel`."""
    step = 64 if dims % 64 == 0 else CHUNK.value
    return {"DIMS": dims, "STEP": step, "SQUARES": squares, "SLACK": vectors.float32_slack(dims)}


def group_members(x: Tensor, y: Tensor, rows: Tensor, groups: Tensor, squares: bool) -> Tensor:
    """P listed rows and groups -> (P, GROUP)."""
    out = x.new_empty((len(rows), vectors.GROUP), dtype=torch.float32)
    if len(rows):
        with on(out):
            tensors = (tensor.contiguous() for tensor in (x, y, rows, groups))
            members_kernel[(len(rows),)](*tensors, out, len(y), **members_constants(x.shape[1], squares))
    return out


@triton.jit(do_not_specialize=["rows", "columns"])
def exact_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    rows: tl.int64,
    columns: tl.int64,
    DIMS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """`out` (rows, columns) gets the Euclidean distances, summed in float64."""
    left, right = locate(a, b, columns, DIMS, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float64)
    for d in range(DIMS):
        difference = tl.load(left + d * SIDE).to(tl.float64) - tl.load(right + d * SIDE).to(tl.float64)
        total += difference * difference
    store(out, tl.sqrt(total).to(tl.float32), rows, columns, SIDE)


def exact_distances(x: Tensor, y: Tensor) -> Tensor:
    """(N, D) against (M, D) -> (N, M)."""
    return launch(exact_kernel, x, y, DIMS=x.shape[1], SIDE=EXACT_SIDE)
