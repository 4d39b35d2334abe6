"""Search gives the neighbours of brute force, whatever the rows are and whichever way the device goes about it."""

import logging
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuret
from gpuret.distances.base import ClosedForm, Distance
from gpuret.distances.closed_form import WeibullKL
from gpuret.distances.euclidean import Cosine, Euclidean
from gpuret.kernels import cpu_bounds, products
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.feature_table import FeatureTable
from gpuret.search.choice import as_named
from gpuret.search.codes import columns_of, distances_of, smallest
from gpuret.search.copies import find_copies
from gpuret.search.engine import Engine, Request
from gpuret.search.matrix import matrix
from gpuret.search.neighbours import at_most
from tests.pictures import assert_close, textures
from tests.vectors import assert_exact, brute_force, engine_of, random_vectors, table_of

SMALL_GROUPS = "bounds by small groups"


@pytest.fixture
def searched(caplog):
    """Gives the rows and columns of each search so far, second attempts included, as the log has them."""
    caplog.set_level(logging.DEBUG, "gpuret")
    return lambda: [record.args[:2] for record in caplog.records if record.msg.startswith("searching")]


@dataclass(frozen=True)
class Watched(Euclidean):
    """Lists the pairs of each block, and runs out of memory on more than `most`."""

    most: float = np.inf
    blocks: list = field(default_factory=list)

    def vectors(self, a, b):
        self.blocks.append(len(a["vector"]) * len(b["vector"]))
        if self.blocks[-1] > self.most:
            raise torch.OutOfMemoryError
        return super().vectors(a, b)

    def score_pairs(self, a, b, rows, columns):
        return Euclidean().score_pairs(a, b, rows, columns)


AWKWARD = {
    "plain": lambda x: x,
    "far from the origin": lambda x: x + 1e5,
    "tiny": lambda x: x * 1e-25,
    "huge": lambda x: x * 1e25,
    "clusters far apart": lambda x: x + 1e4 * (torch.arange(len(x)) % 3)[:, None],
    "strays": lambda x: x * torch.where(torch.arange(len(x)) % 97 == 0, 1e20, 1)[:, None],
    "whole numbers, with many ties": lambda x: (x > 0).float(),
    "copies": lambda x: x[torch.arange(len(x)) % 7 * (torch.arange(len(x)) % 3)],
}


@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "strays"])
def test_euclidean_neighbours_are_those_of_float64(kind, device):
    x = AWKWARD[kind](random_vectors(1500, 9)).to(device)
    engine, queries = engine_of(x, "32M"), x[:40].flip(1)
    assert_exact(engine.search(None, Request(3)), None, x, Request(3))
    assert_exact(engine.search(table_of(queries[:1]), Request(5)), queries[:1], x, Request(5))
    radius = Request(radius=float(brute_force(queries, x).quantile(0.01)) * 1.0001)
    for request in (Request(1), Request(200), radius):
        assert_exact(engine.search(table_of(queries), request), queries, x, request)


@pytest.fixture(params=["float32", "bfloat16"])
def cpu_products(request):
    """A CPU multiplies bfloat16 only through oneDNN, and only for 128 rows or more."""
    if request.param == "bfloat16" and not products.has_quick_bfloat16():
        pytest.skip("this CPU does not multiply bfloat16")
    with torch.backends.mkldnn.flags(enabled=request.param == "bfloat16", allow_tf32=None, fp32_precision=None):
        yield


def by_small_groups(engine, queries, request):
    plan = as_named(engine.plan(None if queries is None else table_of(queries), request), SMALL_GROUPS)
    assert plan.name == SMALL_GROUPS
    return plan.complete()


@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "strays"])
@pytest.mark.parametrize(("dims", "memory"), [(9, "1G"), (70, "1G"), (70, "1M")])
def test_small_groups_give_the_same_neighbours(kind, dims, memory, cpu_products):
    x = AWKWARD[kind](random_vectors(5003 if dims < 10 else 701, dims))
    engine, queries = engine_of(x, memory), x[:130].flip(1)
    for asked, request in [(queries, Request(3)), (queries[:1], Request(200)), (queries.double() / 4, Request(1))]:
        assert_exact(by_small_groups(engine, asked, request), asked, x, request)
    assert_exact(by_small_groups(engine_of(x[:700], memory), None, Request(2)), None, x[:700], Request(2))


