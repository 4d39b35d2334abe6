"""Sources -> each file's digests and thumbnails, and the means to read a few of them again."""

import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from gpuret.decode.ranges import ValueRanges
from gpuret.decode.raster import Raster, to_numpy
from gpuret.decode.rules import Rules
from gpuret.pipeline.assembly import Batch
from gpuret.pipeline.extract import extract
from gpuret.pipeline.inventory import Inventory, take_inventories
from gpuret.pipeline.scheduler import Scheduler
from gpuret.report.views import Shown, WholeViews
from gpuret.runtime.device import Resources
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.tensors import Features, as_slice, length, spans
from gpuret.sources.archives import Member, reading_order
from gpuret.sources.lister import Lister
from gpuret.sources.listing import Listing
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Patterns
from gpuret.sources.remote import RemoteFile
from gpuret.sources.roots import Roots
from gpuret.sources.source import File, InMemory
from gpuret.tasks.duplicates import ranking
from gpuret.tasks.duplicates.thumbnails import Thumbnails

_AGAINST = 1 << 40  # added to the places of the pictures in `against`
_FILES_A_CALL = 16
_HELD_BYTES = 1 << 28


class _Spooled(NamedTuple):
    """Where a picture that an iterator lent lies in the temporary file."""

    offset: int
    size: int


