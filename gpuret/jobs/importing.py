"""Adding vectors that were made elsewhere to an index, in memory or in a folder."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuret.decode.rules import Rules
from gpuret.jobs.indexing import Summary, finish_job, stored_job
from gpuret.jobs.selection import Selection
from gpuret.methods.vectors import Vectors
from gpuret.runtime.device import Resources
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log, progress
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import as_slice, spans
from gpuret.sources.digests import row_digests
from gpuret.sources.listing import Listing
from gpuret.sources.roots import ANY_KEY
from gpuret.sources.vectors import Matrix
from gpuret.store.collection import SHARD_BYTES, Collection
from gpuret.store.folder import MAPPED_FROM_BYTES, Folder
from gpuret.store.rows import Change, RowTable
from gpuret.store.settings import Settings

_KEYS_AT_ONCE = 1 << 15


def import_vectors(
    path: PathLike,
    vectors: Any,
    keys: Any = None,
    distance: str | None = None,
    *,
    array: str | None = None,
    memory: int | str | None = None,
) -> Summary:
    """Add vectors to a stored index, which need not exist yet. Run it again to resume or repair.

    The arguments are those of `Index.from_vectors`, and `array` names the vectors among a file's arrays or columns.
    `distance` is by default the index's own, or "euclidean". The vectors stream through `memory`, such as "1G",
    and their keys are held beside it.
    Raises UsageError if a key is in the index for another vector, and StoreError if the index has other settings.
    """
    folder, resources = Folder(path), Resources.choose("cpu", memory)
    # Shards that are too small to be mapped would all be read into memory when the index is opened.
    shard_bytes = min(SHARD_BYTES, max(resources.share("waiting features"), 2 * MAPPED_FROM_BYTES))
    matrix = Matrix.read(vectors, keys=keys, array=array)
    matrix = replace(matrix, values_at_once=min(matrix.values_at_once, shard_bytes // 16))
    if matrix.keys is None and matrix.shards[0].path:
        log.info("the vectors come with no keys, so they are numbered from 0; give --keys to name them")

    def choose(stored: Settings | None) -> Settings:
        if not (stored and stored.input == "vectors"):
            return Settings(matrix.method(distance or "euclidean"), Rules())
        return replace(stored, method=matrix.method(distance or stored.vectors.metric, stored.vectors.dtype))

    with stored_job(folder, choose, Team()) as collection:
        unchanged = add_vectors(collection, matrix, folder, shard_bytes)
        matrix = replace(matrix, shards=[], keys=None)  # frees the keys before the row table is made of them
        return finish_job(folder, collection, resources, unchanged)


def add_vectors(
    collection: Collection, matrix: Matrix, folder: Folder | None = None, shard_bytes: int | None = None
) -> int:
    """Record the vectors that a collection lacks, once all have been checked. Returns how many it had already.

    `folder` is where it is stored, in shards of `shard_bytes`.
    """
    method, table = collection.settings.vectors, collection.table
    selection, manifest = Selection(collection, folder), collection.manifest
    names, digests = selection.naming(matrix.keys).take(len(matrix)), _digests(matrix, method, not len(table))
    todo, places = _missing(selection, names, digests)
    undone = [name for name in manifest.unfinished_sources if name in selection.unlisted]
    if folder:
        manifest.unfinished_sources = [*undone, names[0]]
    if ANY_KEY not in collection.roots.folders:
        collection.roots.point(ANY_KEY, _folder_of_pictures(matrix.keys_path, names[0]))
    step = max(1, shard_bytes // (method.dims * np.dtype(method.dtype).itemsize)) if shard_bytes else len(todo)
    with progress("importing", len(todo), "vectors") as bar:
        for span, vectors in zip(map(as_slice, spans(len(todo), step)), matrix.take(todo, method.dtype, step)):
            numbers, slots = todo[span], np.arange(len(vectors))
            columns = {"place": places[span], "stamp": digests[numbers], "digest": digests[numbers]}
            added = RowTable.of([names[n] for n in numbers.tolist()], columns, {"file": slots, "slot": slots}, False)
            lost = table.names.find(added.names)  # with a damaged shard
            collection.record(Change(added, table.slots[lost[lost >= 0]]), {"vector": torch.from_numpy(vectors)})
            bar.update(len(vectors))
    manifest.leave_unfinished(undone)
    return len(matrix) - len(todo)


def _digests(matrix: Matrix, method: Vectors, is_whole_index: bool) -> np.ndarray:
    """Of each vector as it would be stored, (N,). Raises UsageError for one that cannot be."""
    digests = []
    with progress("checking", len(matrix), "vectors") as bar:
        for rows in matrix.checked(method.metric, method.dtype, is_whole_index):
            digests.append(row_digests(rows))
            bar.update(len(rows))
    return np.concatenate(digests)


def _missing(selection: Selection, names: list[str], digests: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the vectors that the index lacks, and their places in it, both (M,)."""
    missing, places = [], []
    for span in spans(len(names), _KEYS_AT_ONCE):
        numbers = np.arange(span.start, span.stop)
        listing = Listing.of(names[as_slice(span)], numbers, numbers, in_memory=True)
        listing.facts["stamp"] = listing.facts["digest"] = digests[numbers]
        todo = selection(listing)
        missing.append(np.asarray(todo.sources, np.int64))
        places.append(todo.facts["place"].copy())
    return np.concatenate(missing), np.concatenate(places)


def _folder_of_pictures(keys_path: str, first_key: str) -> str:
    """Where keys that are paths start from: the folder of their file if the first is there, else the working one."""
    beside = os.path.dirname(keys_path) or "."
    return beside if os.path.exists(os.path.join(beside, first_key)) else "."
