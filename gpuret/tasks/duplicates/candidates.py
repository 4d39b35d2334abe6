"""Thumbnails -> the pairs that may be copies, each with a rough warp between the two.

A view is a crop of a thumbnail, described by its lowest DCT coefficients. Every view of a picture is searched for
among the whole thumbnails of the others. Flips and quarter turns only reorder and negate coefficients, so they need
no views of their own: a view is turned to the one of its eight orientations that lies nearest to a centroid, and is
searched for in that centroid's cell alone. A whole thumbnail is filed in several cells and orientations.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpuret.distances.euclidean import Euclidean
from gpuret.runtime.device import Resources
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.progress import progress
from gpuret.search.engine import Engine, Request
from gpuret.tasks.duplicates.thumbnails import SIDE

CANDIDATES = 4  # for each picture
PICTURES_A_CELL = 64  # at least
_FILINGS = 8  # of each whole thumbnail
_LEAST_COSINE = 0.7
_FREQUENCIES = 8
_LENGTH = _FREQUENCIES**2
# The centre and half-length of a crop along one axis, which runs from -1 to 1. The views are all pairs of these.
_CROPS = [(0.0, 1.0), (-0.09, 0.9), (0.09, 0.9), (-0.24, 0.76), (-0.12, 0.78), (0.0, 0.78), (0.12, 0.78), (0.24, 0.76)]
_VIEWS = len(_CROPS) ** 2
_VIEW_BYTES = 4 * _LENGTH * 4  # with its temporaries
_CPU_BLOCK = 1 << 13  # pictures whose views are held at once
_CPU_STEP = 1 << 11  # views whose temporaries stay near a CPU's cache


class Pairs(NamedTuple):
    """P pairs of pictures."""

    first: Tensor
    second: Tensor
    """Both (P,): the pictures' numbers."""
    warps: Tensor
    """(P, 3, 3): affine maps from the second's thumbnail to the first's, in coordinates (x, y, 1) from -1 to 1."""

    def take(self, which: Tensor | slice) -> "Pairs":
        """Some of the pairs."""
        return Pairs(*(column[which] for column in self))


class Views:
    """Describes crops of thumbnails, on one device."""

    def __init__(self, device: torch.device) -> None:
        centres, halves = torch.tensor(_CROPS, dtype=torch.float32).T[:, :, None, None]
        pixels = (torch.arange(SIDE, dtype=torch.float32) + 0.5) * 2 / SIDE - 1
        within = (((pixels - centres) / halves + 1) / 2).clamp(0, 1)
        frequencies = torch.arange(_FREQUENCIES)
        window = torch.sin(math.pi * within).clamp(min=0)
        cosines = torch.cos(math.pi * frequencies[:, None].float() * within)
        # Higher frequencies ignore the mean under the window, and so the picture's brightness.
        means = (window * cosines).sum(2, keepdim=True) / window.sum(2, keepdim=True)
        basis = window * (cosines - means * (frequencies[:, None] > 0))
        self._basis = (basis / halves).flatten(0, 1).to(device)
        self._weights = torch.hypot(frequencies[:, None].float(), frequencies.float()).pow(0.6).flatten().to(device)

        crops = torch.eye(3, dtype=torch.float32).repeat(len(_CROPS), len(_CROPS), 1, 1)
        crops[:, :, 0, 0], crops[:, :, 0, 2] = halves.view(1, -1), centres.view(1, -1)
        crops[:, :, 1, 1], crops[:, :, 1, 2] = halves.view(-1, 1), centres.view(-1, 1)
        self.crops = crops.flatten(0, 1).to(device)
        """(views, 3, 3): from each view to its thumbnail."""

        turns, orders, signs = [], [], []
        numbers = torch.arange(_LENGTH).view(_FREQUENCIES, _FREQUENCIES)
        for swap, y, x in torch.cartesian_prod(torch.arange(2), *[torch.tensor([1, -1])] * 2).tolist():
            flip = torch.diag(torch.tensor([x, y, 1], dtype=torch.float32))
            turns.append(flip[[1, 0, 2]] if swap else flip)
            orders.append((numbers.T if swap else numbers).flatten())
            signs.append(torch.outer(y**frequencies, x**frequencies).flatten().float())
        self.turns = torch.stack(turns).to(device)
        """(8, 3, 3): from each orientation to the view as it stands."""
        self._orders, self._signs = torch.stack(orders).to(device), torch.stack(signs).to(device)

    def describe(self, thumbnails: Tensor, whole_only: bool = False) -> Tensor:
        """Thumbnails (N, SIDE, SIDE) -> unit vectors (N * views, D), or (N, D) if `whole_only`."""
        basis = self._basis[:_FREQUENCIES] if whole_only else self._basis
        crops = len(basis) // _FREQUENCIES
        coefficients = basis @ (thumbnails.to(basis.device).float() @ basis.T)
        vectors = coefficients.view(-1, crops, _FREQUENCIES, crops, _FREQUENCIES).transpose(2, 3).reshape(-1, _LENGTH)
        vectors = vectors * self._weights
        # The power 3/4 keeps a few strong edges from deciding alone.
        return normalize(vectors * vectors.abs().add_(1e-6).sqrt_().rsqrt_())

    def turned(self, vectors: Tensor, turns: Tensor) -> Tensor:
        """The vectors (N, D) that the views would have in the orientations `turns` (N,)."""
        return vectors.gather(1, self._orders.index_select(0, turns)).mul_(self._signs.index_select(0, turns))

    def probes(self, centroids: Tensor) -> Tensor:
        """(C, D) -> (C * 8, D). A vector's product with row 8c + t is that of its orientation t with centroid c."""
        signed = centroids[:, None] * self._signs
        return torch.empty_like(signed).scatter_(2, self._orders.expand_as(signed), signed).flatten(0, 1)


