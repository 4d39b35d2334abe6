"""Telling whether a file has changed: a stamp of its status, and a digest of its contents.

Both are positive int64, and 0 means unknown. Format 1 had stamps of the size and time alone, and digests of
the size and the first 64 KiB alone. Its digests lie below WHOLE, and today's have that bit set.
"""

import os
from typing import BinaryIO

import numpy as np
import xxhash

WHOLE = 1 << 62
ABSENT = 1
"""The stamp of a file that a job found to be deleted, and did not prune."""
OLD_DIGEST_BYTES = 1 << 16


def stamp_of(status: os.stat_result) -> int:
    """Changes when a file is written, touched, replaced or renamed."""
    facts = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return xxhash.xxh3_64_intdigest(b"%d %d %d %d" % facts) >> 2 | WHOLE


def digest_of(content: bytes | memoryview | BinaryIO) -> int:
    """Of all the bytes. A file is read from its start, and left there."""
    if isinstance(content, bytes | memoryview):
        return xxhash.xxh3_64_intdigest(content) >> 2 | WHOLE
    state = xxhash.xxh3_64()
    content.seek(0)
    while block := content.read(1 << 20):
        state.update(block)
    content.seek(0)
    return state.intdigest() >> 2 | WHOLE


def row_digests(rows: np.ndarray) -> np.ndarray:
    """`digest_of` the bytes of each row of a contiguous array (N, D), as (N,) int64."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
    return (hashes >> 2 | WHOLE).view(np.int64)


def old_stamp_of(status: os.stat_result) -> int:
    """The stamp that a format 1 index holds for a file."""
    return xxhash.xxh3_64_intdigest(repr((status.st_size, status.st_mtime_ns)).encode()) >> 11 or 1


def old_digest_of(file: BinaryIO) -> tuple[int, bool]:
    """The digest that a format 1 index holds for a file, and whether it covers all of the file."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    digest = xxhash.xxh3_64_intdigest(file.read(OLD_DIGEST_BYTES) + str(size).encode()) >> 11 or 1
    file.seek(0)
    return digest, size <= OLD_DIGEST_BYTES
