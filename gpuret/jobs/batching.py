"""Pieces of pictures -> features, in batches that suit the device."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import torch

from gpuret.ingest.pixels import Block, Encoding, to_levels, with_channels
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.tensors import Features, join, row_bytes, take
from gpuret.store.settings import Settings

BYTES_PER_PIXEL = 384  # of the budget, for a batch's temporaries and the decoded files that wait behind it
LARGEST_LEVEL = 1e8  # beyond it, squares overflow. Each piece's "peak" is returned with its features.

Stack = tuple[Sequence[Block] | Block, Encoding]


class _Piece(NamedTuple):
    area: int
    row: int
    block: Block
    encoding: Encoding

    @property
    def kind(self) -> tuple[object, ...]:
        """Pieces of one kind can be stacked."""
        return self.block.shape, self.block.dtype, self.block.device, self.encoding


class Batcher:
    """Collects pieces by shape and extracts a batch whenever one is full."""

    def __init__(self, settings: Settings, resources: Resources) -> None:
        self.settings, self.device = settings, resources.device
        # On a CPU a batch should stay near the cache; on a GPU it should hide the launches.
        ideal = 1 << 26 if self.device.type == "cuda" else 1 << 20
        self.batch_pixels = min(ideal, resources.memory // BYTES_PER_PIXEL)
        self.waiting: dict[tuple[object, ...], list[_Piece]] = {}
        self.waiting_pixels = self.count = self.bytes = 0
        self.rows: list[int] = []
        self.results: list[Features] = []

    def add(self, block: Block, encoding: Encoding) -> None:
        piece = _Piece(math.prod(block.shape[:3]), self.count, block, encoding)
        alike = self.waiting.setdefault(kind := piece.kind, [])
        alike.append(piece)
        self.count += 1
        self.waiting_pixels += piece.area
        if (len(alike) + 1) * piece.area > self.batch_pixels:
            self._run([kind])
        elif self.waiting_pixels > 4 * self.batch_pixels:
            self._run(list(self.waiting))

    def _run(self, kinds: list[tuple[object, ...]]) -> None:
        """Extract the waiting pieces of some kinds, those of like area together."""
        groups = sorted(map(self.waiting.pop, kinds), key=lambda group: -group[0].area)
        queue = list(chain.from_iterable(groups))
        self.rows += [piece.row for piece in queue]
        self.waiting_pixels -= sum(piece.area for piece in queue)

        def alike(part: slice) -> list[Stack]:
            runs = (list(run) for _, run in groupby(queue[part], lambda piece: piece.kind))
            return [([piece.block for piece in run], run[0].encoding) for run in runs]

        self._in_batches(len(queue), lambda i: queue[i].area, alike)

    def add_stack(self, blocks: Block, encoding: Encoding) -> None:
        """Pieces that are already one array, (B, windows, H, W, C)."""
        self.rows += range(self.count, self.count + len(blocks))
        self.count += len(blocks)
        self._in_batches(len(blocks), lambda _: math.prod(blocks.shape[1:4]), lambda part: [(blocks[part], encoding)])

    def _in_batches(self, count: int, area: Callable[[int], int], stacks: Callable[[slice], list[Stack]]) -> None:
        """Extract pieces of falling area, in smaller batches if the device's memory runs out."""
        done = 0
        while done < count:
            size = min(count - done, max(1, self.batch_pixels // area(done)))
            try:
                self.results.append(self._extract(stacks(slice(done, done + size))))
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.batch_pixels = size // 2 * area(done)
                continue
            self.bytes += size * row_bytes(self.results[-1])
            done += size

    def _extract(self, stacks: list[Stack]) -> Features:
        batches, peaks = [], []
        with true_float32():
            for blocks, encoding in stacks:
                pixels = to_levels(blocks, encoding, self.device)
                if str(blocks[0].dtype).endswith("uint8"):
                    peaks.append(pixels.new_zeros(len(pixels)))
                else:
                    peaks.append(pixels.abs().flatten(1).amax(1))
                    pixels.nan_to_num_().clamp_(-LARGEST_LEVEL, LARGEST_LEVEL)
                batches.append(with_channels(pixels, self.settings.gray))
            return self.settings.method.extract_mixed(batches) | {"peak": torch.cat(peaks)}

    def drain(self) -> Features:
        """The features of all pieces since the last drain, in the order they were added."""
        self._run(list(self.waiting))
        features = take(join(self.results), torch.tensor(self.rows, dtype=torch.int64).argsort())
        self.rows, self.results, self.count, self.bytes = [], [], 0, 0
        return features
