"""Adding one collection's rows to another."""

import os

import torch

from gpuret.ingest.roots import Roots
from gpuret.runtime.errors import StoreError
from gpuret.runtime.tensors import take
from gpuret.store.catalog import Change, change_of
from gpuret.store.collection import Collection


def merge(into: Collection, other: Collection) -> None:
    """Append `other`'s pictures in its own order. A file that both hold is kept once."""
    if difference := into.settings.difference(other.settings):
        raise StoreError(f"indexes with different settings cannot be merged: the first has {difference}")
    ours, theirs = into.manifest.ranges, other.manifest.ranges
    for kind in ours.keys() & theirs.keys():
        if ours[kind] != theirs[kind]:
            raise StoreError(
                f"the {kind} value ranges differ, {ours[kind]} and {theirs[kind]}; index both with --range"
            )
    roots = Roots(into.roots.places)
    labels = {}
    for label, place in other.roots.places.items():
        # The same label at a place that is not here is taken for one data set under two mounts.
        if label in roots.places and not (os.path.isdir(place) and os.path.isdir(roots.places[label])):
            continue
        if label not in roots.places and roots.split(label) is None and roots.prefix(place) is None:
            roots.point(label, place)
        roots.admit([place])
        labels[label] = roots.prefix(place)

    def renamed(name: str) -> str:
        label, rest = other.roots.split(name) or ("", "")
        return f"{labels[label]}/{rest}" if label in labels else name

    places = {}
    for position, picture in enumerate(other.catalog.ordered()):
        twin = into.catalog.pictures.get(renamed(picture.name))
        if twin is None:
            places[picture.name] = position
        elif not twin.digest or twin.digest != picture.digest:
            raise StoreError(f"both indexes have {twin.name!r}, for different pictures; remove it from one")
    batches = list(other.batches())  # read and verified before anything changes
    into.roots, epoch = roots, into.next_epoch()
    ours.update(theirs)
    for pictures, features in batches:
        wanted = torch.tensor([picture.name in places for picture in pictures for _ in picture.tiles])
        moved = [
            p._replace(epoch=epoch, place=places[p.name], name=renamed(p.name)) for p in pictures if p.name in places
        ]
        into.record(change_of(moved), take(features, wanted.nonzero()[:, 0]))
    skipped = {renamed(name): reason for name, reason in other.catalog.skipped.items()}
    into.record(Change(skipped={n: why for n, why in skipped.items() if n not in into.catalog.pictures}), {})
