"""Opening sources one after another, and saying why one cannot be used."""

import io
import os
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from gpuret.decode import Page, open_pages
from gpuret.decode.raster import Raster, to_numpy
from gpuret.decode.rules import Rules
from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.sources import urls
from gpuret.sources.archives import ARCHIVE_SUFFIXES, Member, MemberReader, list_archive
from gpuret.sources.digests import ABSENT, digest_of, file_digest
from gpuret.sources.remote import RemoteFile, new_client
from gpuret.sources.roots import folders_above
from gpuret.sources.source import Content, File, InMemory, Source
from gpuret.sources.urls import is_url

if TYPE_CHECKING:
    from gpuret.sources.remote.client import Client


class Opener:
    """Holds one source open at a time, and the archive that was read last. It is for one thread, and must be closed."""

    def __init__(self) -> None:
        self.members = MemberReader()
        self._content: Content = None

    @cached_property
    def client(self) -> "Client":
        """What fetches remote files."""
        return new_client()

    def expect(self, sources: Iterable[Source | None], headers_only: bool = False) -> None:
        """Say which sources will be opened next, so that remote ones are fetched many at a time."""
        if (remote := [source for source in sources if isinstance(source, RemoteFile)]) or "client" in vars(self):
            self.client.expect(remote, headers_only)

    def open(self, source: Source) -> tuple[Content, int]:
        """A source's content and stamp. The content is valid until the next call. Raises ImageError or OSError."""
        self.release()
        self._content, stamp = source.open(self)
        return self._content, stamp

    def release(self) -> None:
        """Let go of the source that is open."""
        if isinstance(self._content, io.IOBase):
            self._content.close()
        self._content = None

    def close(self) -> None:
        """Close all that is open."""
        self.release()
        self.expect(())
        self.members.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stamps_of(sources: Sequence[Source | None]) -> np.ndarray:
    """The stamp of each source, (N,). It is ABSENT for a remote file that its store says is not there."""
    asked = [source for source in sources if isinstance(source, RemoteFile) and not source.listed_stamp]
    answers = dict(zip(asked, new_client().stamps(asked))) if asked else {}
    return np.array([(answers[x] if answers and x in answers else x.stamp()) if x else 0 for x in sources], np.int64)


def content_digest(content: Content) -> int:
    """Of a file's bytes, or of the pixels of a Raster or a PIL image."""
    if isinstance(content, io.IOBase):
        return file_digest(content)  # type: ignore[arg-type]
    pixels = to_numpy(content.region(slice(None), slice(None))) if isinstance(content, Raster) else content
    return digest_of(pixels.tobytes())


def pages_of(content: Content, rules: Rules) -> list[Page]:
    """Each page's size and decoder. Only headers are read."""
    if isinstance(content, io.IOBase):
        return open_pages(content, rules.max_pixels, rules.pages == "all")  # type: ignore[arg-type]
    if isinstance(content, Raster):
        height, width = content.pixels.shape[-3:-1]
        return [Page(height, width, 0, lambda: content, content.kind != "fixed")]
    from gpuret.decode.pillow import from_pillow

    return [Page(content.height, content.width, 0, lambda: from_pillow(content), content.mode[0] in "IF")]


def reason_for(error: Exception, source: Source | None) -> str:
    """Why a source cannot be used, in words. Decoders report damage with every kind of exception.

    An error that is not the picture's fault is raised again. A tensor is not decoded, so its errors are the device's.
    """
    if isinstance(error, ImageError):
        return str(error)
    is_tensor = isinstance(source, InMemory) and hasattr(getattr(source.value, "pixels", None), "is_cuda")
    if is_tensor or isinstance(error, MemoryError | ImportError | GpuretError):
        raise error
    return getattr(error, "strerror", None) or f"cannot be decoded: {str(error) or type(error).__name__}"


def source_at(path: str, remote_stamps: dict[str, int] | None = None) -> Source | None:
    """The source at a path that `Roots.locate` gave, which may lead into an archive. None if it is gone.

    A remote file is not looked for, though a remote archive is listed. It is asked for only once if the same
    `remote_stamps` are passed each time.
    """
    if is_url(path):
        return _remote_source_at(path, {} if remote_stamps is None else remote_stamps)
    if os.path.isfile(path):
        return File(path)
    holder = next((parent for parent in Path(path).parents if os.path.lexists(parent)), Path(path))
    if not (holder.is_file() and holder.name.lower().endswith(ARCHIVE_SUFFIXES)):
        return None
    archive = File(str(holder))
    return _members_by_name(archive, archive.stamp()).get(Path(path).relative_to(holder).as_posix())


def _remote_source_at(url: str, stamps: dict[str, int]) -> Source | None:
    host, name, _ = urls.split(url)
    holders = [folder for folder in folders_above(name) if folder.lower().endswith(ARCHIVE_SUFFIXES)]
    if not holders:
        return RemoteFile(url)
    archive = RemoteFile(urls.join(host, holders[-1]))
    try:
        stamp = stamps[archive.url] if archive.url in stamps else stamps.setdefault(archive.url, archive.stamp())
        return _members_by_name(archive, stamp).get(name[len(holders[-1]) + 1 :]) if stamp > ABSENT else None
    except GpuretError:  # a package or the credentials are missing
        return None


@lru_cache(maxsize=8)
def _members_by_name(archive: File | RemoteFile, _stamp: int) -> dict[str, Member]:
    contents = list_archive(archive)
    return {name: member for name, member in zip(contents.names, Member.all_of(archive, contents)) if member}
