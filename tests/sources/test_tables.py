"""Lists of paths and URLs, and labels in parquet, JSON lines and WebDataset shards."""

import io
import json
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gpuret
from gpuret import GpuretError, Index
from gpuret.sources.path_lists import holds_paths, read_paths
from tests.pictures import texture

CLASSES = [2, 0, 1, 0]
URLS = ["https://x.invalid/w_9,h_9/a.jpg", "https://x.invalid/b.jpg?size=1,2&s=A%2F", "s3://bucket/id 7,8"]


def png(number):
    Image.fromarray(texture(number % 3, number)).save(data := io.BytesIO(), "png")
    return data.getvalue()


def write_table(path, columns, classes=None):
    table = pa.table(columns)
    if classes:
        features = {name: {"names": names, "_type": "ClassLabel"} for name, names in classes.items()}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=3)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    return path


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def by_key(index, labels, **options):
    return dict(zip(index.keys, gpuret.labels_for(index, labels, **options)))


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("u.txt", "", "{}\n"),
        ("u.txt", "", "{}\tcat\n"),
        ("u.csv", "URL\n", "{}\r\n"),
        ("u.csv", "", '"{}",cat\n'),
        ("u.txt", "label,url\n", 'cat,"{}"\n'),
        ("u.csv", "Photos\nurl;label\n", "{};cat\n"),
        ("u.jsonl", "", '{{"n": 1, "link": "{}"}}\n'),
    ],
)
@pytest.mark.parametrize("urls", [URLS, URLS[:1], URLS[1:2], URLS[2:]])
def test_urls_pass_unchanged(name, header, line, urls, tmp_path):
    (tmp_path / name).write_text(header + "".join(map(line.format, urls)))
    assert read_paths(str(tmp_path / name)) == urls


def test_a_url_is_never_cut_at_a_comma_in_silence(tmp_path):
    (path := tmp_path / "u.csv").write_text(f"url,label\n{URLS[1]},cat\n")
    with pytest.raises(GpuretError, match="line 2 has more cells"):
        read_paths(str(path))


def test_a_remote_list_is_fetched_once_and_starts_from_its_folder(web, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "l.csv").write_text(f"path,label\na.jpg,x\n..\\b/c.png,y\n{URLS[0].replace(',', '')},z\n")
    expected = [f"{web.url}/lists/a.jpg", f"{web.url}/b/c.png", URLS[0].replace(",", "")]
    assert read_paths(f"{web.url}/lists/l.csv?signed=a/b") == expected
    assert web.requests == Counter({("GET", "/lists/l.csv"): 1})


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_a_typed_table_gives_paths_and_labels(suffix, folder):
    names = [f"kind{kind}/{seed}.png" for kind in range(3) for seed in range(4)]
    days = [f"2024-05-0{1 + number // 4}" for number in range(12)]
    columns = {"url": [f"https://x.invalid/{name}" for name in names], "photo": names, "box": [[1, 2]] * 12}
    path = write_table(folder / f"metadata{suffix}", columns | {"class": days})
    assert read_paths(str(path)) == [str(folder / name) for name in names]
    write_table(path, {"file_name": names, "box": [[1, 2]] * 12, "class": days})
    assert gpuret.labels_for(Index.build(folder, "weibull"), path) == days


def test_only_a_parquet_file_of_paths_is_a_list(tmp_path):
    def holds(**columns):
        return holds_paths(str(write_table(tmp_path / "t.parquet", columns)))

    assert holds(url=URLS) and holds(image=[{"bytes": None, "path": "a.jpg"}]) and holds(f=["a.png"], hash=[b"12"])
    assert not holds(url=URLS[:2], jpg=[None, png(0)]) and not holds(caption=["a cat"]) and not holds(x=[[0.5]])
    (tmp_path / "t.parquet").write_bytes(b"PAR1")
    assert not holds_paths(str(tmp_path / "t.parquet"))


@pytest.mark.parametrize("paths", [[None] * 4, ["b.png", "a.png", "./d/a.png", "b.png"]])
def test_a_parquet_source_labels_its_own_rows(paths, tmp_path):
    pictures = [{"bytes": png(number), "path": path} for number, path in enumerate(paths)]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    columns = {"image": pa.array(pictures, kind), "id": [5, 6, 7, 8], "species": [2, 0, 1, -1]}
    path = write_table(tmp_path / "train.parquet", columns, {"species": ["oak", "ash", "elm"]})
    index = Index.build(path, "weibull")
    labels = by_key(index, path, partial=True)
    assert [labels[index.search(png(number), 1).keys[0][0]] for number in range(4)] == ["elm", "oak", "ash", None]
    write_table(path, columns | {"note": list("abcd")})
    with pytest.raises(GpuretError, match="2 columns beside"):
        gpuret.labels_for(index, path)


