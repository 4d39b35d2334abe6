"""One request to S3, Google Cloud Storage or a web server, through that store's fsspec file system."""

import html
import io
import os
import re
import secrets
import tempfile
from collections.abc import AsyncIterator
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO, NamedTuple, Protocol
from urllib.parse import unquote

from gpuret.runtime.errors import GpuretError, ImageError
from gpuret.sources import urls
from gpuret.sources.digests import digest_of
from gpuret.sources.remote import RemoteFile

IN_FLIGHT = 64
"""The most requests that one process has open at a time."""
PART_BYTES = 4 << 20
MAX_DOWNLOAD_BYTES = 64 << 30
_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "http": ("aiohttp", "http"), "https": ("aiohttp", "http")}
"""By scheme, the package that it needs and the extra that installs it."""
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_", "GPURET_")  # the environment variables that a connection goes by


class Reply(NamedTuple):
    """Some bytes of a file, or all of them."""

    file: BinaryIO
    size: int
    """Of the whole file."""
    stamp: int
    is_whole: bool


class Store(Protocol):
    """Each method raises whatever its library does."""

    tries: int
    """How often a request is tried. It is 1 if the library retries by itself."""

    async def read(self, file: RemoteFile, span: tuple[int, int] | None) -> Reply:
        """The bytes from a start to a stop, or all of them. A server may give all in any case."""

    async def stamp(self, file: RemoteFile) -> int:
        """Without fetching the file."""

    async def is_folder(self, url: str) -> bool:
        """Whether a URL without a slash at its end names a folder."""

    async def entries(self, folder: str) -> dict[str, RemoteFile | None]:
        """By their names below a folder, its files, and None for each folder that has yet to be listed."""


def check_scheme(url: str) -> None:
    """Raise GpuretError unless such URLs can be read here."""
    scheme = url.partition("://")[0].lower()
    if scheme not in _PACKAGES:
        raise GpuretError(f"{scheme}:// is not supported; give a path, or a URL with s3://, gs://, https:// or http://")
    package, extra = _PACKAGES[scheme]
    if not find_spec(package):
        raise GpuretError(
            f'{scheme}:// needs the package {package}; install it, or gpuret with pip install ".[{extra}]"'
        )
    if not urls.is_web(url) and "@" in url.split("/")[2]:
        raise GpuretError(f"{url} has a password in it; give the credentials for {scheme}:// in the environment")


def connect(url: str) -> Store:
    """The store of a URL. Its connections are kept until the settings change."""
    check_scheme(url)
    from fsspec.config import conf

    environment = sorted((name, value) for name, value in os.environ.items() if name.startswith(_SETTINGS))
    return _connected("http" if urls.is_web(url) else url[:2].lower(), os.getpid(), repr((environment, conf)))


@lru_cache(maxsize=4)
def _connected(scheme: str, _process: int, _settings: str) -> Store:
    return _Web() if scheme == "http" else _Bucket(scheme)


def patience() -> float:
    """The seconds for which a request may stall."""
    text = os.environ.get("GPURET_TIMEOUT") or "15"
    if not re.fullmatch(r"\d+(\.\d+)?", text) or not float(text):
        raise GpuretError(f"GPURET_TIMEOUT={text} must be a number of seconds above 0")
    return float(text)


def _stamp_of(url: str, size: int, version: object) -> int:
    """`version` is an ETag or a time. Without one the stamp is random, so that the contents are compared instead."""
    return digest_of(ascii((urls.public(url), size, str(version or secrets.token_hex(8)).strip('"'))).encode())


async def _collected(parts: AsyncIterator[bytes]) -> BinaryIO:
    """A file of all parts: in memory if it is small, and otherwise a temporary one."""
    held, size, file = [], 0, None
    async for part in parts:
        held.append(part)
        if (size := size + len(part)) > MAX_DOWNLOAD_BYTES:
            raise ImageError("over the limit of 64 GiB for a download; copy it to a disk first")
        if size > 2 * PART_BYTES:
            file = file or tempfile.TemporaryFile()  # noqa: SIM115
            file.writelines(held)
            held.clear()
    if not file:
        return io.BytesIO(b"".join(held))
    file.seek(0)
    return file


