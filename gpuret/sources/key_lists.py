"""The keys of imported vectors, from a sequence or from a list as people save it."""

import json
import os
import re
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES
from gpuret.runtime.errors import GpuretError, UsageError, require
from gpuret.sources import storage, urls
from gpuret.sources.tables import PATH_HEADINGS, TABLE_SUFFIXES, Table, plain_heading, read_table

KEY_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".npy")
_PAGE_AND_CORNER = re.compile(r"(#page\d+)?(#\d+,\d+)?\Z")


def read_keys(keys: Any, count: int | None, path: str | None = None) -> list[str]:
    """Keys, from texts, paths or whole numbers, or from a table, a .json list or a .npy array of them.

    `path` is the file that they came from. Raises GpuretError if they are unclear, or are not `count`.
    """
    if isinstance(keys, str | os.PathLike):
        keys = _from_file(path := os.fsdecode(keys))
    require(
        isinstance(keys, Iterable) and not isinstance(keys, set | dict), "keys must be a list, in the vectors' order"
    )
    names = [key if type(key) is str else _as_text(key) for key in (keys.tolist() if hasattr(keys, "tolist") else keys)]
    count = len(names) if count is None else count
    if path and len(names) != count:
        start = f", starting with {names[0]!r}" if names else ""
        raise UsageError(
            f"{path} gives {len(names):,} keys for {count:,} vectors{start}; list one for each, under the heading 'key'"
        )
    require(len(names) == count, f"there are {len(names):,} keys for {count:,} vectors; give one for each")
    if path:  # a column of signed URLs must not put its secrets in the index
        names = [urls.without_access(name) if urls.is_url(name) else name for name in names]
    if path and "" in names:
        raise UsageError(f"{path} has no key for vector {names.index('')} (counting from 0); fill it in")
    return names


def _as_text(key: Any) -> str:
    if type(key) is int:
        return str(key)
    if isinstance(key, bytes | os.PathLike):
        return os.fsdecode(key)
    require(isinstance(key, str | Integral), f"key {key!r} is not a text or a whole number")
    return str(key)


def _from_file(path: str) -> Any:
    require(storage.is_file(path), f"keys {path!r} is not an existing file; give a list with a key for each vector")
    if not (name := storage.suffix_name(path)).endswith((".npy", ".json")):
        return table_keys(read_table(path, key_likeness))
    try:
        with storage.open_file(path) as file:
            listed = np.load(file, allow_pickle=False) if name.endswith(".npy") else json.load(file)
    except (ValueError, EOFError) as error:
        raise GpuretError(f"{path} cannot be read ({error}); save the keys as text, one on each line") from None
    require(isinstance(listed, list) or np.ndim(listed) == 1, f"{path} must hold one list of keys")
    return listed


def key_likeness(cell: str) -> float:
    """The Likeness of keys, which need not name anything that exists."""
    return 0.1 * _PAGE_AND_CORNER.sub("", cell, 1).lower().endswith(PICTURE_SUFFIXES)


def table_keys(table: Table, is_optional: bool = False) -> list[str] | None:
    """The column headed "key", or that of file names, or one with a heading such as "id".

    Failing those it is the only column, or None if keys are optional.
    """
    rows = len(table.sample)
    if any(2 * len(scores) > rows for scores in table.scores.values()) and table.headed(("key", "keys")) is None:
        return table.pictures()
    if (column := table.headed(PATH_HEADINGS)) is not None:
        return table.column(column)
    if is_optional:
        return None
    filled = {column for cells in table.sample for column, cell in enumerate(cells) if cell}
    require(len(filled) < 2, f"{table.path} has {len(filled)} columns; head the one to use 'key'")
    return table.column(min(filled, default=0))


def named_keys(names: list[str], read: Callable[[str], Any]) -> Any:
    """Of the other arrays or lists in a file of vectors, the keys, as `table_keys` would choose them; or None."""
    lists = {}
    for name in names:
        try:
            value = read(name)
        except ValueError:  # an array of Python objects, which is never unpickled
            if plain_heading(name) in PATH_HEADINGS:
                raise
            continue
        if (isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1) and len(value):
            lists[plain_heading(str(name))] = value
    firsts = {name: os.fsdecode(one[0]) for name, one in lists.items() if isinstance(one[0], str | bytes)}
    pictured = [name for name, first in firsts.items() if key_likeness(first)]
    ranked = [name for name in PATH_HEADINGS if name in lists] + pictured
    ranked.sort(key=lambda name: (name not in ("key", "keys"), name not in pictured))
    return lists[ranked[0]] if ranked else None