@pytest.mark.parametrize("name", ["s.tar", "s.tar.gz"])
def test_a_shard_labels_its_pictures(name, tmp_path):
    stems = [("./a/0", ".png"), ("Bark.1", ".left.png"), ("Bark.2", ".png"), ("Bark.2", ".png")]
    members = [
        member
        for number, (stem, suffix) in enumerate(stems)
        for member in ((f"{stem}.cls", b"%d\n" % CLASSES[number]), (stem + suffix, png(number)))
    ]
    index = Index.build(path := write_tar(tmp_path / name, [*members, ("alone.png", png(4))]), "weibull")
    labels = by_key(index, path, partial=True)
    assert [labels[index.search(png(number), 1).keys[0][0]] for number in range(5)] == [*map(str, CLASSES), None]


def test_a_folder_of_shards_with_the_same_names(tmp_path, web, cli):
    for split, shift in (("train", 0), ("test", 5)):
        members = [(f"{n}.png", png(n)) for n in range(4)] + [(f"{n}.cls", b"%d" % (n % 2 + shift)) for n in range(4)]
        write_tar(tmp_path / "data" / split / "0.tar", members)
        write_table(tmp_path / "data" / split / "0.parquet", {"jpg": [png(0)], "label": [9 + shift]})
    (index := Index.build(tmp_path / "data" / "train", "weibull")).save(tmp_path / "i")
    expected = ["9", "0", "1", "0", "1"]
    assert gpuret.labels_for(index, tmp_path / "data") == gpuret.labels_for(index, f"{web.url}/data") == expected
    assert {count for (_, path), count in web.requests.items() if "." in path} == {1}
    moved = (tmp_path / "data" / "train").rename(tmp_path / "moved")
    assert gpuret.labels_for(index, moved) == expected
    cli("evaluate", tmp_path / "i", "--labels", moved)


def test_a_list_names_the_pictures_beside_it_first(folder):
    path = write_table(folder / "kind1" / "metadata.jsonl", {"file_name": ["0.png"], "label": [7]})
    labels = by_key(Index.build(folder, "weibull"), path, partial=True)
    assert {key: label for key, label in labels.items() if label} == {"pictures/kind1/0.png": "7"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("instances.json", b'{"info": {}, "images": [{"id": 1, "file_name": "0.png"}]}', "COCO.*CSV"),
        ("0.txt", b"0 0.5 0.5 0.25 0.125\r\n1 0.1 0.5 0.2 1.0\r\n", "YOLO.*CSV"),
        ("data.yaml", b"path: ../sets\nnames:\n  0: cat\n", "YOLO.*CSV"),
        ("x.h5", b"\x89HDF\r\n\x1a\n\0\0", "HDF5.*h5py"),
        ("list.txt", png(0), "a picture"),
        ("x.xlsx", b"PK\3\4\0", "spreadsheet.*CSV"),
    ],
    ids=range(6),
)
def test_other_kinds_of_file_are_named(name, content, message, tmp_path):
    (path := tmp_path / name).write_bytes(content)
    index = Index.from_vectors(np.eye(2), ["0.png", "1.png"])
    for use in (
        lambda: gpuret.labels_for(index, path),
        lambda: read_paths(str(path)),
        lambda: Index.from_vectors(path),
    ):
        with pytest.raises(GpuretError, match=message) as error:
            use()
        assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("yolo/0.txt", b"0 0.5 0.5 0.25 0.125\n", "YOLO"),
        ("other/0.csv", b"0.png,a", "no tar or parquet"),
        ("x.parquet", b"PAR1", "cannot be read as parquet"),
        ("x.tar.gz", b"\x1f\x8b\x08", "cannot be read as a tar"),
        ("x.tar", b"\0" * 1024, r"no \.cls members"),
        ("x.jsonl", b'{"file": "0.png", "label": 1}\n{"file": "1.png", "label": "a"}', "one type"),
        ("x.jsonl", b'{"file": "0.png", "labels": [1, 2], "note": "a"}', "single labels"),
        ("x.jsonl", b'{"file": "0.png", "label": 1}\n{"file": "0.png", "label": 2}', "row 2: '0.png' is both"),
    ],
    ids=range(8),
)
def test_labels_that_cannot_be_used_name_the_cause(name, content, message, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GpuretError, match=message):
        gpuret.labels_for(Index.from_vectors(np.eye(2), ["0.png", "1.png"]), tmp_path / name.partition("/")[0])


def test_annotations_given_as_the_source_are_named(tmp_path):
    (tmp_path / "instances.json").write_text('{"images": [{"file_name": "a.jpg"}], "annotations": []}')
    with pytest.raises(gpuret.GpuretError, match="COCO"):
        Index.build(tmp_path / "instances.json")
