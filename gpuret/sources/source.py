"""A source is where one picture comes from. This module has the protocol, local files, and objects in memory."""

import io
import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol

from msgspec import Struct

from gpuret.decode import RAW_REFUSAL, RAW_SUFFIXES
from gpuret.decode.raster import Array, array_raster
from gpuret.runtime.errors import ImageError
from gpuret.sources.digests import stamp_of

if TYPE_CHECKING:
    from gpuret.sources.opening import Opener

_WHOLE_READ_BYTES = 16 << 20
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)  # a pipe must not block

Content = Any
"""What a source holds: a binary file, a Raster, or a PIL image."""


class Source(Protocol):
    """A file, a member of an archive, or an object in memory. All but objects can be sent to a worker."""

    @property
    def location(self) -> str | None:
        """Its full path or its URL without secrets, if it is a file of its own."""

    def stamp(self) -> int:
        """A number that changes when it does, found without reading it. 0 if it has none, or is out of reach."""

    def open(self, opener: "Opener") -> tuple[Content, int]:
        """Its content and its stamp. Call it through the opener. Raises ImageError or OSError."""


class File(Struct, frozen=True, gc=False):
    """A local file."""

    path: str

    @property
    def location(self) -> str:
        return os.path.abspath(self.path)

    def stamp(self) -> int:
        try:
            return stamp_of(os.stat(self.path))
        except OSError:
            return 0

    def open(self, opener: "Opener") -> tuple[BinaryIO, int]:
        if self.path[-4:].lower() in RAW_SUFFIXES:
            raise ImageError(RAW_REFUSAL)
        return self.open_file(_WHOLE_READ_BYTES)

    def open_file(self, whole_below: int = 0) -> tuple[BinaryIO, int]:
        """Its bytes and its stamp. A file of under `whole_below` bytes is read at once."""
        try:
            descriptor = os.open(self.path, _OPEN_FLAGS)
        except FileNotFoundError:
            if os.path.islink(self.path):
                raise ImageError("a dangling link") from None
            raise
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise ImageError("not a regular file")
            if status.st_size >= whole_below:
                return open(os.dup(descriptor), "rb"), stamp_of(status)
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (more := os.read(descriptor, status.st_size)):
                data += more
            return io.BytesIO(data), stamp_of(status)
        finally:
            os.close(descriptor)


class InMemory(Struct, frozen=True, eq=False):
    """A caller's Raster, PIL image or encoded bytes."""

    value: Any

    @property
    def location(self) -> None:
        return None

    def stamp(self) -> int:
        return 0

    def open(self, opener: "Opener") -> tuple[Content, int]:
        return io.BytesIO(self.value) if isinstance(self.value, bytes) else self.value, 0


class ArraySources(Sequence[InMemory]):
    """The pictures of one array or tensor (N, H, W, C), which can be read many at a time."""

    def __init__(self, pixels: Array) -> None:
        self.pixels = pixels

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, which: Any) -> Any:
        part = self.pixels[which]
        return ArraySources(part) if isinstance(which, slice | list) else InMemory(array_raster(part))
