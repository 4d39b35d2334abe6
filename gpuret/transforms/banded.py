"""Filtering along one image axis as a banded matrix product.

Extension, filtering and decimation are all linear, so any chain of them is one banded matrix.
Composing the chain first means that no intermediate level is ever computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

BLOCK_INPUTS = 64


@dataclass(frozen=True)
class Band:
    """The map out[i] = sum_k weights[i, k] * x[sources[i, k]]."""

    sources: np.ndarray
    weights: np.ndarray

    @classmethod
    def identity(cls, size: int) -> "Band":
        return cls(np.arange(size)[:, None], np.ones((size, 1)))

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: np.ndarray | slice) -> "Band":
        return Band(self.sources[rows], self.weights[rows])

    def convolve(self, taps: np.ndarray, at: np.ndarray) -> "Band":
        """This map followed by out[i] = sum_k taps[i, k] * x[at[i] - k], x mirrored about its edges."""
        size = len(self)
        picks = (at[:, None] - np.arange(taps.shape[-1])) % (2 * size)
        picks = np.minimum(picks, 2 * size - 1 - picks)
        sources = self.sources[picks].reshape(len(at), -1)
        weights = (self.weights[picks] * taps[..., None]).reshape(len(at), -1)
        first = sources.min(axis=1, keepdims=True)
        merged = _accumulate(sources - first, weights)
        # Columns beyond a row's own reach have zero weight; they only need to stay in range.
        return Band(np.minimum(first + np.arange(merged.shape[1]), sources.max(axis=1)[:, None]), merged)


def _accumulate(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rows, width = len(columns), int(columns.max()) + 1
    flat = columns + width * np.arange(rows)[:, None]
    return np.bincount(flat.ravel(), weights.ravel(), rows * width).reshape(rows, width)


class Template:
    """Bands of equal length over a short axis. A longer axis has the same ends, and more of the same middle."""

    def __init__(self, bands: Sequence[Band], device: torch.device) -> None:
        self.sources = np.stack([_widen(band.sources, bands, "edge") for band in bands])
        self.weights = np.stack([_widen(band.weights, bands, "constant") for band in bands])
        self.device = device
        self._blocks: dict[tuple[int, int], tuple[int, Tensor]] = {}

    def block(self, start: int, stop: int) -> tuple[int, Tensor]:
        """The first input that some outputs read, and their dense matrix, band after band."""
        if (start, stop) not in self._blocks:
            columns = self.sources[:, start:stop].reshape(-1, self.sources.shape[2])
            first = int(columns.min())
            dense = _accumulate(columns - first, self.weights[:, start:stop].reshape(columns.shape))
            self._blocks[start, stop] = first, torch.tensor(dense, dtype=torch.float32, device=self.device)
        return self._blocks[start, stop]


class FilterBank:
    """A template stretched to an axis and cut into dense blocks, so that cost grows linearly with the axis.

    There is one output for every `stride` inputs, and it reads no further than `reach` inputs either way.
    """

    def __init__(self, template_for: Callable[[int], Template], size: int, stride: int, reach: int) -> None:
        step = max(2, BLOCK_INPUTS // stride)
        surplus = max(0, size - (step + 2) * stride - 2 * reach) // stride
        template = template_for(size - surplus * stride)
        self.count, outputs = template.sources.shape[:2]
        middle = (outputs - step) // 2
        self.blocks: list[tuple[slice, Tensor]] = []
        for start in range(0, outputs + surplus, step):
            shift = min(max(0, start - middle), surplus)
            first, matrix = template.block(start - shift, min(start - shift + step, outputs))
            first += shift * stride
            self.blocks.append((slice(first, first + matrix.shape[1]), matrix))

    def down(self, x: Tensor) -> Tensor:
        """(B, H, W) -> (B, bands, h, W)."""
        parts = [torch.bmm(matrix.expand(len(x), -1, -1), x[:, span]) for span, matrix in self.blocks]
        return _joined([part.unflatten(1, (self.count, -1)) for part in parts], 2)

    def across(self, x: Tensor) -> Tensor:
        """(B, H, W) -> (B, H, bands, w)."""
        parts = [torch.bmm(x[..., span], matrix.T.expand(len(x), -1, -1)) for span, matrix in self.blocks]
        return _joined([part.unflatten(2, (self.count, -1)) for part in parts], 3)


def _widen(values: np.ndarray, bands: Sequence[Band], mode: str) -> np.ndarray:
    extra = max(band.sources.shape[1] for band in bands) - values.shape[1]
    return np.pad(values, ((0, 0), (0, extra)), mode)  # type: ignore[call-overload]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def separable(x: Tensor, vertical: FilterBank, horizontal: FilterBank) -> Tensor:
    """Every pairing of the two banks: (..., H, W) -> (..., vertical band, horizontal band, h, w)."""
    rows = vertical.down(x.flatten(0, -3))
    both = horizontal.across(rows.flatten(1, 2)).unflatten(1, rows.shape[1:3])
    return both.transpose(2, 3).unflatten(0, x.shape[:-2])
