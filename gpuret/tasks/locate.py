"""Where in an index's pictures a texture occurs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from gpuret.decode.rules import Box, Range
from gpuret.index import Index
from gpuret.queries import Queries
from gpuret.report.overlays import Outline, Overlay
from gpuret.report.page import LARGE_COST, MAX_PICTURES, Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.report.views import Shown
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import GpuretError, check_count, require
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import spans, take
from gpuret.search.engine import Engine
from gpuret.search.matrix import blocks
from gpuret.sources.objects import Images
from gpuret.tasks.pictures import BOX_COLUMNS, Pictures, enclosing

MAX_REGIONS = 1000
GROWTHS = (0.18, 0.4)
"""A region takes in tiles up to this far along the way from its best distance to the background's, by ratio.

The second is for large regions, whose best tile is the best of many, and so is far better than the usual one.
"""
_LARGE = 8  # tiles' areas
_BACKGROUND_QUANTILE = 0.75
_SPARE_REGIONS = 16  # beyond k, which may take the place of those that prove to be of another texture
_SURROUNDINGS = 3  # tiles' sides
_PEERS = 5
_MOST_DOUBT = 2.0
_HEAT_MAPS = MAX_PICTURES // LARGE_COST  # queries whose tiles' distances are kept; a page has no room for more


class Region(NamedTuple):
    """Neighbouring tiles that resemble a query: the box around them, and their distance from it."""

    picture: str
    box: Box
    distance: float


def locate(
    index: Index,
    queries: Images,
    box: Box | None = None,
    k: int = 5,
    *,
    strict: bool = True,
    value_range: Range | None = None,
    workers: int | None = None,
) -> "Locations":
    """The `k` regions of an index's pictures that are most like each query, or like its `box`.

    Boxes are (left, top, width, height) in the upright picture on disk. In an index without tiles, a region is a whole
    picture. Raises UsageError for a wrong argument, and ImageError for a query that cannot be used. Without `strict`,
    such a query is listed in the result's `skipped`, unless no other is left.
    """
    check_count("k", k)
    require(k <= MAX_REGIONS, f"k={k} is more than {MAX_REGIONS:,} regions; use search to rank that many tiles")
    now = index.snapshot()
    require(len(now.table), "the index is empty; add pictures to it")
    require(index.settings.input == "pictures", "imported vectors have no regions to locate; use search")
    pictures = Pictures.of_index(now)
    _, found = Pictures.of_queries(now, queries, value_range, box=box, workers=workers, strict=strict)
    result = Locations([], found.skipped, [], [], now.shown_queries(found), pictures)
    with true_float32(), progress("locating", len(found.sizes), "queries") as bar:
        for number, distances in enumerate(_distances(now.engine, found)):
            background = float(np.quantile(distances, _BACKGROUND_QUANTILE))
            candidates = list(_regions(distances, background, pictures, k + _SPARE_REGIONS * now.table.tiled))
            seeds, regions = zip(*_rescored(candidates, now.engine, pictures)[:k])
            result.regions.append(list(regions))
            result._seeds.append(list(seeds))
            result._heat.append(_heat(distances, background, seeds, pictures) if number < _HEAT_MAPS else {})
            bar.update(1)
    return result


def _distances(engine: Engine, queries: Queries) -> Iterator[np.ndarray]:
    """For each query, every row's mean distance to its tiles, (N,).

    The nearest of its tiles would not do: a corner of background in the query would find all of the background.
    """
    starts, device = queries.table.first_rows, engine.resources.device
    owners = torch.from_numpy(queries.table.rows["file"].astype(np.int64)).to(device)
    for span in spans(len(starts) - 1, engine.resources.count("matrix to rank", 4 * len(engine))):
        tiles = range(starts[span.start], starts[span.stop])
        which = owners[tiles.start : tiles.stop] - span.start
        sums = torch.zeros((len(span), len(engine)), dtype=torch.float32, device=device)
        for rows, columns, values in blocks(engine.scorer(take(queries.features, tiles)), quiet=True):
            sums[:, columns].index_add_(0, which[rows], values)
        yield from sums.cpu().numpy() / np.diff(starts[span.start : span.stop + 1]).astype(np.float32)[:, None]


def _regions(distances: np.ndarray, background: float, pictures: Pictures, k: int) -> Iterator[tuple[int, Region]]:
    """Each region with its nearest row, best first. It grows from the nearest tile that no earlier one touches."""
    free = distances.copy()
    for _ in range(k):
        seed = int(free.argmin())
        if free[seed] == np.inf:
            return
        page = pictures.page_rows(seed)
        members, covered = _grown(seed, page, free, background, pictures) if len(page) > 1 else (page, page)
        free[covered] = np.inf
        (key,), boxes = pictures.shown.keys_at(page[:1]), pictures.boxes(members)
        if boxes is None:
            raise GpuretError(f"{key} is gone, and this older index does not hold its size; use gpuret relocate")
        yield seed, Region(key, enclosing(boxes), float(distances[seed]))


def _rescored(candidates: list[tuple[int, Region]], engine: Engine, pictures: Pictures) -> list[tuple[int, Region]]:
    """Raise the distance of each region whose best tile is more like the tiles around it than like the query.

    A wide area of another texture has many tiles, and the best of them may beat a small true patch by chance.
    """
    tile, seeds = pictures.rules.tile, [seed for seed, _ in candidates]
    if not tile:
        return candidates
    around = []
    for seed in seeds:
        page = pictures.page_rows(seed)
        offsets = abs(pictures.corners[page] - pictures.corners[seed]).max(1)
        around.append(page[(offsets >= tile) & (offsets <= _SURROUNDINGS * tile)])
    counts = list(map(len, around))
    pairs = torch.from_numpy(np.stack([np.repeat(seeds, counts), np.concatenate(around)])).to(engine.resources.device)
    ranked = []
    for (seed, region), peers in zip(candidates, engine.scorer().pairs(pairs[0], pairs[1]).cpu().split(counts)):
        if len(peers) and (spacing := float(peers.sort().values[:_PEERS].mean())) < region.distance > 0:
            doubt = region.distance / max(spacing, region.distance / _MOST_DOUBT)
            region = region._replace(distance=region.distance * doubt**0.5)
        ranked.append((seed, region))
    return sorted(ranked, key=lambda one: one[1].distance)


def _grown(
    seed: int, page: np.ndarray, free: np.ndarray, background: float, pictures: Pictures
) -> tuple[np.ndarray, np.ndarray]:
    """The near tiles that touch or overlap in a chain from `seed`, and all tiles that those touch."""
    tile = pictures.rules.tile or 1
    step = pictures.rules.stride or tile
    cells = -(-tile // step)
    x, y = -(-pictures.table.rows["box"][page, :2].T // step)  # rounding up gives the tile at the edge its own cell
    grid = np.zeros((y.max() + 1, x.max() + 1), bool)
    for growth in GROWTHS:
        limit = max(free[seed], 0) ** (1 - growth) * max(background, 0) ** growth
        grid[y, x] = free[page] <= max(free[seed], limit)
        parts = ndimage.label(ndimage.maximum_filter(grid, cells, mode="constant"))[0]
        region = grid & (parts == parts[y[seed - page[0]], x[seed - page[0]]])
        if region.sum() < _LARGE * (tile / step) ** 2:
            break
    covered = ndimage.maximum_filter(region, 2 * cells + 1, mode="constant")
    return page[region[y, x]], page[covered[y, x]]


def _heat(distances: np.ndarray, background: float, seeds: Sequence[int], pictures: Pictures) -> dict[int, np.ndarray]:
    """For each picture that has a region, how near its tiles are: 1 for the query's best, 0 for the background."""
    best, heat = distances[list(seeds)].min(), {}
    for seed in seeds:
        nearness = (background - distances[pictures.page_rows(seed)]) / (background - best or 1)
        heat[int(pictures.of_row[seed])] = nearness.clip(0, 1) ** 2
    return heat


