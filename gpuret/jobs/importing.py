"""Adding vectors that were made elsewhere to an index, in memory or in a folder."""

import os
from typing import Any

import numpy as np
import torch

from gpuret.decode.rules import Rules
from gpuret.jobs.indexing import Summary, finish_job, stored_job
from gpuret.jobs.selection import Selection
from gpuret.methods.vectors import Vectors
from gpuret.runtime.device import Resources
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import progress
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import as_slice, spans
from gpuret.sources.digests import row_digests
from gpuret.sources.key_lists import read_keys
from gpuret.sources.listing import Listing
from gpuret.sources.roots import ANY_KEY
from gpuret.sources.vectors import Matrix
from gpuret.store.collection import SHARD_BYTES, Collection
from gpuret.store.folder import Folder
from gpuret.store.rows import Change, RowTable
from gpuret.store.settings import Settings


def import_vectors(
    path: PathLike, vectors: Any, keys: Any = None, distance: str | None = None, *, array: str | None = None
) -> Summary:
    """Add vectors to a stored index, which need not exist yet. Run it again to resume or repair.

    The arguments are those of `Index.from_vectors`, and `array` names the vectors in a .npz file. `distance` is by
    default the index's own, or "euclidean". A .npy file is streamed, so it may be larger than the memory.
    Raises UsageError if a key is in the index for another vector, and StoreError if the index has other settings.
    """
    folder, matrix = Folder(path), Matrix.read(vectors, array=array)

    def choose(stored: Settings | None) -> Settings:
        if not (stored and isinstance(stored.method, Vectors)):
            return Settings(matrix.method(distance or "euclidean"), Rules())
        wanted = matrix.method(distance or stored.method.metric)
        return Settings(Vectors(wanted.dims, wanted.metric, stored.method.dtype), stored.rules)

    with stored_job(folder, choose, Team()) as collection:
        unchanged = add_vectors(collection, matrix, keys, folder)
        return finish_job(folder, collection, Resources.choose("cpu"), unchanged)


def add_vectors(collection: Collection, matrix: Matrix, keys: Any, folder: Folder | None = None) -> int:
    """Record the vectors that a collection lacks, once all have been checked. Returns how many it had already.

    `folder` is where it is stored.
    """
    method, table = collection.settings.method, collection.table
    assert isinstance(method, Vectors)
    matrix.check(method.metric, method.dtype, is_whole_index=not len(table))
    given = matrix.keys if keys is None else keys
    names = None if given is None else read_keys(given, len(matrix))
    selection, numbers = Selection(collection, folder), np.arange(len(matrix))
    listing = Listing.of(selection.naming(names).take(len(matrix)), numbers, numbers, in_memory=True)
    for rows in matrix.parts():
        listing.facts["stamp"][rows] = listing.facts["digest"][rows] = row_digests(matrix.rows(rows, method.dtype))
    todo, manifest = selection(listing), collection.manifest
    undone = [name for name in manifest.unfinished_sources if name in selection.unlisted]
    if folder:
        manifest.unfinished_sources = [*undone, listing.names[0]]
    if ANY_KEY not in collection.roots.places:
        collection.roots.point(ANY_KEY, _folder_of_pictures(keys, listing.names[0]))
    row_bytes = method.dims * np.dtype(method.dtype).itemsize
    with progress("importing", len(todo), "vectors") as bar:
        for span in spans(len(todo), SHARD_BYTES // row_bytes if folder else len(todo)):
            part, slots = todo[as_slice(span)], np.arange(len(span))
            columns = {name: part.facts[name] for name in ("place", "stamp", "digest")}
            added = RowTable.of(part.names, columns, {"file": slots, "slot": slots}, tiled=False)
            lost = table.names.find(added.names)  # with a damaged shard
            features = {"vector": torch.from_numpy(matrix.rows(part.sources, method.dtype))}
            collection.record(Change(added, table.slots[lost[lost >= 0]]), features)
            bar.update(len(span))
    manifest.leave_unfinished(undone)
    return len(matrix) - len(todo)


def _folder_of_pictures(keys: Any, first_key: str) -> str:
    """Where keys that are paths start from: the folder of their list if the first is there, else the working one."""
    beside = os.path.dirname(os.path.abspath(keys)) if isinstance(keys, str | os.PathLike) else "."
    return beside if os.path.exists(os.path.join(beside, first_key)) else "."
