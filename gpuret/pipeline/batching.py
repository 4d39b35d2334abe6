"""Parcels -> batches of float pixels on the device. Tiles are cut there."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuret.decode.pixels import to_float_pixels, with_channels
from gpuret.pipeline.parcels import Parcel, Stack


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all jobs, because the allocator reuses freed memory only on the stream that first asked for it."""
    return torch.cuda.Stream(device)


class Uploader:
    """Copies parcels to a device. On a GPU it has a stream of its own, so that copies overlap extraction."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        is_gpu = device.type == "cuda"
        self._copies = _copy_stream(device) if is_gpu else None
        self.stream = torch.cuda.current_stream(device) if is_gpu else None
        """The caller's stream, on which the pixels must be used."""

    @property
    def copies(self) -> bool:
        """Whether uploaded stacks have memory of their own, so that their parcel can be released at once."""
        return self._copies is not None

    def upload(self, parcel: Parcel) -> list[Stack]:
        """The parcel's stacks as tensors on the device. Only the copy itself is waited for."""
        if self._copies is None:
            return [stack._replace(pixels=_as_tensor(stack.pixels).to(self.device)) for stack in parcel.stacks]
        stacks = []
        for stack in parcel.stacks:
            if isinstance(stack.pixels, Tensor):  # made on the caller's stream
                pixels = stack.pixels.to(self.device)
            else:
                with on_stream(self._copies):
                    pixels = _as_tensor(stack.pixels).to(self.device, non_blocking=True)
                pixels.record_stream(torch.cuda.current_stream(self.device))
            stacks.append(stack._replace(pixels=pixels))
        self._copies.synchronize()
        return stacks

    @contextmanager
    def pinned(self, memory: np.ndarray) -> Iterator[None]:
        """Keep host memory page-locked, so that a GPU copies from it directly. If CUDA refuses, copies are slower."""
        if self._copies is None:
            yield
            return
        runtime: Any = torch.cuda.cudart()

        def call(function: Any, *arguments: int) -> bool:
            with torch.cuda.device(self.device):
                return int(function(memory.ctypes.data, *arguments)) == 0

        # CUDA keeps a thread's last error for its next launch to find, so these calls get a thread of their own.
        with ThreadPoolExecutor(1) as thread:
            is_pinned = thread.submit(call, runtime.cudaHostRegister, memory.nbytes, 0).result()
            try:
                yield
            finally:
                if is_pinned:
                    thread.submit(call, runtime.cudaHostUnregister).result()


@contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Make a CUDA stream this thread's own. Without one, CUDA is not touched."""
    if stream is None:
        yield
        return
    # Leaving a stream selects the device that was current before, which would open a context on device 0.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _as_tensor(pixels: Any) -> Tensor:
    return pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels)


def as_rows(stacks: Sequence[Stack]) -> list[Stack]:
    """Join the uploaded stacks that are alike and cut their tiles, giving one entry a row. Larger rows come first."""
    alike: dict[tuple[Any, ...], list[Stack]] = {}
    for stack in stacks:
        pixels, grid = stack.pixels, stack.grid
        if grid.boxes > 1:
            tiles = pixels[:, 0].unfold(2, grid.height, grid.step).unfold(3, grid.width, grid.step)
            pixels = tiles.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)[:, None]
        one = Stack(pixels, stack.encoding, grid._replace(down=1, across=1), stack.origins)
        alike.setdefault((pixels.shape[1:], pixels.dtype, stack.encoding), []).append(one)
    return sorted(map(_joined, alike.values()), key=lambda stack: -stack.row_pixels)


def _joined(stacks: list[Stack]) -> Stack:
    if len(stacks) == 1:
        return stacks[0]
    pixels, origins = torch.cat([one.pixels for one in stacks]), np.concatenate([one.origins for one in stacks])
    return stacks[0]._replace(pixels=pixels, origins=origins)


def in_batches(rows: Sequence[Stack], most_pixels: int) -> list[list[Stack]]:
    """Divide what `as_rows` gave into batches that stay within `most_pixels` even if padded to their largest row."""
    batches: list[list[Stack]] = []
    room = 0
    for stack in rows:
        start = 0
        while start < len(stack.origins):
            if not room:
                batches.append([])
                room = max(1, most_pixels // stack.row_pixels)
            part = slice(start, min(start + room, len(stack.origins)))
            batches[-1].append(stack._replace(pixels=stack.pixels[part], origins=stack.origins[part]))
            room, start = room - (part.stop - start), part.stop
    return batches


def method_pixels(stack: Stack, gray: bool) -> Tensor:
    """Rows as an extractor takes them: float32 (B, windows, 1 if `gray` else 3, H, W), from 0 to 255."""
    return with_channels(to_float_pixels(stack.pixels, stack.encoding), gray)
