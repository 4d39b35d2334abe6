"""One source -> its contents and its pages, whether it is a file, a member of an archive, or an object."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from gpuret.decode import RAW_REFUSAL, RAW_SUFFIXES, Opened, open_image
from gpuret.decode.ranges import Evidence, evidence_of
from gpuret.decode.raster import Raster, array_raster, pick_bands
from gpuret.decode.rules import Rules
from gpuret.runtime.errors import ImageError
from gpuret.sources.archives import ARCHIVE_SUFFIXES, Contents, MemberReader, list_archive
from gpuret.sources.digests import WHOLE, digest_of, old_digest_of, old_stamp_of, stamp_of
from gpuret.sources.listing import Member

_WHOLE_READ_BYTES = 16 << 20
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)  # a pipe must not block
NOT_THE_PICTURES_FAULT = (MemoryError, ImportError)


class Source(NamedTuple):
    """An opened source, which must be closed."""

    content: Any
    """A binary file, a Raster, or a PIL image."""
    stamp: int = 0
    digest: int = 0
    status: os.stat_result | Member | None = None

    def close(self) -> None:
        """Close the file, if it is one."""
        if isinstance(self.content, io.IOBase):
            self.content.close()

    def is_same_as(self, stamp: int, digest: int) -> bool:
        """Whether an index that recorded this stamp and digest holds these contents."""
        if not 0 < digest < WHOLE or not self.status:
            return digest == self.digest != 0
        old_digest, is_whole = old_digest_of(self.content)
        old_stamp = self.status.old_stamp if isinstance(self.status, Member) else old_stamp_of(self.status)
        return digest == old_digest and (is_whole or stamp == old_stamp)

    def pages(self, rules: Rules) -> list[Opened]:
        """Each page's size and decoder. Only headers are read."""
        content = self.content
        if isinstance(content, io.IOBase):
            return open_image(content, rules.max_pixels, rules.pages == "all")  # type: ignore[arg-type]
        if not isinstance(content, Raster):
            from gpuret.decode.pillow import from_pillow

            content = from_pillow(content)
        height, width = content.pixels.shape[-3:-1]
        return [Opened(height, width, 0, lambda: content, content.kind != "fixed")]


def open_source(source: Any, members: MemberReader) -> Source:
    """Open one of a Listing's sources, and digest it if it is a file. Raises ImageError."""
    if isinstance(source, ImageError):
        raise ImageError(*source.args)
    try:
        if isinstance(source, str):
            return _open_file(source)
        if isinstance(source, Member):
            content = members.read(source.path, source.locator)
            if isinstance(content, np.ndarray):
                return Source(array_raster(np.atleast_3d(content)), source.stamp, digest_of(content.tobytes()))
            return Source(io.BytesIO(content), source.stamp, digest_of(content), source)
    except OSError as error:
        dangles = isinstance(error, FileNotFoundError) and isinstance(source, str) and os.path.islink(source)
        raise ImageError("a dangling link" if dangles else error.strerror or str(error)) from None
    return Source(io.BytesIO(source) if isinstance(source, bytes) else source)


def _open_file(path: str) -> Source:
    if path[-4:].lower() in RAW_SUFFIXES:
        raise ImageError(RAW_REFUSAL)
    descriptor = os.open(path, _OPEN_FLAGS)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("not a regular file")
        if status.st_size > _WHOLE_READ_BYTES:
            file: BinaryIO = open(os.dup(descriptor), "rb")  # noqa: SIM115
            return Source(file, stamp_of(status), digest_of(file), status)
        data = os.read(descriptor, status.st_size)
        while len(data) < status.st_size and (more := os.read(descriptor, status.st_size)):
            data += more
        return Source(io.BytesIO(data), stamp_of(status), digest_of(data), status)
    finally:
        os.close(descriptor)


def stamped_contents(path: str) -> tuple[Contents, tuple[int, int]]:
    """What an archive holds, and the stamps that its members share."""
    try:
        status = os.stat(path)
    except OSError as error:
        return Contents(problem="a dangling link" if os.path.islink(path) else error.strerror), (0, 0)
    if not stat.S_ISREG(status.st_mode):
        return Contents(problem="not a regular file"), (0, 0)
    return list_archive(path), (stamp_of(status), old_stamp_of(status))


def source_at(path: str) -> str | Member | None:
    """The source at a path that `Roots.locate` gave, which may lead into an archive. None if it is gone."""
    if os.path.isfile(path):
        return path
    holder = next((place for place in Path(path).parents if os.path.lexists(place)), Path(path))
    if not (holder.is_file() and holder.name.lower().endswith(ARCHIVE_SUFFIXES)):
        return None
    return _members_by_name(str(holder), stamp_of(holder.stat())).get(Path(path).relative_to(holder).as_posix())


@lru_cache(maxsize=8)
def _members_by_name(path: str, _stamp: int) -> dict[str, Member]:
    contents, stamps = stamped_contents(path)
    pairs = zip(contents.names, contents.members)
    return {name: Member(path, one, *stamps) for name, one in pairs if not isinstance(one, ImageError)}


def reason_for(error: Exception, source: Any) -> str:
    """Why a source cannot be used, in words. Decoders report damage with every kind of exception.

    An error that is not the picture's fault is raised again. A tensor is not decoded, so its errors are the device's.
    """
    is_tensor = hasattr(source.pixels if isinstance(source, Raster) else source, "is_cuda")
    if isinstance(error, NOT_THE_PICTURES_FAULT) or (is_tensor and not isinstance(error, ImageError)):
        raise error
    if isinstance(error, ImageError):
        return str(error)
    return getattr(error, "strerror", None) or f"cannot be decoded: {str(error) or type(error).__name__}"


def range_evidence(source: Any, rules: Rules) -> list[Evidence]:
    """What a source says about its value range: by its first, middle and last page, if they are deep."""
    found = []
    try:
        for raster in _deep_rasters(source, rules):
            found.append(evidence_of(raster))
    except Exception as error:
        reason_for(error, source)  # it is reported when the picture is read
    seen = [one for one in found if one]
    return [max(seen, key=lambda one: one.high)] if seen else []


def _deep_rasters(source: Any, rules: Rules) -> Iterator[Raster]:
    with closing(MemberReader()) as members, closing(open_source(source, members)) as opened:
        pages = opened.pages(rules)
        for number in sorted({0, len(pages) // 2, len(pages) - 1}):
            if pages[number].deep and (raster := pick_bands(pages[number].decode(), rules.bands)).kind != "fixed":
                yield raster


def file_digests(source: Any) -> set[int]:
    """The digests that an index of any format would hold for a file or a member. Empty if it cannot be read."""
    with suppress(ImageError), closing(MemberReader()) as members, closing(open_source(source, members)) as opened:
        return {opened.digest, old_digest_of(opened.content)[0]} if opened.status else {opened.digest}
    return set()
