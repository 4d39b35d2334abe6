"""A remote file that can seek, and that reads ahead while it is read in order."""

import errno
import io
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gpuret.sources.remote.stores import PART_BYTES

FIRST_BYTES = 1 << 18
"""The size of the first part after a jump. Each further part is twice as large, up to PART_BYTES."""
_PARTS_AHEAD = 4


class RangedFile(io.RawIOBase):
    """A file of `size` bytes that begins with `first`. `fetch` starts a request for those from a start to a stop."""

    def __init__(self, size: int, first: bytes, fetch: Callable[[int, int], Future[bytes]]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._start, self._part = 0, memoryview(first)
        self._ahead: deque[tuple[int, Future[bytes]]] = deque()
        """The stop of each part that follows."""
        self._next_bytes = FIRST_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._part):
            self._advance()
        found = self._part[self._position - self._start :][: len(buffer)]
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)

    def close(self) -> None:
        self._give_up()
        super().close()

    def _advance(self) -> None:
        """Get the part that holds the position."""
        start = self._start + len(self._part)
        is_in_order = start <= self._position < (self._ahead[-1][0] if self._ahead else start + FIRST_BYTES)
        if not is_in_order:
            self._give_up()
            start, self._next_bytes = self._position, FIRST_BYTES
        end = self._ahead[-1][0] if self._ahead else start
        while len(self._ahead) < (_PARTS_AHEAD if is_in_order else 1) and end < self._size:
            stop = min(end + self._next_bytes, self._size)
            self._ahead.append((stop, self._fetch(end, stop)))
            end, self._next_bytes = stop, min(2 * self._next_bytes, PART_BYTES)
        while self._ahead[0][0] <= self._position:
            start, skipped = self._ahead.popleft()
            skipped.cancel()
        # A part that fails stays in the queue, so that each member in it does not wait for its own tries.
        self._part, self._start = memoryview(self._ahead[0][1].result()), start
        if self._start + len(self._part) != self._ahead.popleft()[0]:
            self._give_up()
            self._part = memoryview(b"")
            raise OSError(errno.EIO, "the file changed while it was read")

    def _give_up(self) -> None:
        while self._ahead:
            self._ahead.pop()[1].cancel()