class _Bucket:
    """S3 or Google Cloud Storage."""

    def __init__(self, scheme: str) -> None:
        from fsspec.config import conf

        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        if scheme == "s3":
            ours = {"connect_timeout": patience(), "read_timeout": patience(), "max_pool_connections": IN_FLIGHT}
            config = ours | {"retries": {"total_max_attempts": 1}} | conf.get("s3", {}).get("config_kwargs", {})
            self._system, self.tries = import_module("s3fs").S3FileSystem(config_kwargs=config, **options), 4
            self._system.retries = 1
        else:
            timeout = import_module("aiohttp").ClientTimeout(sock_connect=patience(), sock_read=patience())
            self._system = import_module("gcsfs.core").GCSFileSystem(requests_timeout=timeout, **options)
            self.tries = 1

    async def read(self, file: RemoteFile, span: tuple[int, int] | None) -> Reply:
        if file.size < 0:
            file = await self._described(file.url)
        start, stop = span or (0, file.size)
        stop = min(stop, file.size)

        async def parts() -> AsyncIterator[bytes]:
            for at in range(start, stop, PART_BYTES):
                yield await self._system._cat_file(_object(file.url), start=at, end=min(at + PART_BYTES, stop))

        return Reply(await _collected(parts()), file.size, file.listed_stamp, stop - start == file.size)

    async def stamp(self, file: RemoteFile) -> int:
        return (await self._described(file.url)).listed_stamp

    async def is_folder(self, url: str) -> bool:
        return (await self._system._info(_object(url)))["type"] == "directory"

    async def entries(self, folder: str) -> dict[str, RemoteFile | None]:
        start = _object(folder).rstrip("/") + "/"
        found = await self._system._find(start, detail=True)
        names = (path[len(start) :] for path in found if path.startswith(start) and not path.endswith("/"))
        return {name: _listed(urls.join(folder, name), found[start + name]) for name in names}

    async def _described(self, url: str) -> RemoteFile:
        if (info := await self._system._info(_object(url)))["type"] == "directory":
            raise ImageError("a folder; end its URL with a slash")
        return _listed(url, info)


def _object(url: str) -> str:
    return url.partition("://")[2]


def _listed(url: str, info: dict[str, Any]) -> RemoteFile:
    version = info.get("ETag") or info.get("generation") or info.get("LastModified") or info.get("updated")
    return RemoteFile(url, info["size"], _stamp_of(url, info["size"], version), is_vital=True)


class _Web:
    """Requests go through the session of fsspec's HTTP file system, whose own calls hide a reply's status and ETag."""

    tries = 4

    def __init__(self) -> None:
        from aiohttp import ClientTimeout
        from fsspec.config import conf
        from fsspec.implementations.http import HTTPFileSystem

        timeout = ClientTimeout(sock_connect=patience(), sock_read=patience())
        client = {"timeout": timeout} | conf.get("http", {}).get("client_kwargs", {})
        self._system = HTTPFileSystem(simple_links=False, client_kwargs=client, skip_instance_cache=True)

    async def _request(self, method: str, url: str, span: tuple[int, int] | None = None) -> Any:
        from yarl import URL

        options = dict(self._system.kwargs)
        options["headers"] = options.get("headers", {}) | {"Accept-Encoding": "identity"}
        options["headers"] |= {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
        exact = URL(url.partition("#")[0], encoded=url.isascii() and " " not in url)  # quoting again spoils a signature
        return await (await self._system.set_session()).request(method, exact, **options)

    async def read(self, file: RemoteFile, span: tuple[int, int] | None) -> Reply:
        async with await self._request("GET", file.url, span) as reply:
            # An empty file has no first byte, and a part of what is sent compressed cannot be unpacked.
            if span and not span[0] and (reply.status == 416 or reply.headers.get("Content-Encoding", "") == "gzip"):
                return await self.read(file, None)
            reply.raise_for_status()
            data = await _collected(reply.content.iter_any())
            length, (size, stamp) = data.seek(0, io.SEEK_END), _size_and_stamp(file.url, reply)
            data.seek(0)
            if reply.status != 206:
                return Reply(data, length, stamp, True)
            if not span or size < 0 or length != min(span[1], size) - span[0]:
                raise EOFError("the server sent other bytes than were asked for")
            return Reply(data, size, stamp, length == size)

    async def stamp(self, file: RemoteFile) -> int:
        async with await self._head(file.url) as reply:
            return _size_and_stamp(file.url, reply)[1]

    async def is_folder(self, url: str) -> bool:
        async with await self._head(url) as reply:
            return reply.content_type == "text/html"

    async def _head(self, url: str) -> Any:
        reply = await self._request("HEAD", url)
        if reply.status in (400, 403, 405, 501):  # a signature holds for GET alone
            reply.release()
            reply = await self._request("GET", url, (0, 1))
        reply.raise_for_status()
        return reply

    async def entries(self, folder: str) -> dict[str, RemoteFile | None]:
        found: dict[str, RemoteFile | None] = {}
        start = urls.public(folder) + "/"
        for link in await self._system._ls(folder, detail=False):
            link = link.removeprefix(folder) if link.startswith(folder) else (link + "/").removeprefix(start)[:-1]
            link = html.unescape(link).removeprefix("./")
            if re.fullmatch(r"[^/?#:]+/?", link):  # and not a link that sorts the page, or leads elsewhere
                name = unquote(link.rstrip("/"), errors="surrogateescape")
                found[name] = None if link.endswith("/") else RemoteFile(folder + link, is_vital=True)
        return found


def _size_and_stamp(url: str, reply: Any) -> tuple[int, int]:
    """The size is that of the whole file, or -1."""
    total = reply.headers.get("Content-Range" if reply.status == 206 else "Content-Length", "").rpartition("/")[2]
    size = int(total) if total.isdigit() else -1
    return size, _stamp_of(url, size, reply.headers.get("ETag") or reply.headers.get("Last-Modified"))
