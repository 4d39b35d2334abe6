import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuret
from gpuret import Index
from gpuret.distances.closed_form import WeibullKL
from gpuret.jobs import outputs
from gpuret.search import diffusion
from gpuret.search.codes import columns_of, distances_of, encode
from gpuret.search.engine import Request
from gpuret.search.grid import Grid
from gpuret.search.scoring import Scorer
from tests.pictures import assert_close, texture, textures
from tests.vectors import engine_of, random_vectors, table_of

pytestmark = pytest.mark.slow_if_simulated


@pytest.fixture(params=["copula", "gwc", "mggd", "signature"])
def index(request, device):
    pictures = textures(5, 5)
    return Index.build([*pictures, *pictures[:3]], request.param, device=device, memory="1M")


def without_self(matrix):
    return (matrix + torch.diag(matrix.new_full((len(matrix),), torch.inf))).sort(dim=1, stable=True)


@pytest.mark.parametrize("k", [1, 5, 27, 28, 2049])
def test_knn_equals_sorting_the_matrix(index, k):
    hits, expected, kept = index.knn(k), without_self(index.pairwise()), min(k, 27)
    assert_close(hits.distances, expected.values[:, :kept])
    assert_close(index.pairwise().gather(1, hits.indices), hits.distances)
    assert hits.keys[0][0] == "25" and hits.keys[25][0] == "0"


def test_search_returns_at_most_n_and_ties_go_to_the_lower_row(index):
    hits = index.search(texture(0, 1), 29)
    assert hits.indices.shape == (1, 28) and hits.indices[0, :2].tolist() == [1, 26]
    assert_close(hits.distances[0], index.pairwise()[1].sort().values)


