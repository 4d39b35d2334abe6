"""Engines over plain vectors, and float64 brute force to check them against."""

import torch

from gpuret.distances.euclidean import Euclidean
from gpuret.runtime.device import Resources
from gpuret.runtime.feature_table import FeatureTable
from gpuret.search.engine import Engine


def random_vectors(count, dims, seed=0):
    return torch.randn(count, dims, generator=torch.Generator().manual_seed(seed))


def table_of(x):
    return FeatureTable.of({"vector": x})


def engine_of(x, memory="1G", distance=None):
    return Engine(distance or Euclidean(), table_of(x), Resources.choose(x.device, memory))


def brute_force(x, y):
    return torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")


def assert_exact(result, queries, x, request):
    """With `queries` None, every row of x among the others."""
    matrix = brute_force(x if queries is None else queries, x)
    if queries is None:
        matrix.fill_diagonal_(torch.nan)
    distances, columns = matrix.sort(dim=1, stable=True)
    if request.k is None:
        inside = distances.float() <= request.radius
        assert result.offsets.diff().tolist() == inside.sum(1).tolist()
        distances, columns = matrix.float().sort(dim=1, stable=True)
        distances, columns = distances[inside], columns[inside]
    else:
        distances, columns = distances[:, : request.k], columns[:, : request.k]
    assert torch.equal(result.columns, columns)
    torch.testing.assert_close(result.distances, distances.float(), rtol=2e-7, atol=0)
