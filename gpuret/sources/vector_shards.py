"""Vectors and keys that are spread over several files: their order, and which belong together."""

import os
import re
from typing import Any

from gpuret.runtime.errors import UsageError, require
from gpuret.sources import storage
from gpuret.sources.key_lists import KEY_SUFFIXES, read_keys
from gpuret.sources.vector_files import VectorShard, suffix_of


def files_in(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    """The files below a folder that have one of some suffixes, in natural order: 2 comes before 10."""
    found = [path for path in storage.files_below(folder) if storage.suffix_name(path).endswith(suffixes)]
    return sorted(found, key=_order)


def check_one_series(folder: str, shards: list[VectorShard]) -> None:
    """Raise UsageError if a folder seems to hold several sets of vectors, such as img_emb_0 and text_emb_0."""
    numbered: dict[int | None, str] = {}
    for shard in shards:
        other = shards[0].path if suffix_of(shard.path) != suffix_of(shards[0].path) else shard.path
        if other == shard.path and shard.keys is None and (number := _number(shard.path)) is not None:
            other = numbered.setdefault(number, shard.path)
        require(other == shard.path, f"{folder} has both {other} and {shard.path}; name the files or the folder to use")


def keys_of(shards: list[VectorShard], counts: list[int], tables: list[VectorShard], given: Any) -> list[str] | None:
    """The keys of shards that have `counts` rows: those `given`, or their own, or those of the `tables` beside them."""
    lists: dict[str, Any] = {table.path: table.keys for table in tables}
    if isinstance(given, str | os.PathLike):
        path = os.fsdecode(given)
        if not storage.is_folder(path):
            return _from_one_list(shards, counts, path, path)
        lists = {file: file for file in files_in(path, KEY_SUFFIXES)}
        require(lists, f"{path} has no lists of keys ({', '.join(KEY_SUFFIXES)})")
    elif given is not None:
        return read_keys(given, sum(counts))
    elif all(shard.keys is not None for shard in shards):
        return [key for shard, count in zip(shards, counts) for key in read_keys(shard.keys, count, shard.path)]
    if not lists:
        for shard in (shard for shard in shards if shard.keys is not None):
            raise UsageError(f"{shard.path} has keys, and some other files have none; give keys for all or for none")
        return None
    if len(lists) == 1 and _number(path := next(iter(lists))) is None:
        return _from_one_list(shards, counts, lists[path], path)
    if len(shards) == 1 and _number(shards[0].path) is None:
        return read_keys([key for path, keys in lists.items() for key in read_keys(keys, None, path)], counts[0])
    partners = _partners([shard.path for shard in shards], list(lists))
    return [key for path, count in zip(partners, counts) for key in read_keys(lists[path], count, path)]


def _from_one_list(shards: list[VectorShard], counts: list[int], keys: Any, path: str) -> list[str]:
    paths = [shard.path for shard in shards]
    if paths == sorted(paths) != sorted(paths, key=_order):  # as a shell expands *.npy
        raise UsageError(f"the files are not in the order of their numbers, and {path} may be; name their folder")
    return read_keys(keys, sum(counts), path)


def _partners(vectors: list[str], lists: list[str]) -> list[str]:
    """For each file of vectors, the list of keys that has the same number."""
    by_number: dict[int | None, list[str]] = {}
    for path in lists:
        by_number.setdefault(_number(path), []).append(path)
    partners = []
    for path in vectors:
        found = by_number.pop(_number(path), [])
        require(
            len(found) == 1,
            f"{path} has {len(found)} lists of keys with its number; give each file of vectors one, numbered alike",
        )
        partners += found
    return partners


def _number(path: str) -> int | None:
    """The last number in a file's name, but for the count in 3-of-8."""
    numbers = re.findall(r"\d+", re.sub(r"[-_]of[-_]\d+", "", os.path.splitext(storage.suffix_name(path))[0]))
    return int(numbers[-1]) if numbers else None


def _order(path: str) -> list[Any]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", path))]