@pytest.mark.parametrize("kind", [*AWKWARD, "rounded down"])
def test_no_group_with_a_column_within_the_limit_is_passed_over(kind, cpu_products):
    worst = (1 + 0.99 * 2**-8) * (torch.arange(128) % 3 == 0)[:, None].expand(-1, 24)  # bfloat16 loses the most here
    y = (
        worst * (1 + (torch.arange(128) % 2)[:, None])
        if kind == "rounded down"
        else AWKWARD[kind](random_vectors(128, 24))
    )
    x = y
    groups, squares = cpu_bounds.Groups.of(x, y, 4, coarse=True), brute_force(x, y).square()
    for group in range(groups.minima.shape[1]):
        columns, _ = groups.members(torch.arange(128), torch.full((128, 1), group))
        least = squares.gather(1, columns).amin(1)
        assert (groups.minima[:, group] <= groups.on_scale(least.float()))[least < 1e35].all()


def test_ordinary_queries_need_no_second_attempt(cpu_products, searched):
    x, queries = random_vectors(9000, 64), random_vectors(200, 64, 1)
    assert_exact(by_small_groups(engine_of(x), queries, Request(8)), queries, x, Request(8))
    assert searched() == [(200, 9000)]


def test_a_rank_follows_the_first_ranks_choice_only_between_the_cpu_plans():
    x = random_vectors(300, 5)
    plan = engine_of(x).plan(table_of(x[:5]), Request(3), [2, 3])
    assert as_named(plan, "bounds by groups") is plan
    followed = as_named(plan, SMALL_GROUPS)
    assert (plan.name, followed.name) == ("bounds", SMALL_GROUPS)
    torch.testing.assert_close(followed.complete(), plan.complete())


def test_a_plan_prints_its_stages(device):
    engine = gpuret.Index.build(textures(3, 3), gpuret.GaussianCopula(samples=32), gray=True, device=device).engine
    first = "all pairs" if device.type == "cpu" else "products by groups"
    assert str(engine.plan(None, Request(radius=0.5))) == "all pairs (radius=0.5)"
    assert str(engine.plan(None, Request(2, shortlist=5, rerank="diffusion"))) == (
        f"{first} (k=5), then shortlist (k=5), then diffusion (k=2)"
    )


@pytest.mark.parametrize("distance", [Euclidean(), Cosine()])
def test_earlier_searches_do_not_change_a_plan(distance):
    x = random_vectors(30_000, 8)
    engine, queries = engine_of(x, distance=distance), table_of(x[:3])
    before = engine.plan(queries, Request(2))
    results = [engine.search(queries, Request(2)) for _ in range(3)]
    after = engine.plan(queries, Request(2))
    assert (str(before), before.grid()) == (str(after), after.grid())
    torch.testing.assert_close(results, [after.complete()] * 3)


def test_large_products_are_true_float32_whatever_the_callers_precision():
    x, y, before = random_vectors(300, 256), random_vectors(400, 256, 1), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with true_float32():
            assert_close(products.product(x, y, y[:, 0]), x.double() @ y.double().T + y[:, 0], 5e-5)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("dims", [1, 65, 1024])
def test_vectors_of_any_length(dims, device):
    x = (100 + random_vectors(1100 if dims < 100 else 200, dims)).to(device)
    for request in (Request(1), Request(radius=float(brute_force(x[:9], x).quantile(0.02)))):
        assert_exact(engine_of(x).search(None, request), None, x, request)


@pytest.mark.parametrize("kind", AWKWARD)
def test_the_euclidean_matrix_is_accurate_at_any_scale(kind, device):
    x = AWKWARD[kind](random_vectors(300, 9)).to(device)
    torch.testing.assert_close(matrix(engine_of(x, "8M").scorer()), brute_force(x, x).float(), rtol=5e-4, atol=0)


