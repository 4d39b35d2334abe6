"""Files that hold many pictures. Listing one decodes nothing."""

import posixpath
import tarfile
import zlib
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from gpuret.ingest.decoders import PICTURE_SUFFIXES
from gpuret.runtime.errors import ImageError

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER_BYTES = 1 << 31
_ERRORS = (tarfile.TarError, OSError, EOFError, zlib.error)

Locator = tuple[int, int]
"""Where a member lies, in terms that its archive's reader understands."""


@dataclass
class Contents:
    """What an archive holds, in the order in which it is quickest to read."""

    names: list[str] = field(default_factory=list)
    """Of the pictures, all different. A picture's key is the archive's key, a slash, and this."""
    members: list[Locator | ImageError] = field(default_factory=list)
    """For each name, where the picture lies or why it cannot be read."""
    problem: str | None = None
    """Why the list may be incomplete."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The other members, counted by suffix."""
    sequential: bool = False
    """Whether reaching a member means reading all before it, so that one process should read them all."""


def list_archive(path: str) -> Contents:
    """The pictures in an archive. Damage is reported in the result, and never raised."""
    contents = Contents(sequential=not path.lower().endswith(".tar"))
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = posixpath.normpath(member.name).lstrip("/")
                wanted = name.lower().endswith(PICTURE_SUFFIXES) and not posixpath.basename(name).startswith("._")
                if wanted and not member.isdir():
                    link = ImageError("a link inside an archive; store the file itself")
                    contents.names.append(name)
                    contents.members.append((member.offset_data, member.size) if member.isreg() else link)
    except _ERRORS as error:
        contents.problem = f"the archive is damaged or truncated: {str(error).splitlines()[0]}"
    return contents


class MemberReader:
    """Reads members, keeping the last archive open. It is for one thread, and must be closed."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._archive: tarfile.TarFile | None = None

    def read(self, path: str, locator: Locator) -> bytes | np.ndarray:
        """A member's encoded bytes, or its pixels (H, W) or (H, W, C) if the archive holds them as they are.

        Raises ImageError if the member is damaged, and OSError if the archive cannot be read at all.
        """
        if locator[1] > MAX_MEMBER_BYTES:
            raise ImageError("over the limit of 2 GiB for a member of an archive; unpack it")
        try:
            if path != self._path or self._archive is None:
                self.close()
                self._archive, self._path = tarfile.open(path), path  # noqa: SIM115
            stream = self._archive.fileobj
            stream.seek(locator[0])
            return stream.read(locator[1])
        except (tarfile.TarError, EOFError, zlib.error) as error:
            self.close()
            raise ImageError(f"the archive is damaged or truncated: {error}") from None

    def close(self) -> None:
        """Close the archive that is open, if any."""
        if self._archive:
            self._archive.close()
        self._path = self._archive = None


JUNK_FOLDERS = ("__macosx", "@eadir")
