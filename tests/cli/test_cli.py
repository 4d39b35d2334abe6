import csv
import io
import json
import mmap
import subprocess
import sys
import threading
from html.parser import HTMLParser

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image

from gpuret import Index
from tests.pictures import assert_close, texture, write_folder


@pytest.fixture
def stored(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli("index", folder, "-o", "i", "--tile", 32, "--set", "samples=64", "--set", "normalize=off")
    assert "kernels" in printed.err and "48 rows" in printed.err and printed.out == ""
    return Index.load("i")


def test_help_and_version_do_not_import_torch():
    for flag in ("--help", "--version"):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "gpuret", flag], capture_output=True, text=True
        )
        assert done.returncode == 0 and "gpuret" in done.stdout and "torch" not in done.stderr


def test_search_formats_agree(cli, stored, folder):
    query = folder / "kind1" / "2.png"
    assert (stored.method.samples, stored.method.normalize) == (64, False)
    (result,) = json.loads(cli("search", "i", query, "-k", 5, "--format", "json").out)
    keys = [hit["key"] for hit in result["hits"]]
    assert result["query"] == "pictures/kind1/2.png" and keys == stored.search(query, 5).keys[0]
    assert [
        row["key"] for row in csv.DictReader(io.StringIO(cli("search", "i", query, "-k", 5, "--format", "csv").out))
    ] == keys
    assert keys[4] in cli("search", "i", query).out
    name, corner = keys[1].split("#")
    top, left = map(int, corner.split(","))
    assert json.loads(cli("search", "i", "--key", keys[1], "--radius", 0, "--format", "json").out)[0]["hits"] == [
        {"key": keys[1], "distance": 0, "box": [left, top, 32, 32], "path": str(folder.parent / name)}
    ]


def test_outputs_hold_what_python_returns(cli, stored, tmp_path):
    cli("pairwise", "i", "-o", "d.npy")
    assert np.load("d.npy", mmap_mode="r").dtype == np.float32
    assert_close(np.load("d.npy"), stored.pairwise())
    assert "quantiles" in cli("knn", "i", "-k", 99, "-o", "k.npz").err
    graph = np.load("k.npz", allow_pickle=False)
    assert graph["indices"].shape == (48, 47) and graph["keys"].tolist() == stored.keys
    cli("knn", "i", "--radius", 20, "-o", "r.npz")
    assert np.load("r.npz")["indptr"].tolist() == stored.knn(radius=20).indptr.tolist()
    cli("knn", "i", "-k", 2, "--rerank", "diffusion", "--shortlist", 20, "-o", "k.csv")
    assert len((tmp_path / "k.csv").read_text().splitlines()) == 1 + 96
    cli("export", "i", "-o", "e.npz")
    assert_close(np.load("e.npz")["correlation"], stored.features["correlation"], 0)


def test_evaluate_and_the_plots(cli, stored, folder):
    scores = json.loads(cli("evaluate", "i", "--labels", "folder", "--format", "json", "--plot", "p.png").out)
    fields = {"retrieval_rate", "precision_at_10", "precision_at_20", "mean_average_precision", "mean_rank"}
    assert scores["retrieval_rate"] > 90 and set(scores["per_class"]["pictures/kind0"]) == fields <= set(scores)
    assert (
        "all 7 queries"
        in cli("evaluate", "i", "--labels", "source", "--queries", 7, "--leave-out", "--rerank", "diffusion").out
    )
    cli("heatmap", "i", "-o", "a.png")
    cli("heatmap", "i", "-o", "b.png", "--labels", "folder")
    assert "Clayton" in cli("diagnose", folder / "kind0" / "0.png", "-o", "c.png", "--gray").out
    assert all(np.asarray(Image.open(f"{name}.png")).std() > 10 for name in "pabc")


