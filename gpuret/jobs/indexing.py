"""Jobs on a stored index: indexing that commits as it goes, and upkeep that reads no features."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from gpuret.ingest.listing import Item
from gpuret.ingest.reading import LOOKAHEAD, file_digest
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Range
from gpuret.ingest.sources import items_of
from gpuret.jobs.pipeline import Chunk, describe, settle_ranges
from gpuret.methods.base import Calibrated
from gpuret.runtime.device import DeviceLike, Resources
from gpuret.runtime.errors import GpuretError, ImageError, StoreError
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log
from gpuret.runtime.ranks import Team
from gpuret.store.catalog import Catalog, Change
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.manifest import Manifest
from gpuret.store.settings import Settings, given_values

_NAMED_SKIPS = 20


@dataclass(frozen=True)
class Summary:
    rows: int
    """Rows in the index after the job."""
    indexed: int
    """Files that were new or changed, and are now indexed."""
    unchanged: int
    skipped: dict[str, str]


def skipped_paths(collection: Collection) -> dict[str, str]:
    return {collection.roots.locate(name) or name: why for name, why in sorted(collection.catalog.skipped.items())}


def nothing_indexable(skipped: dict[str, str]) -> GpuretError:
    if not skipped:
        return GpuretError("found no pictures; give folders, image files, tar archives or a list of paths")
    name, reason = next(iter(skipped.items()))
    return GpuretError(f"none of the {len(skipped)} pictures can be indexed; {name}: {reason}")


def reattacher(collection: Collection) -> Callable[[str], None]:
    """Recognise a source that has moved: its old place is gone, and the new one has the same files."""
    roots, pictures = collection.roots, collection.catalog.pictures

    def reattach(folder: str) -> None:
        label = os.path.basename(os.path.abspath(folder))
        lost = [k for k, place in roots.places.items() if k.split("/")[-1] == label and not os.path.isdir(place)]
        for label in lost if roots.prefix(folder) is None else ():
            names = [name for name in pictures if name.startswith(label + "/")]
            sample = names[:: max(1, len(names) // 8)]
            items = [(name, os.path.join(folder, name[len(label) + 1 :])) for name in sample]
            matches = sum(file_digest(path) == pictures[name].digest != 0 for name, path in items)
            if 2 * matches > len(sample):
                log.info("source %s has moved to %s", label, folder)
                roots.point(label, folder)
                return

    return reattach


def checked_chunks(
    items: Iterable[Item],
    settings: Settings,
    ranges: dict[str, Range],
    roots: Roots,
    resources: Resources,
    *,
    strict: bool,
    **how: Any,
) -> Iterator[Chunk]:
    """`describe`, where a picture that cannot be used is reported, or if `strict` raised."""
    named = 0
    for chunk in describe(items, settings, ranges, resources, stop_at_skip=strict, **how):
        for item, reason in chunk.skipped:
            where = roots.locate(item.name) or f"image {item.name}"
            if strict:
                raise ImageError(f"{where}: {reason}")
            if (named := named + 1) <= _NAMED_SKIPS:
                log.warning("skipped %s: %s", where, reason)
        yield chunk


def _open_or_start(folder: Folder, values: dict[str, Any]) -> Collection:
    if not folder.exists():
        return Collection(Settings.from_values(values))
    collection = Collection.open(folder, folder.manifest())
    stored = collection.settings
    same_method = values.get("method", stored.method.name) == stored.method.name
    wanted = Settings.from_values(stored.values() | values if same_method else values)
    if difference := stored.difference(wanted):
        raise StoreError(f"{folder.path} was made with {difference}; use its settings, or another output folder")
    collection.settings = wanted
    return collection


def _stale(catalog: Catalog, roots: Roots, listed: dict[str, int], prune: bool) -> Change:
    """Forget the skips that no longer hold; and if `prune`, the rows of files that are gone."""

    def gone(name: str) -> bool:
        found = name not in listed and roots.split(name)
        return bool(found and os.path.isdir(roots.places[found[0]]) and not _reachable(roots.locate(name) or ""))

    lost = [name for name, picture in catalog.pictures.items() if prune and picture.digest and gone(name)]
    # An archive or a folder that could not be listed before is skipped under its own name.
    holders = {
        str(holder) for folder in set(map(posixpath.dirname, listed)) for holder in PurePosixPath(folder, "x").parents
    }
    mended = [
        name
        for name in catalog.skipped
        if (catalog.is_current(name, listed[name]) if name in listed else name in holders or gone(name))
    ]
    return Change(removed=catalog.removal(lost).removed, skipped=dict.fromkeys(mended))


def _reachable(path: str) -> bool:
    """Whether a file exists, or the archive that it lies in."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    except OSError:
        pass
    return True


