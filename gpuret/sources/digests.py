"""Telling whether a file has changed: a stamp of its status, and a digest of its contents.

Both are positive int64 with the bit WHOLE set, and 0 means unknown.
"""

import io
import os
from typing import BinaryIO

import numpy as np
import xxhash

WHOLE = 1 << 62
"""Tells a digest of all of a file from one of format 1, which covers only its start."""
ABSENT = 1
"""The stamp of a file that a job found to be deleted, and did not prune."""
COUNTS = 1 << 24
"""See `counted_stamp`."""


def stamp_of(status: os.stat_result) -> int:
    """Changes when a file is written, touched, replaced or renamed."""
    return digest_of(b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def counted_stamp(stamp: int, members: int) -> int:
    """The stamp of a remote archive's members, which ends in their number.

    An index that has so many files with this stamp has all of the archive, which need not then be listed again.
    The number of a damaged archive is 0.
    """
    return stamp - stamp % COUNTS + min(members, COUNTS - 1)


def digest_of(data: bytes) -> int:
    """Of some bytes."""
    return xxhash.xxh3_64_intdigest(data) >> 2 | WHOLE


def file_digest(file: BinaryIO) -> int:
    """`digest_of` all the bytes of a file, which is left at its start."""
    if isinstance(file, io.BytesIO):
        return digest_of(file.getvalue())
    state = xxhash.xxh3_64()
    file.seek(0)
    while block := file.read(1 << 20):
        state.update(block)
    file.seek(0)
    return state.intdigest() >> 2 | WHOLE


def row_digests(rows: np.ndarray) -> np.ndarray:
    """`digest_of` the bytes of each row of a contiguous array (N, D), as (N,) int64."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(rows))
    return (hashes >> 2 | WHOLE).view(np.int64)
