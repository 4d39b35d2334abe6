"""What a search would ask of a GPU, counted on the meta device. It holds no values, so every wait fails there."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuret
from gpuret.runtime.device import Resources
from gpuret.runtime.feature_table import FeatureTable
from gpuret.search.engine import Engine, Request
from tests.conftest import needs_triton
from tests.kernels.twins import fused

pytestmark = needs_triton

MARGINS = {"shape": (18,), "scale": (18,)}
ROW_SHAPES = {
    gpuret.Signature: {"vector": (65,)},
    gpuret.Weibull: MARGINS,
    gpuret.GGD: MARGINS,
    gpuret.MGGD: {"dispersion": (3, 3, 3)},
    gpuret.GWC: {"correlogram": (192,)},
    gpuret.Copula: MARGINS | {"correlation": (18, 18), "dof": ()},
}


class Launches(TorchDispatchMode):
    """The operations that write a tensor, the most elements that one wrote, and the Triton launches."""

    def __init__(self):
        super().__init__()
        self.operations, self.largest, self.kernels = [], 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.largest = max(self.largest, *(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor)), 0)
            self.operations += [function.__name__] * ("empty" not in function.__name__)
        return out


@pytest.fixture
def launches(monkeypatch):
    seen = Launches()

    def run(kernel, *args, grid, warmup, **constants):
        assert len(grid) == 1 and 0 < grid[0] < 2**31
        sizes = [parameter for parameter, value in zip(kernel.params, args) if isinstance(value, int)]
        assert all(size.do_not_specialize and size.annotation_type == "i64" for size in sizes)
        seen.kernels.append((kernel.__name__, *constants.items()))

    monkeypatch.setattr("triton.runtime.JITFunction.run", run)
    monkeypatch.setattr("gpuret.search.engine.MANY_QUERIES", 1 << 40)
    monkeypatch.setattr("gpuret.search.neighbours.free_memory", lambda device: 80 << 30)
    with fused():
        yield seen


def engine_of(method, count):
    features = {name: torch.empty(count, *shape, device="meta") for name, shape in ROW_SHAPES[method].items()}
    return Engine(method().distance, FeatureTable.of(features), Resources(torch.device("meta"), 40 << 30))


def run_last_block(engine, request, launches, queries=None):
    """The first block prepares the rows, and the last is counted."""
    plan = engine.plan(queries, request)
    grid, into = plan.grid(), plan.start()
    plan.perform(grid, [0], into, lambda unit: None, 1, True)
    launches.kernels.clear()
    with launches:
        plan.perform(grid, [len(grid) - 1], into, lambda unit: None, 1, True)
    return grid[len(grid) - 1]


@pytest.mark.parametrize("method", ROW_SHAPES)
def test_a_block_never_waits_for_the_device(method, launches):
    rows, columns = run_last_block(engine_of(method, 32_768), Request(16), launches)
    assert launches.kernels and len(launches.kernels) + len(launches.operations) <= 120
    assert launches.largest <= len(rows) * len(columns)  # nothing has a third axis of margins


@pytest.mark.parametrize(("method", "shortlist"), [(gpuret.Signature, None), (gpuret.Copula, 128)])
def test_a_million_vectors_are_searched_without_a_block_of_distances(method, shortlist, launches, monkeypatch):
    monkeypatch.setattr("gpuret.search.prepared.working_elements", lambda device: 1 << 40)  # to prepare them quickly
    rows, columns = run_last_block(engine_of(method, 1 << 20), Request(16, shortlist=shortlist), launches)
    assert len(rows) * len(columns) >= 1 << 32 and 0 < len(launches.kernels) <= 50  # few launches for much work
    assert launches.largest <= len(rows) * len(columns) // 32
    assert not any("cholesky" in name for name in launches.operations)  # the rows were prepared once
    assert shortlist or len(launches.kernels) + len(launches.operations) <= 100


@pytest.mark.parametrize("method", ROW_SHAPES)
def test_no_size_compiles_a_new_kernel(method, launches):
    compiled = []
    for count, queries, k in [(4099, 1, 1), (20_000, 300, 40)]:
        run_last_block(engine_of(method, count), Request(k), launches, engine_of(method, queries).features)
        compiled.append(set(launches.kernels))
    assert compiled[0] == compiled[1]


def test_listed_copula_pairs_copy_only_their_margins(launches):
    engine, pairs = engine_of(gpuret.Copula, 100), torch.empty(10_000, dtype=torch.int64, device="meta")
    prepared = engine.distance.prepare(engine.features.take(range(100)))
    with launches:
        engine.distance.score_pairs(prepared, prepared, pairs, pairs)
    assert 0 < launches.largest <= len(pairs) * 18