@dataclass(eq=False, repr=False)
class Locations(TableResult):
    """The regions found for each of Q queries. Iterating gives each query's key with its regions."""

    columns: ClassVar[dict[str, type]] = {
        "query": str,
        "rank": int,
        "picture": str,
        **BOX_COLUMNS,
        "distance": float,
        "path": str,
    }

    regions: list[list[Region]]
    """For each query, best first."""
    skipped: dict[str, str]
    """Key -> why that query cannot be used, and has no result."""
    _seeds: list[list[int]]
    _heat: list[dict[int, np.ndarray]]
    _queries: Shown
    _pictures: Pictures

    @property
    def queries(self) -> list[str]:
        """The key of each query."""
        return list(self._queries.keys)

    def __len__(self) -> int:
        return len(self.regions)

    def __iter__(self) -> Iterator[tuple[str, list[Region]]]:
        return zip(self.queries, self.regions)

    def _with_paths(self) -> Iterator[tuple[str, Iterator[tuple[Region, str | None]]]]:
        for (query, regions), seeds in zip(self, self._seeds):
            yield query, zip(regions, self._pictures.shown.paths_at(np.array(seeds)))

    def rows(self) -> Iterator[Sequence[Any]]:
        for query, regions in self._with_paths():
            for rank, (one, path) in enumerate(regions, 1):
                yield query, rank, one.picture, *one.box, one.distance, path

    def records(self) -> Iterator[dict[str, Any]]:
        for query, regions in self._with_paths():
            yield {"query": query, "regions": [one._asdict() | {"path": path} for one, path in regions]}

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        return self.header[:-1], (row[:-1] for row in self.rows())

    def summary(self) -> str:
        text = f"{counted(sum(map(len, self.regions)), 'region')} for {counted(len(self), 'query', 'queries')}."
        return text if self._pictures.table.tiled else f"{text} The index has no tiles, so each is a whole picture."

    def report(self) -> Report:
        sections = (Section("", self._cards(n), lead=Card(self._queries, n, "Query")) for n in range(len(self)))
        return Report("Places", self.summary(), sections, len(self), "queries")

    def _cards(self, query: int) -> Iterator[Card]:
        """A card for each picture, with all of the query's regions in it."""
        seeds, regions = self._seeds[query], self.regions[query]
        by_picture: dict[int, list[int]] = {}
        for number, seed in enumerate(seeds):
            by_picture.setdefault(int(self._pictures.of_row[seed]), []).append(number)
        for picture, numbers in by_picture.items():
            outlines = [Outline(regions[n].box, str(n + 1)) for n in numbers]
            best, *others = (f"{n + 1} · distance {regions[n].distance:.3g}" for n in numbers)
            overlay = Overlay(outlines=outlines, heat=self._heat[query].get(picture))
            yield self._pictures.card(seeds[numbers[0]], best, "; ".join(others), overlay)
