"""Whose files an output may replace, and the tables that results give."""

import csv
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gpuret
from gpuret import Index, StoreError
from gpuret.report.outputs import check_output, output_file
from tests.pictures import texture, textures


@pytest.fixture
def index(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (built := Index.build(folder, "weibull", tile=32)).save("i")
    return built


def written(path, text="ours"):
    with output_file(path, text=True) as file:
        file.write(text)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


# The mark


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text("mine") and path,
        lambda path: path.rename(path.with_name("kept.csv")),
        lambda path: shutil.copy(path, path.with_name("copy")),
        lambda path: os.utime(path, (1e9, int(path.stat().st_mtime))) or path,  # as with coarse times
    ],
)
def test_an_output_that_was_touched_is_the_users(change, tmp_path):
    (tmp_path / "copy").mkdir()
    path = change(written(written(tmp_path / "a.csv", "earlier")))
    with pytest.raises(StoreError, match="--overwrite"):
        check_output(path)
    assert check_output(path, overwrite=True) == Path(path)


def test_the_mark_moves_the_time_back_by_under_a_second(tmp_path):
    for number in range(20):
        before, status = time.time(), written(tmp_path / f"{number}.csv").stat()
        assert before - 1.1 < status.st_mtime <= time.time()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("knn i -k 1 -o items.npz", "items.npz"),
        ("knn i -k 1 --html k.html", "k.html"),
        ("pairwise i -o emb.npy", "emb.npy"),
        ("pairwise i -o emb.npy", "emb.keys.json"),
        ("export i -o e.npz", "e.npz"),
        ("search i pictures/kind0/0.png -o s.parquet", "s.parquet"),
        ("cluster i -o instances.json", "instances.json"),
        ("outliers i --html o.html", "o.html"),
        ("evaluate i --labels folder -o e.csv", "e.csv"),
        ("duplicates pictures --drop-list d.txt", "d.txt"),
        slow("pairwise i -o d.npy --html d.html", "d.html"),
        slow("evaluate i --labels folder --plot p.svg", "p.svg"),
        slow("evaluate i --labels folder --html p.html", "p.html"),
        slow("heatmap i -o h.png", "h.png"),
        slow("compare pictures --labels folder --methods weibull --plot c.png", "c.png"),
        slow("diagnose pictures/kind0/0.png -o f.png", "f.png"),
        slow("tune pictures --method ewc --labels source --generations 1 --tile 32 -o t.json", "t.json"),
        slow("check --device cpu -o c.parquet", "c.parquet"),
    ],
)
def test_a_file_of_the_users_needs_overwrite(command, name, cli, index):
    (path := Path(name)).write_bytes(b"mine")
    printed = cli(*command.split(), status=1)
    assert name in printed.err.splitlines()[-1] and "--overwrite" in printed.err and printed.out == ""
    assert path.read_bytes() == b"mine" and sorted(os.listdir()) == sorted(["i", "pictures", name])
    cli(*command.split(), "--overwrite")
    assert path.read_bytes() != b"mine"
    cli(*command.split())


@pytest.mark.parametrize("name", ["matrix", "job.json", "lock", "model.best", "notes.txt"])
def test_a_folder_of_the_users_is_not_taken_for_work_in_progress(name, index):
    os.mkdir("d.npy.partial")
    (path := Path("d.npy.partial", name)).write_text('{"job": "mine"}')
    with pytest.raises(StoreError, match="not gpuret's"):
        index.write_pairwise("d.npy", overwrite=True)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == '{"job": "mine"}'