def test_distances_that_float32_cannot_tell_apart_are_ordered(device):
    x = torch.tensor([[1, 2e-5], [1, 1e-5], [1, 0], [5, 5]], device=device)
    assert engine_of(x).search(table_of(x.new_zeros(1, 2)), Request(2))[1].tolist() == [[2, 1]]


def test_ordinary_rows_are_proven_at_once_and_only_the_others_are_redone(device, searched):
    x = (1e3 + random_vectors(2500, 16)).to(device)
    x[:2400:60] = x[0] + 1e-4 * random_vectors(40, 16, 1).to(device)
    x[7] = 1e5
    columns = as_named(engine_of(x).plan(None, Request(2)), "bounds").complete().columns
    expected = brute_force(x, x).fill_diagonal_(torch.inf).argsort(dim=1, stable=True)[:, :2]
    assert torch.equal(columns, expected)
    first, second, *later = (rows for rows, _ in searched())
    assert first == 2500 and 40 <= second < 250 and sum(later) <= 1


@given(st.integers(1, 5), st.integers(1, 700), st.integers(1, 9), st.booleans())
def test_selection_equals_sorting(height, width, count, transposed):
    values = random_vectors(height, width).mul(3).round()
    values = values.T.contiguous().T if transposed else values
    expected = values.sort(dim=1, stable=True)
    assert torch.equal(columns_of(smallest(values, count)), expected.indices[:, :count])
    assert torch.equal(distances_of(smallest(values, count, stable=False)), expected.values[:, :count])
    listed = torch.stack(at_most(values, torch.full((height,), -4.0)), 1)
    assert sorted(listed.tolist()) == (values <= -4).nonzero().tolist()


def weibull_engine(rows, device, memory="1G"):
    features = {"shape": 1.5 + rows[:, :6] / 20, "scale": (rows[:, 6:] / 5).exp()}
    table = FeatureTable.of({name: value.to(device) for name, value in features.items()})
    return Engine(WeibullKL(), table, Resources.choose(device, memory))


def test_many_near_duplicates_are_ordered_as_in_the_matrix(device):
    rows = random_vectors(700, 12)
    rows[::10] = rows[0] + 1e-3 * random_vectors(70, 12, 1)
    rows[5:100:10] = rows[5]
    engine = weibull_engine(rows, device)
    expected = matrix(engine.scorer()).fill_diagonal_(torch.inf).sort(dim=1, stable=True)
    distances, columns = engine.search(None, Request(3))
    assert torch.equal(columns[::10], expected.indices[::10, :3])
    assert torch.equal(columns[5:100:10], expected.indices[5:100:10, :3])
    torch.testing.assert_close(distances, expected.values[:, :3], rtol=1e-3, atol=0)


def test_identical_rows_are_searched_once(device, searched):
    rows = torch.ones(30_000, 12)
    for engine in (engine_of(rows.to(device)), weibull_engine(rows, device)):
        distances, columns = engine.search(None, Request(1))
        assert not distances.any() and columns[:, 0].tolist() == [1] + [0] * 29_999
        with pytest.raises(gpuret.GpuretError, match="radius matches too many pairs"):
            engine.search(None, Request(radius=0.1))
    assert 0 < sum(rows * columns for rows, columns in searched()) < 100


@pytest.mark.parametrize("request_", [Request(2), Request(2, shortlist=6), Request(2, rerank="diffusion")])
def test_leaving_copies_out_changes_nothing(request_, device, monkeypatch):
    pictures = textures(4, 2)
    index = gpuret.Index.build(pictures, gpuret.Copula(samples=32), gray=True, device=device)
    table = index.engine.features.select(np.arange(60) % 8 * (np.arange(60) % 3 > 0))
    results = []
    for many in (1 << 30, 1):
        monkeypatch.setattr("gpuret.search.engine.MANY_QUERIES", many)
        engine = Engine(index.method.distance, table, Resources.choose(device))
        results.append([*engine.search(None, request_), *engine.search(index.engine.features, request_)])
    for whole, thinned in zip(*results):
        assert_close(thinned, whole)


