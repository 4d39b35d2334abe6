"""Parcels -> float pixels on the device, as many as go through the extractor in one pass. Tiles are cut there."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuret.decode.pixels import to_float_pixels, with_channels
from gpuret.pipeline.parcels import Parcel
from gpuret.pipeline.tiling import Piece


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
        """Whether uploaded pieces have memory of their own, so that their parcel can be released at once."""
        return self._copies is not None

    def upload(self, parcel: Parcel) -> list[Piece]:
        """The parcel's pieces as tensors on the device. Only the copy itself is waited for."""
        if self._copies is None:
            return [piece._replace(pixels=_as_tensor(piece.pixels).to(self.device)) for piece in parcel.pieces]
        pieces = []
        for piece in parcel.pieces:
            if isinstance(piece.pixels, Tensor):  # made on the caller's stream
                pixels = piece.pixels.to(self.device)
            else:
                with on_stream(self._copies):
                    pixels = _as_tensor(piece.pixels).to(self.device, non_blocking=True)
                pixels.record_stream(torch.cuda.current_stream(self.device))
            pieces.append(piece._replace(pixels=pixels))
        self._copies.synchronize()
        return pieces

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


def as_rows(pieces: Sequence[Piece]) -> list[Piece]:
    """Join the uploaded pieces that are alike and cut their tiles, giving one entry a row. Larger rows come first."""
    alike: dict[tuple[Any, ...], list[Piece]] = {}
    for piece in pieces:
        pixels, grid = piece.pixels, piece.grid
        if grid.boxes > 1:
            tiles = pixels[:, 0].unfold(1, grid.height, grid.step).unfold(2, grid.width, grid.step)
            pixels = tiles.flatten(0, 2)[:, None].movedim(2, -1)
        one = piece._replace(pixels=pixels, grid=grid._replace(down=1, across=1))
        alike.setdefault((pixels.shape[1:], pixels.dtype, piece.encoding), []).append(one)
    return sorted(map(_joined, alike.values()), key=lambda piece: -piece.row_pixels)


def _joined(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    planes = torch.cat([one.pixels.movedim(-1, 2) for one in pieces])
    return pieces[0]._replace(pixels=planes.movedim(2, -1), origins=np.concatenate([one.origins for one in pieces]))


def in_passes(rows: Sequence[Piece], most_pixels: int) -> list[list[Piece]]:
    """Divide what `as_rows` gave into passes that stay within `most_pixels` even if padded to their largest row."""
    passes: list[list[Piece]] = []
    room = 0
    for piece in rows:
        start = 0
        while start < len(piece.origins):
            if not room:
                passes.append([])
                room = max(1, most_pixels // piece.row_pixels)
            part = slice(start, min(start + room, len(piece.origins)))
            passes[-1].append(piece._replace(pixels=piece.pixels[part], origins=piece.origins[part]))
            room, start = room - (part.stop - start), part.stop
    return passes


def method_pixels(piece: Piece, gray: bool) -> Tensor:
    """Rows as an extractor takes them: float32 (B, windows, 1 if `gray` else 3, H, W), from 0 to 255."""
    return with_channels(to_float_pixels(piece.pixels.movedim(-1, 2), piece.encoding), gray)
