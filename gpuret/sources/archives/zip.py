"""Zip archives. A locator is a position in the archive's directory and a size."""

import stat
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from gpuret.runtime.errors import ImageError
from gpuret.sources.archives.contents import DAMAGED, LINK, Contents, Locator

# From PKWARE's APPNOTE, sections 4.3 and 4.4.4.
_ENCRYPTED, _UTF8 = 0x1, 0x800
_FIRST_HEADER, _END_RECORD = b"PK\3\4", b"PK\5\6"
_END_RECORD_REACH = 22 + 0xFFFF


def list_members(file: BinaryIO, contents: Contents) -> None:
    """List the directory. It has no checksum, so what it makes us pass over is checked against the rest."""
    archive = zipfile.ZipFile(file)
    entries = archive.infolist()
    if _lacks_entries(file, entries):
        contents.problem = f"{DAMAGED}, or several were joined: its directory does not list all its members"
    for number, entry in sorted(enumerate(entries), key=lambda pair: pair[1].header_offset):
        name = _name(entry)
        locator = number, entry.file_size
        if name.endswith("/") or not contents.add_file(name, entry.file_size, locator, _refusal(entry)):
            try:
                archive.open(entry).close()  # compares the name with the member's own header
            except zipfile.BadZipFile as error:
                contents.problem = f"{DAMAGED}: {error}"
            except RuntimeError:
                pass  # encrypted, or compressed in an unknown way


def _name(entry: zipfile.ZipInfo) -> str:
    name = entry.filename
    if not entry.flag_bits & _UTF8:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _refusal(entry: zipfile.ZipInfo) -> str | None:
    if entry.flag_bits & _ENCRYPTED:
        return "an encrypted member of an archive; unpack it"
    return LINK if stat.S_ISLNK(entry.external_attr >> 16) else None


def _lacks_entries(file: BinaryIO, entries: list[zipfile.ZipInfo]) -> bool:
    file.seek(0)
    if file.read(4) == _FIRST_HEADER and all(entry.header_offset for entry in entries):
        return True
    file.seek(max(0, file.seek(0, 2) - _END_RECORD_REACH))
    stated = int.from_bytes(file.read().rpartition(_END_RECORD)[2][6:8], "little")
    return stated not in (0xFFFF, len(entries) & 0xFFFF)


def member_reader(file: BinaryIO) -> Callable[[Locator], bytes]:
    """A function that gives the bytes of a zip's member, whose checksum it verifies."""
    archive = zipfile.ZipFile(file)

    def read(locator: Locator) -> bytes:
        number, size = locator
        try:
            with archive.open(archive.infolist()[number]) as member:
                return member.read(size + 1)
        except NotImplementedError:
            raise ImageError("compressed in a way that Python cannot read, such as Deflate64; unpack it") from None

    return read
