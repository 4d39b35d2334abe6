"""Items -> features: pieces of one shape are batched for the device while later files decode."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from sys import intern
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.device import Resources, true_float32
from gpuret.errors import ImageError
from gpuret.images.listing import Item
from gpuret.images.raster import Block, Encoding, pieces, shared_ranges, to_levels, with_channels
from gpuret.images.reading import Loaded, peek_deep, read
from gpuret.images.rules import Range
from gpuret.settings import Settings
from gpuret.tensors import Features, join, move, row_bytes, take

BYTES_PER_PIXEL = 384  # the hungriest method's peak, twice over: decoded files get the other half
RANGE_SAMPLE = 32
_LARGEST_LEVEL = 1e8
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
    skipped: list[tuple[Item, str]] = field(default_factory=list)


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


class _Batcher:
    """Collects pieces by shape and extracts a batch whenever it is full."""

    def __init__(self, settings: Settings, resources: Resources) -> None:
        self.settings, self.device = settings, resources.device
        # On a CPU a batch should stay near the cache; on a GPU it should hide the launches.
        ideal = 1 << 26 if self.device.type == "cuda" else 1 << 20
        self.batch_pixels = min(ideal, resources.memory // BYTES_PER_PIXEL)
        self.waiting: dict[tuple[object, ...], tuple[Encoding, list[int], list[Block]]] = {}
        self.waiting_pixels = self.count = self.bytes = 0
        self.rows: list[int] = []
        self.results: list[Features] = []

    def add(self, block: Block, encoding: Encoding) -> None:
        key = (block.shape, block.dtype, block.device, encoding)
        _, rows, blocks = self.waiting.setdefault(key, (encoding, [], []))
        rows.append(self.count)
        blocks.append(block)
        self.count += 1
        self.waiting_pixels += (area := _area(block))
        if (len(blocks) + 1) * area > self.batch_pixels:
            self._run(key)
        elif self.waiting_pixels > 4 * self.batch_pixels:
            self._run(max(self.waiting, key=lambda k: len(self.waiting[k][2]) * _area(self.waiting[k][2][0])))

    def _run(self, key: tuple[object, ...]) -> None:
        encoding, rows, blocks = self.waiting.pop(key)
        self.waiting_pixels -= len(blocks) * _area(blocks[0])
        self.rows += rows
        while blocks:
            batch = blocks[: max(1, self.batch_pixels // _area(blocks[0]))]
            try:
                self.results.append(self._extract(batch, encoding))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_pixels = len(batch) // 2 * _area(batch[0])
            else:
                self.bytes += len(batch) * row_bytes(self.results[-1])
                del blocks[: len(batch)]

    def _extract(self, blocks: list[Block], encoding: Encoding) -> Features:
        with true_float32():
            pixels = to_levels(blocks, encoding, self.device)
            peak = pixels.new_zeros(len(pixels))
            if not str(blocks[0].dtype).endswith("uint8"):
                peak = pixels.abs().flatten(1).amax(1)
                pixels.nan_to_num_().clamp_(-_LARGEST_LEVEL, _LARGEST_LEVEL)
            return self.settings.method.extract(with_channels(pixels, self.settings.gray)) | {"peak": peak}

    def drain(self) -> Features:
        """The features of all pieces since the last drain, in the order they were added."""
        for key in list(self.waiting):
            self._run(key)
        features = take(join(self.results), torch.tensor(self.rows, dtype=torch.int64).argsort())
        self.rows, self.results, self.count, self.bytes = [], [], 0, 0
        return features


def _area(block: Block) -> int:
    windows, height, width, _ = block.shape
    return windows * height * width


def _cut(loaded: Loaded, settings: Settings, query: bool, batcher: _Batcher) -> Described:
    if loaded.raster is None:
        raise ImageError(loaded.problem)
    tiles = []
    for suffix, block in pieces(loaded.raster, settings.rules, settings.method.min_side, query):
        batcher.add(block, loaded.encoding)
        tiles.append(intern(suffix))
    item = loaded.item
    return Described(item.name, item.place, item.stamp, loaded.digest, tuple(tiles))


def _finish(chunk: Chunk, features: Features) -> Chunk:
    """Drop the pictures whose pixels turned out unusable. This is a chunk's only wait for the device."""
    if not chunk.pictures:
        return chunk
    peak: Tensor = features.pop("peak").cpu()
    if not (peak <= _LARGEST_LEVEL).all():
        sizes = torch.tensor([len(picture.tiles) for picture in chunk.pictures])
        worst = torch.stack([part.max() for part in peak.split(sizes.tolist())])
        good = worst <= _LARGEST_LEVEL
        for row in (~good).nonzero()[:, 0].tolist():
            far = "has values far beyond the index's value range; check its no-data value, or set --range"
            picture = chunk.pictures[row]
            reason = far if worst[row].isfinite() else "has NaN or infinite pixels"
            chunk.skipped.append((Item(picture.name, stamp=picture.stamp), reason))
        chunk.pictures = [picture for picture, keep in zip(chunk.pictures, good.tolist()) if keep]
        features = take(features, good.repeat_interleave(sizes).nonzero()[:, 0])
    chunk.features = move(features, torch.device("cpu"))
    return chunk


def describe(
    items: Iterable[Item],
    settings: Settings,
    ranges: dict[str, Range],
    resources: Resources,
    *,
    query: bool = False,
    timed: bool = False,
    stop_at_skip: bool = False,
) -> Iterator[Chunk]:
    """Chunks of bounded size. If `timed`, also one after a second, and then at intervals of up to a minute."""
    batcher, chunk = _Batcher(settings, resources), Chunk()
    start = last = time.monotonic()
    for loaded in read(items, settings.rules, ranges, resources.memory):
        try:
            chunk.pictures.append(_cut(loaded, settings, query, batcher))
        except ImageError as error:
            chunk.skipped.append((loaded.item, str(error)))
        now = time.monotonic()
        due = timed and now - last > min(60, max(1, (now - start) / 4))
        if (
            due
            or (stop_at_skip and chunk.skipped)
            or batcher.bytes > min(_CHUNK_BYTES, resources.memory // 8)
        ):
            yield _finish(chunk, batcher.drain())
            chunk, last = Chunk(), time.monotonic()
    if chunk.pictures or chunk.skipped:
        yield _finish(chunk, batcher.drain())
