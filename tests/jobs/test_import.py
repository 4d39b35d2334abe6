"""Indexes of imported vectors, and `transform`."""

import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import gpuret
from gpuret import GpuretError, Index, UsageError
from gpuret.sources.key_lists import read_keys
from tests.pictures import assert_close, texture, textures

both_distances = pytest.mark.parametrize("distance", ["euclidean", "cosine"])


def normal(count, dims, seed=0):
    return np.random.default_rng(seed).standard_normal((count, dims))


def brute_force(x, y, distance):
    x, y = x.astype(np.float64), y.astype(np.float64)
    if distance == "euclidean":
        return cdist(x, y)
    # SciPy's own cosine cancels for nearly parallel vectors, so it is compared only where they are not.
    return cdist(*(v / np.linalg.norm(v, axis=1, keepdims=True) for v in (x, y)), "sqeuclidean") / 2


def assert_neighbours(hits, matrix):
    order = matrix.argsort(1, kind="stable")[:, : hits.indices.shape[1]]
    assert np.array_equal(hits.indices.cpu(), order)
    np.testing.assert_allclose(hits.distances.cpu(), np.take_along_axis(matrix, order, 1), rtol=1e-6)


@both_distances
@pytest.mark.parametrize("by_groups", [False, True])
@pytest.mark.parametrize(
    ("dims", "offset", "scale", "dtype"),
    [
        (64, 0, 1, "f4"),
        (1024, 1e3, 1, "f4"),
        (384, 1e7, 1, "f8"),
        (3, 5, 1e-25, "f4"),
        (70, 5, 1e25, "f8"),
        (100, 0, 50, "f2"),
    ],
)
@pytest.mark.slow_if_simulated
def test_neighbours_are_those_of_float64_brute_force(dims, offset, scale, dtype, by_groups, distance, device):
    x, queries = (((normal(count, dims, count) + offset) * scale).astype(dtype) for count in (400, 30))
    index = Index.from_vectors(x, distance=distance, device=device, memory="4M")
    assert np.array_equal(index.features["vector"].cpu(), x)
    own, across = brute_force(x, x, distance), brute_force(queries, x, distance)
    np.testing.assert_allclose(index.pairwise().cpu(), own, rtol=2e-3)
    np.fill_diagonal(own, np.inf)
    with mock.patch("gpuret.search.neighbours.waiting_is_free", return_value=device.type == "cpu" and not by_groups):
        assert_neighbours(index.knn(5), own)
        assert_neighbours(index.search(queries, 5), across)
        assert_neighbours(index.search(queries[0], 5), across[:1])
        radius = float(np.sort(across, None)[100:102].mean())
        assert index.search(queries, radius=radius).indptr.diff().tolist() == (across <= radius).sum(1).tolist()


@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([0, 1e3, 1e9]), st.booleans())
def test_far_clumps_have_their_true_neighbours(seed, dims, spread, is_double):
    x = (normal(90, dims, seed) + spread * normal(3, dims, seed + 1).repeat(30, 0)).astype("f8" if is_double else "f4")
    assert_neighbours(Index.from_vectors(x).search(x[::7], 4), brute_force(x[::7], x, "euclidean"))


def test_cosine_is_scipys_whatever_the_lengths():
    x = normal(40, 9)
    scaled = x * np.logspace(-200, 200, 40)[:, None]
    assert_close(Index.from_vectors(scaled, distance="cosine").pairwise(), cdist(x, x, "cosine"), 1e-5)


def test_any_array_is_taken_and_copied():
    x = np.arange(24, dtype=np.float32).reshape(6, 4) % 7
    tensor = torch.tensor(x)
    forms = [x.astype(">f8"), x.astype("i8"), np.asfortranarray(x), x[::-1].copy()[::-1], x.tolist(), list(tensor)]
    for form in [*forms, tensor.bfloat16(), tensor.clone().requires_grad_(), {"vector": tensor}]:
        stored = Index.from_vectors(form, device="cpu").features["vector"]
        assert stored.dtype == torch.float32 and torch.equal(stored, tensor)
    index = Index.from_vectors(x, keys=np.arange(6) * 10)
    x[:] = 0
    assert torch.equal(index.features["vector"].cpu(), tensor) and index.keys[1] == "10"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(5),), r"shape \(5,\)"),
        ((np.ones((0, 5)),), "at least one"),
        ((np.ones((2, 3, 4)),), "shape"),
        ((np.ones((2, 2), complex),), "real numbers"),
        (([[1, 2], [3]],), "differ in length"),
        ((None,), "NoneType is not an array"),
        (([[1, 2], [3, np.nan]],), "vector 1 .* NaN"),
        (([[1, 2], [0, 0]], None, "cosine"), "vector 1 .* zeros"),
        (([[1, 2], [0, -1e40]],), "vector 1 .* limit"),
        (([[1e-60, 0], [0, 1e-60]],), "scale them up"),
        ((np.broadcast_to(np.float32(1), (1, 1 << 21)),), "limit of 1,048,576"),
        ((np.eye(2), ["a"]), "1 keys for 2"),
        ((np.eye(2), ["a", "a"]), "'a' is given twice"),
        ((np.eye(2), ["a", None]), "None is not a text"),
        ((np.eye(2), None, "manhattan"), "manhattan"),
    ],
)
def test_nonsense_is_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        Index.from_vectors(*arguments)


