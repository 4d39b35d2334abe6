"""Fitting a correlogram's thresholds and weights to labelled pictures, by CMA-ES.

The pixels are read once, into cumulative joint histograms of finely binned response pairs. The
correlogram for any thresholds on the bins' edges is then four look-ups for each feature.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuret.evaluation.labels import labels_for
from gpuret.evaluation.metrics import Scores, evaluate, query_figures
from gpuret.index import Index
from gpuret.kernels.correlogram import BINS, overlap, ridges
from gpuret.kernels.weighted_l1 import weighted_l1
from gpuret.methods import Method
from gpuret.methods.base import Extractor
from gpuret.methods.correlogram import Correlogram, flat_centred, frequencies
from gpuret.pipeline.extract import extract
from gpuret.runtime.device import DeviceLike, Resources, cpu_by_default, true_float32
from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.progress import log, progress
from gpuret.runtime.tensors import Features, allocate, take
from gpuret.sources.listing import Listing
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs
from gpuret.store.keys import Keys
from gpuret.store.rows import RowTable
from gpuret.store.settings import Settings, given_values

EDGES = tuple(float(f"{0.04 * 1.2**i:.3g}") for i in range(43))
MAX_ROWS = 2000  # fitted, and as many held out: a fitness costs the square of it
POPULATION = 20
_FINE_BINS = len(EDGES) + 1
_EDGES_PER_UNIT = 3.0  # of the optimiser's coordinates, in which weights change by e
_WEIGHT_PENALTY = 0.3


@dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    method: Correlogram
    """The tuned method, ready for Index.build."""
    before: Scores
    after: Scores
    """Both on pictures that were not fitted."""
    fitted: int

    def as_dict(self) -> dict[str, Any]:
        """The JSON that `gpuret index --params` reads."""

        def brief(scores: Scores) -> dict[str, float]:
            return {name: round(value, 2) for name, value in asdict(scores).items() if isinstance(value, int | float)}

        report = {"fitted": self.fitted, "held_out_before": brief(self.before), "held_out_after": brief(self.after)}
        return {"method": self.method.name, "report": report, "options": asdict(self.method)}


@dataclass(frozen=True)
class _Histograms(Extractor):
    """Features from which any thresholds' counts can be read: how many values, and pairs, lie below each edge."""

    gray = True
    of: Correlogram

    @property
    def min_side(self) -> int:
        return self.of.min_side

    def extract(self, pixels: Tensor) -> Features:
        edges, tables = pixels.new_tensor(EDGES), []
        owner = torch.arange(len(pixels), device=pixels.device).repeat_interleave(pixels.shape[1])[:, None, None]
        for _, response, geometry in self.of.subbands(flat_centred(pixels)):
            bins = torch.bucketize(ridges(response, geometry.across).contiguous(), edges, out_int32=True)
            first = (bins + (owner * _FINE_BINS).int()) * _FINE_BINS
            for offset in ((0, 0), *geometry.partners):
                cells = (overlap(first, offset)[0] + overlap(bins, offset)[1]).flatten()
                tables.append(cells.bincount(minlength=len(pixels) * _FINE_BINS**2).view(-1, _FINE_BINS, _FINE_BINS))
        return {"below": torch.stack(tables, 1).cumsum(2).cumsum(3).int()}

    def pool(self, parts: Features, shares: Tensor) -> Features:
        return {"below": parts["below"].sum(0, dtype=torch.int32)}


class _Sample:
    """Labelled pictures' histograms on the device."""

    def __init__(self, method: Correlogram, below: Tensor, labels: list[Any]) -> None:
        self.method = method
        self.below = below.unflatten(1, (method.scales, -1)).permute(1, 3, 4, 0, 2).contiguous()
        classes = torch.tensor(np.unique(list(map(str, labels)), return_inverse=True)[1], device=below.device)
        self.same = classes[:, None] == classes

    def distances(self, edges: np.ndarray, weights: np.ndarray) -> Tensor:
        """For thresholds EDGES[edges], (scales, BINS)."""
        low = torch.tensor(edges, device=self.below.device)
        high = torch.cat([low[:, 1:], torch.full_like(low[:, :1], _FINE_BINS - 1)], 1)
        scale, below = torch.arange(len(low), device=low.device)[:, None], self.below
        counts = below[scale, high, high] - below[scale, high, low] - below[scale, low, high] + below[scale, low, low]
        features = frequencies(counts.permute(2, 0, 3, 1).unflatten(2, (self.method.directions, -1))).flatten(1)
        return weighted_l1(features, features, features.new_tensor(weights), self.method.relative)

    def fitness(self, edges: np.ndarray, weights: np.ndarray) -> Tensor:
        """Mean average precision, with some weight on the first ten results."""
        figures = query_figures(self.same.gather(1, self.distances(edges, weights).argsort(dim=1, stable=True)))
        _, precision_at_10, _, average_precision, _ = figures.mean(0)
        return average_precision + 0.25 * precision_at_10


