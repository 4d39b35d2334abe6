"""Items -> chunks of whole pictures with their features. The device works while later files decode."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from sys import intern
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from gpuret.ingest.listing import Item
from gpuret.ingest.pixels import Block, Encoding, pieces, shared_ranges
from gpuret.ingest.reading import LOOKAHEAD, Loaded, peek_deep, read
from gpuret.ingest.rules import Range
from gpuret.jobs.batching import LARGEST_LEVEL, Batcher
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import ImageError
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import Features, move, spans, take
from gpuret.store.settings import Settings

RANGE_SAMPLE = 32
_CHUNK_BYTES = 64 << 20


class Described(NamedTuple):
    name: str
    place: int
    stamp: int
    digest: int
    tiles: tuple[str, ...]


@dataclass
class Chunk:
    """Whole pictures, their rows of features in the same order, and the items that were skipped."""

    pictures: list[Described] = field(default_factory=list)
    features: Features = field(default_factory=dict)
    skipped: list[tuple[Described, str]] = field(default_factory=list)


def settle_ranges(items: Iterable[Item], settings: Settings, ranges: dict[str, Range]) -> Iterable[Item]:
    """Add to `ranges` the kinds of deep picture that a fixed sample shows. Returns the items, unconsumed."""
    if settings.rules.value_range is not None:
        return items
    if isinstance(items, Sequence):
        count = min(len(items), RANGE_SAMPLE)
        sample = [items[i * len(items) // count] for i in range(count)]
    else:
        items = iter(items)
        sample = list(islice(items, RANGE_SAMPLE))
        items = chain(sample, items)
    ranges.update(shared_ranges(peek_deep(sample, settings.rules)) | ranges)
    return items


def _cut(loaded: Loaded, settings: Settings, query: bool, batcher: Batcher, bar: tqdm) -> tuple[Described, str | None]:
    """Queue a picture's pieces. Returns those queued, and the problem if it could not be cut to its end."""
    item, problem, tiles = loaded.item, None, []
    try:
        if loaded.raster is None:
            raise ImageError(loaded.problem)
        for suffix, block in pieces(loaded.raster, settings.rules, settings.method.min_side, query):
            batcher.add(block, loaded.encoding)
            tiles.append(intern(suffix))
            if len(tiles) % 256 == 0:  # one scan can take minutes
                bar.set_postfix_str(f"{len(tiles):,} tiles of a large picture")
    except ImageError as error:
        problem = str(error)
    return Described(item.name, item.place, item.stamp, loaded.digest, tuple(tiles)), problem


def _finish(cut: list[tuple[Described, str | None]], features: Features) -> Chunk:
    """Drop the pictures that turned out unusable. This is a chunk's only wait for the device."""
    features = move(features, torch.device("cpu"))
    peaks = features.pop("peak", torch.empty(0))
    chunk, start, sound = Chunk(), 0, bool((peaks <= LARGEST_LEVEL).all())
    keep = np.ones(len(peaks), bool)
    for picture, problem in cut:
        rows = slice(start, start := start + len(picture.tiles))
        if not (problem or sound or (worst := peaks[rows].max()) <= LARGEST_LEVEL):
            far = "has values far beyond the index's value range; check its no-data value, or set --range"
            problem = far if worst.isfinite() else "has NaN or infinite pixels"
        if problem:
            chunk.skipped.append((picture, problem))
            keep[rows] = False
        else:
            chunk.pictures.append(picture)
    if chunk.pictures:
        chunk.features = features if keep.all() else take(features, torch.from_numpy(keep.nonzero()[0]))
    return chunk


class Stacked(list[Item]):
    """The items of one array or tensor, which can go to the device without being taken apart."""

    def __init__(self, items: Iterable[Item], batch: Block) -> None:
        super().__init__(items)
        self.batch = batch


def _as_stack(items: Stacked, settings: Settings, ranges: dict[str, Range]) -> tuple[Block, Encoding] | None:
    """The batch as pieces, if no rule would cut, shrink or refuse its pictures."""
    rules, batch = settings.rules, items.batch
    if not items or rules.tile or rules.max_side or rules.bands:
        return None
    for first in read(items[:1], rules, ranges, 1 << 30):
        if first.raster and (first.raster.kind == "fixed" or rules.value_range or first.raster.kind in ranges):
            height, width = first.raster.pixels.shape[:2]
            if min(height, width) >= settings.method.min_side and height * width <= rules.max_area:
                return (batch.movedim(1, -1) if isinstance(batch, torch.Tensor) else batch)[:, None], first.encoding
    return None


def describe(
    items: Iterable[Item],
    settings: Settings,
    ranges: dict[str, Range],
    resources: Resources,
    *,
    query: bool = False,
    timed: bool = False,
    stop_at_skip: bool = False,
    lookahead: int = LOOKAHEAD,
    expected: int | None = None,
    quiet: bool = False,
) -> Iterator[Chunk]:
    """Chunks of bounded size. If `timed`, also one after a second, and then at intervals of up to a minute."""
    batcher, cut = Batcher(settings, resources), []
    with progress("reading", len(items) if isinstance(items, list) else expected, "images", quiet) as bar:
        if isinstance(items, Stacked) and (whole := _as_stack(items, settings, ranges)):
            blocks, encoding = whole
            for span in spans(len(items), 4 * batcher.batch_pixels // math.prod(blocks.shape[2:4])):
                batcher.add_stack(blocks[span.start : span.stop], encoding)
                bar.update(len(span))
            yield _finish([(Described(item.name, item.place, 0, 0, ("",)), None) for item in items], batcher.drain())
            return
        start = last = time.monotonic()
        for loaded in read(items, settings.rules, ranges, resources.memory, lookahead):
            cut.append(_cut(loaded, settings, query, batcher, bar))
            bar.update()
            now = time.monotonic()
            due = timed and now - last > min(60, max(1, (now - start) / 4))
            if due or (stop_at_skip and cut[-1][1]) or batcher.bytes > min(_CHUNK_BYTES, resources.memory // 8):
                yield _finish(cut, batcher.drain())
                cut, last = [], time.monotonic()
        if cut:
            yield _finish(cut, batcher.drain())
