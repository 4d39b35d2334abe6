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
from torch.nn.functional import normalize, pad

from gpuret.kernels.products import has_quick_bfloat16, positive_product, product
from gpuret.runtime.device import Resources
from gpuret.runtime.progress import progress
from gpuret.tasks.duplicates.thumbnails import SIDE

CANDIDATES = 4  # for each picture
PICTURES_A_CELL = 64  # at least
FEW_PICTURES = 2000  # up to this many, the views of a half are taken at every position
_FILINGS = 8  # of each whole thumbnail
_GROUP = 32
_LEAST_COSINE = 0.7
_SMALL_VIEW_COSINE = 0.8  # a small part is smoother, and more often matches by chance
_FREQUENCIES = 8
_LENGTH = _FREQUENCIES**2
_VIEW_BYTES = 4 * _LENGTH * 4  # with its temporaries
_CPU_BLOCK = 1 << 20  # views that are held at once
_CPU_STEP = 1 << 11  # views whose temporaries stay near a CPU's cache

_Crops = list[tuple[float, float]]
"""The centres and half-lengths of crops along one axis, which runs from -1 to 1."""
_WHOLE: _Crops = [(0.0, 1.0)]
_LARGE = [*_WHOLE, (-0.09, 0.9), (0.09, 0.9), (-0.24, 0.76), (-0.12, 0.78), (0.0, 0.78), (0.12, 0.78), (0.24, 0.76)]


def _small(dense: bool) -> list[tuple[_Crops, _Crops]]:
    """Crops to a half of one side or both, and if `dense` those between these and the large ones."""

    def spread(half: float, count: int) -> _Crops:
        return [((1 - half) * (2 * number / (count - 1) - 1), half) for number in range(count)]

    halves, more = spread(0.5, 11 if dense else 3), spread(0.63, 7)
    return [(halves, halves), (halves, _WHOLE), (_WHOLE, halves)] + [
        (more, more),
        (more, _WHOLE),
        (_WHOLE, more),
    ] * dense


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
    """Describes crops of thumbnails, on one device. Each of the `grids` pairs every crop down with every one across."""

    def __init__(self, grids: list[tuple[_Crops, _Crops]], device: torch.device) -> None:
        self._bases = [(_basis(down).to(device), _basis(across).to(device)) for down, across in grids]
        frequencies = torch.arange(_FREQUENCIES)
        self._weights = torch.hypot(frequencies[:, None].float(), frequencies.float()).pow(0.6).flatten().to(device)
        crops = [[[w, 0, x], [0, h, y], [0, 0, 1]] for down, across in grids for y, h in down for x, w in across]
        self.crops = torch.tensor(crops, dtype=torch.float32, device=device)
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

    def describe(self, thumbnails: Tensor) -> Tensor:
        """Thumbnails (N, SIDE, SIDE) -> unit vectors (N * views, D)."""
        pixels, parts = thumbnails.to(self.crops.device).float(), []
        for down, across in self._bases:
            shape = len(pixels), -1, _FREQUENCIES, len(across) // _FREQUENCIES, _FREQUENCIES
            parts.append((down @ product(pixels, across)).view(shape).transpose(2, 3).reshape(len(pixels), -1))
        vectors = torch.cat(parts, 1).view(-1, _LENGTH).mul_(self._weights)
        # The power 3/4 keeps a few strong edges from deciding alone.
        return normalize(vectors * vectors.abs().add_(1e-6).sqrt_().rsqrt_())

    def turned(self, vectors: Tensor, turns: Tensor) -> Tensor:
        """The vectors (N, D) that the views would have in the orientations `turns` (N,)."""
        return vectors.gather(1, self._orders.index_select(0, turns)).mul_(self._signs.index_select(0, turns))

    def probes(self, centroids: Tensor) -> Tensor:
        """(C, D) -> (C * 8, D). A vector's product with row 8c + t is that of its orientation t with centroid c."""
        signed = centroids[:, None] * self._signs
        return torch.empty_like(signed).scatter_(2, self._orders.expand_as(signed), signed).flatten(0, 1)


def _basis(crops: _Crops) -> Tensor:
    """(crops * _FREQUENCIES, SIDE): the windowed cosines of each crop."""
    centres, halves = torch.tensor(crops, dtype=torch.float32).T[:, :, None, None]
    pixels = (torch.arange(SIDE, dtype=torch.float32) + 0.5) * 2 / SIDE - 1
    within = (((pixels - centres) / halves + 1) / 2).clamp(0, 1)
    frequencies = torch.arange(_FREQUENCIES)[:, None]
    window = torch.sin(math.pi * within).clamp(min=0)
    cosines = torch.cos(math.pi * frequencies.float() * within)
    # Higher frequencies ignore the mean under the window, and so the picture's brightness.
    means = (window * cosines).sum(2, keepdim=True) / window.sum(2, keepdim=True)
    return (window * (cosines - means * (frequencies > 0)) / halves).flatten(0, 1)