class CandidateSearch:
    """The whole thumbnails of the pictures numbered `among` (N,), filed in cells. `thumbnails` are on the CPU."""

    def __init__(self, thumbnails: Tensor, among: Tensor, resources: Resources) -> None:
        self._thumbnails, self._resources, self._views = thumbnails, resources, Views(resources.device)
        # With this many cells, finding a view's cell costs about as much as searching it.
        self._cells = max(1, min(math.isqrt(len(among)), len(among) // PICTURES_A_CELL))
        self._step = resources.count("block", _VIEW_BYTES + 48 * self._cells)
        if resources.device.type == "cpu":
            self._step = min(self._step, _CPU_STEP)
        parts = among.split(max(1, self._step // _VIEWS))
        self._among = among.to(resources.device)
        self._wholes = torch.cat([self._views.describe(thumbnails[part], whole_only=True) for part in parts])
        self._probes = self._learn_probes()
        filed = torch.cat([(part @ self._probes.T).topk(_FILINGS).indices for part in self._wholes.split(self._step)])
        self._filed = [(places // _FILINGS, turns) for places, turns in self._by_cell(filed.flatten())]

    def pairs(self, queries: Tensor) -> Pairs:
        """The best few candidates for each of the pictures numbered `queries` (Q,) in turn, best first, on the CPU."""
        found, size = [], self._resources.count("prepared rows", _VIEWS * _VIEW_BYTES)
        if self._resources.device.type == "cpu":
            size = min(size, _CPU_BLOCK)
        with progress("searching", len(queries), "images") as bar:
            for block in queries.split(size):
                found.append([column.cpu() for column in self._pairs_of(block)])
                bar.update(len(block))
        return Pairs(*map(torch.cat, zip(*found)))

    def _nearest_probes(self, vectors: Tensor, probes: Tensor) -> Tensor:
        """For each of the vectors (M, D), the row of `probes` with the largest product."""
        found = []
        for part in vectors.split(self._step):
            # Finding where a maximum lies is slow on a CPU, so the cell is found first, and then the orientation.
            products = (probes @ part.T).view(-1, 8, len(part))
            cells = products.amax(1).max(0).indices
            turns = products.gather(0, cells.expand(1, 8, -1))[0].max(0).indices
            found.append(8 * cells + turns)
        return torch.cat(found)

    def _learn_probes(self) -> Tensor:
        """Spherical k-means on an even sample, with each vector in the orientation that suits its centroid."""
        sample = self._wholes[:: max(1, len(self._wholes) // (50 * self._cells))]
        centroids = sample[:: len(sample) // self._cells][: self._cells]
        for _ in range(5):
            nearest = self._nearest_probes(sample, self._views.probes(centroids))
            centroids = normalize(centroids.index_add(0, nearest // 8, self._views.turned(sample, nearest % 8)))
        return self._views.probes(centroids)

    def _by_cell(self, probes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each cell, the positions in `probes` (M,) that name it, and their orientations."""
        order = (probes // 8).argsort(stable=True)
        sizes = torch.bincount(probes // 8, minlength=self._cells).tolist()
        return zip(order.split(sizes), (probes[order] % 8).split(sizes))

    def _pairs_of(self, block: Tensor) -> Pairs:
        views, device = self._views, self._resources.device
        parts = block.split(max(1, self._step // _VIEWS))
        vectors = torch.cat([views.describe(self._thumbnails[part]) for part in parts])
        probes = self._nearest_probes(vectors, self._probes)
        # Each view's two nearest thumbnails, since one of them may be its own.
        cosines = vectors.new_full((len(vectors), 2), -1.0)
        others, other_turns = torch.zeros(2, len(vectors), 2, dtype=torch.int64, device=device)
        for (asking, turns), (filed, filed_turns) in zip(self._by_cell(probes), self._filed):
            if len(asking) and len(filed):
                k = min(2, len(filed))
                rows = FeatureTable.of({"vector": views.turned(self._wholes[filed], filed_turns)})
                queries = FeatureTable.of({"vector": views.turned(vectors[asking], turns)})
                engine = Engine(Euclidean(), rows, self._resources)
                distances, nearest, _ = engine.search_table(queries, Request(k, None, None, None), quiet=True)
                nearest = nearest.to(device)
                cosines[asking, :k] = 1 - distances.to(device).square() / 2
                others[asking, :k], other_turns[asking, :k] = self._among[filed[nearest]], filed_turns[nearest]

        own = block.to(device)[:, None]
        others, cosines = others.view(len(block), -1), cosines.view(len(block), -1)
        best = _best_distinct(cosines.masked_fill(others == own, -1), others)
        view = best // 2
        warps = views.crops[view % _VIEWS] @ views.turns[probes[view] % 8] @ views.turns[other_turns.flatten()[best]].mT
        return Pairs(own[view // _VIEWS, 0], others.flatten()[best], warps)


def _best_distinct(cosines: Tensor, others: Tensor) -> Tensor:
    """The flat positions of each row's best few entries that name different `others`. Both are (Q, M)."""
    starts = torch.arange(len(cosines), device=cosines.device) * cosines.shape[1]
    positions, values = [], []
    for _ in range(CANDIDATES):
        value, column = cosines.max(1)
        cosines = cosines.masked_fill(others == others.gather(1, column[:, None]), -1)
        positions.append(starts + column)
        values.append(value)
    return torch.stack(positions, 1)[torch.stack(values, 1) >= _LEAST_COSINE]