@both_distances
def test_it_changes_and_is_stored_as_any_index(distance, tmp_path):
    x = normal(30, 8)
    index = Index.from_vectors(x[:10], distance=distance).add(x[10:19]).add(x[19], keys=["a#1,2"]).remove("3")
    index.save(tmp_path / "i")
    more = Index.from_vectors(x[19:], ["a#1,2", *"bcdefghijk"], distance)
    Index.load(tmp_path / "i").merge(more).save(tmp_path / "i")
    index, left = pickle.loads(pickle.dumps(Index.load(tmp_path / "i"))), np.delete(x, 3, 0)
    assert index.keys[17:20] == ["18", "a#1,2", "b"]
    assert_close(index.pairwise(), cdist(left, left, distance), 1e-5)
    for wrong, message in [
        (lambda: index.add(normal(2, 9)), r"\(N, 8\)"),
        (lambda: index.add(x[0], keys=["b"]), "already"),
    ]:
        with pytest.raises(UsageError, match=message):
            wrong()
    assert len(index) == 29


@both_distances
def test_tasks_take_vectors(distance):
    centres, labels = 10 * normal(4, 16, 1), np.arange(60) % 3
    index = Index.from_vectors(centres[labels] + normal(60, 16), distance=distance)
    assert gpuret.classify(index, labels, centres).labels == [0, 1, 2, "unknown"]
    assert gpuret.outliers(index, centres).scores.argmax() == 3
    assert len(set(zip(gpuret.cluster(index).labels, labels))) == 3
    assert gpuret.evaluate(index, labels).retrieval_rate == pytest.approx(100)
    assert "picture not available" in gpuret.outliers(index).to_html()
    with pytest.raises(UsageError, match="no regions"):
        gpuret.locate(index, centres)


