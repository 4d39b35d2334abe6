"""Results go straight into the libraries that users take them to."""

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from sklearn.cluster import DBSCAN, AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.neighbors import KNeighborsClassifier, LocalOutlierFactor, NearestNeighbors

from gpuret import Index
from tests.pictures import assert_close, textures

LABELS = np.array([*np.arange(24) // 6, 0])
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")


@pytest.fixture(scope="module", params=["copula", "signature"])
def index(request):
    pictures = textures(4, 6)
    return Index.build([*pictures, pictures[0]], request.param, device="cpu")


def test_the_matrix_suits_scipy_and_scikit_learn(index):
    matrix = index.pairwise()
    assert adjusted_rand_score(LABELS, fcluster(linkage(squareform(matrix), "average"), 4, "maxclust")) == 1
    assert (
        adjusted_rand_score(
            LABELS, AgglomerativeClustering(4, metric="precomputed", linkage="average").fit_predict(matrix)
        )
        == 1
    )
    assert silhouette_score(matrix, LABELS, metric="precomputed") > 0.5


def test_the_graph_suits_scikit_learn(index):
    hits = index.knn(5)
    graph = hits.to_sparse()
    assert graph.nnz == 25 + 125 and (graph.data == 0).sum() == 25 + 2
    assert_close(NearestNeighbors(metric="precomputed").fit(graph).kneighbors(n_neighbors=5)[0], hits.distances)
    factors = [
        LocalOutlierFactor(4, metric="precomputed").fit(x).negative_outlier_factor_ for x in (graph, index.pairwise())
    ]
    assert_close(*factors)
    assert (KNeighborsClassifier(3, metric="precomputed").fit(graph, LABELS).predict(graph) == LABELS).all()
    radius = float(hits.distances.max())
    clusters = DBSCAN(radius, min_samples=2, metric="precomputed")
    assert (clusters.fit_predict(index.knn(radius=radius).to_sparse()) == clusters.fit_predict(index.pairwise())).all()


def test_faiss_finds_the_same_neighbours(tmp_path):
    faiss = pytest.importorskip("faiss")
    index = Index.build(textures(4, 6), "signature")
    index.export(tmp_path / "e.npz")
    vectors = np.load(tmp_path / "e.npz", allow_pickle=False)["vector"]
    flat = faiss.IndexFlatL2(vectors.shape[1])
    flat.add(vectors)
    squares, rows = flat.search(vectors, 6)
    assert rows[:, 1:].tolist() == index.knn(5).indices.tolist()
    assert_close(np.sqrt(squares[:, 1:]), index.knn(5).distances)
