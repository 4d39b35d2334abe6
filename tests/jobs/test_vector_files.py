"""Vectors from each kind of file, and from folders of shards."""

import os
import tracemalloc
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import gpuret
from gpuret import GpuretError, Index, UsageError
from gpuret.methods.base import Extractor
from gpuret.store.folder import Folder

X = np.random.default_rng(0).integers(-99, 99, (24, 6)).astype("f4") / 8  # exact in bfloat16
PATHS = [f"d/{number * 7 % 24}.jpg" for number in range(24)]
NUMBERS = list(map(str, range(24)))


def parquet(path, /, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=5)


def fvecs(path, x):
    np.hstack([np.full((len(x), 1), x.shape[1], "i4"), x.view("i4")]).tofile(path)


# Each writes vectors and, if its kind can hold them, their keys.
WRITERS = {
    "a.npy": lambda path, x, keys: np.save(path, np.asfortranarray(x[:, None].astype(">f8"))),
    "a.fvecs": lambda path, x, keys: fvecs(path, x),
    "a.safetensors": lambda path, x, keys: safetensors.torch.save_file({"e": torch.tensor(x).bfloat16()}, path),
    "a.pt": lambda path, x, keys: torch.save(torch.tensor(x[..., None, None], requires_grad=True), path),
    "a.pth": lambda path, x, keys: torch.save(list(torch.tensor(x)), path, _use_new_zipfile_serialization=False),
    "keyed.pt": lambda path, x, keys: torch.save({"feats": torch.tensor(x), "fnames": keys, "epoch": 3}, path),
    "keyed.npz": lambda path, x, keys: np.savez(path, e=x.astype("f2"), ids=np.arange(len(x)), image_paths=keys),
    "keyed.parquet": lambda path, x, keys: parquet(path, id=range(len(x)), f=keys, box=[[1]] * len(x), e=x.tolist()),
    "keyed-rows.parquet": lambda path, x, keys: parquet(path, key=keys, e=x[:, None].tolist()),
    "keyed-maps.parquet": lambda path, x, keys: parquet(path, key=keys, e=x[..., None, None].tolist()),
    "keyed-tensor.parquet": lambda path, x, keys: parquet(
        path, url=pa.array(keys).dictionary_encode(), e=pa.FixedShapeTensorArray.from_numpy_ndarray(x)
    ),
}


def assert_holds(index, x, keys):
    stored = index.features["vector"].cpu()
    assert index.keys == keys and stored.dtype == torch.float32 and np.array_equal(stored, x)


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_alone_in_shards_and_remote(name, tmp_path, web):
    keys = PATHS if name.startswith("keyed") else NUMBERS
    WRITERS[name](tmp_path / name, X, PATHS)
    assert_holds(index := Index.from_vectors(tmp_path / name), X, keys)
    (folder := tmp_path / "shards").mkdir()
    for number in range(12):
        rows = slice(2 * number, 2 * number + 2)
        WRITERS[name](folder / name.replace(".", f"-{number}-of-12."), X[rows], PATHS[rows])
    assert gpuret.import_vectors(tmp_path / "i", folder).indexed == 24
    assert_holds(Index.load(tmp_path / "i"), X, keys)
    assert [found[0] for found in index.search(folder, 1).keys] == keys
    assert_holds(
        index.add(tmp_path / name, keys=list(range(24, 48))), np.tile(X, (2, 1)), [*keys, *map(str, range(24, 48))]
    )
    assert gpuret.import_vectors(tmp_path / "i", f"{web.url}/shards").unchanged == 24
    assert_holds(Index.from_vectors(f"{web.url}/{name}?signed=1.2"), X, keys)
    assert [count for (method, path), count in web.requests.items() if method == "GET" and "." in path] == [1] * 13


@pytest.fixture
def shards(tmp_path):
    """As clip-retrieval writes them, with a last shard that is empty."""
    for name in ("img_emb", "metadata"):
        (tmp_path / "clip" / name).mkdir(parents=True)
    for number in range(13):
        rows = slice(2 * number, 2 * number + 2)
        np.save(tmp_path / f"clip/img_emb/img_emb_{number}.npy", X[rows].astype("f2"))
        paths = pa.array(PATHS[rows], pa.string())
        parquet(
            tmp_path / f"clip/metadata/metadata_{number:02}.parquet", caption=paths.cast("binary"), image_path=paths
        )
    return tmp_path / "clip"