class PictureSet:
    """N pictures: the images in order, and then those in `against`. It must be closed. Tensors are on the CPU."""

    def __init__(self, rules: Rules, resources: Resources, workers: int | None, with_thumbnails: bool) -> None:
        self._stack = ExitStack()
        self._resources, self._first_look = resources, "views" if with_thumbnails else "digest"
        self._ranges = ValueRanges(rules, is_settled=True)  # each picture is seen in its own range
        self._scheduler = self._stack.enter_context(closing(Scheduler(Thumbnails(), resources, workers)))
        self._spool: IO[bytes] | None = None
        self.skipped: dict[str, str] = {}
        """Key -> why that picture could not be used."""

    def close(self) -> None:
        """End the workers, and delete the temporary file."""
        self._stack.close()

    def read(self, images: Images, against: Images | None, patterns: Patterns, strict: bool) -> None:
        """Decode each picture once, and set the attributes. Raises GpuretError if a collection has no usable one."""
        roots, batches, sources = Roots(), list[Batch](), list[Any]()

        def noting_sources(listings: Iterator[Listing], first_place: int) -> Iterator[Listing]:
            for listing in listings:
                listing.facts["place"] += first_place
                if first_place and listing.in_memory:
                    listing.names = [f"against/{name}" for name in listing.names]
                sources.extend(map(self._spooled, listing.sources) if listing.lent else listing.sources)
                yield listing

        for first_place, given in [(0, images), (_AGAINST, against)][: 1 + (against is not None)]:
            batches += extract(
                given,
                Thumbnails(),
                self._ranges.rules,
                self._resources,
                ranges=self._ranges,
                workers=self._scheduler,
                lister=Lister(roots, patterns=patterns),
                select=partial(noting_sources, first_place=first_place),
                strict=strict,
                first_look=self._first_look,
            )
        self.skipped = {name: reason for batch in batches for name, reason in batch.errors.items()}
        read = Listing.join([batch.pictures for batch in batches])
        places = read.facts["place"].tolist()
        usable = (position for position, error in enumerate(read.errors) if error is None)
        read = read[sorted(usable, key=lambda position: (places[position], read.names[position]))]
        self.keys, self.facts = read.names, read.facts
        self.is_against: list[bool] = (read.facts["place"] >= _AGAINST).tolist()
        for what, side in [("images", False), ("sources in against", True)][: 1 + (against is not None)]:
            if side not in self.is_against:
                cause = "; {}: {}".format(*next(iter(self.skipped.items()))) if self.skipped else ""
                raise GpuretError(f"found no usable picture among the {what}{cause}")
        self._sources = [sources[number] for number in read.facts["number"].tolist()]

        positions = np.zeros(len(sources), np.int64)
        positions[read.facts["number"]] = np.arange(len(read))
        origins = np.concatenate([batch.origins for batch in batches])
        order = np.argsort(positions[origins["number"]], kind="stable")
        self.owners: np.ndarray = positions[origins["number"]][order]
        """(V,): the picture of each view, in order. A picture has one view, or two if it has transparency."""
        self.sizes = np.zeros((len(read), 2), np.int64)
        """(N, 2): heights and widths, or 0 without thumbnails."""
        self.sizes[self.owners] = np.stack([origins["picture_height"], origins["picture_width"]], 1)[order]
        self.features: Features = _in_order([batch.features for batch in batches if batch.features], np.argsort(order))
        """Those of `Thumbnails`, for each view."""

    def __len__(self) -> int:
        return len(self.keys)

    def identity(self, number: int) -> object:
        """What is equal for all paths to one file."""
        source = self._sources[number]
        if isinstance(source, Member):
            return source.archive_stamp, source.locator
        if isinstance(source, RemoteFile):  # under either scheme, and with any query
            return source.path.partition("://")[2]
        return ("file", int(self.facts["stamp"][number])) if isinstance(source, File) else number

    def is_link(self, number: int) -> bool:
        """Whether a picture is a symbolic link, or has gone since it was read. No real file gives way to either."""
        source = self._sources[number]
        return isinstance(source, File) and (os.path.islink(source.path) or not os.path.exists(source.path))

    def files(self, numbers: Sequence[int], with_pixels: bool) -> dict[int, ranking.File]:
        """Some pictures, read again. Those that have changed or gone since the first reading are left out."""

        def arguments(some: Sequence[int]) -> tuple[Any, ...]:
            sources = [(self._source(number), int(self.facts["digest"][number])) for number in some]
            return sources, self._ranges, with_pixels

        def holder(number: int) -> str | None:
            source = self._sources[number]
            return None if isinstance(source, InMemory | _Spooled) else reading_order(source)[0]

        here = [number for number in numbers if holder(number) is None]
        found: list[tuple[int, Inventory | None]] = list(zip(here, take_inventories(*arguments(here))))
        calls: list[list[int]] = []
        for archive, run in groupby(sorted(set(numbers).difference(here), key=holder), holder):  # type: ignore[arg-type]
            if archive:  # one that is compressed cannot be entered in the middle, so one worker reads it in order
                calls.append(sorted(run, key=lambda number: self._sources[number].locator))
            else:
                loose = list(run)
                calls += (loose[as_slice(span)] for span in spans(len(loose), min(_FILES_A_CALL, 1 + len(loose) // 32)))
        for some, order in zip(calls, filter(None, self._scheduler.calls(take_inventories, map(arguments, calls)))):
            found += zip(some, order.result or ())
        return {n: ranking.File(n, self.is_against[n], self.is_link(n), holds) for n, holds in found if holds}

    def shown(self, numbers: Sequence[int]) -> Shown:
        """Some pictures, as a result holds on to them. Of those that an iterator lent, only the first few are drawn."""
        sizes = accumulate(one.size if isinstance(one := self._sources[n], _Spooled) else 0 for n in numbers)
        is_held = (size <= _HELD_BYTES or not isinstance(self._sources[n], _Spooled) for n, size in zip(numbers, sizes))
        views = WholeViews([self._source(number) if holds else None for number, holds in zip(numbers, is_held)])
        return Shown([self.keys[number] for number in numbers], views, self._ranges)

    def _spooled(self, source: Any) -> Any:
        """An iterator cannot be asked again, and its pictures may not all fit in memory."""
        if not isinstance(source, InMemory):
            return source
        if isinstance(source.value, Raster):
            source = InMemory(replace(source.value, pixels=to_numpy(source.value.region(slice(None), slice(None))[0])))
        self._spool = self._spool or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        offset = self._spool.tell()
        pickle.dump(source, self._spool, pickle.HIGHEST_PROTOCOL)
        return _Spooled(offset, self._spool.tell() - offset)

    def _source(self, number: int) -> Any:
        source = self._sources[number]
        if not (self._spool and isinstance(source, _Spooled)):
            return source
        self._spool.seek(source.offset)
        return pickle.load(self._spool)


def _in_order(parts: list[Features], places: np.ndarray) -> Features:
    """The rows of all parts, each at its place (V,)."""
    rows = {name: value.new_empty(len(places), *value.shape[1:]) for part in parts[:1] for name, value in part.items()}
    for part, where in zip(parts, torch.from_numpy(places).split([length(part) for part in parts]) if parts else ()):
        for name, value in part.items():
            rows[name][where] = value
    return rows
