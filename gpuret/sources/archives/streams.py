"""A compressed file as a stream of its plain bytes. The content decides the compression."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO

_CHUNK_BYTES = 1 << 16


def _gzip_chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(gzip.GzipFile(fileobj=file).read1, _CHUNK_BYTES), b"")


def _joined_chunks(new_decompressor: Callable[[], Any], file: BinaryIO) -> Iterator[bytes]:
    """Of one stream after another. `bz2.open` and `lzma.open` would take a damaged later stream for a trailer."""
    data = b""
    while data := data or file.read(_CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # padding between streams
            continue
        decompressor = new_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read(_CHUNK_BYTES)):
                raise EOFError("its compressed data ends early")
            yield decompressor.decompress(data, _CHUNK_BYTES)
            data = b""
        data = decompressor.unused_data


def _arrow_chunks(codec: str, file: BinaryIO) -> Iterator[bytes]:
    import pyarrow

    kept_open = SimpleNamespace(read=file.read, closed=False, close=lambda: None)  # Arrow closes what it reads
    with pyarrow.CompressedInputStream(pyarrow.PythonFile(kept_open, "r"), codec) as stream:
        yield from iter(partial(stream.read, _CHUNK_BYTES), b"")


_COMPRESSIONS: dict[bytes, Callable[[BinaryIO], Iterator[bytes]]] = {
    rb"\x1f\x8b\x08": _gzip_chunks,
    rb"BZh[1-9]1AY&SY": partial(_joined_chunks, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\0|\]\0\0": partial(_joined_chunks, lzma.LZMADecompressor),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_arrow_chunks, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_arrow_chunks, "lz4"),
}


def plain_stream(file: BinaryIO) -> Any:
    """Something with `read`, `seek` and `tell` that gives the decompressed bytes: `file` itself if it is plain."""
    head = file.read(10)
    file.seek(0)
    chunks = next((chunks for magic, chunks in _COMPRESSIONS.items() if re.match(magic, head)), None)
    return _Decompressed(file, chunks) if chunks else file


class _Decompressed:
    """Reading ahead skips bytes. Reading behind, or after an error, starts again from the top."""

    def __init__(self, file: BinaryIO, chunks_of: Callable[[BinaryIO], Iterator[bytes]]) -> None:
        self._file, self._chunks_of = file, chunks_of
        self._chunks: Iterator[bytes] | None = None
        self._chunk, self._chunk_start, self._position = b"", 0, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        chunks, self._chunks = self._chunks, None
        if chunks is None or self._position < self._chunk_start:
            self._file.seek(0)
            chunks, self._chunk, self._chunk_start = self._chunks_of(self._file), b"", 0
        parts, stop = [], self._position + size
        while True:
            parts.append(self._chunk[self._position - self._chunk_start : stop - self._chunk_start])
            self._position += len(parts[-1])
            if self._position >= stop or (following := next(chunks, None)) is None:
                break
            self._chunk, self._chunk_start = following, self._chunk_start + len(self._chunk)
        self._chunks = chunks
        return b"".join(parts)
