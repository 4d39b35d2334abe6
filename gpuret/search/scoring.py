"""Exact distances for blocks and for listed pairs, within a memory budget."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gpuret.distances.base import Distance
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.memory import working_elements, working_limit
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, allocate, as_slice, move, row_bytes, spans, take
from gpuret.search.grid import Block, Grid, halves

PAIR_BYTES = 96  # a block's entry with all its temporaries, if every entry is a candidate
PREPARE_FACTOR = 12  # preparing a row takes this many times its prepared size
TINY = 1e-30  # the least distance of rows that differ


class PreparedRows:
    """A set of rows, prepared for scoring once if that fits `share` of the budget, and else block by block."""

    def __init__(self, distance: Distance, features: FeatureTable, resources: Resources, use: str) -> None:
        self.distance, self.features, self.resources = distance, features, resources
        self.room = resources.share(use)
        self._whole: Features | None = None
        self._recent: tuple[range, Features] | None = None

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def row_bytes(self) -> int:
        with true_float32():
            return max(1, row_bytes(self.distance.prepare(move(self.features.take(range(1)), self.resources.device))))

    def _prepare(self, rows: range | Tensor) -> Features:
        device = self.resources.device
        step = min(8 * working_elements(device), self.resources.memory // 4 // PREPARE_FACTOR) // self.row_bytes
        out: Features = {}
        with progress("preparing", len(rows), "images") as bar:
            for span in spans(len(rows), step):
                part = self.distance.prepare(move(self.features.take(rows[as_slice(span)]), device))
                if len(span) == len(rows):
                    return part
                out = out or allocate(part, len(rows), device)
                for name, value in out.items():
                    value[as_slice(span)] = part[name]
                bar.update(len(span))
        return out

    def whole(self) -> Features | None:
        if self._whole is None and len(self) * self.row_bytes <= self.room:
            self._whole = self._prepare(range(len(self)))
        return self._whole

    def block(self, rows: range, remember: bool = True) -> Features:
        if whole := self.whole():
            return take(whole, rows)
        if self._recent and self._recent[0] == rows:
            return self._recent[1]
        prepared = self._prepare(rows)
        if remember:
            self._recent = rows, prepared
        return prepared

    def pick(self, rows: Tensor, sparse: bool) -> tuple[Features, Tensor]:
        """Prepared rows that include `rows`, and where these lie in them."""
        if whole := self._whole if sparse else self.whole():
            return whole, rows
        distinct, where = rows.unique(return_inverse=True)
        return self._prepare(distinct), where

    def forget(self) -> None:
        self.room, self._whole, self._recent = 0, None, None


class Scorer:
    """Distances from the rows of `a` to those of `b`. One PreparedRows given twice makes a symmetric job."""

    def __init__(self, a: PreparedRows, b: PreparedRows) -> None:
        self.a, self.b, self.symmetric = a, b, a is b
        self.distance, self.device, self.memory = b.distance, b.resources.device, b.resources.memory

    def grid(self) -> Grid:
        side = self.distance.block_side if self.device.type == "cpu" else min(32 * self.distance.block_side, 1 << 14)
        area = max(1, min(side * side, self.memory // 4 // PAIR_BYTES))
        most = max(1, self.memory // 16 // self.b.row_bytes) if len(self.b) else 1
        side = min(most, math.isqrt(area))
        side -= side % 64 if side > 64 else 0
        height = side if self.symmetric else max(1, min(side, len(self.a)))
        return Grid(len(self.a), len(self.b), height, min(most, side * side // height), self.symmetric)

    def visit(self, block: Block, work: Callable[[range, range], None]) -> None:
        """Run `work` on a block, or on its parts if the device's memory runs out."""
        with true_float32(), working_limit(self.memory // 8):
            waiting = [block]
            while waiting:
                rows, columns = waiting.pop()
                try:
                    work(rows, columns)
                except torch.OutOfMemoryError:
                    if len(rows) * len(columns) == 1:
                        raise
                    self.memory = max(1 << 16, self.memory // 2)
                    self.a.forget()
                    self.b.forget()
                    waiting += halves((rows, columns), self.symmetric)

    def prepared(self, rows: range, columns: range) -> tuple[Features, Features]:
        left = self.a.block(rows)
        return left, left if self.symmetric and rows == columns else self.b.block(columns, remember=False)

    def block(self, rows: range, columns: range, prepared: tuple[Features, Features] | None = None) -> Tensor:
        out = self.distance.score(*(prepared or self.prepared(rows, columns)))
        diagonal = self.symmetric and rows == columns
        if self.distance.resolution and (diagonal or out.min() < self.distance.resolution):
            close = out < self.distance.resolution
            i, j = (close.tril_(-1) if diagonal else close).nonzero(as_tuple=True)
            out[i, j] = self._precise(i + rows.start, j + columns.start)
        if diagonal:
            out = out.tril_(-1)
            return out + out.T
        return out

    def pairs(self, rows: Tensor, columns: Tensor) -> Tensor:
        out = torch.empty(len(rows), dtype=torch.float32, device=self.device)
        sparse = 4 * len(rows) < len(self.b)  # too few pairs to be worth preparing every row
        for span in map(as_slice, spans(len(rows), self.memory // 16 // self.b.row_bytes)):
            (left, i), (right, j) = self.a.pick(rows[span], False), self.b.pick(columns[span], sparse)
            out[span] = self.distance.score_pairs(left, right, i, j)
        if self.distance.resolution:
            close = (out < self.distance.resolution).nonzero()[:, 0]
            out[close] = self._precise(rows[close], columns[close])
        return out

    def _precise(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Near-duplicates: exactly 0 for identical features, else the float64 distance, kept above 0."""
        out = torch.zeros(len(rows), dtype=torch.float32, device=self.device)
        step = self.memory // 16 // (PREPARE_FACTOR * self.b.row_bytes)
        for span in spans(len(rows), min(step, 64 * working_elements(self.device) // self.b.row_bytes)):
            (a, i), (b, j) = (
                self._distinct(self.a, rows[as_slice(span)]),
                self._distinct(self.b, columns[as_slice(span)]),
            )
            differs = torch.stack([(a[name][i] != b[name][j]).reshape(len(i), -1).any(1) for name in a]).any(0)
            at = differs.nonzero()[:, 0]
            if len(at):
                exact = self.distance.score_pairs(self.distance.prepare(a), self.distance.prepare(b), i[at], j[at])
                out[at + span.start] = exact.clamp_min(TINY).float()
        return out

    def _distinct(self, side: PreparedRows, rows: Tensor) -> tuple[Features, Tensor]:
        distinct, where = rows.unique(return_inverse=True)
        return move(move(side.features.take(distinct), self.device), torch.float64), where