def test_the_command_line(folder, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = Index.build(folder, "signature")
    source.export("exported.npz")
    x = source.features["vector"].cpu().numpy()
    assert "12 vectors imported" in cli("import", "exported.npz", "-o", "i").err
    assert Index.load("i").keys == source.keys and torch.equal(Index.load("i").pairwise(), source.pairwise())
    assert "0 vectors imported, 12 unchanged" in cli("import", "exported.npz", "-o", "i").err
    np.save("queries.npy", x[4:6])
    found = json.loads(cli("search", "i", "queries.npy", "-k", 1, "--format", "json", "--html", "hits.html").out)
    assert [one["hits"][0]["key"] for one in found] == source.keys[4:6]
    assert Path("hits.html").read_text().count("data:image/jpeg") == 2  # the keys are paths of pictures
    assert json.loads(cli("evaluate", "i", "--labels", "folder", "--format", "json").out)["retrieval_rate"] == 100
    assert "dims" in cli("info", "i").out

    Path("keys.txt").write_text(f"new\n{source.keys[0]}\n")
    for arguments, status, message in [
        (["import", "queries.npy", "--keys", "keys.txt", "-o", "i"], 2, "for another picture or vector"),
        (["import", "queries.npy", "--distance", "cosine", "-o", "i"], 1, "metric=euclidean, not cosine"),
        (["import", "keys.txt", "-o", "j"], 1, "cannot be read"),
        (["import", "absent.npy", "-o", "j"], 1, "not a file"),
        (["import", "exported.npz", "--keys", "keys.txt", "-o", "j"], 2, "2 keys for 12 vectors"),
        (["search", "i", folder / "kind0" / "0.png"], 2, "give vectors"),
        (["index", folder, "-o", "i"], 2, "gpuret import"),
    ]:
        assert message in cli(*arguments, status=status).err
    assert len(Index.load("i")) == 12 and not Path("j").exists()


def test_the_array_in_an_archive_is_found_or_asked_for(tmp_path):
    x, path = normal(3, 4), tmp_path / "x.npz"
    np.savez_compressed(path, embeddings=x, labels=[1, 1, 2], paths=np.array([b"a", b"b", b"c"]))
    assert Index.from_vectors(path).keys == ["a", "b", "c"]
    np.savez(path, train=x, test=2 * x)
    with pytest.raises(UsageError, match="train, test; name"):
        Index.from_vectors(path)
    gpuret.import_vectors(tmp_path / "i", path, array="test")
    assert np.array_equal(Index.load(tmp_path / "i").features["vector"].cpu(), 2 * x)
    np.savez(path, vector=x, keys=np.array(["a", "b", None]))
    with pytest.raises(GpuretError, match="cannot be read"):  # nothing is unpickled
        Index.from_vectors(path)


def test_an_import_resumes_and_repairs(tmp_path, monkeypatch):
    from gpuret.store.folder import Folder

    monkeypatch.setattr("gpuret.jobs.importing.SHARD_BYTES", 640)
    x, path, write = normal(50, 8), tmp_path / "i", Folder.write_shard
    with mock.patch.object(Folder, "write_shard", autospec=True) as failing, pytest.raises(OSError):
        failing.side_effect = lambda *a: write(*a) if failing.call_count < 3 else open(tmp_path)  # noqa: SIM115
        gpuret.import_vectors(path, x)
    assert len(Index.load(path)) == 20 and gpuret.import_vectors(path, x).indexed == 30
    (path / Folder(path).manifest().shards[1].file).write_bytes(b"damaged")
    assert gpuret.import_vectors(path, x).indexed == 10 and not gpuret.verify(path)
    assert np.array_equal(Index.load(path).features["vector"].cpu(), x)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("k.txt", "\ufeffa b\r\n\r\nc, d\r\n", ["a b", "c, d"]),
        ("k.txt", "Smith, J.jpg\nx.png#0,64", ["Smith, J.jpg", "x.png#0,64"]),
        ("k.txt", "a.jpg 3\nb.jpg 4\n", ["a.jpg", "b.jpg"]),
        ("k.txt", "ID\n007\n8\n", ["007", "8"]),
        ("k.csv", "My export;\n\nlabel;Key\nx;a,1\ny;'=b\n;\n", ["a,1", "=b"]),
        ("k.csv", ",picture,class\n0,a.jpg,x\n1,b.jpg,x\n", ["a.jpg", "b.jpg"]),
        ("k.csv", "id,picture\n0,a.jpg\n1,b.jpg\n", ["a.jpg", "b.jpg"]),
        ("k.csv", '"a,1",\nb,\n', ["a,1", "b"]),
        ("k.txt", "sku,picture\n0,a.jpg\n1,b.jpg\n", ["a.jpg", "b.jpg"]),
        ("k.csv", "key;note\nk1;see a.jpg, b\nk2;c\n", ["k1", "k2"]),
        ("k.jsonl", '{"id": 7, "x": "a"}\n{"id": 8}\n', ["7", "8"]),
        ("k.json", '["a", 2]', ["a", "2"]),
        ("k.csv", "a,x\nb,y\n", "2 columns"),
        ("k.txt", "sku\na\nb\n", "3 keys for 2 vectors, starting with 'sku'"),
        ("k.txt", "key\na\n", "1 keys for 2"),
        ("k.csv", "key,label\na,x\n,y\n", "no key for vector 1"),
        ("k.txt", "caf\udce9\nb\n", "not UTF-8"),
    ],
)
def test_key_lists_as_people_save_them(name, text, expected, tmp_path):
    (path := tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
    if isinstance(expected, list):
        assert read_keys(path, 2) == expected
    else:
        with pytest.raises(GpuretError, match=expected):
            read_keys(path, 2)


def test_the_stored_fixture_opens_as_it_did():
    """It stands for users' indexes: never regenerate it."""
    index = Index.load(Path(__file__).parents[1] / "fixtures" / "format-2" / "vectors")
    assert index.keys == ["east", "north", "west"]
    assert_close(index.search([3, 0], 3).distances, [[0, 1, 2]], 1e-6)


@pytest.mark.parametrize("method", ["signature", "copula"])
@pytest.mark.parametrize("rules", [{}, {"tile": 32}, {"tile": 32, "stride": 24}])
def test_transform_gives_the_rows_that_the_index_has(method, rules, device):
    pictures = [texture(4, 0, 70, 100), *textures()]
    index = Index.build(pictures, method, device=device, **rules)
    rows, features = len(index), index.transform(pictures)
    assert features.keys() == index.features.keys() and len(index) == rows
    for name, value in features.items():
        assert value.device == index.features[name].device
        assert_close(value, index.features[name], 5e-3)