class CandidateSearch:
    """The whole thumbnails numbered `among` (N,), filed in cells. With `halves`, small crops are searched for too.

    `thumbnails` and their `owners` are on the CPU, and `among` is in the owners' order. Two thumbnails with one
    owner are never a pair.
    """

    def __init__(self, thumbnails: Tensor, owners: Tensor, among: Tensor, resources: Resources, halves: bool) -> None:
        device = resources.device
        self._thumbnails, self._owners, self._resources = thumbnails, owners.to(device), resources
        self._views = Views([(_LARGE, _LARGE), *_small(len(thumbnails) <= FEW_PICTURES) * halves], device)
        # A candidate needs only a rough cosine, and some CPUs multiply bfloat16 much faster.
        self._dtype = torch.bfloat16 if device.type == "cpu" and has_quick_bfloat16() else torch.float32
        # With this many cells, finding a view's cell costs about as much as searching it.
        self._cells = max(1, min(math.isqrt(len(among)), len(among) // PICTURES_A_CELL))
        self._step = resources.count("block", _VIEW_BYTES + 48 * self._cells)
        if device.type == "cpu":
            self._step = min(self._step, _CPU_STEP)
        whole = Views([(_WHOLE, _WHOLE)], device)
        self._among = among.to(device)
        self._wholes = torch.cat([whole.describe(thumbnails[part]) for part in among.split(max(1, self._step // 16))])
        self._probes = self._learn_probes()
        filed = torch.cat(
            [product(part, self._probes).topk(_FILINGS).indices for part in self._wholes.split(self._step)]
        )
        self._filed = [(places // _FILINGS, turns) for places, turns in self._by_cell(filed.flatten())]

    def pairs(self, queries: Tensor) -> Pairs:
        """The best few candidates for each of the thumbnails numbered `queries` (Q,), on the CPU."""
        found, size = [], self._resources.count("prepared rows", _VIEW_BYTES)
        if self._resources.device.type == "cpu":
            size = min(size, _CPU_BLOCK)
        with progress("searching", len(queries), "images") as bar:
            for block in queries.split(max(1, size // len(self._views.crops))):
                found.append([column.cpu() for column in self._pairs_of(block)])
                bar.update(len(block))
        return Pairs(*map(torch.cat, zip(*found)))

    def _nearest(self, vectors: Tensor, rows: Tensor, left_out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For unit vectors (M, D), the largest cosine with `_padded` rows but for `left_out` (M, L), and its row."""
        count, is_rough = len(vectors), self._dtype == torch.bfloat16
        cosines = (positive_product if is_rough else product)(rows, self._padded(vectors, 0))
        if left_out is not None:
            cosines.scatter_(0, left_out.T, 0)
        # Positive floats are in the order of their bits, which a CPU compares much faster than bfloat16.
        # Finding where a maximum lies is slow too, so its group of rows is found first, and then its row.
        groups = (cosines.view(torch.int16) if is_rough else cosines).unflatten(0, (-1, _GROUP))
        group = groups.amax(1).max(0).indices
        best, row = groups.gather(0, group.expand(1, _GROUP, -1))[0].max(0)
        return best.view(self._dtype)[:count].float(), (group * _GROUP + row)[:count]

    def _padded(self, rows: Tensor, least: int = 1) -> Tensor:
        """Rows (K, D), and at `least` so many of zeros. Few shapes result, and a CPU builds a kernel for each."""
        multiple = max(_GROUP, 1 << max(0, len(rows).bit_length() - 3))
        return pad(rows.to(self._dtype), (0, 0, 0, least + -(len(rows) + least) % multiple))

    def _nearest_probes(self, vectors: Tensor, probes: Tensor) -> Tensor:
        """For each of the vectors (M, D), the row of `probes` with the largest product."""
        rows = self._padded(probes)
        found = torch.cat([self._nearest(part, rows)[1] for part in vectors.split(self._step)])
        return found.clamp_(max=len(probes) - 1)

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
        views, device, count = self._views, self._resources.device, len(self._views.crops)
        parts = block.split(max(1, self._step // count))
        vectors = torch.cat([views.describe(self._thumbnails[part]).to(self._dtype) for part in parts])
        probes, own = self._nearest_probes(vectors, self._probes), block.to(device)
        cosines = torch.zeros(len(vectors), dtype=torch.float32, device=device)
        others, other_turns = torch.zeros(2, len(vectors), dtype=torch.int64, device=device)
        for (all_asking, all_turns), (filed, filed_turns) in zip(self._by_cell(probes), self._filed):
            if not (len(all_asking) and len(filed)):
                continue
            rows, numbers = self._padded(views.turned(self._wholes[filed], filed_turns)), self._among[filed]
            owners, steps = self._owners[numbers], torch.arange(2 * _FILINGS, device=device)
            for asking, turns in zip(all_asking.split(self._step), all_turns.split(self._step)):
                # A picture's own rows are neighbours, since the owners are in order.
                ends = (
                    torch.searchsorted(owners, self._owners[own[asking // count], None], right=end)
                    for end in (False, True)
                )
                own_rows = next(ends) + steps
                own_rows.masked_fill_(own_rows >= next(ends), len(rows) - 1)
                cosines[asking], nearest = self._nearest(
                    views.turned(vectors.index_select(0, asking), turns), rows, own_rows
                )
                nearest.clamp_(max=len(filed) - 1)
                others[asking], other_turns[asking] = numbers[nearest], filed_turns[nearest]

        cosines = cosines.view(-1, count)
        cosines[:, len(_LARGE) ** 2 :] -= _SMALL_VIEW_COSINE - _LEAST_COSINE
        view = _best_distinct(cosines, others.view(-1, count))
        warps = views.crops[view % count] @ views.turns[probes[view] % 8] @ views.turns[other_turns[view]].mT
        return Pairs(own[view // count], others[view], warps)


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