def _plan(folder: Folder, collection: Collection, sources: list[str], prune: bool) -> tuple[Manifest, list[Item], int]:
    """List the sources, and commit what every rank and every later run must agree on."""
    settings, catalog, roots = collection.settings, collection.catalog, collection.roots
    manifest = collection.manifest
    items = list(items_of(sources, roots, banded=False, reattach=reattacher(collection)))
    if not items and not prune:
        raise nothing_indexable({})
    todo = [item for item in items if not catalog.is_current(item.name, item.stamp)]
    before = manifest.encode()
    if todo and not manifest.unfinished:
        settle_ranges(todo, settings, manifest.ranges)
        manifest.epoch += 1
        manifest.unfinished = True
    manifest.sources, manifest.settings = roots.places, settings.values()
    if manifest.encode() != before:
        folder.commit(manifest)
    folder.append(_stale(catalog, roots, {item.name: item.stamp for item in items}, prune), {})
    return manifest, todo, len(items) - len(todo)


@contextmanager
def _discarding_if_empty(folder: Folder) -> Iterator[None]:
    """A first job that fails before it has indexed anything leaves no index behind."""
    new = not folder.exists()
    try:
        yield
    except GpuretError:
        if new and folder.exists() and not Collection.open(folder, folder.manifest()).catalog.rows:
            folder.manifest_path.unlink()
        raise


def index_into(
    path: PathLike,
    sources: PathLike | Sequence[PathLike],
    *,
    strict: bool = False,
    prune: bool = False,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    team: Team | None = None,
    **settings: Any,
) -> Summary | None:
    """Index files into a stored index, committing as it goes. Run it again to resume or to catch up.

    `settings` are `method` and the picture rules of `Index.build`; those left out are the index's own.
    With a `team`, only its first rank gets the summary.
    """
    team, folder, resources = team or Team(), Folder(path), Resources.choose(device, memory)
    paths = [os.fspath(one) for one in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    with ExitStack() as stack:
        if team.is_first:
            stack.enter_context(folder.writing())
            stack.enter_context(_discarding_if_empty(folder))
            collection = _open_or_start(folder, given_values(settings))
        manifest, todo, unchanged = team.broadcast_from_first(lambda: _plan(folder, collection, paths, prune))
        if not team.is_first:
            collection = Collection.open(folder, manifest)
        # Ranks claim a lot at a time and read no further ahead, so that even a few large files are shared.
        step = LOOKAHEAD if team.size == 1 else max(1, min(LOOKAHEAD, len(todo) // (32 * team.size)))
        lots = (todo[lot * step : (lot + 1) * step] for lot in team.claim_work(-(-len(todo) // step)))
        mine, stored, roots = chain.from_iterable(lots), collection.settings, collection.roots
        how = {"timed": True, "lookahead": step, "expected": len(todo) // team.size, "quiet": not team.is_first}
        for chunk in checked_chunks(mine, stored, manifest.ranges, roots, resources, strict=strict, **how):
            folder.append(collection.catalog.addition(chunk, manifest.epoch), chunk.features)
        team.wait()
        return _conclude(folder, todo, unchanged) if team.is_first else None


def _conclude(folder: Folder, todo: list[Item], unchanged: int) -> Summary:
    collection = Collection.open(folder, folder.manifest())
    catalog = collection.catalog
    if todo and not catalog.rows:
        raise nothing_indexable(skipped_paths(collection))
    if collection.manifest.unfinished or isinstance(collection.settings.method, Calibrated):
        collection.manifest.unfinished = False
        collection.write(folder)
    indexed = sum(catalog.is_current(item.name, item.stamp) for item in todo)
    return Summary(catalog.rows, indexed, unchanged, skipped_paths(collection))


@contextmanager
def editing(path: PathLike, *, compact: bool = False) -> Iterator[Collection]:
    """Change a stored index under its writer's lock, without loading its features."""
    folder = Folder(path)
    folder.manifest()
    with folder.writing():
        collection = Collection.open(folder, folder.manifest())
        yield collection
        collection.write(folder, whole=compact)