def test_radius_matches_none_some_or_all(index):
    values = index.pairwise().unique()
    gap = int(values[len(values) // 2 :].diff().argmax()) + len(values) // 2
    for radius in (0, float(values[gap : gap + 2].mean()), float("inf")):
        expected = (index.pairwise() <= radius).cpu().numpy()
        graph = index.knn(radius=radius).to_sparse()
        graph.data[:] = 1
        assert (graph.toarray() == expected).all()
    assert index.search(texture(9), radius=1e-6).keys == [[]]


def test_blocks_cover_the_matrix_once(index):
    for other in (None, Index.build(textures(2, 2), index.method)):
        total = torch.zeros_like(expected := index.pairwise(other))
        for rows, columns, block in index.pairwise_blocks(other):
            total[rows, columns] += block + 1
        assert_close(total - 1, expected)


def test_an_empty_index_answers_with_nothing(index, tmp_path):
    index.remove(index.keys).save(tmp_path / "i")
    for empty in (index, Index.load(tmp_path / "i")):
        assert empty.pairwise().shape == (0, 0) and empty.knn(3).indices.shape == (0, 0)
        assert empty.search(texture(0), 3).keys == empty.search(texture(0), radius=1).keys == [[]]
        assert empty.search(texture(0), 3, rerank="diffusion").keys == [[]]
        empty.write_pairwise(tmp_path / "m.npy")
        assert np.load(tmp_path / "m.npy").shape == (0, 0)
        assert empty.add(texture(1)).knn(3).keys == [[]] == empty.knn(3, rerank="diffusion").keys


@given(st.integers(0, 40), st.integers(1, 9))
def test_a_symmetric_grid_holds_each_pair_once(count, side):
    seen = np.zeros((count, count), int)
    for rows, columns in Grid(count, count, side, side, True):
        seen[np.ix_(rows, columns)] += 1
        seen[np.ix_(columns, rows)] += rows != columns
    assert (seen == 1).all()


def test_columns_beyond_two_to_the_31_survive():
    codes = encode(torch.tensor([1.5, -0.0]), torch.tensor([2**31 + 5, 2**32 - 2]))
    assert distances_of(codes).tolist() == [1.5, 0] and columns_of(codes).tolist() == [2**31 + 5, 2**32 - 2]


@pytest.mark.parametrize(("k", "memory"), [(16, "64M"), (2049, "1G")])
def test_near_duplicates_are_ordered_exactly_despite_the_matrix_product(k, memory, device):
    random = torch.Generator().manual_seed(0)
    x = torch.nn.functional.normalize(torch.randn(2500, 64, generator=random))
    x[::5] = x[0] + 1e-5 * torch.randn(500, 64, generator=random)
    engine = engine_of(x.to(device), memory)
    distances, _ = engine.search(None, Request(k))
    exact = without_self(torch.cdist(x.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist"))
    torch.testing.assert_close(distances.cpu().double(), exact.values[:, :k], rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", [gpuret.Copula(), gpuret.GaussianCopula(levels=(1, 2))])
@pytest.mark.parametrize("memory", ["1M", "1G"])
def test_a_shortlist_returns_exact_distances(method, memory, device):
    index = Index.build(textures(8, 4), method, device=device, memory=memory)
    for short, exact in [
        (index.knn(3, shortlist=9), index.knn(3)),
        (index.search(texture(3, 9), 3, shortlist=9), index.search(texture(3, 9), 3)),
    ]:
        assert torch.equal(short.indices, exact.indices)
        assert_close(short.distances, exact.distances)


def test_wrong_requests_are_named():
    index = Index.build(textures(), "weibull")
    wrong = {
        "1 or more": {"k": 0},
        "not both": {"k": 2, "radius": 1},
        "0 or more": {"radius": float("nan")},
        "copula": {"k": 2, "shortlist": 5},
        "at least k": {"k": 9, "shortlist": 5},
        "needs k": {"radius": 1, "rerank": "diffusion"},
    }
    for message, request in wrong.items():
        with pytest.raises(gpuret.UsageError, match=message):
            index.knn(**request)
    with pytest.raises(gpuret.UsageError, match="method=weibull, not ggd"):
        index.pairwise(Index.build(textures(), "ggd"))


class SmallBlocksOnly(WeibullKL):
    def score(self, a, b):
        if len(a["shape"]) * len(b["shape"]) > 5:
            raise torch.OutOfMemoryError
        return super().score(a, b)


@dataclass(frozen=True)
class ShortOfMemory(gpuret.Weibull):
    distance = SmallBlocksOnly()


def test_running_out_of_memory_gives_smaller_blocks_and_the_same_result():
    expected, index = (Index.build(textures(), method) for method in ("weibull", ShortOfMemory()))
    matrix, graph = expected.pairwise(), expected.knn(3)
    assert_close(index.pairwise(), matrix)
    assert torch.equal(index.knn(3).indices, graph.indices)


def test_a_matrix_that_cannot_fit_is_refused_before_any_work(monkeypatch, tmp_path):
    index = Index.build(textures(), "weibull")
    monkeypatch.setattr(Scorer, "block", None)
    monkeypatch.setattr("gpuret.search.matrix.free_memory", lambda device: 100)
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 100}))
    for job in (index.pairwise, lambda: index.write_pairwise(tmp_path / "m.npy")):
        with pytest.raises(gpuret.GpuretError, match=r"12 x 12 matrix takes 576B.*knn"):
            job()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job", ["pairwise", "k", "radius"])
def test_an_interrupted_job_resumes_without_repeating_work(job, tmp_path, monkeypatch):
    index = Index.build(textures(5, 4), memory="1M")
    output = tmp_path / ("out.npy" if job == "pairwise" else "out.npz")
    request = {"k": 3} if job == "k" else {"radius": 30.0}
    block, calls = Scorer.block, []

    def counting(self, rows, columns, *rest):
        calls.append((rows, columns))
        if len(calls) == 8:
            raise KeyboardInterrupt
        return block(self, rows, columns, *rest)

    def write():
        return index.write_pairwise(output) if job == "pairwise" else index.write_knn(output, **request)

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "block", counting)
        patch.setattr(outputs, "CHECKPOINT_SECONDS", -1)
        patch.setattr(outputs, "CHECKPOINT_RATIO", -1)
        with pytest.raises(KeyboardInterrupt):
            write()
        assert [path.name for path in tmp_path.iterdir()] == [output.name + ".partial"]
        index.to("cpu", "1G")
        write()
    assert len(calls) == len(set(calls)) + 1 and not list(tmp_path.glob("*.partial"))
    if job == "pairwise":
        assert_close(np.load(output), index.pairwise())
        assert json.loads((tmp_path / "out.keys.json").read_text()) == {"rows": index.keys, "columns": index.keys}
    else:
        assert np.load(output)["indices"].tolist() == index.knn(**request).indices.tolist()


def test_partial_work_for_other_features_is_discarded(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpuret.index.output_file", lambda *_, **__: 1 / 0)  # fails at the keys, when all else is done
        with pytest.raises(ZeroDivisionError):
            Index.build(textures(), "weibull").write_pairwise(tmp_path / "m.npy")
    other = Index.build(textures()[::-1], "weibull")
    other.write_pairwise(tmp_path / "m.npy")
    assert_close(np.load(tmp_path / "m.npy"), other.pairwise())


def test_a_query_of_any_size_works_against_tiles():
    pictures = textures(3, 1, height=128, width=128)
    index = Index.build(pictures, tile=64, keys=["a", "b", "c"])
    hits = index.search([pictures[1], pictures[2][:100, :90], pictures[0][:40, :50]], 4)
    assert [{key[0] for key in keys} for keys in hits.keys] == [{"b"}, {"c"}, {"a"}]
    assert len(set(hits.keys[0])) == 4 and hits.distances[0].max() < 1e-4
    assert len(index.search(pictures[1], radius=1e-4).keys[0]) == 4


def test_diffusion_equals_a_dense_solve_and_follows_a_curve(device):
    t = torch.linspace(0, 3, 60)
    x = torch.zeros(120, 64)
    x[:, 0], x[:, 1] = ((t / 6).repeat(2), torch.tensor([0.0, 0.12]).repeat_interleave(60))  # two parallel lines
    engine = engine_of(x.to(device))
    request = Request(59, rerank="diffusion")
    plain, reranked = (engine.search(None, one)[1] for one in (request._replace(rerank=None), request))
    assert (reranked[30] < 60).all() and not (plain[30] < 60).all()

    graph = engine.graph()
    half = torch.zeros(120, 120, device=device).scatter_(1, graph.neighbours, graph.weights)
    distances, columns = engine.search(table_of(x[30:31].to(device)), Request(120))
    seed = (torch.eye(120, device=device) - diffusion.ALPHA * (half + half.T))[columns[0]][
        :, columns[0]
    ] @ graph._spread(distances, columns)[0]
    assert float(seed[0]) == pytest.approx(1, abs=0.01) and seed[diffusion.DEGREE + 1 :].abs().max() < 0.01


def test_diffusion_ranks_a_query_of_several_rows_as_the_nearest_of_them(device):
    """With so little memory each query is a strip of its own."""
    x = random_vectors(1200, 3).to(device)
    engine, queries, sizes = engine_of(x, "1M"), table_of(x[:6] + 0.01), [3, 1, 2]
    plain = engine.search(queries, Request(diffusion.REACH), sizes)
    expected = engine.graph().rerank(*plain).sort(1).values[:, :5]
    actual = engine.search(queries, Request(5, rerank="diffusion"), sizes)
    assert torch.equal(actual.columns, columns_of(expected))
    assert_close(actual.distances, distances_of(expected))


def test_diffusion_serves_new_queries_and_every_row(index):
    assert set(index.search(texture(3, 9), 4, rerank="diffusion").indices[0].tolist()) <= set(range(15, 20))
    graph = index.knn(4, rerank="diffusion")
    assert (graph.indices != torch.arange(28, device=index.device)[:, None]).all() and (
        graph.distances.diff() >= 0
    ).all()
