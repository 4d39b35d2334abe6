"""Search gives the neighbours of brute force, whatever the rows are and whichever way the device goes about it."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuret
from gpuret.distances.base import ClosedForm, Distance
from gpuret.distances.closed_form import WeibullKL
from gpuret.kernels import cpu_bounds, products
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.feature_table import FeatureTable
from gpuret.search import exact
from gpuret.search.choice import as_kind
from gpuret.search.codes import columns_of, distances_of, smallest
from gpuret.search.copies import find_copies
from gpuret.search.engine import Engine, Request
from gpuret.search.matrix import matrix
from gpuret.search.neighbours import at_most
from gpuret.search.scoring import Scorer
from gpuret.search.small_groups import SmallGroupPlan
from tests.pictures import assert_close, textures
from tests.vectors import assert_exact, brute_force, engine_of, random_vectors


@pytest.fixture(params=["as a CPU", "as a GPU"])
def way(request, device, monkeypatch):
    monkeypatch.setattr("gpuret.search.neighbours.waiting_is_free", lambda device: request.param == "as a CPU")
    return device


def nearest(k, shortlist=None):
    return Request(k, None, shortlist, None)


def within(radius):
    return Request(None, radius, None, None)


def count_calls(monkeypatch, owner, name, size):
    """A list that gains `size(*arguments)` at every call."""
    function, sizes = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kw: sizes.append(size(*args)) or function(*args, **kw))
    return sizes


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
def test_euclidean_neighbours_are_those_of_float64(kind, way):
    x = AWKWARD[kind](random_vectors(1500, 9)).to(way)
    engine, queries = engine_of(x, "32M"), x[:40].flip(1)
    assert_exact(engine.knn(nearest(3)), None, x, nearest(3))
    assert_exact(engine.search({"vector": queries[:1]}, [1], nearest(5)), queries[:1], x, nearest(5))
    radius = within(float(brute_force(queries, x).quantile(0.01)) * 1.0001)
    for request in (nearest(1), nearest(200), radius):
        assert_exact(engine.search_table(FeatureTable.of({"vector": queries}), request), queries, x, request)


@pytest.fixture(params=["float32", "bfloat16"])
def small_groups(request, monkeypatch):
    """Every first attempt on a CPU goes by small groups. Returns the rows of each block that did."""
    if request.param == "bfloat16" and not products.has_quick_bfloat16():
        pytest.skip("this CPU does not multiply bfloat16")
    monkeypatch.setattr(cpu_bounds, "has_quick_bfloat16", lambda: request.param == "bfloat16")
    monkeypatch.setattr(cpu_bounds, "_LEAST_ROWS_TO_ROUND", 2)
    monkeypatch.setattr(SmallGroupPlan, "pays", lambda plan: bool(plan.k))
    return count_calls(monkeypatch, SmallGroupPlan, "offer", lambda plan, into, block: len(block[0]))


@pytest.mark.parametrize("kind", [kind for kind in AWKWARD if kind != "strays"])
@pytest.mark.parametrize(("dims", "memory"), [(9, "1G"), (70, "1M")])
def test_small_groups_give_the_same_neighbours(kind, dims, memory, small_groups):
    x = AWKWARD[kind](random_vectors(5003 if dims < 10 else 701, dims))
    engine, queries = engine_of(x, memory), x[:40].flip(1)
    for asked, request in [(queries, nearest(3)), (queries[:1], nearest(200)), (queries.double() / 4, nearest(1))]:
        assert_exact(engine.search_table(FeatureTable.of({"vector": asked}), request), asked, x, request)
    assert_exact(engine_of(x[:700], memory).knn(nearest(2)), None, x[:700], nearest(2))
    assert small_groups


@pytest.mark.parametrize("kind", [*AWKWARD, "rounded down"])
def test_no_group_with_a_column_within_the_limit_is_passed_over(kind, small_groups):
    worst = (1 + 0.99 * 2**-8) * (torch.arange(128) % 3 == 0)[:, None].expand(-1, 24)  # bfloat16 loses the most here
    y = (
        worst * (1 + (torch.arange(128) % 2)[:, None])
        if kind == "rounded down"
        else AWKWARD[kind](random_vectors(128, 24))
    )
    x = y[:30]
    groups, squares = cpu_bounds.Groups.of(x, y, 4, coarse=True), brute_force(x, y).square()
    for group in range(groups.minima.shape[1]):
        columns, _ = groups.members(torch.arange(30), torch.full((30, 1), group))
        least = squares.gather(1, columns).amin(1)
        assert (groups.minima[:, group] <= groups.on_scale(least.float()))[least < 1e35].all()


def test_ordinary_queries_need_no_second_attempt(small_groups, monkeypatch):
    x, searched = (
        random_vectors(9000, 64),
        count_calls(monkeypatch, exact.Plan, "complete", lambda plan, quiet: plan.attempt),
    )
    queries = random_vectors(200, 64, 1)
    assert_exact(engine_of(x).search_table(FeatureTable.of({"vector": queries}), nearest(8)), queries, x, nearest(8))
    assert searched == [0]


def test_a_rank_follows_the_first_ranks_choice_between_the_cpu_plans():
    plan = engine_of(x := random_vectors(300, 5)).plan(None, nearest(3))
    followed = as_kind(plan, SmallGroupPlan)
    assert type(followed) is SmallGroupPlan and as_kind(plan, exact.EuclideanGroupPlan) is plan
    assert_exact(followed.complete(), None, x, nearest(3))


def test_large_products_are_true_float32_whatever_the_callers_precision():
    x, y, before = random_vectors(300, 256), random_vectors(400, 256, 1), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with true_float32():
            assert_close(products.product(x, y, y[:, 0]), x.double() @ y.double().T + y[:, 0], 5e-5)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("dims", [1, 65, 1024])
def test_vectors_of_any_length(dims, way):
    x = (100 + random_vectors(1100 if dims < 100 else 200, dims)).to(way)
    for request in (nearest(1), within(float(brute_force(x[:9], x).quantile(0.02)))):
        assert_exact(engine_of(x).knn(request), None, x, request)


@pytest.mark.parametrize("kind", AWKWARD)
def test_the_euclidean_matrix_is_accurate_at_any_scale(kind, device):
    x = AWKWARD[kind](random_vectors(300, 9)).to(device)
    torch.testing.assert_close(matrix(engine_of(x, "8M").scorer()), brute_force(x, x).float(), rtol=5e-4, atol=0)


def test_distances_that_float32_cannot_tell_apart_are_ordered(way):
    x = torch.tensor([[1, 2e-5], [1, 1e-5], [1, 0], [5, 5]], device=way)
    assert engine_of(x).search({"vector": x.new_zeros(1, 2)}, [1], nearest(2))[1].tolist() == [[2, 1]]


def test_ordinary_rows_are_proven_at_once_and_only_the_others_are_redone(way, monkeypatch):
    x = (1e3 + random_vectors(2500, 16)).to(way)
    x[:2400:60] = x[0] + 1e-4 * random_vectors(40, 16, 1).to(way)
    x[7] = 1e5
    monkeypatch.setattr(SmallGroupPlan, "pays", lambda plan: False)
    searched = count_calls(monkeypatch, exact.Plan, "complete", lambda plan: len(plan.scorer.a))
    columns = engine_of(x).knn(nearest(2))[1]
    expected = brute_force(x, x).fill_diagonal_(torch.inf).argsort(dim=1, stable=True)[:, :2]
    assert torch.equal(columns, expected)
    assert searched[0] == 2500 and 40 <= searched[1] < 250 and sum(searched[2:]) <= 1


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


def test_many_near_duplicates_are_ordered_as_in_the_matrix(way):
    rows = random_vectors(700, 12)
    rows[::10] = rows[0] + 1e-3 * random_vectors(70, 12, 1)
    rows[5:100:10] = rows[5]
    engine = weibull_engine(rows, way)
    expected = matrix(engine.scorer()).fill_diagonal_(torch.inf).sort(dim=1, stable=True)
    distances, columns, _ = engine.knn(nearest(3))
    assert torch.equal(columns[::10], expected.indices[::10, :3])
    assert torch.equal(columns[5:100:10], expected.indices[5:100:10, :3])
    torch.testing.assert_close(distances, expected.values[:, :3], rtol=1e-3, atol=0)


def test_identical_rows_are_searched_once(way, monkeypatch):
    scored = count_calls(monkeypatch, Scorer, "prepared", lambda _, rows, columns: len(rows) * len(columns))
    rows = torch.ones(30_000, 12)
    for engine in (engine_of(rows.to(way)), weibull_engine(rows, way)):
        distances, columns, _ = engine.knn(nearest(1))
        assert not distances.any() and columns[:, 0].tolist() == [1] + [0] * 29_999
        with pytest.raises(gpuret.GpuretError, match="radius matches too many pairs"):
            engine.knn(within(0.1))
    assert sum(scored) == 2 * 4


@pytest.mark.parametrize("request_", [nearest(2), nearest(2, 6), nearest(2)._replace(rerank="diffusion")])
def test_leaving_copies_out_changes_nothing(request_, way, monkeypatch):
    pictures = textures(4, 2)
    index = gpuret.Index.build(pictures, gpuret.Copula(samples=32), gray=True, device=way)
    table = index.engine.features.select(np.arange(60) % 8 * (np.arange(60) % 3 > 0))
    results = []
    for many in (1 << 30, 1):
        monkeypatch.setattr("gpuret.search.engine.MANY_QUERIES", many)
        engine = Engine(index.method.distance, table, Resources.choose(way))
        results.append([*engine.knn(request_)[:2], *engine.search_table(index.engine.features, request_)[:2]])
    for whole, thinned in zip(*results):
        assert_close(thinned, whole)


def test_rows_that_only_share_a_hash_are_not_copies(monkeypatch):
    monkeypatch.setattr("gpuret.search.copies._hashes", lambda table, step: np.zeros(len(table), np.int64))
    copies = find_copies(FeatureTable.of({"x": torch.tensor([1.0, 1, 1, 2, 3, 3])}), 1 << 20)
    assert (copies.rows.tolist(), copies.ranks.tolist()) == ([0, 1, 2, 4, 5], [0, 1, 2, 0, 1])


def test_a_radius_that_overfills_the_budget_or_the_memory_is_refused_early(way, monkeypatch):
    x = random_vectors(20_000, 4).to(way)
    scored = count_calls(monkeypatch, Scorer, "prepared", lambda _, rows, columns: (rows, columns))
    with pytest.raises(gpuret.GpuretError, match=r"too many pairs.*raise memory"):
        engine_of(x, "4M").knn(within(100.0))
    monkeypatch.setattr("gpuret.search.neighbours.free_memory", lambda device: 1 << 20)
    with pytest.raises(gpuret.GpuretError, match="too many pairs"):
        engine_of(x, "32M").knn(within(100.0))
    assert sum(len(rows) * len(columns) for rows, columns in set(scored)) < 20_000**2 / 5


@dataclass(frozen=True)
class ScoreOnly(Distance):
    def score(self, a, b):
        return -a["vector"] @ b["vector"].T


@dataclass(frozen=True)
class Formula(ClosedForm):
    def formula(self, a, b):
        return -(a["vector"] * b["vector"]).sum(-1)


@pytest.mark.parametrize("distance", [ScoreOnly(), Formula()])
def test_negative_scores_are_ordered_as_given(distance, way):
    x = (random_vectors(300, 5) / 4).to(way)
    engine, scores = engine_of(x, "4M", distance), -x.double() @ x.double().T
    assert_close(matrix(engine.scorer()), scores, 1e-6)
    assert torch.equal(engine.search({"vector": x[:9]}, [1] * 9, nearest(300))[1], scores[:9].argsort(1))
    joined = engine.search({"vector": x[:4]}, [3, 1], nearest(5))[0]
    assert_close(joined[0], scores[:3].amin(0).sort().values[:5], 1e-6)
    expected = scores.fill_diagonal_(torch.inf).sort(1)
    distances, columns, _ = engine.knn(nearest(4))
    assert torch.equal(columns, expected.indices[:, :4])
    assert_close(distances, expected.values[:, :4], 1e-6)
    assert engine.knn(within(0.0))[2].diff().tolist() == (scores <= 0).sum(1).tolist()
    assert engine.knn(nearest(4)._replace(rerank="diffusion"))[0].isfinite().all()


def test_a_distance_with_only_a_score_also_scores_listed_pairs():
    x, rows = {"vector": random_vectors(50, 3)}, torch.arange(70) % 50
    assert_close(ScoreOnly().score_pairs(x, x, rows, rows.flip(0)), ScoreOnly().score(x, x)[rows, rows.flip(0)], 1e-6)


def test_a_shortlist_by_groups_equals_one_by_blocks(device, monkeypatch):
    index = gpuret.Index.build(textures(5, 4), gpuret.GaussianCopula(samples=32), gray=True, device=device)
    features = index.engine.features.take(np.arange(700) % 20)
    features["scale"] = features["scale"] * (random_vectors(700, 6).to(device) / 5).exp()
    engine, results = Engine(index.method.distance, FeatureTable.of(features), Resources.choose(device)), []
    for free in (True, False):
        monkeypatch.setattr("gpuret.search.neighbours.waiting_is_free", lambda device, free=free: free)
        results.append(engine.knn(nearest(4, 4))[1])
    assert (results[0] == results[1]).all(1).float().mean() > 0.99


@pytest.mark.parametrize("request_", [nearest(3), within(1.5)])
def test_a_vector_search_survives_running_out_of_memory(request_, way, monkeypatch):
    prepared = Scorer.prepared

    def limited(scorer, rows, columns):
        if len(rows) * len(columns) > 20_000:
            raise torch.OutOfMemoryError
        return prepared(scorer, rows, columns)

    monkeypatch.setattr(Scorer, "prepared", limited)
    x = random_vectors(400, 6).to(way)
    assert_exact(engine_of(x).knn(request_), None, x, request_)