class _Space:
    """The optimiser's coordinates: moves of the thresholds, and log factors on the weights.

    A weight's factor is the product of one for its direction, one for its level and one for its distance,
    all within its scale. That leaves few enough unknowns to be fitted to hundreds of pictures.
    """

    def __init__(self, start: Correlogram) -> None:
        self.start = start
        self.edges = np.interp(np.log(start.thresholds or ()), np.log(EDGES), range(len(EDGES))).reshape(-1, BINS)
        self.widths = [BINS, *start.shape[1:]] if start.relative else [BINS]
        self.size = start.scales * sum(self.widths)

    def decode(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Edges, weights, and a penalty on straying weights."""
        moves, *factors = np.split(point.reshape(self.start.scales, -1), np.cumsum(self.widths)[:-1], axis=1)
        order = np.arange(BINS)
        edges = np.sort(np.rint(self.edges + _EDGES_PER_UNIT * moves).astype(np.int64)) - order
        edges = np.maximum.accumulate(edges.clip(0, len(EDGES) - BINS), axis=1) + order
        weights = np.reshape(self.start.weights or (), self.start.shape)
        if not factors:
            return edges, weights.ravel(), 0.0
        direction, level, distance = factors
        weights = weights * np.exp(direction[:, :, None, None] + level[:, None, :, None] + distance[:, None, None])
        return (edges, weights.ravel() / weights.mean(), _WEIGHT_PENALTY * float(np.mean(np.hstack(factors) ** 2)))


def _optimise(sample: _Sample, space: _Space, generations: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    from cmaes import CMA

    optimiser = CMA(np.zeros(space.size), sigma=0.5, population_size=POPULATION, seed=seed)
    with progress("tuning", generations, "generations") as bar:
        for _ in range(generations):
            points = [optimiser.ask() for _ in range(POPULATION)]
            decoded = [space.decode(point) for point in points]
            fitness = torch.stack([sample.fitness(edges, weights) for edges, weights, _ in decoded]).tolist()
            optimiser.tell([(point, d[2] - value) for point, d, value in zip(points, decoded, fitness)])
            bar.update()
    return space.decode(optimiser.mean)[:2]


def _split(labels: list[Any], groups: list[str], limit: int) -> tuple[list[int], list[int]]:
    """Rows to fit and rows to hold out: about every third, with a picture's tiles on one side.

    A class cut from a single picture goes to one side whole.
    """
    classes: dict[Any, dict[str, list[int]]] = {}
    for row, (label, group) in enumerate(zip(labels, groups)):
        classes.setdefault(label, {}).setdefault(group, []).append(row)
    sides: tuple[list[int], list[int]] = ([], [])
    for number, pictures in enumerate(classes.values()):
        for i, rows in enumerate(pictures.values()):
            sides[(number if len(pictures) < 6 else i) % 3 == 1].extend(rows)
    return _at_most(sides[0], limit), _at_most(sides[1], limit)


def _at_most(rows: list[int], limit: int) -> list[int]:
    if len(rows) <= limit:
        return rows
    log.info("using %d of %d rows", limit, len(rows))
    return sorted(np.random.RandomState(0).choice(rows, limit, replace=False).tolist())


def _read_again(index: Index, images: Images, extractor: Extractor, rows: list[int], workers: int | None) -> Features:
    """Some rows of an index under another extractor. Other rows' features are dropped as they come."""
    now, rules, resources = index.snapshot(), index.settings.rules, index.engine.resources
    wanted = {key: position for position, key in enumerate(now.keys.take(np.array(rows)))}
    names = set(now.table.take(np.sort(rows)).names.strings())
    out: Features = {}

    def needed(listings: Iterator[Listing]) -> Iterator[Listing]:
        return (one[[i for i, name in enumerate(one.names) if name in names]] for one in listings)

    ranges = replace(now.collection.value_ranges(), is_settled=True)
    for batch in extract(
        images, extractor, rules, resources, ranges=ranges, workers=workers, select=needed, warn=False, on_device=True
    ):
        keys = Keys(RowTable.of_batch(batch, now.table.tiled))
        positions = torch.tensor([wanted.pop(key, -1) for key in keys], dtype=torch.int64)
        out = out or allocate(batch.features, len(rows), resources.device)
        for name, value in take(batch.features, (positions >= 0).nonzero()[:, 0]).items():
            out[name][positions[positions >= 0]] = value
    require(not wanted, "the images changed during tuning, or came from an iterator; give paths or a list")
    return out


@cpu_by_default()
def tune(
    images: Images,
    labels: Any,
    method: str | Method = "gwc",
    *,
    include: Globs = None,
    exclude: Globs = None,
    held_out: Images = None,
    held_out_labels: Any = None,
    generations: int = 150,
    seed: int = 0,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    workers: int | None = None,
    **rules: Any,
) -> Tuning:
    """Tune `gwc`, `ewc` or `wc`, starting from the options given.

    `labels` is "source", "folder", a file of labels, or a class for each row. A third of the pictures are kept
    back for the report, unless `held_out` gives others. The images are read twice, so not from an iterator.
    """
    if not find_spec("cmaes"):
        raise GpuretError('tuning needs the cmaes package; install it, or gpuret with pip install ".[tune]"')
    settings = Settings.from_values(given_values(rules | {"method": method}))
    start, resources = settings.method, Resources.choose(device, memory)
    require(isinstance(start, Correlogram), f"{start.name} has nothing to tune; use gwc, ewc or wc")
    require(generations >= 1, f"generations={generations} must be 1 or more")
    assert isinstance(start, Correlogram)
    options: dict[str, Any] = {**asdict(settings.rules), "device": resources.device, "memory": resources.memory}
    row_bytes = 4 * _FINE_BINS**2 * math.prod(start.shape[:2]) * (1 + len(start.distances))
    limit = min(MAX_ROWS, max(32, resources.memory // (3 * row_bytes)))

    def labelled(source: Images, classes: Any) -> tuple[Index, list[Any]]:
        index = Index.build(source, start, include=include, exclude=exclude, workers=workers, **options)
        found = (
            labels_for(index, classes) if isinstance(classes, str | PathLike) else list(np.asarray(classes).tolist())
        )
        require(len(found) == len(index), f"there are {len(found)} labels for {len(index)} rows")
        return index, found

    index, classes = labelled(images, labels)
    if held_out is None:
        rows, test_rows = _split(classes, index.pictures, limit)
        test, test_classes = index, classes
    else:
        test, test_classes = labelled(held_out, labels if held_out_labels is None else held_out_labels)
        rows, test_rows = (_at_most(list(range(len(one))), limit) for one in (index, test))
    parts = [classes[row] for row in rows], [test_classes[row] for row in test_rows]
    enough = all(1 < len(set(part)) < len(part) for part in parts)
    require(enough, "tuning needs two classes with several pictures each, both to fit and to hold out; label more")
    with true_float32():
        below = _read_again(index, images, _Histograms(start), rows, workers)["below"]
        edges, weights = _optimise(_Sample(start, below, parts[0]), _Space(start), generations, seed)
        del below
        thresholds = tuple(EDGES[edge] for edge in edges.ravel())
        tuned = replace(start, thresholds=thresholds, weights=tuple(float(f"{w:.4g}") for w in weights))
        features = take(test.features, torch.tensor(test_rows))
        before = evaluate(start.distance.score(features, features), parts[1])
        features = _read_again(test, images if held_out is None else held_out, tuned, test_rows, workers)
        return Tuning(tuned, before, evaluate(tuned.distance.score(features, features), parts[1]), len(rows))
