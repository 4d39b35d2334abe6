"""Items -> features: pieces of one shape are batched for the device while later files decode."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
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


class _Piece(NamedTuple):
    area: int
    row: int
    block: Block
    encoding: Encoding

    @property
    def kind(self) -> tuple[object, ...]:
        """Pieces of one kind can be stacked."""
        return self.block.shape, self.block.dtype, self.block.device, self.encoding


class _Batcher:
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
        while queue:
            batch = queue[: max(1, self.batch_pixels // queue[0].area)]
            try:
                self.results.append(self._extract(batch))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_pixels = len(batch) // 2 * batch[0].area
                continue
            self.rows += [piece.row for piece in batch]
            self.waiting_pixels -= sum(piece.area for piece in batch)
            self.bytes += len(batch) * row_bytes(self.results[-1])
            del queue[: len(batch)]

    def _extract(self, batch: list[_Piece]) -> Features:
        stacks, peaks = [], []
        with true_float32():
            for _, group in groupby(batch, lambda piece: piece.kind):
                alike = list(group)
                pixels = to_levels([piece.block for piece in alike], alike[0].encoding, self.device)
                if str(alike[0].block.dtype).endswith("uint8"):
                    peaks.append(pixels.new_zeros(len(pixels)))
                else:
                    peaks.append(pixels.abs().flatten(1).amax(1))
                    pixels.nan_to_num_().clamp_(-_LARGEST_LEVEL, _LARGEST_LEVEL)
                stacks.append(with_channels(pixels, self.settings.gray))
            return self.settings.method.extract_mixed(stacks) | {"peak": torch.cat(peaks)}

    def drain(self) -> Features:
        """The features of all pieces since the last drain, in the order they were added."""
        self._run(list(self.waiting))
        features = take(join(self.results), torch.tensor(self.rows, dtype=torch.int64).argsort())
        self.rows, self.results, self.count, self.bytes = [], [], 0, 0
        return features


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
