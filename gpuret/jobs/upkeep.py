"""Looking after a stored index without loading it for search."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpuret.jobs.merging import merge as merge_collections
from gpuret.methods import check_registered, options_of
from gpuret.methods.plugins import MissingMethod
from gpuret.runtime.errors import require
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import progress, size_text
from gpuret.sources.roots import ANY_KEY
from gpuret.store.collection import Collection
from gpuret.store.folder import DamageError, Folder, check_outside_indexes
from gpuret.store.keys import Keys
from gpuret.store.manifest import Manifest
from gpuret.store.rows import Change, RowTable

_QUICKLY_READ_BYTES = 1 << 30


def _opened(path: PathLike, salvage: bool = False) -> Collection:
    folder = Folder(path)

    def read(manifest: Manifest) -> Collection:
        collection = Collection.open(folder, manifest, salvage)
        if collection.damaged and folder.manifest().revision != manifest.revision:
            raise DamageError("a writer has replaced its files meanwhile")
        return collection

    return folder.consistently(read)


@contextmanager
def _editing(path: PathLike, *, compact: bool = False) -> Iterator[Collection]:
    folder = Folder(path)
    folder.manifest()
    with folder.writing():
        collection = Collection.open(folder, folder.manifest())
        check_registered(collection.settings.method)
        yield collection
        collection.write(folder, whole=compact)


def drop_keys(collection: Collection, keys: str | Iterable[str]) -> int:
    """Drop rows, where the name of a file, a page or a folder/ stands for all its rows. Returns how many.

    What is removed is no longer reported as unfinished, nor is anything in a removed folder as skipped.
    """
    table, manifest = collection.table, collection.manifest
    names = [keys] if isinstance(keys, str) else list(map(str, keys))
    folders = tuple(name for name in names if name.endswith("/"))
    wanted = set(names)
    ended = {name for name in manifest.unfinished_sources if name in wanted or f"{name}/".startswith(folders)}
    # An unfinished source need not have any rows yet.
    rowless = {name for name in folders if name[:-1] in ended and not len(table.names.below(name[:-1]))}
    rowless |= {name for name in ended if table.names.find([name])[0] < 0 and not len(table.names.below(name))}
    rows = Keys(table).named_rows(name for name in names if name not in rowless)
    forgotten = dict.fromkeys(name for name in collection.skipped if name.startswith(folders))
    collection.record(Change(RowTable.empty(table.tiled), table.slots[rows], forgotten))
    manifest.leave_unfinished([name for name in manifest.unfinished_sources if name not in ended])
    return len(rows)


def remove(path: PathLike, keys: Iterable[str]) -> tuple[int, int]:
    """Drop rows from a stored index. Returns how many were dropped, and how many are left."""
    with _editing(path) as collection:
        count = drop_keys(collection, keys)
    return count, len(collection.table)


def merge(path: PathLike, others: Sequence[PathLike], output: PathLike | None = None) -> int:
    """Append other stored indexes to one, or to a new copy of it. Returns the number of rows."""
    if output is None:
        with _editing(path) as collection:
            for other in others:
                merge_collections(collection, _opened(other))
        return len(collection.table)
    check_outside_indexes(output)
    folder = Folder(output)
    require(not folder.exists(), f"{output} is already an index; choose a new folder")
    collection = _opened(path)
    for other in others:
        merge_collections(collection, _opened(other))
    with folder.writing():
        collection.write(folder)
    return len(collection.table)


def compact(path: PathLike) -> tuple[int, int]:
    """Rewrite a stored index without its removed and replaced rows. Returns its rows and shards."""
    with _editing(path, compact=True) as collection:
        pass
    return len(collection.table), len(collection.manifest.shards)


def relocate(path: PathLike, source: str, folder: PathLike) -> None:
    """Say where a source's files are now."""
    with _editing(path) as collection:
        collection.roots.relocate(source, folder)


def verify(path: PathLike, *, thorough: bool = True) -> list[str]:
    """One line for each file of a stored index that is missing or damaged. Only sizes count unless `thorough`."""
    folder = Folder(path)

    def check(manifest: Manifest) -> list[str]:
        problems = []
        with progress("verifying", sum(blob.size for blob in manifest.blobs()), "bytes") as bar:
            for blob in manifest.blobs():
                try:
                    folder.map(blob)() if thorough else folder.check_size(blob)
                except DamageError as error:
                    if folder.manifest().revision != manifest.revision:
                        raise
                    problems.append(str(error))
                bar.update(blob.size)
        return problems

    return folder.consistently(check)


def _unfinished_paths(collection: Collection) -> list[str]:
    """The folders that stopped jobs named, and the first of the single files or keys of each source."""
    roots, groups = collection.roots, dict[str, list[str]]()
    for name in collection.manifest.unfinished_sources:
        label, _ = roots.split(name) or (ANY_KEY, name)
        path = f"key {name}" if label == ANY_KEY else (roots.locate(name) or name).rstrip("/")
        groups.setdefault(path if label == ANY_KEY or os.path.isdir(path) else label, []).append(path)
    return [paths[0] + " and others" * (len(paths) > 1) for paths in groups.values()]


def describe_index(path: PathLike) -> list[tuple[str, object]]:
    """Facts about a stored index, as names and values."""
    collection = _opened(path, salvage=True)
    manifest, table = collection.manifest, collection.table
    size = sum(shard.size for shard in manifest.shards)
    if collection.damaged or verify(path, thorough=size < _QUICKLY_READ_BYTES):
        state = "damaged: run gpuret verify"
    else:
        state = "complete" if manifest.is_complete else "unfinished: run gpuret index again"
    left_out, method = int(table.files["left_out"].sum()), collection.settings.method
    # Imported vectors have no use for the picture rules.
    has_vectors = collection.settings.input == "vectors"
    settings = {"method": method.name, **options_of(method)} if has_vectors else manifest.settings
    return [
        ("rows", len(table)),
        ("pictures", len(table.names)),
        *([("left out", f"{left_out} tiles or pages")] if left_out else []),
        ("state", state),
        *(("unfinished", where) for where in _unfinished_paths(collection)),
        *([("missing", method.reason)] if isinstance(method, MissingMethod) else []),
        ("shards", f"{len(manifest.shards)}, {size_text(size)}"),
        *((name, f"{value!s:.100}") for name, value in settings.items() if value is not None),
        *((f"{kind} range", f"{low:g}:{high:g}") for kind, (low, high) in manifest.ranges.items()),
        *((f"source {label}", where) for label, where in manifest.sources.items()),
        *(("skipped", f"{where}: {reason}") for where, reason in collection.skipped_paths().items()),
    ]