def test_rows_that_only_share_a_hash_are_not_copies(monkeypatch):
    monkeypatch.setattr("gpuret.search.copies._hashes", lambda table, step: np.zeros(len(table), np.int64))
    copies = find_copies(FeatureTable.of({"x": torch.tensor([1.0, 1, 1, 2, 3, 3])}), 1 << 20)
    assert (copies.rows.tolist(), copies.ranks.tolist()) == ([0, 1, 2, 4, 5], [0, 1, 2, 0, 1])


def test_a_radius_that_overfills_the_budget_or_the_memory_is_refused_early(device, monkeypatch):
    x, watched = random_vectors(20_000, 4).to(device), Watched()
    with pytest.raises(gpuret.GpuretError, match=r"too many pairs.*raise memory"):
        engine_of(x, "4M", watched).search(None, Request(radius=100.0))
    monkeypatch.setattr("gpuret.search.neighbours.free_memory", lambda device: 1 << 20)
    with pytest.raises(gpuret.GpuretError, match="too many pairs"):
        engine_of(x, "32M", watched).search(None, Request(radius=100.0))
    assert 0 < sum(watched.blocks) < 20_000**2 / 2


@dataclass(frozen=True)
class ScoreOnly(Distance):
    def score(self, a, b):
        return -a["vector"] @ b["vector"].T


@dataclass(frozen=True)
class Formula(ClosedForm):
    def formula(self, a, b):
        return -(a["vector"] * b["vector"]).sum(-1)


@pytest.mark.parametrize("distance", [ScoreOnly(), Formula()])
def test_negative_scores_are_ordered_as_given(distance, device):
    x = (random_vectors(300, 5) / 4).to(device)
    engine, scores = engine_of(x, "4M", distance), -x.double() @ x.double().T
    assert_close(matrix(engine.scorer()), scores, 1e-6)
    assert torch.equal(engine.search(table_of(x[:9]), Request(300))[1], scores[:9].argsort(1))
    joined = engine.search(table_of(x[:4]), Request(5), [3, 1])[0]
    assert_close(joined[0], scores[:3].amin(0).sort().values[:5], 1e-6)
    expected = scores.fill_diagonal_(torch.inf).sort(1)
    distances, columns = engine.search(None, Request(4))
    assert torch.equal(columns, expected.indices[:, :4])
    assert_close(distances, expected.values[:, :4], 1e-6)
    assert engine.search(None, Request(radius=0.0))[2].diff().tolist() == (scores <= 0).sum(1).tolist()
    assert engine.search(None, Request(4, rerank="diffusion"))[0].isfinite().all()


def test_a_distance_with_only_a_score_also_scores_listed_pairs():
    x, rows = {"vector": random_vectors(50, 3)}, torch.arange(70) % 50
    assert_close(ScoreOnly().score_pairs(x, x, rows, rows.flip(0)), ScoreOnly().score(x, x)[rows, rows.flip(0)], 1e-6)


def test_a_shortlist_by_groups_equals_one_by_blocks(cuda):
    index = gpuret.Index.build(textures(5, 4), gpuret.GaussianCopula(samples=32), gray=True, device="cpu")
    features = index.engine.features.take(np.arange(700) % 20)
    features["scale"] = features["scale"] * (random_vectors(700, 6) / 5).exp()
    engines = (Engine(index.method.distance, FeatureTable.of(features), Resources.choose(one)) for one in ("cpu", cuda))
    by_blocks, by_groups = (engine.search(None, Request(4, shortlist=4)).columns.cpu() for engine in engines)
    assert (by_blocks == by_groups).all(1).float().mean() > 0.99


@pytest.mark.parametrize("request_", [Request(3), Request(radius=1.5)])
def test_a_vector_search_survives_running_out_of_memory(request_, device):
    x, limited = random_vectors(400, 6).to(device), Watched(most=20_000)
    assert_exact(engine_of(x, distance=limited).search(None, request_), None, x, request_)
    assert max(limited.blocks) > limited.most
