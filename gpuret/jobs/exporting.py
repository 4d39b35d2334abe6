"""An index's keys and features as plain arrays."""

from typing import Any

import numpy as np
import torch

from gpuret.methods.plugins import MissingMethod
from gpuret.report.outputs import check_output, output_file, output_suffix
from gpuret.runtime.device import cpu_by_default
from gpuret.runtime.feature_table import FeatureTable, Segment
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log
from gpuret.store.collection import Collection
from gpuret.store.folder import Folder
from gpuret.store.keys import Keys
from gpuret.store.manifest import Manifest


@cpu_by_default()
def export(index: PathLike, path: PathLike, overwrite: bool = False) -> None:
    """Write a stored index's `keys` (N,) and each feature (N, ...) to FILE.npz. Its method need not be installed."""
    _check(path, overwrite)
    folder = Folder(index)

    def write(manifest: Manifest) -> None:
        collection = Collection.open(folder, manifest)
        folder.warn_if_unfinished(manifest)
        write_arrays(path, Keys(collection.table), _features(collection, folder), overwrite)

    folder.consistently(write)


@cpu_by_default()
def write_arrays(path: PathLike, keys: Keys, features: FeatureTable, overwrite: bool = False) -> None:
    """Write N keys and their rows to FILE.npz."""
    _check(path, overwrite)
    arrays: dict[str, Any] = {name: value.numpy() for name, value in features.whole(torch.device("cpu")).items()}
    with output_file(path, overwrite=overwrite) as file:
        np.savez(file, keys=np.array(list(keys), dtype=str), **arrays)


def _check(path: PathLike, overwrite: bool) -> None:
    output_suffix(path, ".npz")
    check_output(path, overwrite=overwrite)


def _features(collection: Collection, folder: Folder) -> FeatureTable:
    calibration, slots = collection.manifest.calibration, collection.table.slots
    if calibration and isinstance(collection.settings.method, MissingMethod):
        segments = [Segment(blob.rows, folder.map(blob)) for blob in calibration.vectors]
        if slots.max(initial=-1) < sum(segment.rows for segment in segments):
            return FeatureTable(segments, slots)
        log.warning("some rows were never calibrated, so the method's statistics are written in place of its features")
    collection.calibrate()
    return collection.features()
