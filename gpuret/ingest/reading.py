"""Items -> rasters, decoded by a pool of threads that runs ahead of the consumer within a budget."""

import io
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import torch

from gpuret.ingest.decoders import Opened, open_image
from gpuret.ingest.listing import ARCHIVE_ERRORS, Item, digest, item_at
from gpuret.ingest.pixels import Encoding, Raster, encoding_of, shrink
from gpuret.ingest.raster import pick_bands
from gpuret.ingest.rules import Range, Rules
from gpuret.ingest.sources import as_raster
from gpuret.runtime.errors import ImageError

DIGEST_BYTES = 1 << 16
MAX_MEMBER_BYTES = 1 << 31
_SMALL_FILE = 1 << 20
LOOKAHEAD = 128  # files: enough to decode the next batch while this one is on the device


@dataclass
class Loaded:
    """An item on its way to pixels. It ends with `raster` and `encoding`, or with `problem`."""

    item: Item
    problem: str | None = None
    file: BinaryIO | None = None
    opened: Opened | None = None
    size: int = 0
    digest: int = 0
    raster: Raster | None = None
    encoding: Encoding = Encoding(0.0, 255.0, None)  # noqa: RUF009

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, ImportError, torch.OutOfMemoryError):
            raise  # not this picture's fault
        except ImageError as error:
            self.problem = str(error)
        except Exception as error:  # decoders report damage with every kind of exception
            self.problem = getattr(error, "strerror", None) or f"cannot be decoded: {error or type(error).__name__}"
        if self.problem:
            self.release()

    def release(self) -> None:
        if self.file:
            self.file.close()
        self.file = self.opened = self.raster = None


def _with_member_bytes(items: Iterable[Item]) -> Iterator[Loaded]:
    """Archives are read here, in order, because a compressed one cannot be entered in the middle."""
    with ExitStack() as stack:
        path, stream = None, None
        for item in items:
            loaded = Loaded(item, item.problem)
            if item.member and item.member[1] > MAX_MEMBER_BYTES:
                loaded.problem = "over the limit of 2 GiB for a member of an archive; unpack it"
            elif item.member and not item.problem:
                try:
                    if item.path != path:
                        stack.close()
                        stream, path = stack.enter_context(tarfile.open(item.path)).fileobj, item.path
                    assert stream
                    stream.seek(item.member[0])
                    loaded.file = io.BytesIO(stream.read(item.member[1]))
                except ARCHIVE_ERRORS as error:
                    loaded.problem, path = f"the archive is damaged or truncated: {error}", None
            yield loaded


def _open(loaded: Loaded, rules: Rules, small: int = 0) -> None:
    if loaded.problem or loaded.item.path is None:
        return
    with loaded.guarded():
        file = loaded.file = loaded.file or open(loaded.item.path, "rb")  # noqa: SIM115
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size <= small:
            with file:
                file = loaded.file = io.BytesIO(file.read())
        loaded.digest = digest(file.read(DIGEST_BYTES) + str(size).encode())
        file.seek(0)
        opened = loaded.opened = open_image(file, rules.max_pixels)[0]
        loaded.size = size + opened.height * opened.width * opened.pixel_bytes


def _raster(loaded: Loaded, rules: Rules) -> Raster:
    raster = loaded.opened.decode() if loaded.opened else as_raster(loaded.item.value, bool(rules.bands))
    return pick_bands(raster, rules.bands)


def _decode(loaded: Loaded, rules: Rules, ranges: dict[str, Range]) -> Loaded:
    if not loaded.problem:
        with loaded.guarded():
            raster = _raster(loaded, rules)
            encoding = encoding_of(raster, rules, ranges)
            if rules.max_side:
                raster, encoding = shrink(raster, encoding, rules.max_side)
            loaded.raster, loaded.encoding = raster, encoding
    loaded.opened = None  # the file stays open until its raster has been used, which may still read it
    return loaded


def _ahead(
    start: Callable[[Loaded], Future[Loaded] | Loaded], inputs: Iterable[Loaded], weigh: Callable[[Loaded], float]
) -> Iterator[Loaded]:
    """Results in order, with work started on as many later inputs as weigh 1 in all."""
    waiting: deque[tuple[Future[Loaded] | Loaded, float]] = deque()
    total = 0.0

    def first() -> Loaded:
        nonlocal total
        result, weight = waiting.popleft()
        total -= weight
        return result.result() if isinstance(result, Future) else result

    for value in inputs:
        weight = weigh(value)
        while waiting and total + weight > 1:
            yield first()
        waiting.append((start(value), weight))
        total += weight
    while waiting:
        yield first()


def read(
    items: Iterable[Item], rules: Rules, ranges: dict[str, Range], memory: int, lookahead: int = LOOKAHEAD
) -> Iterator[Loaded]:
    """Decode in order. A raster is valid until the next is asked for."""
    workers = max(2, min(32, torch.get_num_threads()))
    pool = ThreadPoolExecutor(workers, "gpuret-decode")

    def begin(loaded: Loaded) -> Loaded:
        _open(loaded, rules, min(_SMALL_FILE, memory // 4 // LOOKAHEAD))
        return _decode(loaded, rules, ranges) if loaded.size * LOOKAHEAD < memory // 4 else loaded

    def start(loaded: Loaded) -> Future[Loaded] | Loaded:
        return begin(loaded) if loaded.item.path is None else pool.submit(begin, loaded)

    def finish(loaded: Loaded) -> Future[Loaded] | Loaded:
        return pool.submit(_decode, loaded, rules, ranges) if loaded.opened else loaded

    def begun_weight(loaded: Loaded) -> float:
        member = loaded.item.member[1] if loaded.item.member else 0
        return max(1 / lookahead, 4 * member / memory)

    try:
        begun = _ahead(start, _with_member_bytes(items), begun_weight)
        for loaded in _ahead(finish, begun, lambda one: max(1 / min(lookahead, 2 * workers), 2 * one.size / memory)):
            yield loaded
            loaded.release()
    finally:
        pool.shutdown(cancel_futures=True)


def file_digest(path: str) -> int:
    """The digest that reading a file or an archive's member would record, or 0 if it is not there."""
    for loaded in _with_member_bytes(item_at(path)):
        _open(loaded, Rules())
        loaded.release()
        return loaded.digest
    return 0


def peek_deep(items: Iterable[Item], rules: Rules) -> Iterator[Raster]:
    """The rasters of the readable items that have more than 8 bits. Other files are not decoded."""
    for loaded in _with_member_bytes(items):
        _open(loaded, rules)
        if not loaded.problem and (loaded.opened is None or loaded.opened.deep):
            raster = None
            with loaded.guarded():
                raster = _raster(loaded, rules)
            if raster:
                yield raster
        loaded.release()
