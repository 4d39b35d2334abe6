"""The cores and memory that this process may use. A container or a SLURM job may have less than its host."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

PROC = Path("/proc/self")

# For cgroup v2 and v1: the files of the limits, the file of the use, and what memory.stat calls the file cache.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def usable_cores() -> int:
    """The cores that this process should keep busy: its share, among its node's ranks, of what the job may use."""
    ranks = max(1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(PROC, "cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():  # "max" or -1 if there is none
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, cores // ranks)


def available_memory() -> int:
    """The bytes that this node's processes of the job can still take, on the host and within every cgroup limit."""
    available = int(psutil.virtual_memory().available)
    for group in _cgroups(PROC, "memory"):
        for limit_files, use_file, cache_names in _MEMORY_FILES:
            limits = [int(word) for name in limit_files for word in _words(group / name) if word.isdigit()]
            if limits:
                used = sum(map(int, _words(group / use_file)))
                words = _words(group / "memory.stat")
                reclaimable = sum(int(size) for name, size in zip(words[::2], words[1::2]) if name in cache_names)
                available = min(available, min(limits) - max(0, used - reclaimable))
    return max(0, available)


def _text(path: Path) -> str:
    with suppress(OSError):  # not Linux, or a controller that is not enabled
        return os.fsdecode(path.read_bytes())
    return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


@cache
def _cgroups(proc: Path, controller: str) -> list[Path]:
    return list(_find_cgroups(proc, controller))


def _find_cgroups(proc: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits all apply. See cgroups(7)."""
    memberships: dict[str, PurePosixPath] = {}  # by controller; version 2 has the empty name
    for line in _text(proc / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        memberships |= dict.fromkeys(names.split(","), PurePosixPath(path))
    for line in _text(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            own = memberships.get("" if kind == "cgroup2" else controller, PurePosixPath(root))
            # A container often has only its own branch mounted.
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (mount_point / part for part in (below, *below.parents))
