"""Requests to remote stores: many in flight, each tried a few times. They run in fsspec's thread."""

import asyncio
import errno
import io
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import BinaryIO, TypeVar

from fsspec.asyn import get_loop

from gpuret.runtime.errors import GpuretError
from gpuret.sources import urls
from gpuret.sources.digests import ABSENT
from gpuret.sources.remote import RemoteFile
from gpuret.sources.remote.failures import Failure, failure_of
from gpuret.sources.remote.ranged import FIRST_BYTES, RangedFile
from gpuret.sources.remote.stores import IN_FLIGHT, Store, connect

T = TypeVar("T")

FIRST_PAUSE = 0.2
"""Seconds before the second try. Each further pause is three times as long."""
_FAILURES_IN_A_ROW = 512  # tries without one success, after which a host counts as down
_DOWN_SECONDS = 30  # for so long, a host that is down is not asked again
_AHEAD_BYTES = 64 << 20


class Client:
    """Makes one thread's requests, and remembers which hosts are down.

    A request that fails raises OSError. If the file is vital and its host is down, it raises GpuretError.
    """

    def __init__(self) -> None:
        self._stores: dict[str, Store] = {}
        self._failures: Counter[str] = Counter()
        self._down: dict[str, tuple[float, Failure]] = {}
        self._upcoming: Iterator[RemoteFile] = iter(())
        self._fetching: deque[tuple[RemoteFile, Future[tuple[BinaryIO, int]]]] = deque()
        self._open, self._usual_size = self.download, _AHEAD_BYTES / 16

    def submit(self, file: RemoteFile, request: Callable[[Store], Awaitable[T]]) -> Future[T]:
        """Start a request that concerns a file or a folder."""
        scheme = file.url.partition(":")[0]
        store = self._stores.get(scheme) or self._stores.setdefault(scheme, connect(file.url))
        return asyncio.run_coroutine_threadsafe(self._tried(file, store, request), get_loop())

    async def _tried(self, file: RemoteFile, store: Store, request: Callable[[Store], Awaitable[T]]) -> T:
        host = urls.split(file.url)[0]
        for attempt in range(store.tries):
            if self._is_down(host):
                break
            if attempt:
                await asyncio.sleep(FIRST_PAUSE * 3 ** (attempt - 1))
            try:
                result = await request(store)
            except (GpuretError, MemoryError):
                raise
            except Exception as error:
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise GpuretError("there is no room for a download; set TMPDIR to a disk that has some") from None
                failure = failure_of(error)
            else:
                self._failures[host] = 0
                return result
            if failure.kind in ("missing", "refused"):
                raise failure.as_error()
            self._failures[host] += 1
        else:
            if failure.kind != "no connection" and self._failures[host] < _FAILURES_IN_A_ROW:
                raise failure.as_error()
            self._down[host] = time.monotonic() + _DOWN_SECONDS, failure
        failure = self._down[host][1]
        if file.is_vital:
            raise GpuretError(f"{host} cannot be reached ({failure.reason}); run the same command again when it can")
        raise failure.as_error()

    def _is_down(self, host: str) -> bool:
        return host in self._down and time.monotonic() < self._down[host][0]

    def download(self, file: RemoteFile) -> Future[tuple[BinaryIO, int]]:
        """All of a file, and its stamp."""

        async def request(store: Store) -> tuple[BinaryIO, int]:
            reply = await store.read(file, None)
            self._usual_size = (self._usual_size + reply.size) / 2
            return reply.file, reply.stamp

        return self.submit(file, request)

    def open_in_parts(self, file: RemoteFile) -> Future[tuple[BinaryIO, int]]:
        """A file that is fetched as it is read, and its stamp. A server that gives no parts gives all of it at once."""

        async def request(store: Store) -> tuple[BinaryIO, int]:
            first = await store.read(file, (0, FIRST_BYTES))
            if first.is_whole:
                return first.file, first.stamp
            known = RemoteFile(file.url, first.size, first.stamp, file.is_vital)

            def fetch(start: int, stop: int) -> Future[bytes]:
                async def part(store: Store) -> bytes:
                    if (reply := await store.read(known, (start, stop))).size != first.size or reply.is_whole:
                        raise EOFError("the file changed while it was read")
                    return reply.file.read()

                return self.submit(known, part)

            return io.BufferedReader(RangedFile(first.size, first.file.read(), fetch), 1 << 16), first.stamp

        return self.submit(file, request)

    def expect(self, files: Iterable[RemoteFile], in_parts: bool = False) -> None:
        """Fetch these files ahead of `take`, which will ask for them in turn. Any others are given up."""
        for _, future in self._fetching:
            future.cancel()
        self._upcoming, self._open = iter(files), self.open_in_parts if in_parts else self.download
        self._fetching.clear()

    def take(self, file: RemoteFile) -> tuple[BinaryIO, int]:
        """A file and its stamp. Expected files that come before it are given up."""
        while True:
            room = min(IN_FLIGHT, max(2, _AHEAD_BYTES // max(1, self._usual_size)))
            while len(self._fetching) < room and (following := next(self._upcoming, None)):
                self._fetching.append((following, self._open(following)))
            expected, future = self._fetching.popleft() if self._fetching else (file, self._open(file))
            if expected == file:
                return future.result()
            future.cancel()

    def each(
        self, files: Iterable[RemoteFile], request: Callable[[Store, RemoteFile], Awaitable[T]]
    ) -> Iterator[T | OSError]:
        """The result or the error of one request for each file, in turn."""
        started: deque[Future[T]] = deque()
        todo = (self.submit(file, lambda store, file=file: request(store, file)) for file in files)  # type: ignore[misc]
        try:
            while True:
                while len(started) < IN_FLIGHT and (future := next(todo, None)):
                    started.append(future)
                if not started:
                    return
                try:
                    yield started.popleft().result()
                except OSError as error:
                    yield error
        finally:
            for future in started:
                future.cancel()

    def stamps(self, files: Sequence[RemoteFile]) -> list[int]:
        """Each file's stamp: ABSENT if its store says that there is no such file, and 0 if it does not say."""
        found = self.each(files, lambda store, file: store.stamp(file))
        return [one if isinstance(one, int) else ABSENT * isinstance(one, FileNotFoundError) for one in found]