def test_upkeep(cli, stored, tmp_path, folder):
    cli("remove", "i", stored.keys[0], "pictures/kind2/3.png")
    assert Index.load("i").keys == stored.keys[1:-4]
    cli(
        "index",
        write_folder(tmp_path / "more", 1, 1),
        "-o",
        "j",
        "--tile",
        32,
        "--set",
        "samples=64",
        "--set",
        "normalize=false",
    )
    cli("pairwise", "i", "j", "-o", "d.npy")
    cli("merge", "i", "j", "-o", "both")
    cli("merge", "i", "j")
    assert "1 shards" in cli("compact", "i").err
    assert_close(Index.load("i").pairwise()[:43, 43:], np.load("d.npy"))
    assert Index.load("both").keys == Index.load("i").keys
    cli("relocate", "i", "pictures", folder.rename(tmp_path / "renamed"))
    (tmp_path / "renamed" / "bad.png").touch()
    assert "2 files indexed, 10 unchanged, 1 skipped" in cli("index", "renamed", "-o", "i").err
    assert "bad.png: the file is empty" in cli("info", "i").out and "torch" in cli("info").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("search i", 2, "--key"),
        ("search i --key nope", 2, "not in the index"),
        ("search i --key pictures/kind0/0.png", 2, "#0,0"),
        ("search i missing.png", 1, "does not exist"),
        ("search nowhere x.png", 1, "not an index"),
        ("search i pictures -k 0", 2, "k=0"),
        ("index pictures -o i --tile 64", 1, "tile=32, not 64"),
        ("index pictures -o pictures", 1, "not an index"),
        ("index pictures -o new --set smaples=3", 2, "samples"),
        ("index pictures -o new --set samples=many", 2, "samples"),
        ("index pictures -o new --range 5", 2, "LO:HI"),
        ("index pictures -o new --tile 128", 1, "128x128"),
        ("index pictures -o new --params pictures/kind0/0.png", 1, "gpuret tune"),
        ("index pictures -o new --params none.json", 1, "none.json"),
        ("index pictures -o new --device cuda:99", 1, "not available"),
        ("pairwise i -o d.txt", 2, ".npy"),
        ("pairwise i -o no/d.npy", 1, "does not exist"),
        ("knn i -o k.npz", 2, "--radius"),
        ("knn i -k 1", 2, "-o or --html"),
        ("knn i -k 1 -o k.txt", 2, ".parquet"),
        ("pairwise i i -o d.npy --html d.html", 2, "one index"),
        ("search i pictures --html pictures/kind0/1.png --overwrite", 1, "an input"),
        ("diagnose pictures/kind0/1.png -o pictures/kind0/1.png --overwrite", 1, "an input"),
        ("duplicates pictures --drop-list pictures/kind0/1.png --overwrite", 1, "an input"),
        ("cluster i -o i/manifest.json --overwrite", 1, "inside the index"),
        ("evaluate i --labels nope.csv", 2, "nope.csv"),
        ("evaluate i --labels folder --plot p.doc", 2, ".png"),
        ("search i pictures/kind0/0.png --html pictures/kind0/1.png", 1, "--overwrite"),
        ("search i pictures/kind0/0.png --html i/manifest.json", 1, "inside the index"),
        ("heatmap i -o pictures/kind0/1.png", 1, "--overwrite"),
        ("export i -o i/e.npz", 1, "inside the index"),
        ("knn i -k 1 -o i/k.csv", 1, "inside the index"),
        ("index pictures -o i/inner", 1, "inside the index"),
        ("index pictures -o new --workers -1", 2, "workers=-1"),
        ("index pictures -o new --stride 8", 2, "needs tile"),
        ("remove i nope", 2, "nothing was removed"),
        ("tune pictures --method copula --labels folder -o t.json", 2, "nothing to tune"),
        ("search i pictures/kind0/0.png --box 1,2,3", 2, "LEFT,TOP,WIDTH,HEIGHT"),
        ("search i --key pictures/kind0/0.png#0,0 --box 0,0,32,32", 2, "--key"),
        ("locate i pictures/kind0/0.png --box 0,0,0,32", 2, "a width"),
        ("locate i pictures/kind0/0.png --box 40,0,32,32", 1, "64x64"),
        ("locate i pictures/kind0/0.png -k 0", 2, "k=0"),
        ("locate i pictures/kind0/0.png --html pictures/kind0/0.png", 1, "an input"),
        ("classify i --labels nope.csv", 2, "nope.csv"),
        ("outliers i -o odd.txt", 2, ".csv or .json"),
        ("outliers i -o odd.csv --format json", 2, "does not fit"),
        ("outliers i -o odd.csv --html odd.csv", 2, "one file"),
        ("cluster i -n 1000", 2, "48 rows"),
        ("cluster i --resolution 0", 2, "above 0"),
        ("cluster i -o i/c.csv", 1, "inside the index"),
        ("cluster i more", 2, "unrecognized"),
        ("duplicates pictures --drop-list i/drop.txt", 1, "inside the index"),
        ("demo -o pictures", 1, "not empty"),
    ],
)
def test_a_mistake_prints_one_line(cli, stored, tmp_path, arguments, status, message):
    printed = cli(*arguments.split(), status=status)
    lines = [line for line in printed.err.splitlines() if not line.startswith(("device", "skipped"))]
    assert len(lines) == 1 and message in lines[0] and printed.out == ""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["i", "pictures"]


