"""Files in remote stores, read through fsspec. Nothing here is imported from fsspec until a request is made."""

from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct

from gpuret.decode import RAW_REFUSAL, RAW_SUFFIXES
from gpuret.runtime.errors import ImageError
from gpuret.sources import urls

if TYPE_CHECKING:
    from gpuret.sources.opening import Opener
    from gpuret.sources.remote.client import Client


class RemoteFile(Struct, frozen=True, gc=False):
    """The Source of a file at a URL, which may hold a password or a signature."""

    url: str
    size: int = -1
    listed_stamp: int = 0
    """These two are known if the file was found by listing a bucket."""
    is_vital: bool = False
    """Whether the job ends if its store is down. Otherwise the file is skipped."""

    def __repr__(self) -> str:
        return f"RemoteFile({self.location!r})"

    @property
    def path(self) -> str:
        """Its URL without secrets."""
        return urls.public(self.url)

    @property
    def location(self) -> str | None:
        return None if urls.file_name(self.url) != urls.file_name(self.path) else self.path

    def stamp(self) -> int:
        return self.listed_stamp or new_client().stamps([self])[0]

    def open(self, opener: "Opener") -> tuple[BinaryIO, int]:
        if self.url[-4:].lower() in RAW_SUFFIXES:
            raise ImageError(RAW_REFUSAL)
        return opener.client.take(self)

    def open_file(self) -> tuple[BinaryIO, int]:
        """Its bytes, which are fetched as they are asked for, and its stamp. Raises OSError or GpuretError."""
        return new_client().open_in_parts(self).result()


def new_client() -> "Client":
    """What makes one thread's requests."""
    from gpuret.sources.remote.client import Client

    return Client()