def test_shards_and_their_keys_are_paired_by_number(shards, tmp_path, cli):
    (tmp_path / "keys.txt").write_text("\n".join(PATHS))
    vectors, metadata = shards / "img_emb", shards / "metadata"
    for number, arguments in enumerate(
        [[shards], [vectors, metadata], [vectors, "--keys", metadata], [vectors, "--keys", tmp_path / "keys.txt"]]
    ):
        cli("import", *arguments, "--memory", "1M", "-o", tmp_path / f"i{number}")
        assert_holds(Index.load(tmp_path / f"i{number}"), X, PATHS)
    assert_holds(Index.from_vectors(X, metadata), X, PATHS)
    assert_holds(Index.from_vectors(vectors / "img_emb_10.npy", metadata), X[20:22], PATHS[20:22])
    assert "numbered from 0" in cli("import", vectors, "-o", tmp_path / "numbered").err
    with pytest.raises(UsageError, match="order of their numbers"):
        Index.from_vectors(sorted(vectors.iterdir()), tmp_path / "keys.txt")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: (d / "metadata/metadata_03.parquet").unlink(), "img_emb_3.npy has 0 lists"),
        (lambda d: parquet(d / "metadata/metadata_03.parquet", key=["a"]), "metadata_03.parquet gives 1 keys for 2"),
        (lambda d: np.save(d / "text_emb_3.npy", X[:2]), "both .*img_emb_3.npy and .*text_emb_3.npy"),
        (lambda d: fvecs(d / "all.fvecs", X), "has both"),
        (lambda d: np.save(d / "img_emb/img_emb_3.npy", X[:2, :5]), r"img_emb_3.npy have the shape \(2, 5\)"),
        (lambda d: np.save(d / "img_emb/img_emb_11.npy", X[:2] * [[1], [np.nan]]), "vector 1 .*img_emb_11.npy .*NaN"),
        (lambda d: os.truncate(d / "img_emb/img_emb_3.npy", 130), "img_emb_3.npy cannot be read"),
    ],
    ids=range(7),
)
def test_a_bad_shard_is_named_and_nothing_is_imported(damage, message, shards, tmp_path):
    damage(shards)
    with pytest.raises(GpuretError, match=message):
        gpuret.import_vectors(tmp_path / "i", shards, memory="1M")
    assert not (tmp_path / "i").exists()


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.parquet", lambda path: parquet(path, e=[[1.0, 2], [3.0], [4.0, 5, 6]]), "row 2 has 1 numbers"),
        ("a.parquet", lambda path: parquet(path, e=[[1.0, 2]] * 6 + [None]), "row 7 has 0 numbers"),
        ("a.parquet", lambda path: parquet(path, e=[[1, 2], [3, None]]), "vector 1 .*NaN"),
        ("a.parquet", lambda path: parquet(path, e=[[[1.0, 2], [3.0, 4]]]), "several lists"),
        ("a.parquet", lambda path: parquet(path, a=[[1.0]], b=[[2.0]]), "a, b; name"),
        ("a.parquet", lambda path: parquet(path, path=["a"], x=[1.0]), "no column or array of vectors"),
        ("a.fvecs", lambda path: np.array([1, 0, 3, 0, 0, 0], "i4").tofile(path), "differ in length"),
        ("a.fvecs", lambda path: path.write_bytes(b""), "cut short"),
        ("a.safetensors", lambda path: path.write_bytes(b"nothing"), "cannot be read"),
        ("a.pt", lambda path: path.write_bytes(b""), "cannot be read"),
        ("a.pkl", lambda path: path.write_bytes(b"\x80\4"), "save them as one of"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_one_line(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(GpuretError, match=message) as error:
        Index.from_vectors(tmp_path / name)
    assert "\n" not in str(error.value)


def test_no_code_in_a_torch_file_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"vector": torch.eye(2), "other": MakesFolder()}, tmp_path / "a.pt")
    with pytest.raises(GpuretError, match="could run code"):
        Index.from_vectors(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.npy", "keyed.npz", "keyed.parquet"])
def test_shards_stream_within_the_memory_and_resume(name, tmp_path):
    x = np.random.default_rng(0).integers(-99, 99, (2400, 2048)).astype("f4")
    keys, path, write = [f"{number}.png" for number in range(len(x))], tmp_path / "i", Folder.write_shard
    (tmp_path / "in").mkdir()
    for start in range(0, len(x), 120):
        WRITERS[name](tmp_path / "in" / f"{start}{name}", x[start : start + 120], keys[start : start + 120])
    with mock.patch.object(Folder, "write_shard", autospec=True) as failing, pytest.raises(OSError):
        failing.side_effect = lambda *a: write(*a) if failing.call_count < 3 else open(tmp_path)  # noqa: SIM115
        gpuret.import_vectors(path, tmp_path / "in", memory="16M")
    tracemalloc.start()
    try:
        done = gpuret.import_vectors(path, tmp_path / "in", memory="16M")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < done.unchanged < done.indexed and peak < 16 << 20 < x.nbytes
    assert np.array_equal(Index.load(path).features["vector"].cpu(), x)


def test_an_index_has_a_kind_of_input(folder, tmp_path):
    index = Index.from_vectors(X)
    assert index.settings.input == "vectors" and not isinstance(index.method, Extractor)
    assert Index.build(folder, "weibull").settings.input == "pictures"
    for wrong in (
        lambda: index.add(folder),
        lambda: Index.build(folder, index.method),
        lambda: gpuret.compare(folder, "folder", ["vectors"]),
        lambda: gpuret.index_into(tmp_path / "i", folder, method="vectors"),
    ):
        with pytest.raises(UsageError, match="imported vectors"):
            wrong()
