"""gpuret: a GPU batch engine for retrieving images by texture."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuret.runtime.errors import GpuretError, ImageError, StoreError, UsageError

__version__ = "0.2.0"

# Imported on first use, so that `gpuret --help` does not wait for torch.
_HOMES = {
    "Index": "index",
    "Hits": "hits",
    "index_into": "jobs.indexing",
    "import_vectors": "jobs.importing",
    "export": "jobs.exporting",
    "verify": "jobs.upkeep",
    "evaluate": "evaluation.metrics",
    "Scores": "evaluation.metrics",
    "labels_for": "evaluation.labels",
    "compare": "evaluation.compare",
    "check": "evaluation.check",
    "tune": "evaluation.tuning",
    "diagnose": "evaluation.diagnosis",
    "duplicates": "tasks.duplicates",
    "locate": "tasks.locate",
    "classify": "tasks.classify",
    "outliers": "tasks.outliers",
    "cluster": "tasks.cluster",
    "heat_map": "report.plots",
    "launched_team": "runtime.ranks",
} | dict.fromkeys(
    [
        "Method",
        "Copula",
        "GaussianCopula",
        "Weibull",
        "GGD",
        "MGGD",
        "GWC",
        "WC",
        "EWC",
        "Signature",
        "DINOv2",
        "Hybrid",
    ],
    "methods",
)

__all__ = ["GpuretError", "ImageError", "StoreError", "UsageError", "functional", *_HOMES]

if TYPE_CHECKING:
    from gpuret import functional as functional
    from gpuret.evaluation.check import check as check
    from gpuret.evaluation.compare import compare as compare
    from gpuret.evaluation.diagnosis import diagnose as diagnose
    from gpuret.evaluation.labels import labels_for as labels_for
    from gpuret.evaluation.metrics import Scores as Scores
    from gpuret.evaluation.metrics import evaluate as evaluate
    from gpuret.evaluation.tuning import tune as tune
    from gpuret.hits import Hits as Hits
    from gpuret.index import Index as Index
    from gpuret.jobs.exporting import export as export
    from gpuret.jobs.importing import import_vectors as import_vectors
    from gpuret.jobs.indexing import index_into as index_into
    from gpuret.jobs.upkeep import verify as verify
    from gpuret.methods import *  # noqa: F403
    from gpuret.report.plots import heat_map as heat_map
    from gpuret.runtime.ranks import launched_team as launched_team
    from gpuret.tasks.classify import classify as classify
    from gpuret.tasks.cluster import cluster as cluster
    from gpuret.tasks.duplicates import duplicates as duplicates
    from gpuret.tasks.locate import locate as locate
    from gpuret.tasks.outliers import outliers as outliers


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module("gpuret.functional")
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuret' has no attribute {name!r}")
    return getattr(import_module(f"gpuret.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