def test_a_file_that_appears_during_the_work_is_kept(index, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpuret.runtime.ranks.Team.wait", lambda team: Path("d.npy").write_text("mine"))
        with pytest.raises(StoreError, match="--overwrite"):
            index.write_pairwise("d.npy")
    assert Path("d.npy").read_text() == "mine" and not Path("d.keys.json").exists()
    index.write_pairwise("d.npy", overwrite=True)
    assert np.load("d.npy").shape == (48, 48) and check_output("d.npy")


@pytest.mark.slow
def test_the_demo_keeps_a_picture_that_was_changed(cli, tmp_path):
    cli("demo", "-o", tmp_path)
    (path := tmp_path / "scenes/scene1.png").write_bytes(b"mine")
    assert "scene1.png" in cli("demo", "-o", tmp_path, status=1).err and path.read_bytes() == b"mine"
    cli("demo", "-o", tmp_path, "--overwrite")


# Tables


@pytest.mark.parametrize("request_", [{"k": 3}, {"radius": 1}])
def test_all_forms_of_hits_agree(request_, index, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuret.report.hit_table._HITS_AT_ONCE", 7)
    for hits in (index.knn(**request_), index.search_keys(index.keys[5:7], **request_)):
        for suffix in ("csv", "json", "parquet"):
            hits.save(f"h.{suffix}")
        rows = hits.to_arrow().to_pylist()
        assert rows and pq.read_table("h.parquet").equals(hits.to_arrow())
        expected = [(query, rank, *hit) for query, found in hits for rank, hit in enumerate(found, 1)]
        assert [tuple(row.values())[:4] for row in rows] == expected
        records = [hit for one in json.loads(Path("h.json").read_text()) for hit in one["hits"]]
        for row, line, record in zip(rows, read_csv("h.csv"), records, strict=True):
            assert line == {name: f"{cell:.9g}" if name == "distance" else str(cell) for name, cell in row.items()}
            assert row["key"] == f"{os.path.relpath(row['path'])}#{row['top']},{row['left']}"
            assert row["query_path"] == str(tmp_path / row["query"].partition("#")[0])
            box = [row["left"], row["top"], 32, 32]
            assert record == {"key": row["key"], "distance": row["distance"], "box": box, "path": row["path"]}


def test_an_empty_table_keeps_its_types(index, folder):
    full, empty = (index.search(texture(9, 9), **how) for how in ({"k": 1}, {"radius": 0}))
    for result in (empty, gpuret.duplicates(folder / "kind0/0.png")):
        result.save("empty.parquet")
        table = pq.read_table("empty.parquet")
        assert table.num_rows == 0 and table.equals(result.to_arrow()) and table["key"].type == pa.string()
    assert empty.to_arrow().schema == full.to_arrow().schema


def test_a_tiles_box_is_in_the_upright_picture_on_disk(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(texture(0, height=128, width=256)).save(tmp_path / "a.jpg", exif=exif)
    table = Index.build(tmp_path, "weibull", tile=64, max_side=128).knn(1).to_arrow()
    boxes = zip(*(table[name].to_pylist() for name in ("left", "top", "width", "height")))
    assert sorted(boxes) == [(0, 0, 128, 128), (0, 128, 128, 128)]


def test_only_a_file_of_its_own_has_a_path(folder, tmp_path):
    shutil.make_archive(folder / "packed", "tar", folder / "kind0")
    (folder / "kind1").rename(folder / "unpacked.zip")
    index = Index.build(folder, "weibull").add(textures()[:1], keys=["pictures/array.png"])
    shown = index.snapshot().shown
    paths = dict(zip(index.keys, shown.paths_at(np.arange(len(index)))))
    assert len(paths) == 17
    assert paths == {key: str(tmp_path / key) if (tmp_path / key).is_file() else None for key in paths}


def test_a_vector_has_the_path_of_the_picture_that_it_is_named_after(folder):
    keys = [str(folder / "kind0/0.png"), str(folder / "gone.png"), "7"]
    table = Index.from_vectors(np.eye(3), keys).knn(1).to_arrow()
    assert table["query_path"].to_pylist() == [keys[0], None, None]


def test_a_name_that_is_not_utf8(folder, tmp_path):
    (folder / "kind0/0.png").rename(path := folder / os.fsdecode(b"caf\xe9.png"))
    index = Index.build(folder, "weibull")
    for result in (index.search(path, 1), gpuret.outliers(index)):
        result.save(tmp_path / "r.parquet")
        result.save(tmp_path / "r.csv")
        assert "pictures/caf\\udce9.png" in pq.read_table(tmp_path / "r.parquet")["key"].to_pylist()
        assert f"pictures/{path.name}" in [row["key"] for row in read_csv(tmp_path / "r.csv")]


def test_saved_hits_are_a_list_of_pictures(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hits = Index.build(folder, "weibull").search(folder / "kind1/0.png", 3)
    hits.save("hits.csv")
    assert [key[-5:] for key in Index.build("hits.csv", "weibull").keys] == sorted(key[-5:] for key in hits.keys[0])


def test_scores_are_a_table(cli, index):
    scores = gpuret.evaluate(index, "folder")
    table = scores.to_arrow()
    assert table["class"].to_pylist() == [*scores.per_class, None]
    assert table["mean_rank"].to_pylist() == [one.mean_rank for one in (*scores.per_class.values(), scores)]
    cli("evaluate", "i", "--labels", "folder", "-o", "s.json")
    assert Path("s.json").read_text() == cli("evaluate", "i", "--labels", "folder", "--format", "json").out


def test_a_table_of_hits_is_a_list_of_its_hits_though_it_has_more_queries(folder, tmp_path):
    index = gpuret.Index.build(sorted((folder / "kind0").iterdir())[:2], "signature")
    index.search(folder, k=1).save(tmp_path / "hits.csv")
    assert {Path(key).parent.name for key in gpuret.Index.build(tmp_path / "hits.csv", "signature").keys} == {"kind0"}