def test_awkward_names_stay_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [
        'a,"b".png',
        "<script>alert(1)<x>.png",
        "c#0,0.png",
        "木目 é.png",
        "two\nlines\x1b[31m.png",
        "' onload='x.png",
    ]
    (tmp_path / "=cmd").mkdir()
    for n, name in enumerate(names):
        Image.fromarray(texture(n)[..., 0] * np.uint16(16)).save(tmp_path / "=cmd" / name)
    keys = sorted(f"=cmd/{name}" for name in names)
    cli("index", "=cmd", "-o", "i", "--method", "weibull")
    rows = list(
        csv.DictReader(io.StringIO(cli("search", "i", "=cmd", "-k", 1, "--format", "csv", "--html", "p.html").out))
    )
    assert [row["key"] for row in rows] == [f"'{key}" for key in keys]
    assert "\x1b" not in cli("search", "i", "=cmd").out
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed((tmp_path / "p.html").read_text(encoding="utf-8"))
    assert all(key in "".join(text) for key in keys) and not any(
        tag == "script" or "onload" in attributes for tag, attributes in tags
    )
    assert [attributes["src"][:15] for tag, attributes in tags if tag == "img"] == ["data:image/jpeg"] * 12


def test_thumbnails_are_cropped_tiles_and_deep_pictures_are_visible(tmp_path):
    picture = texture(1)[..., 0]
    Image.fromarray(picture * np.uint16(16)).save(tmp_path / "a.png")
    index = Index.build(tmp_path, "weibull", tile=32)
    hits = index.search(torch.tensor(picture), 2)
    (thumbnail,) = hits.shown_rows.thumbnails(np.array([2]), 128)
    assert abs(np.asarray(thumbnail)[..., 0] - picture[32:, :32].astype(int)).max() <= 1
    assert hits._repr_html_().count("<img") == 3
    (tmp_path / "a.png").unlink()
    assert hits.to_html().count("not available") == 2


@pytest.mark.parametrize("command", ["search i -k 1", "locate i -k 1", "classify i --labels folder", "outliers i"])
def test_one_bad_query_costs_only_its_own_result(command, cli, stored, folder):
    (bad := folder / "cut.png").write_bytes((folder / "kind0/0.png").read_bytes()[:200])
    printed = cli(*command.split(), folder / "kind1/1.png", bad, folder / "kind2/0.png", "--format", "csv", status=1)
    assert "kind1/1.png" in printed.out and "kind2/0.png" in printed.out and "cut.png" not in printed.out
    assert "cut.png" in printed.err.splitlines()[-1]


def wrapped():
    try:
        bytearray(1 << 60)
    except MemoryError as error:
        raise ImportError("a library could not be loaded") from error


def huge_thread():
    before = threading.stack_size(1 << 60)
    try:
        threading.Thread().start()
    finally:
        threading.stack_size(before)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(1 << 60, np.uint8),
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        lambda: pyarrow.allocate_buffer(1 << 60),
        lambda: mmap.mmap(-1, 1 << 60),
        huge_thread,
        wrapped,
    ],
)
def test_a_failed_allocation_prints_one_line(allocate, cli, monkeypatch):
    monkeypatch.setattr("gpuret.cli.commands.info", lambda args: allocate())
    (line,) = cli("info", status=1).err.splitlines()
    assert "out of memory" in line


def test_a_bug_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr("gpuret.cli.commands.info", lambda args: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        cli("info")


@pytest.mark.parametrize("photographs", [True, False])
@pytest.mark.slow
def test_the_demo_runs_twice(photographs, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuret.cli.demo.find_spec", lambda name: photographs)
    first, second = (cli("demo", "-o", tmp_path / "demo").out for _ in range(2))
    assert first == second and float(first.splitlines()[-1].split()[3]) > 80
    assert (tmp_path / "demo" / "results.html").read_text(encoding="utf-8").count("<img") == 56
    page = (tmp_path / "demo" / "tasks.html").read_text(encoding="utf-8")
    assert page.count("<h1") == 5 and "not available" not in page and ("6 copies" in page or not photographs)


@pytest.mark.parametrize("count", [1, 96])
def test_a_correlograms_weights_are_read_as_numbers(count, folder, tmp_path, cli):
    cli("index", folder, "-o", tmp_path / "i", "--method", "ewc", "--set", "weights=" + ",".join("2" * count))
    assert set(Index.load(tmp_path / "i").method.weights) == {2}
